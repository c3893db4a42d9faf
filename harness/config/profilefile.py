"""Makes a validated Profile from a built-in name, a TOML file or an earlier manifest, and the flags on top."""

import re
import tomllib
import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from harness.analysis.base.errors import UsageError
from harness.analysis.base.nested import flattened
from harness.analysis.base.secrets import MASK
from harness.analysis.base.textfile import read_text
from harness.analysis.runfolder.files import MANIFEST
from harness.analysis.runfolder.folder import read_manifest
from harness.analysis.runfolder.profile import Profile
from harness.config.keyhints import meant_key
from harness.config.promptfile import read_prompts

DEFAULT = "quick"
_TEXT_SOURCES = ("prompt", "prompt_file", "prompt_words")
# The flags that have vLLM's names set these keys for another engine.
_OWN_KEYS = {
    "sglang": {
        "vllm.tensor_parallel_size": "sglang.tp_size",
        "vllm.gpu_memory_utilization": "sglang.mem_fraction_static",
        "vllm.max_model_len": "sglang.context_length",
        "vllm.max_num_seqs": "sglang.max_running_requests",
        "vllm.enforce_eager": "sglang.enforce_eager",
    }
}


@dataclass(frozen=True)
class Overrides:
    """What the command line changes."""

    keys: Mapping[str, Any] = field(default_factory=dict)  # by dotted key
    assignments: Sequence[str] = ()  # KEY=VALUE, as typed after --set
    every_scenario: Mapping[str, Any] = field(default_factory=dict)
    only: Sequence[str] = ()  # the scenarios to keep


def built_in() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(str(resources.files("harness.profiles"))).glob("*.toml"))}


def load_profile(source: str, overrides: Overrides | None = None) -> Profile:
    overrides = overrides or Overrides()
    path = _locate(source)
    raw = _read(path)
    if path.suffix.lower() == ".json":
        _ask_for_secrets(raw, overrides, path)
    own_keys = _OWN_KEYS.get(str(overrides.keys.get("engine", raw.get("engine"))), {})
    for key, value in overrides.keys.items():
        _assign(raw, own_keys.get(key, key), value)
    if _is_list_of_tables(raw.get("scenarios")):
        _anchor_prompt_files(raw["scenarios"], path.parent)
        raw["scenarios"] = _override_scenarios(raw, overrides)
    else:
        _apply(raw, overrides.assignments)
    try:
        profile = Profile.model_validate(raw)
    except ValidationError as error:
        problems = "".join(f"\n  {_explain(problem)}" for problem in error.errors()[:10])
        raise UsageError(f"The profile {source} is not valid:{problems}") from error
    for scenario in profile.scenarios:
        if scenario.prompt_file:
            read_prompts(Path(scenario.prompt_file))
    return profile


def _locate(source: str) -> Path:
    if source in built_in():
        return built_in()[source]
    path = Path(source).expanduser()
    if path.is_dir():
        path /= MANIFEST
    if not path.exists():
        raise UsageError(
            f"There is no profile {source}.",
            f"Give a .toml file, an earlier run's folder or manifest, or one of: {', '.join(built_in())}.",
        )
    return path


def _read(path: Path) -> dict[str, Any]:
    if path.suffix.lower() == ".json":
        settings = read_manifest(path)["settings"]
        if not isinstance(settings, dict):
            raise UsageError(f"{path} records a traced command, not a profile.", "Run that command again instead.")
        return settings
    text = read_text(path, "profile")
    try:
        raw = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        at = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(at[1]) - 1] if at else None  # quoted, it shows a no-break space
        remedy = f"Correct that line: {line!r:.120}" if line else "Correct it there."
        raise UsageError(f"The profile {path} is not valid TOML: {error}.", remedy) from error
    return {"name": re.sub(r"[^\w.\-]+", "_", path.stem).lstrip(".-")[:100] or "profile", **raw}


def _ask_for_secrets(recorded: dict[str, Any], overrides: Overrides, path: Path) -> None:
    """A manifest holds a mask in place of each secret, and no server may be sent that."""
    given = [*overrides.keys, *(assignment.partition("=")[0].strip() for assignment in overrides.assignments)]
    lacking = [
        key
        for key, value in flattened(recorded)
        if key != "scenarios" and MASK in str(value) and not any(f"{key}.".startswith(f"{one}.") for one in given)
    ]
    if lacking:
        raise UsageError(
            f"{path} does not hold the secret in {', '.join(lacking)}.",
            f"Give it again: add {' '.join(f'--set {key}=VALUE' for key in lacking)}.",
        )


def _anchor_prompt_files(scenarios: list[dict[str, Any]], folder: Path) -> None:
    for scenario in scenarios:
        if isinstance(name := scenario.get("prompt_file"), str) and name:
            scenario["prompt_file"] = str(folder.absolute() / (Path.home() / name[2:] if name[:2] == "~/" else name))


def _override_scenarios(raw: dict[str, Any], overrides: Overrides) -> Any:
    for scenario in raw["scenarios"]:
        scenario.setdefault("name", _name_from_lengths(scenario))
    length_names = [_name_from_lengths(scenario) for scenario in raw["scenarios"]]
    for scenario in raw["scenarios"]:
        _override_scenario(scenario, overrides)
    _apply(raw, overrides.assignments)
    scenarios = raw["scenarios"]
    if not _is_list_of_tables(scenarios):  # --set has made it something else, which validation will name
        return scenarios
    _anchor_prompt_files(scenarios, Path.cwd())
    return _kept_and_renamed(scenarios, overrides.only, length_names)


def _is_list_of_tables(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(entry, dict) for entry in value)


def _override_scenario(scenario: dict[str, Any], overrides: Overrides) -> None:
    if any(source in overrides.every_scenario for source in _TEXT_SOURCES):
        scenario.update(dict.fromkeys((*_TEXT_SOURCES, "prompt_tokens")))
    if "batch_sizes" in overrides.keys:
        scenario.pop("batch_sizes", None)
    scenario.update(overrides.every_scenario)


def _kept_and_renamed(
    scenarios: list[dict[str, Any]], only: Sequence[str], length_names: list[str]
) -> list[dict[str, Any]]:
    """`length_names` are what the scenarios' lengths named them before any override."""
    names = [str(scenario.get("name")) for scenario in scenarios]
    if unknown := [name for name in only if name not in names]:
        raise UsageError(f"The profile has no scenario {unknown[0]}.", f"Its scenarios are: {', '.join(names)}.")
    kept: list[dict[str, Any]] = []
    for name, scenario in zip(names, scenarios, strict=True):
        if only and name not in only:
            continue
        scenario.setdefault("name", _name_from_lengths(scenario))
        if name in length_names:  # a name that states lengths must follow them
            scenario["name"] = _name_from_lengths(scenario)
        if scenario["name"] == name or scenario not in kept:
            kept.append(scenario)
    return kept


def _name_from_lengths(scenario: Mapping[str, Any]) -> str:
    prompt = f"prefill{scenario['prompt_tokens']}" if scenario.get("prompt_tokens") else "text"
    return f"{prompt}_decode{scenario.get('output_tokens')}"


def _apply(raw: dict[str, Any], assignments: Sequence[str]) -> None:
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key.strip():
            raise UsageError(f"--set {assignment} has no KEY=VALUE.", "Write it like --set sampling.temperature=0.7.")
        _assign(raw, key.strip(), _value(text.strip()))


def _value(text: str) -> object:
    """As TOML reads it; what is not TOML is text, so that quotes can be left out."""
    try:
        return tomllib.loads(f"value = {text.lower() if text in ('True', 'False') else text}")["value"]
    except (ValueError, RecursionError):
        return text


def _assign(raw: dict[str, Any], key: str, value: object) -> None:
    *parents, last = key.split(".")
    place: Any = raw
    try:
        for part in parents:
            place = place[int(part)] if isinstance(place, list) else place.setdefault(part, {})
        place[int(last) if isinstance(place, list) else last] = value
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        raise UsageError(
            f"Cannot set {key}: the profile has no such place.",
            "Use a key such as sampling.top_p or scenarios.0.output_tokens.",
        ) from error


def _explain(problem: Mapping[str, Any]) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        allowed = list(_section_at(problem["loc"][:-1]).model_fields)
        meant = meant_key(str(problem["loc"][-1]), allowed)
        return f"{key}: unknown key{f' (did you mean {meant}?)' if meant else ''}. Allowed: {', '.join(allowed)}."
    if problem["type"] == "missing":
        return f"{key}: is required."
    if problem["type"] == "value_error":
        return f"{key}{': ' if key else ''}{problem['ctx']['error']}."
    expected = "should be a table" if problem["type"] == "model_type" else problem["msg"].removeprefix("Input ")
    return f"{key}: {expected}; got {problem['input']!r:.80}."


def _section_at(location: Sequence[str | int]) -> type[BaseModel]:
    section: Any = Profile
    for part in location:
        section = typing.get_args(section)[0] if isinstance(part, int) else section.model_fields[part].annotation
    return typing.cast(type[BaseModel], section)

"""What differs in how two runs were set up."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from harness.analysis.base.nested import flattened
from harness.analysis.base.stats import known
from harness.analysis.compare.commands import words_only_in
from harness.analysis.runfolder.limits import Graphs
from harness.analysis.runfolder.manifest import EngineInfo, Manifest, limits_of, run_kind
from harness.analysis.runfolder.speculation import speculation_of
from harness.analysis.schema.comparison import Difference
from harness.analysis.schema.summary import Summary
from harness.analysis.schema.trace import used_gpus

_COMMAND_KEYS = ("load.command", "command_line")
_DIGEST_KEYS = ("load.prompt_digest", "load.replay_digest")  # an older run lacks them, whatever its file held
_ONE_ENGINES_KEYS = (*_COMMAND_KEYS, "loaded.options.", "server.software")
_LIMITS = (
    *("slots", "token_budget", "cache_tokens", "cache_dtype", "prefix_caching", "overlaps", "mixes_phases"),
    *("has_no_graphs", "longest_sequence", "tensor_parallel", "pipeline_stages"),
)
_GPU_KEYS = ("name", "uuid", "driver", "cuda_driver", "power_limit_w", "max_sm_clock_mhz", "max_mem_clock_mhz")


def are_two_engines(a: Summary, b: Summary) -> bool:
    return len({_engine_name(a), _engine_name(b)} - {None}) == 2


def differences(a: Summary, b: Summary) -> list[Difference]:
    two_engines = are_two_engines(a, b)
    facts_a, facts_b = (_across_engines(one) if two_engines else _known_facts(one) for one in (a, b))
    both_are_runs = "trace" not in (run_kind(a["run"]), run_kind(b["run"]))
    implied = _implied_prefixes(facts_a, facts_b)
    found = []
    for key in facts_a | facts_b:
        value_a, value_b = facts_a.get(key), facts_b.get(key)
        if value_a == value_b:
            continue
        both_know = key in facts_a and key in facts_b
        # A bare trace knows little of its set-up, so what it lacks is no difference.
        absence_tells = both_are_runs and not key.startswith(implied) and key not in _DIGEST_KEYS
        if both_know or absence_tells:
            found.append(_difference(key, value_a, value_b))
    return found


def _difference(key: str, a: Any, b: Any) -> Difference:
    if key in _COMMAND_KEYS and a and b:
        return Difference(key=key, a=a, b=b, added=words_only_in(b, a), removed=words_only_in(a, b))
    return Difference(key=key, a=a, b=b)


def _implied_prefixes(facts_a: Mapping[str, Any], facts_b: Mapping[str, Any]) -> tuple[str, ...]:
    """Another engine or scenario brings dozens of keys of its own, which say no more than that it is another."""
    prefixes = []
    if facts_a.get("engine") != facts_b.get("engine"):
        prefixes += ["versions.", "loaded.options.", "limits."]
    if facts_a.get("scenario_names") != facts_b.get("scenario_names"):
        prefixes.append("scenarios.")
    return tuple(prefixes)


def _engine_name(summary: Summary) -> str | None:
    run = summary["run"]
    return run["engine"]["name"] if run and run["engine"] else None


def _across_engines(summary: Summary) -> dict[str, Any]:
    """Two engines share no flag, so their limits are set side by side in common words."""
    assert summary["run"]
    limits = limits_of(summary["run"]["engine"])
    common = {f"limits.{name}": value for name in _LIMITS if (value := getattr(limits, name)) is not None}
    common |= {
        "limits.prompt_graphs": _in_words(limits.prompt_graphs),
        "limits.decode_graphs": _in_words(limits.decode_graphs),
    }
    others = {key: value for key, value in _known_facts(summary).items() if not key.startswith(_ONE_ENGINES_KEYS)}
    return {"engine": _engine_name(summary)} | common | others


def _in_words(graphs: Graphs) -> str | None:
    if graphs.form in (None, "none") or not graphs.largest:
        return graphs.form
    return f"{graphs.form}, up to {graphs.largest:,} {'requests' if graphs.counts_requests else 'tokens'}"


def _known_facts(summary: Summary) -> dict[str, Any]:
    """By dotted key."""
    return {key: value for key, value in flattened(_facts(summary)) if value is not None}


def _facts(summary: Summary) -> dict[str, Any]:
    """Leaves out what differs between any two runs, such as dates, paths and the clocks of the moment."""
    run = summary["run"]
    tools = {"gpu": _gpus(summary), "versions": _versions(summary)}
    if not run:
        return tools
    facts = _speculation(run) | _profile(run) | tools
    if run["engine"]:
        facts["loaded"] = _loaded(run["engine"])
    if run_kind(run) == "load":
        facts["load"] = {**run["load"]["settings"], "slo": summary["slo"]}
        facts["server"] = _without(run["load"]["server"], ("url", "ready_s"))
    if run_kind(run) == "command":
        facts["command_line"] = run["command_line"]
    facts["machine"] = run["machine"]
    return facts


def _gpus(summary: Summary) -> dict[str, Any]:
    """As the manifest has them, or else as the traces do."""
    run = summary["run"]
    if run and run["gpus"]:
        facts = {key: _distinct(gpu.get(key) for gpu in run["gpus"]) for key in _GPU_KEYS}
        facts["count"] = len(run["gpus"])
        facts["power_source"] = _distinct(gpu["power_source"] for gpu in run["gpus"])
        return facts
    return _traced_gpus(summary)


def _traced_gpus(summary: Summary) -> dict[str, Any]:
    names = [gpu["name"] for gpu in used_gpus(summary["traces"])]
    if not names:
        return {}
    return {"name": _distinct(names), "count": len(names)}


def _versions(summary: Summary) -> dict[str, Any]:
    versions = {"nsys": _distinct(trace["nsys_version"] for trace in summary["traces"])}
    if run := summary["run"]:
        versions |= run["versions"]
        if run["engine"]:
            versions |= run["engine"]["versions"]
    return versions


def _profile(run: Manifest) -> dict[str, Any]:
    """Its scenarios go by name. A load run and a traced command have no profile, and so no scenario."""
    settings = _without(run["settings"], ("description",))
    scenarios = {scenario["name"]: scenario for scenario in settings.get("scenarios", [])}
    return settings | {"scenarios": scenarios, "scenario_names": list(scenarios)}


def _speculation(run: Manifest) -> dict[str, Any]:
    return {"speculation": _without(speculation_of(run), ("draft", "shared_tensors"))}


def _loaded(engine: EngineInfo) -> dict[str, Any]:
    model = _without(engine["model"], ("config", "tensors"))
    return {"device": engine["device"], "options": engine["options"], **model}


def _without(table: Mapping[str, Any] | None, keys: Collection[str]) -> dict[str, Any]:
    if not table:
        return {}
    return {key: value for key, value in table.items() if key not in keys}


def _distinct(values: Iterable[object]) -> object:
    """The one value that they share, or else a list of them."""
    found = list(dict.fromkeys(known(values)))
    if not found:
        return None
    if len(found) == 1:
        return found[0]
    return found

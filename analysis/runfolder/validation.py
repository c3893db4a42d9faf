"""Checks a run folder's contents against their declared types, so that damage is named where it lies."""

import functools
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, NotRequired, TypedDict, get_args, get_origin, get_type_hints, is_typeddict

import typing_extensions
from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from harness.analysis.base.errors import HarnessError
from harness.analysis.runfolder.cell import CellId
from harness.analysis.runfolder.files import REPEATS, REQUESTS, STEPS
from harness.analysis.runfolder.manifest import Manifest, run_kind
from harness.analysis.runfolder.records import PHASES, Generation, Key, Repeat, Request, Step

_REMEDY = "Restore the file from a copy of the run folder."
_LARGEST = 2**63 - 1  # of SQLite's and numpy's integers
_LARGEST_COUNT = 2**48  # of anything but a Unix time; sums of these stay within range
_LIMITS = {
    kind: [
        (field.name, _LARGEST if field.name.endswith("_ns") else _LARGEST_COUNT)
        for field in fields(kind)
        if field.type in (int, float, int | None, float | None)
    ]
    for kind in (Repeat, Request, Step)
}
# What a value must be, by pydantic's name for the fault.
_WANTED = {
    "string_type": "text",
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
    "list_type": "a list",
    "dict_type": "a table",
} | dict.fromkeys(("greater_than_equal", "less_than_equal"), "a finite number, 0 or more")


class _RecordedScenario(TypedDict):
    name: str
    output_tokens: int
    prompt_tokens: int | None
    prompt_words: int | None
    prompt: str | None
    prompt_file: str | None
    experiment: str | None


class _RecordedEngine(TypedDict):
    args: NotRequired[dict[str, Any]]


class _RecordedSettings(TypedDict):
    """What analysis needs of the settings. `Profile` is stricter, and would refuse another release's."""

    scenarios: list[_RecordedScenario]
    engine: NotRequired[str]
    repeats: NotRequired[int]
    sampling: NotRequired[dict[str, Any]]
    trace: NotRequired[dict[str, Any]]
    power: NotRequired[dict[str, Any]]
    hf: NotRequired[dict[str, Any]]
    vllm: NotRequired[_RecordedEngine]
    sglang: NotRequired[_RecordedEngine]
    ollama: NotRequired[dict[str, Any]]


class _WithSettings(TypedDict):
    settings: _RecordedSettings | None


def checked_manifest(manifest: Manifest, path: Path) -> Manifest:
    """The same manifest, with absent nullable keys set to None. Unknown keys are kept."""
    if fault := _mismatch(manifest, Manifest) or _mismatch(manifest, _WithSettings) or _conflict(manifest):
        raise HarnessError(f"{path} is damaged: {fault}.", _REMEDY)
    return manifest


def _mismatch(value: object, hint: Any) -> str | None:
    try:
        _adapter(hint).validate_python(value, strict=True)  # its copy is dropped, as it reorders keys
    except ValidationError as errors:
        error = errors.errors()[0]
        where = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in error["loc"]).lstrip(".")
        if error["type"] == "missing":
            return f"{where} is missing"
        wanted = _WANTED.get(error["type"]) or error["msg"].removeprefix("Input should be ")
        return f"{where} must be {wanted}, not {'null' if error['input'] is None else repr(error['input']):.60}"
    return None


@functools.cache
def _adapter(hint: Any) -> TypeAdapter[Any]:
    return TypeAdapter(_for_pydantic(hint))


def _for_pydantic(hint: Any) -> Any:
    """The type with its numbers bounded, and with the TypedDict that pydantic needs before Python 3.12."""
    if hint in (int, float):
        return Annotated[hint, Field(ge=0, le=_LARGEST)]
    if type(None) in get_args(hint):
        return _for_pydantic(get_args(hint)[0]) | None
    if get_origin(hint) is list:
        return list[_for_pydantic(get_args(hint)[0])]  # type: ignore[misc]
    if not is_typeddict(hint):
        return hint
    hints, required = get_type_hints(hint), hint.__required_keys__
    nullable = [key for key, one in hints.items() if key in required and type(None) in get_args(one)]

    def fill(value: object) -> object:
        if isinstance(value, dict):
            value.update({key: None for key in nullable if key not in value})
        return value

    keys = {
        key: _for_pydantic(one) if key in required else NotRequired[_for_pydantic(one)] for key, one in hints.items()
    }
    return Annotated[typing_extensions.TypedDict(hint.__name__, keys), BeforeValidator(fill)]  # type: ignore[operator]


def _conflict(manifest: Manifest) -> str | None:
    for name in (manifest["name"], *manifest["traces"]):
        if not Path(name).name.strip(".") or "\0" in name:
            return f"{name!r} cannot be the name of a file"
    if len(set(map(CellId.of, manifest["cells"]))) < len(manifest["cells"]):
        return "cells lists the same scenario and batch size twice"
    if run_kind(manifest) == "load" and "load" not in manifest:
        return "load is missing"
    return None


def check_measurements(generations: Mapping[Key, Generation], folder: Path) -> None:
    """Refuse values that parse, but that no run can have measured."""
    for key, generation in generations.items():
        files: dict[str, tuple[Repeat | Request | Step, ...]] = {
            REPEATS: (generation.repeat,),
            REQUESTS: generation.requests,
            STEPS: generation.steps,
        }
        for name, records in files.items():
            if fault := next(filter(None, map(_fault, records)), None):
                where = f"{key.cell.label}, {key.run_pass} repeat {key.repeat}"
                raise HarnessError(f"{folder / name} is damaged: in {where}, {fault}.", _REMEDY)


def _fault(record: Repeat | Request | Step) -> str | None:
    for name, largest in _LIMITS[type(record)]:
        value = getattr(record, name)
        if value is not None and not 0 <= value <= largest:  # NaN fails this too
            return f"{name} is {value}"
    if isinstance(record, Step) and record.phase not in PHASES:
        return f"the phase is {record.phase!r}, not one of {', '.join(PHASES)}"
    if isinstance(record, Step) and record.count < 1:
        return "a step's count is 0"
    if not isinstance(record, Request) and record.end_ns < record.start_ns:
        return "end_ns is before start_ns"
    return None

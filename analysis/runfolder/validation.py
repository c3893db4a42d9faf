"""Checks a run folder's contents against their declared types, so that damage is named where it lies."""

import functools
import types
import typing
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict, cast

from harness.analysis.base.errors import HarnessError
from harness.analysis.runfolder.manifest import Manifest
from harness.analysis.runfolder.records import PHASES, Generation, Key, Repeat, Request, Step

_REMEDY = "Restore the file from a copy of the run folder."
_LARGEST = 2**63 - 1  # of SQLite's and numpy's integers
_LARGEST_COUNT = 2**48  # of anything but a Unix time; sums of these stay within range
_KINDS = {str: "text", int: "a whole number", float: "a number", bool: "true or false", list: "a list", dict: "a table"}


class _Scenario(TypedDict):
    name: str
    output_tokens: int
    prompt_tokens: int | None
    prompt_words: int | None
    prompt: str | None
    prompt_file: str | None
    experiment: str | None


class _Settings(TypedDict):
    """The part of the resolved profile that analysis reads."""

    scenarios: list[_Scenario]
    engine: NotRequired[str]
    sampling: NotRequired[dict[str, Any]]
    trace: NotRequired[dict[str, Any]]
    power: NotRequired[dict[str, Any]]
    hf: NotRequired[dict[str, Any]]
    vllm: NotRequired[dict[str, Any]]
    ollama: NotRequired[dict[str, Any]]


class _Mismatch(Exception):
    pass


def checked_manifest(manifest: Manifest, path: Path) -> Manifest:
    """The same manifest with absent nullable keys set to None. Unknown keys are kept."""
    try:
        checked = cast(Manifest, _checked(manifest, Manifest, ""))
        checked["settings"] = _checked(checked["settings"], _Settings | None, "settings")
        for name in (checked["name"], *checked["traces"]):
            if not Path(name).name.strip(".") or "\0" in name:
                raise _Mismatch(f"{name!r} cannot be the name of a file")
        if len({(cell["scenario"], cell["batch_size"]) for cell in checked["cells"]}) < len(checked["cells"]):
            raise _Mismatch("cells lists the same scenario and batch size twice")
    except _Mismatch as mismatch:
        raise HarnessError(f"{path} is damaged: {mismatch}.", _REMEDY) from None
    return checked


def check_measurements(generations: Mapping[Key, Generation], folder: Path) -> None:
    """Refuse values that parse, but that no run can have measured."""
    for key, generation in generations.items():
        files: dict[str, tuple[Repeat | Request | Step, ...]] = {
            "repeats.csv": (generation.repeat,),
            "requests.csv": generation.requests,
            "steps.csv": generation.steps,
        }
        for name, records in files.items():
            if fault := next(filter(None, map(_fault, records)), None):
                where = f"{key.scenario} bs={key.batch_size}, {key.run_pass} repeat {key.repeat}"
                raise HarnessError(f"{folder / name} is damaged: in {where}, {fault}.", _REMEDY)


def _fault(record: Repeat | Request | Step) -> str | None:
    for name, largest in _limits(record.__class__.__name__):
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


@functools.cache
def _limits(record: str) -> list[tuple[str, int]]:
    kind = {"Repeat": Repeat, "Request": Request, "Step": Step}[record]
    numeric = [field.name for field in fields(kind) if field.type in (int, float, int | None, float | None)]
    return [(name, _LARGEST if name.endswith("_ns") else _LARGEST_COUNT) for name in numeric]


def _checked(value: Any, hint: Any, where: str) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any:
        return value
    if origin in (typing.Union, types.UnionType):
        return None if value is None else _checked(value, arguments[0], where)
    if origin is Literal:
        _expect(value in arguments, f"one of {', '.join(arguments)}", value, where)
        return value
    kind = dict if typing.is_typeddict(hint) else origin or hint
    _expect(type(value) is kind or (kind, type(value)) == (float, int), _KINDS[kind], value, where)
    if typing.is_typeddict(hint):
        return _checked_keys(value, hint, where)
    if kind is list:
        return [_checked(item, arguments[0], f"{where}[{number}]") for number, item in enumerate(value)]
    if kind is dict:
        return {key: _checked(item, arguments[1], f"{where}.{key}") for key, item in value.items()}
    if kind in (int, float):
        _expect(0 <= value <= _LARGEST, "a finite number, 0 or more", value, where)
    return value


def _checked_keys(value: dict[str, Any], hint: Any, where: str) -> dict[str, Any]:
    result = dict(value)
    for key, key_hint in typing.get_type_hints(hint).items():
        place = f"{where}.{key}".lstrip(".")
        if key in value:
            result[key] = _checked(value[key], key_hint, place)
        elif key in hint.__required_keys__:
            if type(None) not in typing.get_args(key_hint):
                raise _Mismatch(f"{place} is missing")
            result[key] = None
    return result


def _expect(holds: bool, wanted: str, value: object, where: str) -> None:
    if not holds:
        found = _KINDS[type(value)] if isinstance(value, list | dict) else "null" if value is None else repr(value)[:60]
        raise _Mismatch(f"{where} must be {wanted}, not {found}")

"""Settings as a run's manifest keeps them, and back."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, TypeVar

from harness.analysis.runfolder.load import RecordedLoadSettings
from harness.analysis.traffic.arrivals import EVEN
from harness.analysis.traffic.lengths import Lengths, Seconds
from harness.analysis.traffic.settings import TrafficSettings

_Settings = TypeVar("_Settings", bound=TrafficSettings)


def _lengths(pairs: list[list[int]]) -> tuple[Lengths, ...]:
    return tuple(map(Lengths._make, pairs))


# The fields whose type JSON does not keep.
_FROM_JSON: dict[str, Callable[[Any], object]] = {
    "rates": tuple,
    "concurrencies": tuple,
    "prompt_tokens": _lengths,
    "output_tokens": _lengths,
    "turns": Lengths._make,
    "think_s": Seconds._make,
    "prompt_file": Path,
    "prompt_fields": tuple,
    "replay": Path,
}


def as_recorded(settings: TrafficSettings) -> dict[str, Any]:
    """Those of its fields that a manifest has."""
    values = asdict(settings) | {"burstiness": min(settings.burstiness, EVEN)}  # JSON has no infinity
    return {name: _as_json(values[name]) for name in RecordedLoadSettings.__annotations__ if name in values}


def from_recorded(kind: type[_Settings], recorded: Mapping[str, Any]) -> _Settings:
    values = {one.name: recorded[one.name] for one in fields(kind) if one.name in recorded}
    for name, read in _FROM_JSON.items():
        if values.get(name) is not None:
            values[name] = read(values[name])
    return kind(**values)


def _as_json(value: object) -> object:
    if isinstance(value, tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, Path):
        return str(value.absolute())
    return value

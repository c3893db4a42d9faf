"""A prediction's requests, steps and power: as the tables that analysis reads, and as the files of its folder."""

import functools
import json
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd

from harness.analysis.base.errors import HarnessError
from harness.analysis.base.files import replacing, write_atomically
from harness.analysis.powerlog.model import Floats, GpuLog, PowerLog
from harness.analysis.runfolder.columns import columns_of
from harness.analysis.runfolder.files import PREDICTION, SIMULATION
from harness.analysis.runfolder.load import LoadEntry, LoadRequest
from harness.analysis.runfolder.load_requests import as_columns
from harness.analysis.runfolder.steplog import ChangeRow, RequestRow, StepRow
from harness.analysis.runfolder.steplog_reader import (
    LoggedRequests,
    LoggedSteps,
    SpanDrafting,
    Spans,
    StepDrafting,
    StepLog,
)
from harness.analysis.schema.prediction import Prediction, PredictionRecord

NamedColumns = Mapping[str, Any]
_Arrays = TypeVar("_Arrays", LoggedSteps, LoggedRequests, Spans)

_SIMULATED = ("load", "request", "planned_ns", "first_ns", "last_ns", "prompt_tokens", "output_tokens", "cached_tokens")
UNKNOWN = -1  # in one of the columns below, which an older prediction lacks
_OF_SHARING = ("conversation", "turn", "turns", "reusable_tokens", "reuses")
_ROUTED_TO = "routed_to"  # the replica, where there are several and no steps tell it
_SAME_AS = {
    "sent_ns": "planned_ns",
    "end_ns": "last_ns",
    "asked_prompt_tokens": "prompt_tokens",
    "asked_output_tokens": "output_tokens",
}
_REMEDY = "Run `harness predict` again."


class SimulatedRun(NamedTuple):
    loads: list[LoadEntry]
    requests: pd.DataFrame
    step_log: StepLog | None
    power: PowerLog | None


class SavedPrediction(NamedTuple):
    record: PredictionRecord
    whole: SimulatedRun
    stretches: SimulatedRun | None


def request_table(simulated: NamedColumns) -> pd.DataFrame:
    """From the columns that a simulation has. The others are as in a row that lacks them."""
    known = {**simulated, **{name: simulated[same] for name, same in _SAME_AS.items()}}
    known["id"] = list(map("{}-{}".format, simulated["load"].tolist(), simulated["request"].tolist()))
    for name in simulated.keys() & _OF_SHARING:
        known[name] = pd.arrays.IntegerArray(simulated[name], simulated[name] == UNKNOWN)
    first_row = np.zeros(len(known["id"]), np.intp)
    columns = {
        name: pd.Series(known[name], dtype=column.dtype) if name in known else column.array.take(first_row)
        for name, column in _blank_row().items()
    }
    if _ROUTED_TO in simulated:
        columns[_ROUTED_TO] = pd.Series(simulated[_ROUTED_TO])
    return pd.DataFrame(columns, copy=False)


@functools.cache
def _blank_row() -> pd.DataFrame:
    blank: dict[str, Any] = {
        column.name: None if column.nullable else 0 for column in columns_of(LoadRequest) if column.is_required
    }
    return as_columns([LoadRequest(**blank)._replace(stage="timed")])


def step_log_of(steps: NamedColumns, requests: NamedColumns, spans: NamedColumns) -> StepLog:
    """Those of a server that speculates also have the columns of their `drafting`."""
    logged_steps, logged_spans = _arrays(LoggedSteps, StepRow, steps), _arrays(Spans, ChangeRow, spans)
    if "decode_positions" in steps:
        of_steps = StepDrafting(**{one.name: steps[one.name] for one in fields(StepDrafting)})
        of_spans = SpanDrafting(**{one.name: spans[one.name] for one in fields(SpanDrafting)})
        logged_steps, logged_spans = replace(logged_steps, drafting=of_steps), replace(logged_spans, drafting=of_spans)
    return StepLog(logged_steps, _arrays(LoggedRequests, RequestRow, requests), logged_spans)


def _arrays(kind: type[_Arrays], row: type, known: NamedColumns) -> _Arrays:
    """A column that a simulation has nothing for gets its default in the file's row."""
    length, defaults = len(next(iter(known.values()))), {column.name: column.default for column in columns_of(row)}
    names = [one.name for one in fields(kind) if one.default is not None or one.name in known]
    columns: NamedColumns = {name: known[name] if name in known else np.full(length, defaults[name]) for name in names}
    return kind(**columns)


def power_log_of(time_s: Floats, gpus_w: Iterable[Floats]) -> PowerLog:
    gpus = [GpuLog(str(gpu), None, "buffered", time_s, power_w) for gpu, power_w in enumerate(gpus_w)]
    return PowerLog(Path(), gpus, "unix")


def write_prediction(folder: Path, saved: SavedPrediction) -> None:
    arrays = dict(_as_arrays("whole", saved.whole))
    if saved.stretches:
        arrays |= _as_arrays("stretches", saved.stretches)
    with replacing(folder / SIMULATION) as partial, partial.open("wb") as file:
        np.savez_compressed(file, **arrays)
    described = {**saved.record, "stretches": saved.stretches.loads if saved.stretches else None}
    write_atomically(folder / PREDICTION, json.dumps(described) + "\n")


def _as_arrays(part: str, run: SimulatedRun) -> Iterator[tuple[str, Any]]:
    for name in run.requests.columns.intersection([*_SIMULATED, *_OF_SHARING, _ROUTED_TO]):
        yield f"{part}.sent.{name}", run.requests[name].to_numpy(np.int64, na_value=UNKNOWN)
    for table, columns in vars(run.step_log).items() if run.step_log else ():
        named = dict(vars(columns))
        if drafting := named.pop("drafting", None):
            named |= vars(drafting)
        yield from ((f"{part}.{table}.{name}", column) for name, column in named.items() if column is not None)
    if run.power:
        yield f"{part}.power.time_s", run.power.gpus[0].time_s
        yield f"{part}.power.gpus_w", np.array([gpu.power_w for gpu in run.power.gpus])


def read_prediction(folder: Path, loads: list[LoadEntry]) -> SavedPrediction:
    """`loads` are the manifest's."""
    try:
        record = json.loads((folder / PREDICTION).read_bytes())
        of_stretches = record.pop("stretches")
        lacking = {load["name"] for load in loads} - record["margins"].keys()
        lacking |= PredictionRecord.__required_keys__ - record.keys()
        lacking |= Prediction.__required_keys__ - record["prediction"].keys()
        if lacking:
            raise KeyError(min(lacking))
        with np.load(folder / SIMULATION) as arrays:
            stretches = _from_arrays("stretches", arrays, of_stretches) if of_stretches else None
            return SavedPrediction(record, _from_arrays("whole", arrays, loads), stretches)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, EOFError, zipfile.BadZipFile) as error:
        raise HarnessError(f"Cannot read {PREDICTION} or {SIMULATION} in {folder}: {error}.", _REMEDY) from error


def _from_arrays(part: str, arrays: NamedColumns, loads: list[LoadEntry]) -> SimulatedRun:
    def table(name: str) -> NamedColumns:
        prefix = f"{part}.{name}."
        return {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}

    steps, power = table("steps"), table("power")
    step_log = step_log_of(steps, table("requests"), table("spans")) if steps else None
    return SimulatedRun(loads, request_table(table("sent")), step_log, power_log_of(**power) if power else None)

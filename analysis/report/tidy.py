"""The flat tables of `results.db` and of the Python API. Their columns follow from the types of their rows."""

import dataclasses
import json
import types
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from harness.analysis.base.errors import Notice
from harness.analysis.base.nested import flattened
from harness.analysis.evidence.reading import Evidence
from harness.analysis.pipeline import AnalysisResult
from harness.analysis.runfolder.cell import CellId
from harness.analysis.runfolder.load import LoadRequest
from harness.analysis.runfolder.manifest import run_kind
from harness.analysis.runfolder.records import Generation, Key, Repeat, Request, Step
from harness.analysis.schema.energy import Cost, Energy
from harness.analysis.schema.operators import OperatorRow
from harness.analysis.schema.pairing import Pairing
from harness.analysis.schema.replicas import ReplicaLoad
from harness.analysis.schema.serving import Load, RequestResult, TurnRow
from harness.analysis.schema.summary import Cell, CellPhase, PhaseRow, Summary
from harness.analysis.schema.trace import ClassRow, Group, IdleRow, KernelRow, RangeRow, RankRow
from harness.analysis.schema.watch import Period

if TYPE_CHECKING:
    import pandas as pd

    from harness.analysis.serving.results import ServingAnalysis

_ROWS_AT_ONCE = 20_000

Value = str | int | float | bool | None
_Row = Mapping[str, Any]
_Keys = tuple[str, ...]


class _TraceStep(TypedDict):
    trace: int
    start_ns: int
    end_ns: int
    prefill_tokens: int | None
    decode_tokens: int | None
    decode_positions: int | None
    kernels: int
    kernel_ns: int
    busy_ns: int


class _Sample(TypedDict):
    gpu: str
    time_s: float | None
    power_w: float | None
    counter_j: float | None
    gpu_clock_mhz: float | None
    mem_clock_mhz: float | None
    memory_used_bytes: float | None


class TidyTable:
    """Flattens rows that have the keys of all of `kinds`: `ttft_ms.mean` becomes `ttft_ms_mean`. Lists are left out."""

    def __init__(self, source: Callable[[Summary, Evidence], Iterable[_Row]], *kinds: type | dict[str, type]) -> None:
        leaves = {keys: leaf for kind in kinds for keys, leaf in _leaves(kind, ())}
        place = dict.fromkeys(Group.__annotations__, -1) | dict.fromkeys(Energy.__annotations__, 1)
        place |= dict.fromkeys(Cost.__annotations__, 2)
        self._source = source
        self._keys = sorted(leaves, key=lambda keys: place.get(keys[0], 0))  # names first, joules and prices last
        self.columns = {"_".join(keys): leaves[keys] for keys in self._keys}

    def values(self, row: _Row) -> list[Value]:
        return [row.get(keys[0]) if len(keys) == 1 else _nested(row, keys) for keys in self._keys]

    def rows(self, result: AnalysisResult) -> Iterator[list[Value]]:
        return map(self.values, self._source(result.summary, result.evidence))


class RequestTable(TidyTable):
    """A load run's timed requests, with their results. There may be millions, so they are never all held as rows."""

    def __init__(self) -> None:
        recorded = {name: hint for name, hint in typing.get_type_hints(LoadRequest).items() if name != "stage"}
        super().__init__(lambda *_: (), {"name": str, "predicted": bool}, recorded, RequestResult)

    def frame(self, serving: "ServingAnalysis | None", rows: slice = slice(None)) -> "pd.DataFrame | None":
        if serving is None:
            return None
        names = {load.requests.entry["load"]: load.row["name"] for load in serving.loads}
        whole = serving.requests.iloc[rows].join(serving.request_results.iloc[rows])
        whole = whole[(whole["stage"] == "timed") & whole["load"].isin(names)]
        predicted = any(load.row["predicted"] for load in serving.loads)
        return whole.assign(name=whole["load"].map(names), predicted=predicted)[list(self.columns)].reset_index(
            drop=True
        )

    def rows(self, result: AnalysisResult) -> Iterator[list[Value]]:
        for first in range(0, len(result.serving.requests) if result.serving else 0, _ROWS_AT_ONCE):
            if (frame := self.frame(result.serving, slice(first, first + _ROWS_AT_ONCE))) is not None:
                yield from frame.astype(object).where(frame.notna(), None).to_numpy().tolist()


def _leaves(kind: Any, keys: _Keys) -> Iterator[tuple[_Keys, type]]:
    if typing.get_origin(kind) in (typing.Union, types.UnionType):
        kind = typing.get_args(kind)[0]
    if kind is Pairing:  # only a comparison can use it
        return
    if isinstance(kind, dict) or typing.is_typeddict(kind) or dataclasses.is_dataclass(kind):
        for name, hint in (kind if isinstance(kind, dict) else typing.get_type_hints(kind)).items():
            yield from _leaves(hint, (*keys, name))
    elif typing.get_origin(kind) is Literal:
        yield keys, str
    elif kind in (str, int, float, bool):
        yield keys, kind


def _nested(row: Any, keys: _Keys) -> Any:
    for key in keys:
        row = row.get(key) if row else None
    return row


def _within(parents: Iterable[_Row], key: str, shared: type) -> Iterator[_Row]:
    for parent in parents:
        names = {name: parent[name] for name in shared.__annotations__}
        yield from ({**names, **row} for row in parent[key])


def _within_cell_phases(summary: Summary, key: str) -> Iterator[_Row]:
    for phase in _within(summary["cells"], "phases", CellId):
        names = {name: phase[name] for name in (*CellId.__annotations__, "phase")}
        yield from ({**names, **row} for row in phase[key] or [])


def _turns(summary: Summary, _: Evidence) -> Iterator[_Row]:
    for load in summary["loads"]:
        if conversations := load["conversations"]:
            yield from ({"name": load["name"], **row} for row in conversations["turns"])


def _replicas(summary: Summary, _: Evidence) -> Iterator[_Row]:
    return ({"name": load["name"], **row} for load in summary["loads"] for row in load["replicas"] or ())


def _trace_steps(_: Summary, evidence: Evidence) -> Iterator[_Row]:
    if not (attribution := evidence.attribution):
        return
    groups = [{name: dict(row)[name] for name in Group.__annotations__} for row in attribution.phases]
    names = [name for name in _TraceStep.__annotations__ if name != "decode_positions"]
    for number, *values in zip(*(getattr(attribution.steps, name) for name in ("row", *names)), strict=True):
        row: dict[str, Any] = groups[number] | dict(zip(names, map(int, values), strict=True))
        row |= {name: None for name in ("prefill_tokens", "decode_tokens") if row[name] < 0}
        row["decode_positions"] = row["decode_tokens"]
        if attribution.phases[number]["drafted_tokens"] != 0:  # what one traced step produced is unknown
            row["decode_tokens"] = None
        yield row


def _measured(evidence: Evidence, counter: str, records: Callable[[Generation], Sequence[Any]]) -> Iterator[_Row]:
    for key, generation in evidence.generations.items():
        for number, record in enumerate(records(generation)):
            yield {**vars(key), counter: number, **{name: getattr(record, name) for name in record.__annotations__}}


def _samples(_: Summary, evidence: Evidence) -> Iterator[_Row]:
    for gpu in evidence.log.gpus if evidence.log else []:
        columns = {name: getattr(gpu, name) for name in _Sample.__annotations__ if name != "gpu"}
        columns = {name: column.tolist() for name, column in columns.items() if column is not None}
        for values in zip(*columns.values(), strict=True):
            yield {"gpu": gpu.gpu, **dict(zip(columns, values, strict=True))}


def _facts(summary: Summary, _: Evidence) -> Iterator[_Row]:
    whole = dict(summary)
    of_loads: tuple[str, ...] = (
        ("slo", "capacity", "capacities", "cost_model") if run_kind(summary["run"]) == "load" else ()
    )
    if summary["watch"]:
        of_loads += ("watch", "headroom")
    if "prediction" in summary:
        of_loads += ("prediction", "sizing")
    for key, value in flattened(
        {key: whole[key] for key in ("schema", "label", "total", "findings", *of_loads, "traces", "power", "run")}
    ):
        yield {"key": key, "value": value if value is None or isinstance(value, str) else json.dumps(value)}


TABLES = {
    "phases": TidyTable(lambda s, _: s["phases"], PhaseRow),
    "kernels": TidyTable(lambda s, _: _within(s["phases"], "top_kernels", Group), Group, KernelRow),
    "kernel_classes": TidyTable(lambda s, _: _within(s["phases"], "classes", Group), Group, ClassRow),
    "operators": TidyTable(lambda s, _: _within(s["phases"], "operators", Group), Group, OperatorRow),
    "idle_causes": TidyTable(lambda s, _: _within(s["phases"], "idle_causes", Group), Group, IdleRow),
    "steps": TidyTable(_trace_steps, Group, _TraceStep),
    "ranges": TidyTable(lambda s, _: s["ranges"], RangeRow),
    "ranks": TidyTable(lambda s, _: s["ranks"], RankRow),
    "cells": TidyTable(lambda s, _: s["cells"], Cell),
    "cell_phases": TidyTable(lambda s, _: _within(s["cells"], "phases", CellId), CellId, CellPhase),
    "cell_operators": TidyTable(lambda s, _: _within_cell_phases(s, "operators"), CellId, {"phase": str}, OperatorRow),
    "cell_idle_causes": TidyTable(lambda s, _: _within_cell_phases(s, "idle_causes"), CellId, {"phase": str}, IdleRow),
    "cell_steps": TidyTable(lambda _, e: _measured(e, "step", lambda g: g.steps), Key, {"step": int}, Step),
    "requests": TidyTable(lambda _, e: _measured(e, "request", lambda g: g.requests), Key, {"request": int}, Request),
    "repeats": TidyTable(lambda _, e: _measured(e, "", lambda g: [g.repeat]), Key, Repeat),
    "loads": TidyTable(lambda s, _: s["loads"], Load),
    "turns": TidyTable(_turns, {"name": str}, TurnRow),
    "replicas": TidyTable(_replicas, {"name": str}, ReplicaLoad),
    "periods": TidyTable(lambda s, _: s["periods"], Period),
    "load_requests": RequestTable(),
    "power": TidyTable(_samples, _Sample),
    "warnings": TidyTable(lambda s, _: s["warnings"], Notice),
    "info": TidyTable(_facts, {"key": str, "value": str}),
}

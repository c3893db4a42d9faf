"""Reads what our hook recorded inside a server, as columns. `steplog` says what each column means.

A new column is a field with a default in its row there. The records here name the columns that analysis uses.
"""

import csv
import functools
import warnings
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from harness.analysis.base.errors import HarnessError
from harness.analysis.runfolder.columns import RecordColumn, columns_of, find_columns
from harness.analysis.runfolder.files import earlier_parts, logged_replicas, replica_files
from harness.analysis.runfolder.steplog import ID_BYTES, UNKNOWN, ChangeRow, RequestRow, StepRow

UnixNs = NDArray[np.int64]
Counts = NDArray[np.int32]
RowPicker = slice | NDArray[np.integer] | NDArray[np.bool_]
_OFTEN_UNUSED = ("held_by", "discarded_tokens", "transferred_tokens", "transfer_start_ns", "transfer_end_ns")
_REMEDY = "Restore the file from a copy of the run folder."

_Columns = TypeVar("_Columns")
_Arrays = TypeVar("_Arrays", "LoggedSteps", "LoggedRequests", "StepDrafting")


@dataclass(frozen=True)
class StepDrafting:
    """What speculation did in each step. Only `decode_positions` is exact in a step that is not `recorded`."""

    decode_positions: Counts  # one for each request that decodes, and their drafts
    drafts: Counts  # these three as the engine counts them: without the last step of a request that had ended
    drafted_tokens: Counts
    accepted_tokens: Counts
    draft_start_ns: UnixNs  # from here to its end it drafted for the next step; 0 if unknown
    recorded: NDArray[np.bool_]


@dataclass(frozen=True)
class LoggedSteps:
    """Every step, in order: those of warm-ups and traced windows too. On the device they do not overlap."""

    host_start_ns: UnixNs
    host_end_ns: UnixNs
    start_ns: UnixNs
    end_ns: UnixNs
    prefill_tokens: Counts
    decode_tokens: Counts  # that it produced
    requests: Counts
    context_tokens: Counts
    held_by: Counts
    drafting: StepDrafting | None = None  # None unless the server speculates
    discarded_tokens: Counts | None = None  # they are in no request's span

    @property
    def decode_positions(self) -> Counts:
        """Those that it computed, which its time and joules follow."""
        if self.drafting:
            return self.drafting.decode_positions
        return self.decode_tokens if self.discarded_tokens is None else self.decode_tokens + self.discarded_tokens

    @property
    def positions(self) -> Counts:
        return self.prefill_tokens + self.decode_positions


@dataclass(frozen=True)
class LoggedRequests:
    request_id: NDArray[np.bytes_]
    received_ns: UnixNs
    queued_ns: UnixNs
    prompt_tokens: Counts
    cached_tokens: Counts
    transferred_tokens: Counts
    transfer_start_ns: UnixNs
    transfer_end_ns: UnixNs


@dataclass(frozen=True)
class SpanDrafting:
    drafted_tokens: Counts  # in each of its steps
    produced_tokens: Counts  # by all of its decode steps together


@dataclass(frozen=True)
class Spans:
    """Runs of steps that each gave one request the same tokens, ordered by request and then by step."""

    request: Counts  # an index into the requests
    first_step: Counts  # an index into the steps
    end_step: Counts  # one past the last
    prefill_tokens: Counts  # in each of its steps; a span has prefill tokens or decode tokens, never both
    decode_tokens: Counts  # 1 or 0, whatever it drafts
    context_tokens: Counts  # before its first step
    preempted: NDArray[np.bool_]  # the request was preempted after it, and waits until its next span
    drafting: SpanDrafting | None = None  # None unless the server speculates

    @property
    def decode_positions(self) -> Counts:
        """In each of its steps."""
        return self.decode_tokens + self.drafting.drafted_tokens if self.drafting else self.decode_tokens

    def growth(self, at: RowPicker = slice(None)) -> NDArray[np.number]:
        """How much longer these spans' sequences get in each step: on average, where drafts are accepted."""
        if not self.drafting:
            return self.prefill_tokens[at] + self.decode_tokens[at]
        return self.prefill_tokens[at] + self.drafting.produced_tokens[at] / (self.end_step[at] - self.first_step[at])


@dataclass(frozen=True)
class StepLog:
    steps: LoggedSteps
    requests: LoggedRequests
    spans: Spans


def read_step_logs(folder: Path) -> dict[int, StepLog]:
    """Of each replica that ran a step, by its number."""
    return {replica: log for replica in logged_replicas(folder) if (log := read_step_log(folder, replica))}


def read_step_log(folder: Path, replica: int = 0) -> StepLog | None:
    """None where the hook recorded no step. The servers of a resumed run follow one another."""
    servers = (*earlier_parts(folder, replica), replica_files(replica))
    parts = (_read_part(*(folder / name for name in names)) for names in servers)
    found = list(filter(None, parts))
    return functools.reduce(followed_by, found) if found else None


def followed_by(first: StepLog, second: StepLog) -> StepLog:
    if first.steps.drafting or second.steps.drafting:
        first, second = _with_drafting(first), _with_drafting(second)
    steps, spans = len(first.steps.end_ns), second.spans
    request = spans.request + len(first.requests.request_id)
    spans = replace(spans, request=request, first_step=spans.first_step + steps, end_step=spans.end_step + steps)
    return StepLog(
        _joined(first.steps, second.steps), _joined(first.requests, second.requests), _joined(first.spans, spans)
    )


def _with_drafting(log: StepLog) -> StepLog:
    """A server that drafted nothing, in the columns of one that did."""
    steps, spans = log.steps, log.spans
    if steps.drafting:
        return log
    none, recorded = np.zeros_like(steps.requests), np.ones(len(steps.requests), bool)
    of_steps = StepDrafting(steps.decode_tokens, none, none, none, np.zeros_like(steps.end_ns), recorded)
    of_spans = SpanDrafting(np.zeros_like(spans.request), spans.decode_tokens * (spans.end_step - spans.first_step))
    return StepLog(replace(steps, drafting=of_steps), log.requests, replace(spans, drafting=of_spans))


def _joined(first: Any, second: Any) -> Any:
    if isinstance(first, np.ndarray):
        return np.append(first, second)
    if first is None:
        return None
    return type(first)(*(_joined(getattr(first, one.name), getattr(second, one.name)) for one in fields(first)))


def rows_of(columns: _Columns, at: RowPicker) -> _Columns:
    """The same record, with only these rows in each of its columns."""
    kept = {}
    for name, column in vars(columns).items():
        if column is not None:
            kept[name] = column[at] if isinstance(column, np.ndarray) else rows_of(column, at)
    return type(columns)(**kept)


def _read_part(steps_file: Path, requests_file: Path, batches_file: Path) -> StepLog | None:
    if not (steps_file.stat().st_size if steps_file.is_file() else batches_file.is_file()):
        return None
    steps = read_columns(steps_file, StepRow)
    if not len(steps["end_ns"]):
        return None
    if not (
        log := step_log_from(steps, read_columns(requests_file, RequestRow), read_columns(batches_file, ChangeRow))
    ):
        raise HarnessError(f"{batches_file} or {requests_file.name} has lost its rows.", _REMEDY)
    return log


def step_log_from(steps: dict[str, Any], of_requests: dict[str, Any], changes: dict[str, Any]) -> StepLog | None:
    """From the three files' columns, of which it uses up the last. None if they describe no step."""
    requests = _picked(LoggedRequests, of_requests)
    if not (whole := _whole_steps(steps, changes, len(requests.request_id))):
        return None
    steps = {name: column[:whole] for name, column in steps.items()}
    logged = _picked(LoggedSteps, steps)
    has_drafts = changes["drafted_tokens"].any() or (changes["decode_tokens"] > 1).any()
    speculates = bool(has_drafts or (steps["decode_positions"] != UNKNOWN).any())
    if speculates:
        logged = replace(logged, drafting=_step_drafting(steps))
    return StepLog(logged, requests, _spans(changes, whole, len(requests.request_id), speculates=speculates))


def _step_drafting(steps: dict[str, Any]) -> StepDrafting:
    """A step that is not `recorded` has its positions as its decode tokens, until `serving` estimates those."""
    recorded = steps["decode_positions"] != UNKNOWN
    positions = np.where(recorded, steps["decode_positions"], steps["decode_tokens"])
    return _picked(StepDrafting, steps | {"decode_positions": positions, "recorded": recorded})


def _picked(kind: type[_Arrays], columns: dict[str, Any]) -> _Arrays:
    """Those of a file's columns that analysis uses."""
    return kind(
        **{field.name: _compact(field.name, columns[field.name]) for field in fields(kind) if field.name in columns}
    )


def _compact(name: str, column: Any) -> Any:
    """Ids get no wider than they are, and a column of a feature that is not in use takes no memory."""
    if column.dtype.kind == "S":
        return column.astype(f"S{np.char.str_len(column).max(initial=1)}")
    is_unused = name in _OFTEN_UNUSED and len(column) and column.min() == column.max()
    return np.broadcast_to(column[0], column.shape) if is_unused else column


def _whole_steps(steps: dict[str, Any], changes: dict[str, Any], requests: int) -> int:
    """How many steps all three files describe. After the last change, every step must serve the same requests."""
    count, last = len(steps["end_ns"]), int(changes["step"].max(initial=0))
    unchanged = all(len(np.unique(steps[name][last:])) <= 1 for name in ("requests", "prefill_tokens"))
    return int(changes["step"][changes["request"] >= requests].min(initial=count if unchanged else last))


def _spans(changes: dict[str, Any], steps: int, requests: int, *, speculates: bool) -> Spans:
    """A killed server's last changes can be of steps whose times were never written."""
    known = np.flatnonzero((changes["step"] <= steps) & (changes["request"] < requests))
    order = known[np.argsort(changes["request"][known], kind="stable")]
    request, step, prefill, decode, context, preempted = (
        changes.pop(name)[order]
        for name in ("request", "step", "prefill_tokens", "decode_tokens", "context_tokens", "preempted")
    )
    follows = request[1:] == request[:-1]
    end_step, then_preempted = np.full_like(step, steps), np.zeros(len(step), bool)
    end_step[:-1][follows] = step[1:][follows]
    then_preempted[:-1] = follows & (preempted[1:] > 0)
    then_preempted[:-1] |= follows & (prefill + decode == 0)[1:] & then_preempted[1:]  # it had sat out some steps
    keep = (prefill + decode > 0) & (end_step > step)
    drafting = None
    if speculates:
        drafted = changes["drafted_tokens"][order] + np.maximum(decode - 1, 0)  # older files count them as one
        decode = np.minimum(decode, 1)
        produced = _produced(changes["decoded_tokens"][order], follows, decode * (end_step - step))
        drafting = SpanDrafting(drafted, produced)
    return rows_of(Spans(request, step, end_step, prefill, decode, context, then_preempted, drafting), keep)


def _produced(decoded: Counts, follows: NDArray[np.bool_], decode_steps: Counts) -> Counts:
    """From each change to its request's next. Where a kill lost that one, at the pace of all others."""
    known = np.append(follows & (decoded[:-1] != UNKNOWN) & (decoded[1:] != UNKNOWN), False)[: len(decoded)]
    produced = np.diff(decoded, append=0)
    per_step = produced[known].sum() / decode_steps[known].sum() if decode_steps[known].any() else 1
    return np.where(known, produced, np.rint(per_step * decode_steps)).astype(np.int32)


def read_columns(path: Path, record: type) -> dict[str, Any]:
    """An array for each field of the record. Every part of a run so has the same ones, whichever release wrote it."""
    columns = columns_of(record)
    try:
        table = _read_table(path, columns)
    except (OSError, ValueError, csv.Error) as error:
        raise HarnessError(f"Cannot read the server's steps in {path}: {error}.", _REMEDY) from error
    arrays = {}
    for column in columns:
        if column.name in table.dtype.names:
            arrays[column.name] = np.ascontiguousarray(table[column.name])
        else:
            arrays[column.name] = np.full(len(table), column.default, _dtype(column))
    return arrays


def _read_table(path: Path, columns: list[RecordColumn]) -> Any:
    """A structured array of the columns that the file has."""
    with path.open(encoding="utf-8-sig") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a file has no rows
        header = next(csv.reader([file.readline().strip()]))
        places = find_columns(columns, header)
        whole_lines = (line for line in file if line.endswith("\n"))  # a kill can cut the last
        return np.loadtxt(
            whole_lines,
            [(column.name, _dtype(column)) for column in places],
            comments=None,
            delimiter=",",
            quotechar='"',
            usecols=list(places.values()),
            converters={at: column.cell_parser() for column, at in places.items() if column.nullable},
            encoding=None,  # before numpy 2, converters are otherwise given bytes
            ndmin=1,
        )


def _dtype(column: RecordColumn) -> np.dtype[Any]:
    if column.nullable:
        return np.dtype(object)  # no other holds None
    if column.is_text:
        return np.dtype(f"S{ID_BYTES}")
    if column.kind is int:
        return np.dtype(f"int{column.bits}")
    return np.dtype(bool if column.kind is bool else float)

"""A run's requests from the server's steps alone, for traffic that no client of ours recorded.

The times are the engine's: from when the server received a request to the ends of the steps that made its tokens. A
request that never reached a step is unseen, and one that its client gave up on looks like a short answer.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from harness.analysis.powerlog.model import RowNumbers
from harness.analysis.runfolder.courses import Courses, courses_of
from harness.analysis.runfolder.load import LoadEntry
from harness.analysis.runfolder.load_requests import as_columns
from harness.analysis.runfolder.manifest import EngineInfo, limits_of
from harness.analysis.runfolder.steplog_reader import Counts, StepLog, UnixNs
from harness.analysis.runfolder.watched_steps import WatchedLog
from harness.analysis.serving.steps import NO_ROW, MatchedLog, handed_out_ns

_NO_LOAD = -1
_OF_THE_ANSWER = ("first_ns", "last_ns", "end_ns", "asked_output_tokens", "output_tokens", "estimated", "failure")


def logged_requests(
    logs: Mapping[int, StepLog], entries: Sequence[LoadEntry]
) -> tuple[pd.DataFrame, dict[int, MatchedLog]]:
    """A table like the client's, and each replica's log matched to it.

    A request is of the load during which it arrived.
    """
    return _matched(logs, [_of_loads(log, entries) for log in logs.values()])


def ended_requests(
    watched: Mapping[int, WatchedLog], engine: EngineInfo | None
) -> tuple[pd.DataFrame, dict[int, MatchedLog]]:
    """The same for a watch, whose one load has the requests that ended in its time."""
    tables, is_late = [], bool(engine and engine["device"] == "cuda" and limits_of(engine).overlaps)
    for log, ended, _ in watched.values():
        table = _logged(log, courses_of(log), handed_out_ns(log) if is_late else log.steps.end_ns)
        tables.append(table.assign(load=np.where(ended, 0, _NO_LOAD)))
    return _matched({replica: one.log for replica, one in watched.items()}, tables)


def _matched(logs: Mapping[int, StepLog], tables: Sequence[pd.DataFrame]) -> tuple[pd.DataFrame, dict[int, MatchedLog]]:
    table = pd.concat(tables, ignore_index=True)
    sizes = [len(log.requests.request_id) for log in logs.values()]
    same_as = _first_stays(table, np.repeat(list(logs), sizes)) if len(logs) > 1 else np.arange(len(table))
    answered_in = np.arange(len(table))
    is_first = same_as == answered_in
    answered_in[same_as[~is_first]] = np.flatnonzero(~is_first)
    for name in _OF_THE_ANSWER:
        table[name] = table[name].array.take(answered_in)
    table["load"] = np.where(is_first, table["load"], _NO_LOAD)

    kept = np.flatnonzero(table["load"] != _NO_LOAD)
    kept = kept[np.argsort(table["planned_ns"].to_numpy()[kept], kind="stable")]
    rows = np.full(len(table), NO_ROW, np.int32)
    rows[kept] = np.arange(len(kept))
    own_rows = np.split(rows[same_as], np.cumsum(sizes)[:-1])
    matched = {replica: MatchedLog(log, own) for (replica, log), own in zip(logs.items(), own_rows, strict=True)}
    return _like_the_clients(table.iloc[kept]), matched


def _first_stays(table: pd.DataFrame, replica: NDArray[np.integer]) -> RowNumbers:
    """For each row, the one in which its request began: its own, unless a prefill server had it just before."""
    order = np.lexsort((table["end_ns"].to_numpy(), pd.factorize(table["id"])[0]))
    before, after = order[:-1], order[1:]
    ids, transferred = table["id"].to_numpy(), table["transferred_tokens"].to_numpy()
    handed_over = (ids[before] == ids[after]) & (replica[before] != replica[after])
    handed_over &= (table["output_tokens"].to_numpy()[before] <= 1) & (transferred[after] > 0)
    same_as = np.arange(len(table))
    same_as[after[handed_over]] = before[handed_over]
    return same_as


def _of_loads(log: StepLog, entries: Sequence[LoadEntry]) -> pd.DataFrame:
    courses = courses_of(log)
    load = np.where(courses.in_a_step, _loads_at(courses.arrived_ns, entries), _NO_LOAD)
    # The log cannot say that its last step finished a request, but a load that is done can.
    done = np.isin(load, [entry["load"] for entry in entries if entry["status"] == "done"])
    table = _logged(log, courses, log.steps.end_ns).assign(load=load)
    table.loc[(courses.last_step == len(log.steps.end_ns) - 1) & ~done, "failure"] = "cancelled"
    return table


def _logged(log: StepLog, courses: Courses, tokens_ns: UnixNs) -> pd.DataFrame:
    """A row for each of one replica's requests. `tokens_ns` is when each step gave its tokens."""
    arrived_ns, output_tokens, answered = courses.arrived_ns, courses.output_tokens, courses.output_tokens > 0
    first_ns, end_ns = tokens_ns[courses.first_token_step], tokens_ns[courses.last_step]
    finished = answered & ~courses.ends_preempted
    return pd.DataFrame(
        {
            "stage": "timed",
            "id": log.requests.request_id.astype(str),
            "planned_ns": arrived_ns,
            "sent_ns": arrived_ns,
            "first_ns": pd.arrays.IntegerArray(first_ns, ~answered),
            "last_ns": pd.arrays.IntegerArray(end_ns, ~answered),
            "end_ns": end_ns,
            "asked_output_tokens": output_tokens,
            "prompt_tokens": log.requests.prompt_tokens,
            "output_tokens": output_tokens,
            "estimated": courses.speculative,
            "cached_tokens": log.requests.cached_tokens,
            "transferred_tokens": log.requests.transferred_tokens,
            "chunks": 0,
            "chunks_spread": False,
            "hidden_tokens": False,
            "first_chunk": 0,
            "failure": pd.Series("cancelled", range(len(finished))).mask(finished),
        }
    )


def _loads_at(times_ns: UnixNs, entries: Sequence[LoadEntry]) -> Counts:
    """A load that was cut off may have no end, and then lasts until the next one starts."""
    load = np.full(len(times_ns), _NO_LOAD, np.int32)
    for entry in sorted(entries, key=lambda entry: entry["start_ns"] or 0):
        if entry["start_ns"]:
            load[times_ns >= entry["start_ns"]] = entry["load"]
            if entry["end_ns"]:
                load[times_ns > entry["end_ns"]] = _NO_LOAD
    return load


def _like_the_clients(table: pd.DataFrame) -> pd.DataFrame:
    """With the same columns and types. Those that only a client can know are missing throughout."""
    template = as_columns([])
    numbered = table.assign(request=table.groupby("load").cumcount()).reset_index(drop=True)
    return numbered.reindex(columns=template.columns).astype(template.dtypes)

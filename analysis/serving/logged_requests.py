"""A run's requests from the server's steps alone, for traffic that no client of ours recorded.

The times are the engine's: from when the server received a request to the ends of the steps that made its tokens. A
request that never reached a step is unseen, and one that its client gave up on looks like a short answer.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from harness.analysis.powerlog.model import RowNumbers
from harness.analysis.runfolder.load import LoadEntry
from harness.analysis.runfolder.load_requests import as_columns
from harness.analysis.runfolder.steplog_reader import Counts, StepLog, UnixNs
from harness.analysis.serving.steps import NO_ROW, MatchedLog, arrivals_ns

_NEVER = np.iinfo(np.int32).max
_NO_LOAD = -1
_OF_THE_ANSWER = ("first_ns", "last_ns", "end_ns", "asked_output_tokens", "output_tokens", "estimated", "failure")


@dataclass(frozen=True)
class _Courses:
    """For each of the log's requests, how it went through the steps."""

    first_step: Counts  # _NEVER if it is in none
    first_token_step: Counts  # _NEVER if its prompt was not finished
    last_step: Counts
    length: Counts  # of its sequence, at the longest
    ends_preempted: NDArray[np.bool_]
    speculative: NDArray[np.bool_]  # some step tried several tokens of it, and the log does not say which held


def logged_requests(
    logs: Mapping[int, StepLog], entries: Sequence[LoadEntry]
) -> tuple[pd.DataFrame, dict[int, MatchedLog]]:
    """A table like the client's, and each replica's log matched to it.

    A request is of the load during which it arrived.
    """
    table = pd.concat([_logged(log, entries) for log in logs.values()], ignore_index=True)
    sizes = [len(log.requests.request_id) for log in logs.values()]
    same_as = _first_stays(table, np.repeat(list(logs), sizes)) if len(logs) > 1 else np.arange(len(table))
    went_on = np.flatnonzero(same_as != np.arange(len(table)))
    for name in _OF_THE_ANSWER:
        table.loc[same_as[went_on], name] = table[name].array[went_on]
    table.loc[went_on, "load"] = _NO_LOAD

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


def _logged(log: StepLog, entries: Sequence[LoadEntry]) -> pd.DataFrame:
    """A row for each of one replica's requests."""
    courses = _courses(log)
    in_step_ns = log.steps.host_start_ns[np.where(courses.first_step == _NEVER, 0, courses.first_step)]
    arrived_ns = arrivals_ns(log.requests, in_step_ns)
    load = np.where(courses.first_step == _NEVER, _NO_LOAD, _loads_at(arrived_ns, entries))

    answered = courses.first_token_step != _NEVER
    first_ns = log.steps.end_ns[np.where(answered, courses.first_token_step, 0)]
    end_ns = log.steps.end_ns[courses.last_step]
    output_tokens = np.where(answered, courses.length - log.requests.prompt_tokens + 1, 0)
    # The log cannot say that its last step finished a request, but a load that is done can.
    done = np.isin(load, [entry["load"] for entry in entries if entry["status"] == "done"])
    under_way = (courses.last_step == len(log.steps.end_ns) - 1) & ~done
    finished = answered & ~courses.ends_preempted & ~under_way
    return pd.DataFrame(
        {
            "load": load,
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
            "failure": pd.Series("cancelled", range(len(load))).mask(finished),
        }
    )


def _courses(log: StepLog) -> _Courses:
    spans, requests = log.spans, len(log.requests.request_id)
    steps, tokens = spans.end_step - spans.first_step, spans.prefill_tokens + spans.decode_tokens
    unrecorded = ~log.steps.drafting.recorded[spans.first_step] if log.steps.drafting else False

    def least(values: NDArray[np.integer]) -> Counts:
        found = np.full(requests, _NEVER, np.int32)
        np.minimum.at(found, spans.request, values)
        return found

    def most(values: NDArray[np.integer] | NDArray[np.bool_]) -> Counts:
        found = np.zeros(requests, np.int32)
        np.maximum.at(found, spans.request, values)
        return found

    # The step that computes the last of a prompt's tokens also gives the first of the answer.
    prompt_left = log.requests.prompt_tokens[spans.request] - spans.context_tokens
    steps_to_finish = np.maximum(-(-prompt_left // tokens), 1)
    end_step = most(spans.end_step)
    return _Courses(
        first_step=least(spans.first_step),
        first_token_step=least(np.where(steps_to_finish <= steps, spans.first_step + steps_to_finish - 1, _NEVER)),
        last_step=np.maximum(end_step - 1, 0),
        length=most(np.rint(spans.context_tokens + steps * spans.growth()).astype(np.int32)),
        ends_preempted=most(spans.preempted & (spans.end_step == end_step[spans.request])) > 0,
        speculative=most(unrecorded & (spans.decode_positions > 1)) > 0,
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

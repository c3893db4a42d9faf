"""A load run on one axis: each request's life, and the server's steps."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from harness.analysis.evidence.reading import Evidence
from harness.analysis.powerlog.model import Floats
from harness.analysis.runfolder.records import Phase
from harness.analysis.schema.timeline import Stretch
from harness.analysis.serving.requests import TimedRequests
from harness.analysis.serving.steps import join_steps
from harness.analysis.timeline.passes import WARM_UP, PassSteps

_AT_ONCE = 10_000
_PHASES: tuple[Phase, ...] = ("decode", "prefill", "mixed")
_SENT_FACTS = ["id", "load", "stage", "request", "prompt_tokens", "output_tokens"]
_RESULT_FACTS = ["ttft_ms", "tpot_ms", "met_slo", "cause", "energy_j"]


class LifePart(NamedTuple):
    name: str
    start_ns: int
    end_ns: int


class RequestLife(NamedTuple):
    parts: list[LifePart]  # one after another, from its planned time
    facts: dict[str, Any]  # the known ones, by their names in `load_requests`


def loads_pass(evidence: Evidence, *, traced: bool = True) -> PassSteps | None:
    """The loads with their warm-ups, and their `traced` windows. It has steps if our hook saw them."""
    table, run = evidence.load_requests, evidence.inputs.manifest
    if table is None or not run or not evidence.timed:
        return None
    zero_ns, names = evidence.timed[0], {entry["load"]: entry["name"] for entry in run["load"]["loads"]}
    times = table.groupby(["load", "stage"], observed=True).agg(start=("planned_ns", "min"), end=("end_ns", "max"))
    spans = sorted(
        (int(start) - zero_ns, int(end) - zero_ns, names[load], stage == "warmup")
        for load, stage, start, end in times.reset_index().itertuples(index=False)
        if load in names and (traced or stage != "traced")
    )
    if not spans:
        return None
    starts_ns, ends_ns = np.array([span[:2] for span in spans]).T
    loads = [
        Stretch(cell=name, warmup=warmup, start_s=start / 1e9, end_s=end / 1e9) for start, end, name, warmup in spans
    ]
    start_ns = end_ns = kind = np.empty(0, np.int64)
    if evidence.step_log:
        steps = evidence.step_log.steps
        load = np.searchsorted(starts_ns, steps.end_ns - zero_ns) - 1
        during = (load >= 0) & (steps.start_ns - zero_ns < ends_ns[load])
        start_ns, end_ns = np.maximum(steps.start_ns[during] - zero_ns, 0), steps.end_ns[during] - zero_ns
        kind = (len(_PHASES) * load + np.where(steps.prefill_tokens > 0, 1 + (steps.decode_tokens > 0), 0))[during]
    kinds = [(WARM_UP * one["warmup"] + one["cell"], phase) for one in loads for phase in _PHASES]
    title, span_ns = "Server" if traced else "Timed loads", (0, int(ends_ns.max()))
    return PassSteps(title, kinds, kind, start_ns, end_ns, np.ones_like(kind), span_ns, zero_ns, loads)


def request_lives(evidence: Evidence) -> Iterator[RequestLife]:
    """In order of arrival, on the axis of `loads_pass`. Only a few are in memory at a time."""
    table, results, run = evidence.load_requests, evidence.request_results, evidence.inputs.manifest
    if table is None or not run or not evidence.timed:
        return
    entries = run["load"]["loads"]
    names = {entry["load"]: entry["name"] for entry in entries}
    every = TimedRequests(
        entries[0], table, np.argsort(table["planned_ns"].to_numpy(), kind="stable"), evidence.timed[0]
    )
    began_s = _first_steps_s(every, evidence)
    for at in range(0, len(every), _AT_ONCE):
        some = TimedRequests(every.entry, table, every.rows[at : at + _AT_ONCE], every.origin_ns)
        facts = table[_SENT_FACTS].iloc[some.rows].assign(load=some.column("load").map(names))
        if results is not None:
            facts = facts.assign(**{name: results[name].array[some.rows] for name in _RESULT_FACTS})
        times_s = np.column_stack(
            [*map(some.seconds, ("planned", "first", "last", "end")), began_s[at : at + _AT_ONCE]]
        )
        rows = zip(
            times_s.tolist(),
            some.column("failure"),
            facts.astype(object).where(facts.notna(), None).to_dict("records"),
            strict=True,
        )
        for own_s, failure, known in rows:
            parts = _parts(*own_s, failure=failure if isinstance(failure, str) else None)
            yield RequestLife(parts, {str(name): value for name, value in known.items() if value is not None})


def _first_steps_s(timed: TimedRequests, evidence: Evidence) -> Floats:
    began_s = np.full(len(timed) + 1, np.nan)  # the last is for other clients' requests
    if evidence.step_log and (steps := join_steps(timed, evidence.step_log)):
        np.fmin.at(began_s, steps.spans.request, steps.begin_s[steps.spans.first_step])
    return began_s[:-1]


def _parts(
    planned_s: float, first_s: float, last_s: float, end_s: float, began_s: float, *, failure: str | None
) -> list[LifePart]:
    """An unknown time is NaN, which is after nothing. Without its steps, a request's wait and prefill are one."""
    ends_s = [
        ("waiting", min(began_s, first_s)),
        ("prefill" if began_s >= 0 else "waiting or prefill", first_s),
        ("decode", last_s),
        *([(f"failed: {failure}", end_s)] if failure else []),
    ]
    parts, from_ns = [], round(planned_s * 1e9)
    for name, until_s in ends_s:
        if until_s * 1e9 > from_ns + 1 or name.startswith("failed"):
            parts.append(LifePart(name, from_ns, from_ns := max(round(until_s * 1e9), from_ns)))
    return parts

"""A load run on one axis: each request's life, and the server's steps."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from harness.analysis.runfolder.cell import CellId
from harness.analysis.runfolder.records import Phase
from harness.analysis.runfolder.steplog_reader import LoggedSteps
from harness.analysis.schema.timeline import Stretch
from harness.analysis.timeline.passes import PassSteps, StepKind
from harness.analysis.trace.results import Int64s

if TYPE_CHECKING:
    from harness.analysis.serving.results import ServingAnalysis

_AT_ONCE = 10_000
_PHASES: tuple[Phase, ...] = ("decode", "prefill", "mixed")
_TIMES = ["planned_ns", "first_ns", "last_ns", "end_ns"]
_SENT_FACTS = ["id", "load", "stage", "request", "prompt_tokens", "output_tokens"]
_RESULT_FACTS = ["ttft_ms", "tpot_ms", "met_slo", "cause", "energy_j", "replica"]


class _StageTime(NamedTuple):
    """When a load's warm-up, timed requests or traced window ran, on the run's axis."""

    start_ns: int
    end_ns: int
    load: str
    warmup: bool

    def as_stretch(self) -> Stretch:
        cell, start_s, end_s = CellId.of_load(self.load), self.start_ns / 1e9, self.end_ns / 1e9
        return Stretch(cell=self.load, cell_id=cell, warmup=self.warmup, start_s=start_s, end_s=end_s)


class LifePart(NamedTuple):
    name: str
    start_ns: int
    end_ns: int


class RequestLife(NamedTuple):
    parts: list[LifePart]  # one after another, from its planned time
    facts: dict[str, Any]  # the known ones, by their names in `load_requests`


def zero_ns(serving: "ServingAnalysis") -> int:
    """The Unix time of the run's first planned request, from which its axis counts."""
    return int(serving.requests["planned_ns"].min())


def loads_passes(serving: "ServingAnalysis | None", *, traced: bool = True) -> list[PassSteps]:
    """The loads with their warm-ups, and their `traced` windows. It has steps if our hook saw them.

    The steps of several replicas overlap, so each one's follow in a pass of their own.
    """
    if not serving or not (stages := _stages(serving, traced=traced)):
        return []
    loads, from_ns = [stage.as_stretch() for stage in stages], zero_ns(serving)
    kinds = [StepKind(load["cell_id"], load["warmup"], phase) for load in loads for phase in _PHASES]
    span_ns, none = (0, max(stage.end_ns for stage in stages)), np.empty(0, np.int64)
    whole = PassSteps("Server" if traced else "Timed loads", kinds, none, none, none, none, span_ns, from_ns, loads)

    def with_steps(title: str, steps: LoggedSteps) -> PassSteps:
        kind, start_ns, end_ns = _steps_during(stages, steps, from_ns)
        return replace(whole, title=title, kind=kind, start_ns=start_ns, end_ns=end_ns, count=np.ones_like(kind))

    logged = {replica: matched.log.steps for replica, matched in serving.step_logs.items()}
    if len(logged) == 1:
        return [with_steps(whole.title, steps) for steps in logged.values()]
    return [whole, *(with_steps(f"Replica {replica}", steps) for replica, steps in logged.items())]


def _stages(serving: "ServingAnalysis", *, traced: bool) -> list[_StageTime]:
    """In order of time."""
    if serving.requests.empty:
        return []
    groups = serving.requests.groupby(["load", "stage"], observed=True)
    times = groups.agg(start=("planned_ns", "min"), end=("end_ns", "max")) - zero_ns(serving)
    return sorted(
        _StageTime(int(start), int(end), serving.load_names[load], stage == "warmup")
        for load, stage, start, end in times.reset_index().itertuples(index=False)
        if load in serving.load_names and (traced or stage != "traced")
    )


def _steps_during(stages: list[_StageTime], steps: LoggedSteps, from_ns: int) -> tuple[Int64s, Int64s, Int64s]:
    """The kind, start and end of each step that overlaps one of the stages."""
    starts_ns, ends_ns = np.array([(stage.start_ns, stage.end_ns) for stage in stages]).T
    stage = np.searchsorted(starts_ns, steps.end_ns - from_ns) - 1
    during = (stage >= 0) & (steps.start_ns - from_ns < ends_ns[stage])
    phase = np.where(steps.prefill_tokens > 0, 1 + (steps.decode_positions > 0), 0)  # its place in _PHASES
    kind = len(_PHASES) * stage + phase
    return kind[during], np.maximum(steps.start_ns[during] - from_ns, 0), steps.end_ns[during] - from_ns


def request_lives(serving: "ServingAnalysis") -> Iterator[RequestLife]:
    """In order of arrival, on the axis of `loads_passes`. Only a few are in memory at a time."""
    table, from_ns = serving.requests, zero_ns(serving)
    began_s = np.full(len(table), np.nan)
    for matched in serving.step_logs.values():
        began_s = np.fmin(began_s, matched.first_steps_s(len(table), from_ns))
    order = np.argsort(table["planned_ns"].to_numpy(), kind="stable")
    for at in range(0, len(order), _AT_ONCE):
        rows = order[at : at + _AT_ONCE]
        some = table.iloc[rows]
        facts = some[_SENT_FACTS].assign(load=some["load"].map(serving.load_names))
        facts = facts.join(serving.request_results[_RESULT_FACTS].iloc[rows])
        times_s = (some[_TIMES] - from_ns).to_numpy(float, na_value=np.nan) / 1e9
        records = facts.astype(object).where(facts.notna(), None).to_dict("records")
        for own_s, first_step_s, failure, known in zip(
            times_s.tolist(), began_s[rows].tolist(), some["failure"], records, strict=True
        ):
            parts = _parts(*own_s, began_s=first_step_s, failure=failure if isinstance(failure, str) else None)
            yield RequestLife(parts, {str(name): value for name, value in known.items() if value is not None})


def _parts(
    planned_s: float, first_s: float, last_s: float, end_s: float, *, began_s: float, failure: str | None
) -> list[LifePart]:
    """An unknown time is NaN, which is after nothing. Without its steps, a request's wait and prefill are one."""
    if began_s > end_s:  # the server went on with a request that its client had given up
        began_s = np.nan
    ends_s = {
        "waiting": min(began_s, first_s),
        "prefill" if began_s >= 0 else "waiting or prefill": first_s,
        "decode": last_s,
    }
    parts, from_ns = [], round(planned_s * 1e9)
    for name, until_s in ends_s.items():
        if until_s * 1e9 > from_ns + 1:
            parts.append(LifePart(name, from_ns, round(until_s * 1e9)))
            from_ns = parts[-1].end_ns
    if failure:
        parts.append(LifePart(f"failed: {failure}", from_ns, max(round(end_s * 1e9), from_ns)))
    return parts

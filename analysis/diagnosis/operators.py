"""Sets the time of each phase's operators beside their floors, for the trace's rows and the timed cells."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from harness.analysis.base.errors import Notice
from harness.analysis.base.stats import ratio
from harness.analysis.cells import views
from harness.analysis.cells.views import PhaseKey, PhaseView
from harness.analysis.diagnosis.context import RunContext
from harness.analysis.diagnosis.observed import observe
from harness.analysis.energy.traces import TracedCell
from harness.analysis.operators.fit import ModelOrder
from harness.analysis.operators.floors import Scale, operator_rows
from harness.analysis.operators.times import RowTimes, TraceTimes, operator_times
from harness.analysis.roofline.layout import Layout
from harness.analysis.roofline.model import ModelSpec
from harness.analysis.roofline.peaks import find_peaks
from harness.analysis.roofline.work import MeanStep
from harness.analysis.runfolder.cell import CellId
from harness.analysis.runfolder.records import Phase
from harness.analysis.schema.diagnosis import Peaks
from harness.analysis.schema.operators import OperatorRow
from harness.analysis.schema.summary import CellPhase, PhaseRow, Summary
from harness.analysis.schema.trace import TracePhase
from harness.analysis.trace.results import Attribution

_NOTABLE = 0.1  # of the steps' kernel time

_RowKey = tuple[TracedCell, Phase]


@dataclass(frozen=True)
class RunOperators:
    """Their gains are not yet settled, since that takes the verdicts."""

    traced: Mapping[_RowKey, list[OperatorRow]]
    timed: Mapping[PhaseKey, list[OperatorRow]]  # without the phases whose kernel time is unknown
    warnings: Sequence[Notice]

    def of_traced(self, row: PhaseRow) -> list[OperatorRow]:
        return self.traced.get(_key(row), [])


NO_OPERATORS = RunOperators({}, {}, ())


def find_operators(summary: Summary, attribution: Attribution, context: RunContext) -> RunOperators:
    model = context.model.layout if context.model else None
    times = operator_times(attribution, model)
    peaks = functools.cache(lambda arithmetic: find_peaks(context.gpu_names, arithmetic, context.given))
    floors = _Floors(context, model, peaks, dict(zip(map(_key, attribution.phases), times.rows, strict=True)))
    uncached = views.uncached_scenarios(summary)
    traced = {_key(row): floors.of_traced(row, row["scenario"] not in uncached) for row in summary["phases"]}
    timed = {
        view.key: floors.of_timed(view, view.timed, view.timed["kernel_ns"])
        for view in views.phases(views.timed_cells(summary))
        if view.timed and view.timed["kernel_ns"] is not None
    }
    warnings = list(_notices(attribution, times, context.model)) if context.model else []
    return RunOperators(traced, timed, warnings)


def _key(row: TracePhase) -> _RowKey:
    return TracedCell.of(row), row["phase"]


@dataclass(frozen=True)
class _Floors:
    context: RunContext
    model: Layout | None
    peaks: Callable[[str], Peaks | None]
    times: Mapping[_RowKey, RowTimes]

    def of_traced(self, row: PhaseRow, uses_cache: bool) -> list[OperatorRow]:
        times, size = self.times.get(_key(row), RowTimes()), None
        if times.passes and row["phase"] != "other":
            view = PhaseView(CellId.of(row), row, None, row, uses_cache)
            size = _matched_size(observe(view, self.context).size, times)
        return operator_rows(times, self.model, size, self.peaks)

    def of_timed(self, view: PhaseView, phase: CellPhase, kernel_ns: float) -> list[OperatorRow]:
        traced = view.traced
        if not (traced and traced["kernel_ns"]):  # its time is carried over from another phase's steps
            times = RowTimes()
            if kernel_ns:
                times.add("unknown", "order", 0, 1)
            return operator_rows(times, self.model, None, self.peaks, Scale(kernel_ns))
        by_time = kernel_ns / traced["kernel_ns"]
        scale = Scale(by_time, ratio(phase["steps"], traced["steps"]) or by_time)
        size = observe(view, self.context).size if phase["steps"] else None
        return operator_rows(self.times[_key(traced)], self.model, size, self.peaks, scale)


def _matched_size(size: MeanStep | None, times: RowTimes) -> MeanStep | None:
    """A step that a window cut may be of another size than the rest."""
    if not (size and times.tokens and times.steps):
        return size
    tokens = times.tokens / times.steps
    return replace(size, tokens=tokens, requests=min(size.requests, tokens))


def _notices(attribution: Attribution, times: TraceTimes, model: ModelSpec) -> Iterator[Notice]:
    shown = [own for row, own in zip(attribution.phases, times.rows, strict=True) if _shows_its_steps(row)]
    if message := _why_unmatched(shown, times.recorded_hidden, model):
        yield Notice(code="operators_unmatched", message=message)
    if any(own.lacks_ranks for own in shown):
        message = (
            "The layers communicate with GPUs that are not in the trace, so this GPU's share of each operator's work "
            "is unknown. Give the traces of all ranks."
        )
        yield Notice(code="operators_lack_ranks", message=message)


def _shows_its_steps(row: TracePhase) -> bool:
    mostly_visible = row["kernel_ns"] > 2 * row["opaque_ns"]
    return bool(row["steps"]) and not row["warmup"] and mostly_visible


def _why_unmatched(shown: Sequence[RowTimes], recorded_hidden: int | None, model: ModelSpec) -> str | None:
    order = ModelOrder(model.layout)
    if recorded_hidden:
        return (
            f"The trace's recorded shapes are those of a model {recorded_hidden:,} wide, and {model.name} is "
            f"{order.hidden:,} wide, so steps without shapes have no operators. Check --model."
        )
    share = _unknown_share(shown)
    if share < _NOTABLE:
        return None
    counts = [count for own in shown for count in own.layer_counts.elements() if count]
    layers = max(set(counts), key=counts.count, default=len(order))
    cause = "Check --model; the trace may also have cut these steps, or the engine may fuse them in another way."
    if layers != len(order):
        cause = (
            f"They run {layers} layers, and it has {len(order)}. Check --model; a pipeline's stage or a draft model "
            "also gives this."
        )
    return f"Steps with {share:.0%} of the kernel time do not fit {model.name}, so their operators are unknown. {cause}"


def _unknown_share(shown: Sequence[RowTimes]) -> float:
    """Of the kernel time, in passes that do not fit the model's order."""
    unknown_ns = sum(own.operators["unknown"].basis_ns["order"] for own in shown if "unknown" in own.operators)
    all_ns = sum(time.kernel_ns for own in shown for time in own.operators.values())
    return ratio(unknown_ns, all_ns) or 0

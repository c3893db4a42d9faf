"""Puts the operators on each phase of a summary, and says what they leave to gain."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from harness.analysis.base import numbers
from harness.analysis.base.errors import Notice
from harness.analysis.base.stats import ratio
from harness.analysis.cells import views
from harness.analysis.diagnosis.context import RunContext, read_context
from harness.analysis.diagnosis.observed import observe
from harness.analysis.energy.traces import TracedCell
from harness.analysis.operators.fit import PROJECTIONS, ModelOrder
from harness.analysis.operators.floors import Scale, operator_rows
from harness.analysis.operators.times import RowTimes, TraceTimes, operator_times
from harness.analysis.roofline.peaks import find_peaks
from harness.analysis.roofline.work import MeanStep
from harness.analysis.runfolder.cell import CellId
from harness.analysis.schema.operators import OperatorRow
from harness.analysis.schema.options import DiagnosisOptions
from harness.analysis.schema.summary import CellPhase, PhaseRow, Summary
from harness.analysis.trace.results import Attribution

_NOTABLE = 0.1  # of the steps' kernel time
_OVER_PEAK = 1.1  # the cache serves some reads, so a product may pass its floor a little


def add_operators(summary: Summary, attribution: Attribution, options: DiagnosisOptions) -> None:
    context = read_context(summary, options)
    model = context.model.layout if context.model else None
    times = operator_times(attribution, model)
    peaks = functools.cache(lambda arithmetic: find_peaks(context.gpu_names, arithmetic, options))
    of_row = {(TracedCell.of(row), row["phase"]): own for row, own in zip(attribution.phases, times.rows, strict=True)}
    uncached = views.uncached_scenarios(summary)
    for row in summary["phases"]:
        own = of_row.get((TracedCell.of(row), row["phase"]), RowTimes())
        view = views.PhaseView(CellId.of(row), row, None, row, row["scenario"] not in uncached)
        step = _matched_step(observe(view, context).step, own) if own.passes and row["phase"] != "other" else None
        row["operators"] = operator_rows(own, model, step, peaks)
    for view in views.phases(views.timed_cells(summary)):
        phase, traced = view.timed, view.traced
        if not phase or phase["kernel_ns"] is None:
            continue
        if not (traced and traced["kernel_ns"]):  # its time is carried over from another phase's steps
            own, scale, step = RowTimes(), Scale(phase["kernel_ns"]), None
            if phase["kernel_ns"]:
                own.add("unknown", "order", 0, 1)
        else:
            own, factor = of_row[TracedCell.of(traced), traced["phase"]], phase["kernel_ns"] / traced["kernel_ns"]
            scale = Scale(factor, ratio(phase["steps"], traced["steps"]) or factor)
            step = observe(view, context).step if phase["steps"] else None
        phase["operators"] = operator_rows(own, model, step, peaks, scale)
    summary["warnings"] += _notices(attribution, times, context)


def _matched_step(step: MeanStep | None, times: RowTimes) -> MeanStep | None:
    """A step that a window cut may be of another size than the rest."""
    if not (step and times.tokens and times.steps):
        return step
    tokens = times.tokens / times.steps
    return replace(step, tokens=tokens, requests=min(step.requests, tokens))


def settle_gains(summary: Summary) -> None:
    """Needs the verdicts. A GPU that waits for the host would only wait longer."""
    phases: list[PhaseRow | CellPhase] = [*summary["phases"], *(row for c in summary["cells"] for row in c["phases"])]
    for phase in phases:
        rows = phase.get("operators") or []
        impossible = _beats_floors(rows)
        for row in rows:
            if impossible:
                row["headroom_ns"] = row["step_headroom_ns"] = row["gain_ns"] = None
            elif phase["bound"] == "host" and row["gain_ns"]:
                row["gain_ns"] = 0.0


def _beats_floors(rows: Sequence[OperatorRow]) -> bool:
    """Then the model or the peaks are not as assumed."""
    products = [row for row in rows if row["operator"] in PROJECTIONS and row["floor_ns"]]
    return sum(row["floor_ns"] or 0 for row in products) > _OVER_PEAK * sum(row["kernel_ns"] for row in products)


def operator_sentence(phase: PhaseRow | CellPhase, place: str) -> str:
    """The operator with the most to gain. `place` names the step, as in "a decode step at batch 8"."""
    rows = phase.get("operators") or []
    if not rows or not (top := rows[0])["step_headroom_ns"] or top["roofline_share"] is None:
        return ""
    own_ns, top_ns, saved_ns = (
        numbers.nanoseconds(time_ns).text
        for time_ns in (sum(row["step_ns"] or 0 for row in rows), top["step_ns"], top["step_headroom_ns"])
    )
    peak = "peak bandwidth" if top["bound"] == "memory" else "peak FLOP/s"
    share = f"{top['roofline_share']:.0%}" if top["roofline_share"] >= 0.01 else "under 1%"
    routing = " if routing is even" if top["low_bytes"] else ""
    hidden = ", and nothing while the CPU is the limit" if phase["bound"] == "host" else ""
    return (
        f"Of the GPU's own {own_ns} in {place}, `{top['operator']}` takes {top_ns} at {share} of "
        f"{peak}{routing}; at its floor it would save at most {saved_ns}{hidden}."
    )


def _notices(attribution: Attribution, times: TraceTimes, context: RunContext) -> Iterator[Notice]:
    if not context.model:
        return
    name, order = context.model.name, ModelOrder(context.model.layout)
    stepped = [(row, own) for row, own in zip(attribution.phases, times.rows, strict=True) if row["steps"]]
    shown = [own for row, own in stepped if not row["warmup"] and row["kernel_ns"] > 2 * row["opaque_ns"]]
    unknown_ns = sum(own.operators["unknown"].basis_ns["order"] for own in shown if "unknown" in own.operators)
    share = ratio(unknown_ns, sum(time.kernel_ns for own in shown for time in own.operators.values())) or 0
    if times.recorded_hidden:
        message = (
            f"The trace's recorded shapes are those of a model {times.recorded_hidden:,} wide, and {name} is "
            f"{order.hidden:,} wide, so steps without shapes have no operators. Check --model."
        )
        yield Notice(code="operators_unmatched", message=message)
    elif share >= _NOTABLE:
        counts = [count for own in shown for count in own.layer_counts.elements() if count]
        layers = max(set(counts), key=counts.count, default=len(order))
        cause = (
            f"They run {layers} layers, and it has {len(order)}. Check --model; a pipeline's stage or a draft model "
            "also gives this."
            if layers != len(order)
            else "Check --model; the trace may also have cut these steps, or the engine may fuse them in another way."
        )
        message = (
            f"Steps with {share:.0%} of the kernel time do not fit {name}, so their operators are unknown. {cause}"
        )
        yield Notice(code="operators_unmatched", message=message)
    if any(own.lacks_ranks for own in shown):
        message = (
            "The layers communicate with GPUs that are not in the trace, so this GPU's share of each operator's work "
            "is unknown. Give the traces of all ranks."
        )
        yield Notice(code="operators_lack_ranks", message=message)

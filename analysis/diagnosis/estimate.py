"""What the model's count says of a phase's mean step: its work, its rates, and whether they can be so."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from harness.analysis.base.stats import known
from harness.analysis.diagnosis.context import RunContext
from harness.analysis.diagnosis.experts import expert_use
from harness.analysis.diagnosis.observed import ObservedStep
from harness.analysis.diagnosis.operators import PhaseParts
from harness.analysis.diagnosis.slow_kernel import find_slow_kernel
from harness.analysis.operators.experts import StepExperts
from harness.analysis.roofline.layout import Layout
from harness.analysis.roofline.work import MeanStep, StepWork, roofline, step_work
from harness.analysis.runfolder.backends import Backends
from harness.analysis.schema.diagnosis import Roofline, SlowKernel
from harness.analysis.schema.experts import ExpertUse
from harness.analysis.schema.operators import OperatorRow


@dataclass(frozen=True)
class StepEstimate:
    operators: Sequence[OperatorRow] = ()
    experts: ExpertUse | None = None
    work: StepWork | None = None
    rates: Roofline | None = None
    over_peak: bool = False  # the rates would be, so there are none
    excess: float | None = None  # the step or one of its products would need so many times the GPU's peak
    slow_kernel: SlowKernel | None = None


def estimate_step(
    step: ObservedStep, context: RunContext, parts: PhaseParts | None, backends: Backends
) -> StepEstimate:
    """The experts' bytes are those of their operator's row."""
    found = (
        StepEstimate(parts.operators.rows, parts.experts, excess=parts.operators.excess) if parts else StepEstimate()
    )
    if not found.experts and (step.timed or not parts):
        found = replace(found, experts=expert_use(step, context))
    if context.model and step.size:
        found = _with_rates(found, step, context, context.model.layout, step.size)
    if found.excess:
        return found
    return replace(found, slow_kernel=find_slow_kernel(step, context, found.operators, backends))


def _with_rates(
    found: StepEstimate, step: ObservedStep, context: RunContext, model: Layout, size: MeanStep
) -> StepEstimate:
    time_ns = step.busy_ns or step.step_ns
    if not time_ns:
        return found
    work = _work(model, size, found.experts)
    rates = roofline(work, time_ns * step.gpus / 1e9, "busy" if step.busy_ns else "step", context.peaks)
    share = max(known((rates["compute_share"], rates["bandwidth_share"])), default=0)
    if share > 1:
        return replace(found, over_peak=True, excess=max(share, found.excess or 0))
    return replace(found, work=work, rates=rates)


def _work(model: Layout, size: MeanStep, use: ExpertUse | None) -> StepWork:
    if use and (experts := StepExperts.find(model, size)):
        return experts.step_work(use)
    return step_work(model, size)

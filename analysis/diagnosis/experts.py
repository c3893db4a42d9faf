"""Chooses the evidence for a phase's experts: the recorded routing, else the GPU's counters, else their time."""

from collections.abc import Sequence
from dataclasses import dataclass

from harness.analysis.diagnosis.context import RunContext, for_whole_steps
from harness.analysis.diagnosis.observed import ObservedStep
from harness.analysis.operators.experts import StepExperts
from harness.analysis.operators.routed import Routed
from harness.analysis.schema.experts import ExpertUse


@dataclass(frozen=True)
class ExpertEvidence:
    """What a trace shows of a phase's steps, beyond their mean."""

    routed: Routed | None = None
    experts_ns: float | None = None  # their kernels' time in one step on one GPU
    step_tokens: Sequence[float] = ()  # of each step
    whole_steps: float | None = None  # the row's kernel time over that of a matched step
    has_draft: bool = False


_ONLY_THE_MEAN = ExpertEvidence()


def expert_use(step: ObservedStep, context: RunContext, seen: ExpertEvidence = _ONLY_THE_MEAN) -> ExpertUse | None:
    """None for a dense model, or an unknown one."""
    if not (context.model and step.size):
        return None
    experts = StepExperts.find(context.model.layout, step.size, step.gpus)
    if not experts:
        return None
    if seen.routed:
        return experts.by_routing(seen.routed)
    movable_bytes = _movable_bytes(step, context, experts, seen.experts_ns)
    counts_all = for_whole_steps(context, seen.has_draft).model is not None
    read_bytes = _read_bytes(step, seen.whole_steps) if counts_all else None
    counted = experts.by_counters(read_bytes, movable_bytes) if read_bytes else None
    step_tokens = seen.step_tokens or [step.size.tokens]
    return counted or experts.by_time(movable_bytes, step_tokens, padded=step.graph_share != 0)


def _movable_bytes(
    step: ObservedStep, context: RunContext, experts: StepExperts, experts_ns: float | None
) -> float | None:
    """Where their own time is unknown, they have what the other operators' bytes leave of the step's."""
    bytes_per_s = context.peaks["bytes_per_s"] if context.peaks else None
    step_ns = step.busy_ns or step.step_ns
    if bytes_per_s and experts_ns:
        return bytes_per_s * experts_ns / 1e9
    if bytes_per_s and step_ns:
        return bytes_per_s * step_ns / 1e9 - experts.other_bytes
    return None


def _read_bytes(step: ObservedStep, whole_steps: float | None) -> float | None:
    """On one GPU. The rest of the reads must be known: those of the cache, and that the steps are the traced ones."""
    if step.timed or not (step.row and step.counters and step.size and step.size.context_tokens):
        return None
    read_bytes = step.counters["dram_read_bytes"]
    return read_bytes / (whole_steps or step.row["steps"]) / step.gpus if read_bytes else None

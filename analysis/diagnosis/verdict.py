"""Decides what limits a phase's mean step, with the reason."""

from dataclasses import dataclass
from typing import Literal

from harness.analysis.base import numbers
from harness.analysis.cells.views import lost_launches
from harness.analysis.diagnosis.context import RunContext
from harness.analysis.diagnosis.estimate import StepEstimate
from harness.analysis.diagnosis.observed import HOST_IDLE, NEAR_PEAK, STREAMING_CLASSES, ObservedStep
from harness.analysis.diagnosis.operator_words import slow_sentences
from harness.analysis.diagnosis.waiting import HOST_IS, SHARED_GPU, busy_sentence, main_cause
from harness.analysis.roofline.work import StepWork
from harness.analysis.schema.diagnosis import Bound, Roofline

_TRACED_HOST_IDLE = 0.6  # tracing can make a step half as long again, which turns 40% idle into 60%
_SHARED_HOST_IDLE = 0.7  # one busy neighbour takes half of the time, which turns 40% idle into 70%
_COMMUNICATION = 0.35  # of kernel time
_STREAMING = 2 / 3  # of kernel time, in kernels that only move data
_WORTH_FUSING = 1 / 3
_NEAR_PEAK_UNTRACED = 0.45  # over the whole step; only this high does it rule out a mostly idle GPU
_SYNC_RETURN_NS = 100_000  # at most, from the GPU's last work to the end of a call that waits for it
_STALL = 3  # the longest step over the median one

# What the next step is chosen by: a limit, a doubt about the idle time, or what is missing for a verdict.
Situation = Literal[
    "host", "host_graphs", "communication", "weights", "cache", "memory", "compute", "unfused", "small_kernels",
    "slow_kernel", "thin_margin", "shared_gpu", "stall", "pipeline", "lost_kernels", "untraced_work",
    "no_trace", "no_gpu", "no_model", "odd_model", "no_tokens", "no_peaks", "no_routing", "over_peak",
]  # fmt: skip


@dataclass(frozen=True)
class Verdict:
    bound: Bound | None
    situation: Situation
    reason: str


def judge_step(step: ObservedStep, context: RunContext, estimate: StepEstimate) -> tuple[Verdict, Verdict | None]:
    """The first verdict that holds; and, if a long idle time does not show that the host is the limit, why not."""
    doubt = None
    if (step.idle_share or 0) >= HOST_IDLE:
        doubt = _doubt(step, context)
        if not doubt:
            return _host_bound(step, context), None
    verdict = (
        _by_communication(step)
        or _by_slow_kernel(estimate)
        or _by_counters(step, estimate.work, estimate.rates)
        or _by_roofline(step, context, estimate)
    )
    return verdict, doubt


def lost_kernels(step: ObservedStep) -> Verdict | None:
    """A launch whose kernels the profiler lost looks like an idle GPU."""
    if not (step.row and (empty := lost_launches(step.row))):
        return None
    reason = f"The trace lacks the kernels of {empty:,} launches, so busy and idle time are unknown."
    return Verdict(None, "lost_kernels", reason)


def _host_bound(step: ObservedStep, context: RunContext) -> Verdict:
    reason = busy_sentence(step)
    if context.shared_gpu:
        reason += f" {SHARED_GPU}"
    mostly_in_graphs = (step.graph_share or 0) > 0.5
    return Verdict("host", "host_graphs" if mostly_in_graphs else "host", reason)


def _doubt(step: ObservedStep, context: RunContext) -> Verdict | None:
    idle = step.idle_share or 0
    if context.shared_gpu and idle < _SHARED_HOST_IDLE:
        return Verdict(None, "shared_gpu", f"The GPU seems {idle:.0%} idle. {SHARED_GPU}")
    if context.pipelined:
        return Verdict(None, "pipeline", f"A stage is idle {idle:.0%} of the time, and may be waiting for the others.")
    if step.timed:
        return None
    return _untraced_work(step) or _one_long_step(step) or _thin_margin(step, context, idle)


def _untraced_work(step: ObservedStep) -> Verdict | None:
    """A call that waits for an idle GPU returns at once. If it does not, the GPU was not idle."""
    if not step.row:
        return None
    waited_ns = sum(each["idle_ns"] for each in step.row["idle_causes"] if each["cause"] == "sync")
    returning_ns = step.row["waits"]["sync_calls"] * _SYNC_RETURN_NS
    other_gpus_ns = step.row["busy_ns"] * (step.gpus - 1)
    if waited_ns - returning_ns - other_gpus_ns <= (step.row["window_ns"] or 0) / 2:
        return None
    reason = f"The CPU waits {_time(waited_ns)} for the GPU, so the GPU seems to run work that the trace lacks."
    return Verdict(None, "untraced_work", reason)


def _one_long_step(step: ObservedStep) -> Verdict | None:
    windows = step.row["step_window_ns"] if step.row else None
    if not windows or windows["n"] <= 2 or windows["max"] < _STALL * windows["median"]:
        return None
    usual_ns = (step.step_ns or 0) - (windows["max"] - windows["median"]) / windows["n"]
    idle_without_it = (step.busy_ns or 0) <= (1 - _TRACED_HOST_IDLE) * usual_ns
    if idle_without_it:
        return None
    longest, median = _time(windows["max"]), _time(windows["median"])
    return Verdict(None, "stall", f"Much of the idle time is in one step of {longest} (median {median}).")


def _thin_margin(step: ObservedStep, context: RunContext, idle: float) -> Verdict | None:
    if idle >= _TRACED_HOST_IDLE or _is_idle_untraced(step, context):
        return None
    reason = f"The GPU is idle {idle:.0%} of the time, which may be tracing's doing."
    if cause := main_cause(step):
        reason += f" It waits longest while the CPU is {HOST_IS[cause]}."
    return Verdict(None, "thin_margin", reason)


def _is_idle_untraced(step: ObservedStep, context: RunContext) -> bool:
    """A load also timed its steps with a prompt. Where those prompts were longer, so was the GPU's work."""
    load = context.load_steps.get(step.row["scenario"]) if step.row else None
    if not (step.row and step.row["prefill_tokens"] and step.busy_ns and load and load["prompt_step_ms"]):
        return False
    longer = (load["prefill_tokens"] / load["prompt_steps"]) / (step.row["prefill_tokens"] / step.row["steps"])
    return step.busy_ns * max(longer, 1) <= (1 - HOST_IDLE) * load["prompt_step_ms"] * 1e6


def _by_communication(step: ObservedStep) -> Verdict | None:
    if (share := step.class_share("communication")) < _COMMUNICATION:
        return None
    reason = f"Communication, with its waits for other ranks, takes {share:.0%} of kernel time."
    return Verdict("communication", "communication", reason)


def _by_slow_kernel(estimate: StepEstimate) -> Verdict | None:
    return Verdict("kernel", "slow_kernel", slow_sentences(estimate.slow_kernel)) if estimate.slow_kernel else None


def _by_counters(step: ObservedStep, work: StepWork | None, rates: Roofline | None) -> Verdict | None:
    """As `_by_roofline`, with measured shares in place of the estimated ones. It needs no model."""
    if not step.counters:
        return None
    bandwidth, tensor = step.counters["dram_active"], step.counters["tensor_active"]
    if bandwidth is None or tensor is None or _computes_outside_tensor_cores(tensor, bandwidth, rates):
        return None
    if unfused := _unfused(step, max(tensor, bandwidth)):
        return unfused
    if max(tensor, bandwidth) < NEAR_PEAK:
        return Verdict(None, "small_kernels", "The counters show the GPU far from its peak FLOP/s and bandwidth.")
    if tensor > bandwidth:
        return _compute_bound(step, f"While the GPU is busy, its tensor cores are a measured {tensor:.0%} active.")
    return _memory_bound(work, f"While busy, the GPU reaches a measured {bandwidth:.0%} of peak bandwidth.")


def _computes_outside_tensor_cores(tensor: float, bandwidth: float, rates: Roofline | None) -> bool:
    """Such arithmetic, as in float32, shows only in the estimate."""
    if not rates:
        return False
    estimated = rates["compute_share"] or 0
    return tensor < NEAR_PEAK <= estimated and estimated > bandwidth


def _by_roofline(step: ObservedStep, context: RunContext, estimate: StepEstimate) -> Verdict:
    work, rates = estimate.work, estimate.rates
    if missing := _without_gpu_or_model(context):
        return missing
    if estimate.over_peak:
        return Verdict(None, "over_peak", "The estimate is more than the GPU's peak allows, so an assumption is wrong.")
    if not rates:
        return Verdict(None, "no_tokens", "The steps' token counts are unknown.")
    compute, bandwidth = rates["compute_share"], rates["bandwidth_share"]
    if compute is None or bandwidth is None:
        gpu = context.gpu_names[0] if context.gpu_names else "the GPU"
        return Verdict(None, "no_peaks", f"The peaks of {gpu} are unknown.")
    neither = _unfused(step, max(compute, bandwidth)) or _far_from_peaks(step, max(compute, bandwidth))
    is_least = bool(estimate.experts and estimate.experts["assumes"] == "fewest")
    if is_least and (neither or compute > bandwidth):  # more bytes would give another verdict
        return Verdict(None, "no_routing", "The limit depends on how many experts a step touches, which is unknown.")
    if neither:
        return neither
    reaches = "While busy, the GPU reaches" if step.busy_ns else "The GPU reaches"
    if compute > bandwidth:
        return _compute_bound(step, f"{reaches} an estimated {compute:.0%} of peak FLOP/s.")
    share = f"{bandwidth:.0%} or more" if is_least else f"{bandwidth:.0%}"
    return _memory_bound(work, f"{reaches} an estimated {share} of peak bandwidth.")


def _without_gpu_or_model(context: RunContext) -> Verdict | None:
    if context.off_gpu and not context.peaks:
        where = "on a CPU" if context.device == "cpu" else "on another machine"
        return Verdict(None, "no_gpu", f"The model ran {where}, so there are no kernels or GPU peaks to judge by.")
    if not context.model:
        return Verdict(None, "odd_model" if context.model_fault else "no_model", context.why_no_model)
    return None


def _unfused(step: ObservedStep, peak_share: float) -> Verdict | None:
    share = step.class_share(*STREAMING_CLASSES)
    if share < _STREAMING or peak_share >= 0.5:
        return None
    return Verdict("memory", "unfused", f"Kernels that only move data take {share:.0%} of kernel time.")


def _far_from_peaks(step: ObservedStep, peak_share: float) -> Verdict | None:
    reason = "The GPU is far from both its peak FLOP/s and its peak bandwidth."
    if step.busy_ns and peak_share < NEAR_PEAK:
        return Verdict(None, "small_kernels", reason)
    if not step.busy_ns and peak_share < _NEAR_PEAK_UNTRACED:
        return Verdict(None, "no_trace", reason)
    return None


def _compute_bound(step: ObservedStep, reason: str) -> Verdict:
    worth_fusing = step.class_share(*STREAMING_CLASSES) >= _WORTH_FUSING
    return Verdict("compute", "unfused" if worth_fusing else "compute", reason)


def _memory_bound(work: StepWork | None, reason: str) -> Verdict:
    if not work:
        return Verdict("memory", "memory", reason)
    return Verdict("memory", "cache" if work.cache_bytes > work.weight_bytes else "weights", reason)


def _time(time_ns: float | None) -> str:
    return numbers.nanoseconds(time_ns).text

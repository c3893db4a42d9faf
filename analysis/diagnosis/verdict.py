"""Decides what limits a phase, and words the evidence."""

from dataclasses import dataclass

from harness.analysis.base import numbers
from harness.analysis.base.stats import ratio
from harness.analysis.diagnosis.advice import next_step
from harness.analysis.diagnosis.context import NO_MODEL, RunContext
from harness.analysis.diagnosis.observed import HOST_IDLE, STREAMING_CLASSES, Observed
from harness.analysis.diagnosis.step_advice import advise_step
from harness.analysis.diagnosis.waiting import CAUSES, main_cause, wait_sentences
from harness.analysis.roofline.work import StepWork, roofline, step_work
from harness.analysis.schema.diagnosis import Bound, Diagnosis, Roofline

_TRACED_HOST_IDLE = 0.6  # tracing can make a step half as long again, which turns 40% idle into 60%
_SHARED_HOST_IDLE = 0.7  # one busy neighbour takes half of the time, which turns 40% idle into 70%
_SHARED_GPU = "Another process used the GPU, and its time counts as idle."
_COMMUNICATION = 0.35  # of kernel time
_STREAMING = 2 / 3  # of kernel time, in kernels that only move data
_WORTH_FUSING = 1 / 3
_NEAR_PEAK = 0.15  # over busy time; below it, the kernels are too small to meet either limit
_NEAR_PEAK_UNTRACED = 0.45  # over the whole step; only this high does it rule out a mostly idle GPU
_FEW_LOST = 0.01  # graph launches without kernels, per step
_STALL = 3  # the longest step over the median one


@dataclass(frozen=True)
class _Verdict:
    bound: Bound | None
    situation: str  # a key of the advice table
    reason: str


def diagnose_phase(seen: Observed, context: RunContext) -> Diagnosis:
    if lost := _lost_kernels(seen, context):
        return lost
    work = rates = None
    if context.model and seen.step and (time_ns := seen.busy_ns or seen.step_ns):
        work = step_work(context.model.layout, seen.step)
        rates = roofline(work, time_ns * seen.gpus / 1e9, "busy" if seen.busy_ns else "step", context.peaks)
    doubt = _doubt(seen, context)
    host = None if doubt else _by_idle_time(seen, context)
    verdict = (
        host or _by_communication(seen) or _by_counters(seen, work, rates) or _by_roofline(seen, context, work, rates)
    )
    findings = [verdict, doubt] if doubt else [verdict]
    lead = " ".join(finding.reason for finding in findings)
    # Without these doubts, the idle time is the engine's own.
    wait = None if doubt and doubt.situation != "thin_margin" else wait_sentences(seen)
    wait = f"{wait} {_SHARED_GPU}" if wait and context.shared_gpu else wait
    evidence = [lead, "" if host else _busy(seen), wait, _tracing(seen), _measured(seen, rates), _rates(rates)]
    evidence += [_classes(seen), _launches(seen)]
    advice = advise_step(seen, context, work, rates)
    return Diagnosis(
        bound=verdict.bound,
        evidence=[sentence for sentence in evidence if sentence],
        wait=wait,
        next_step=" ".join(next_step(finding.situation, seen, context, advice) for finding in findings),
        advice=advice,
        step_ns=seen.step_ns,
        idle_share=seen.idle_share,
        launches_per_step=seen.launches_per_step,
        graph_share=seen.graph_share,
        roofline=rates,
    )


def _lost_kernels(seen: Observed, context: RunContext) -> Diagnosis | None:
    """A graph whose kernels the profiler lost looks like an idle GPU."""
    empty = seen.row["waits"].get("empty_graph_launches", 0) if seen.row else 0
    if not seen.row or empty <= _FEW_LOST * seen.row["steps"]:
        return None
    return Diagnosis(
        bound=None,
        evidence=[f"The trace lacks the kernels of {empty:,} graph launches, so busy and idle time are unknown."],
        wait=None,
        next_step=next_step("lost_kernels", seen, context, []),
        advice=[],
        step_ns=None,
        idle_share=None,
        launches_per_step=None,
        graph_share=None,
        roofline=None,
    )


def over_peak(rates: Roofline | None) -> bool:
    return rates is not None and max(rates["compute_share"] or 0, rates["bandwidth_share"] or 0) > 1


def _by_idle_time(seen: Observed, context: RunContext) -> _Verdict | None:
    if (seen.idle_share or 0) < HOST_IDLE:
        return None
    reason = f"{_busy(seen)} {_SHARED_GPU}" if context.shared_gpu else _busy(seen)
    return _Verdict("host", "host_graphs" if (seen.graph_share or 0) > 0.5 else "host", reason)


def _doubt(seen: Observed, context: RunContext) -> _Verdict | None:
    """Why idle time, though long, does not show that the host is the limit."""
    idle = seen.idle_share or 0
    if context.shared_gpu and HOST_IDLE <= idle < _SHARED_HOST_IDLE:
        return _Verdict(None, "shared_gpu", f"The GPU seems {idle:.0%} idle. {_SHARED_GPU}")
    if context.pipelined and idle >= HOST_IDLE:
        return _Verdict(None, "pipeline", f"A stage is idle {idle:.0%} of the time, and may be waiting for the others.")
    if seen.timed or idle < HOST_IDLE:
        return None
    if (
        seen.row
        and (waited_ns := seen.row["waits"]["sync_ns"]) - context.traced_work_ns > (seen.row["window_ns"] or 0) / 2
    ):
        reason = f"The CPU waits {_time(waited_ns)} for the GPU, so the GPU seems to run work that the trace lacks."
        return _Verdict(None, "untraced_work", reason)
    windows = seen.row["step_window_ns"] if seen.row else None
    if windows and windows["n"] > 2 and windows["max"] >= _STALL * windows["median"]:
        usual_ns = (seen.step_ns or 0) - (windows["max"] - windows["median"]) / windows["n"]
        if (seen.busy_ns or 0) > (1 - _TRACED_HOST_IDLE) * usual_ns:
            longest, median = _time(windows["max"]), _time(windows["median"])
            return _Verdict(None, "stall", f"Much of the idle time is in one step of {longest} (median {median}).")
    if idle < _TRACED_HOST_IDLE:
        most = f" It waits longest while the CPU is {CAUSES[cause].doing}." if (cause := main_cause(seen)) else ""
        reason = f"The GPU is idle {idle:.0%} of the time, which may be tracing's doing.{most}"
        return _Verdict(None, "thin_margin", reason)
    return None


def _by_communication(seen: Observed) -> _Verdict | None:
    if (share := seen.class_share("communication")) < _COMMUNICATION:
        return None
    reason = f"Communication, with its waits for other ranks, takes {share:.0%} of kernel time."
    return _Verdict("communication", "communication", reason)


def _by_counters(seen: Observed, work: StepWork | None, rates: Roofline | None) -> _Verdict | None:
    """As `_by_roofline`, with measured shares in place of the estimated ones. It needs no model."""
    if not seen.counters or (bandwidth := seen.counters["dram_active"]) is None:
        return None
    if (tensor := seen.counters["tensor_active"]) is None:
        return None
    # Arithmetic outside the tensor cores, as in float32, shows only in the estimate.
    estimated = (rates["compute_share"] or 0) if rates and not over_peak(rates) else 0
    if tensor < _NEAR_PEAK <= estimated and estimated > bandwidth:
        return None
    if (share := seen.class_share(*STREAMING_CLASSES)) >= _STREAMING and max(tensor, bandwidth) < 0.5:
        return _Verdict("memory", "unfused", f"Kernels that only move data take {share:.0%} of kernel time.")
    if max(tensor, bandwidth) < _NEAR_PEAK:
        return _Verdict(None, "small_kernels", "The counters show the GPU far from its peak FLOP/s and bandwidth.")
    if tensor > bandwidth:
        reason = f"While the GPU is busy, its tensor cores are a measured {tensor:.0%} active."
        return _Verdict("compute", "unfused" if share >= _WORTH_FUSING else "compute", reason)
    situation = "memory" if not work else "cache" if work.cache_bytes > work.weight_bytes else "weights"
    return _Verdict("memory", situation, f"While busy, the GPU reaches a measured {bandwidth:.0%} of peak bandwidth.")


def _by_roofline(seen: Observed, context: RunContext, work: StepWork | None, rates: Roofline | None) -> _Verdict:
    if context.device in ("cpu", "remote") and not context.peaks:
        where = "on a CPU" if context.device == "cpu" else "on another machine"
        return _Verdict(None, "no_gpu", f"The model ran {where}, so there are no kernels or GPU peaks to judge by.")
    if not context.model:
        known = context.no_model != NO_MODEL
        return _Verdict(None, "odd_model" if known else "no_model", context.no_model)
    if not work or not rates:
        return _Verdict(None, "no_tokens", "The steps' token counts are unknown.")
    compute, bandwidth = rates["compute_share"], rates["bandwidth_share"]
    if over_peak(rates):
        return _Verdict(None, "over_peak", "The estimate is over 100% of the GPU's peak, so an assumption is wrong.")
    if compute is None or bandwidth is None:
        return _Verdict(None, "no_peaks", f"The peaks of {', '.join(context.gpu_names[:1]) or 'the GPU'} are unknown.")
    if (share := seen.class_share(*STREAMING_CLASSES)) >= _STREAMING and max(compute, bandwidth) < 0.5:
        return _Verdict("memory", "unfused", f"Kernels that only move data take {share:.0%} of kernel time.")
    if max(compute, bandwidth) < (_NEAR_PEAK if seen.busy_ns else _NEAR_PEAK_UNTRACED):
        reason = "The GPU is far from both its peak FLOP/s and its peak bandwidth."
        return _Verdict(None, "small_kernels" if seen.busy_ns else "no_trace", reason)
    reaches = f"{'While busy, the' if seen.busy_ns else 'The'} GPU reaches an estimated"
    if compute > bandwidth:
        return _Verdict(
            "compute", "unfused" if share >= _WORTH_FUSING else "compute", f"{reaches} {compute:.0%} of peak FLOP/s."
        )
    situation = "cache" if work.cache_bytes > work.weight_bytes else "weights"
    return _Verdict("memory", situation, f"{reaches} {bandwidth:.0%} of peak bandwidth.")


def _time(time_ns: float | None) -> str:
    return numbers.nanoseconds(time_ns).text


def _busy(seen: Observed) -> str:
    if seen.idle_share is None:
        return ""
    busy = min(seen.busy_ns or 0, seen.step_ns or 0)
    span = f"{_time(seen.step_ns)} {'untraced' if seen.timed else 'traced'} step"
    return f"{'Each' if seen.gpus > 1 else 'The'} GPU works {_time(busy)} of a {span} ({seen.idle_share:.0%} idle)."


def _tracing(seen: Observed) -> str:
    if seen.idle_share is None:
        return ""
    if seen.timed:
        return "Busy time is the trace's and step time the timed pass's, so idle time that tracing caused is left out."
    return "Tracing inflates idle time, and there is no untraced pass to tell by how much."


def _measured(seen: Observed, rates: Roofline | None) -> str:
    if not (seen.row and (counters := seen.counters)):
        return ""
    read, written = (
        numbers.prefixed(ratio(size, seen.row["steps"]), "B").text
        for size in (counters["dram_read_bytes"], counters["dram_write_bytes"])
    )
    least = f", where the estimate for both is {numbers.prefixed(rates['bytes_per_step'], 'B').text}" if rates else ""
    tensor, sm = (numbers.share(share).text for share in (counters["tensor_active"], counters["sm_active"]))
    return f"Measured: a step reads {read} and writes {written}{least}. Active: tensor cores {tensor}, SMs {sm}."


def _rates(rates: Roofline | None) -> str:
    if not rates:
        return ""
    parts = [
        numbers.prefixed(rate, unit).text + ("" if share is None else f" ({numbers.share(share).text} of peak)")
        for rate, unit, share in (
            (rates["flops_per_s"], "FLOP/s", rates["compute_share"]),
            (rates["bytes_per_s"], "B/s", rates["bandwidth_share"]),
        )
    ]
    when = "While busy" if rates["basis"] == "busy" else "Over the whole step"
    return f"{when}, estimated: {parts[0]} and {parts[1]}."


def _classes(seen: Observed) -> str:
    if not seen.row or not seen.row["kernel_ns"]:
        return ""
    names = [entry["kernel_class"] for entry in seen.row["classes"][:3]]
    return "Kernel time: " + ", ".join(f"{name} {seen.class_share(name):.0%}" for name in names) + "."


def _launches(seen: Observed) -> str:
    if not seen.row or seen.launches_per_step is None or seen.graph_share is None:
        return ""
    syncs = seen.row["waits"]["sync_calls"] / seen.row["steps"] / seen.gpus
    return (
        f"Per step, launches: {seen.launches_per_step:,.0f}; synchronizing calls: {syncs:,.1f}; "
        f"kernel time replayed from CUDA graphs: {seen.graph_share:.0%}."
    )

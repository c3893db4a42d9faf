"""The evidence for a verdict, in sentences."""

from harness.analysis.base import numbers
from harness.analysis.base.stats import ratio
from harness.analysis.diagnosis.context import RunContext
from harness.analysis.diagnosis.estimate import StepEstimate
from harness.analysis.diagnosis.observed import ObservedStep
from harness.analysis.diagnosis.operator_words import draft_sentence, experts_sentence
from harness.analysis.diagnosis.verdict import Verdict
from harness.analysis.diagnosis.waiting import SHARED_GPU, busy_sentence, wait_sentences
from harness.analysis.schema.diagnosis import Roofline


def explain(
    step: ObservedStep, verdict: Verdict, doubt: Verdict | None, wait: str | None, estimate: StepEstimate
) -> list[str]:
    """The verdict's own reason comes first."""
    sentences = [f"{verdict.reason} {doubt.reason}" if doubt else verdict.reason]
    if verdict.bound != "host":  # whose reason has said this
        sentences.append(busy_sentence(step))
    sentences += [wait or "", _tracing(step), _measured(step, estimate), _rates(estimate.rates)]
    sentences += [
        experts_sentence(estimate.experts),
        draft_sentence(estimate.operators),
        _classes(step),
        _launches(step),
    ]
    return [sentence for sentence in sentences if sentence]


def wait_explained(step: ObservedStep, context: RunContext, doubt: Verdict | None) -> str | None:
    """What the host does meanwhile, unless the idle time may not be the engine's own."""
    if doubt and doubt.situation != "thin_margin":
        return None
    wait = wait_sentences(step)
    if wait and context.shared_gpu:
        return f"{wait} {SHARED_GPU}"
    return wait


def _tracing(step: ObservedStep) -> str:
    if step.idle_share is None:
        return ""
    if step.timed:
        return "Busy time is the trace's and step time the timed pass's, so idle time that tracing caused is left out."
    return "Tracing inflates idle time, and there is no untraced pass to tell by how much."


def _measured(step: ObservedStep, estimate: StepEstimate) -> str:
    if not (step.row and step.counters):
        return ""
    read = _bytes(ratio(step.counters["dram_read_bytes"], step.row["steps"]))
    written = _bytes(ratio(step.counters["dram_write_bytes"], step.row["steps"]))
    beside = ""
    rests_on_counters = estimate.experts and estimate.experts["basis"] == "counters"
    if estimate.rates and not rests_on_counters:
        beside = f", where the estimate for both is {_bytes(estimate.rates['bytes_per_step'])}"
    tensor = numbers.share(step.counters["tensor_active"]).text
    sm = numbers.share(step.counters["sm_active"]).text
    return f"Measured: a step reads {read} and writes {written}{beside}. Active: tensor cores {tensor}, SMs {sm}."


def _bytes(size: float | None) -> str:
    return numbers.prefixed(size, "B").text


def _rates(rates: Roofline | None) -> str:
    if not rates:
        return ""
    compute = _rate(rates["flops_per_s"], "FLOP/s", rates["compute_share"])
    bandwidth = _rate(rates["bytes_per_s"], "B/s", rates["bandwidth_share"])
    when = "While busy" if rates["basis"] == "busy" else "Over the whole step"
    return f"{when}, estimated: {compute} and {bandwidth}."


def _rate(rate: float, unit: str, peak_share: float | None) -> str:
    text = numbers.prefixed(rate, unit).text
    return text if peak_share is None else f"{text} ({numbers.share(peak_share).text} of peak)"


def _classes(step: ObservedStep) -> str:
    if not step.row or not step.row["kernel_ns"]:
        return ""
    names = [entry["kernel_class"] for entry in step.row["classes"][:3]]
    return "Kernel time: " + ", ".join(f"{name} {step.class_share(name):.0%}" for name in names) + "."


def _launches(step: ObservedStep) -> str:
    if not step.row or step.launches_per_step is None or step.graph_share is None:
        return ""
    syncs = step.row["waits"]["sync_calls"] / step.row["steps"] / step.gpus
    return (
        f"Per step, launches: {step.launches_per_step:,.0f}; synchronizing calls: {syncs:,.1f}; "
        f"kernel time replayed from CUDA graphs: {step.graph_share:.0%}."
    )

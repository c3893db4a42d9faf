"""Which settings could shorten a phase's mean step, and by how much at most.

A bound takes away all the time that the setting can touch, and adds none. No rule advises what is already on.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from harness.analysis.base import numbers
from harness.analysis.diagnosis.context import RunContext
from harness.analysis.diagnosis.observed import HOST_IDLE, STREAMING_CLASSES, Observed
from harness.analysis.diagnosis.settings import WORTH_TRYING, graph_size, vllm_advice
from harness.analysis.roofline.work import StepWork
from harness.analysis.schema.diagnosis import Advice, Goal, Roofline, SettingValue

_VLLM_LARGEST_GRAPH = 512  # its default, in tokens
_SGLANG_SMALLEST_GRAPH_LIMIT = 8  # requests; its default grows with the GPU's memory
_HF_MODES_WITH_GRAPHS = ("reduce-overhead", "max-autotune")


@dataclass(frozen=True)
class _Step:
    seen: Observed
    context: RunContext
    work: StepWork | None
    rates: Roofline | None

    @property
    def helps(self) -> list[Goal]:
        return ["tpot" if self.seen.phase == "decode" else "ttft", "tokens_per_s", "j_per_token"]

    @property
    def tokens(self) -> int | None:
        return math.ceil(self.seen.step.tokens) if self.seen.step else None

    @property
    def busy_share(self) -> float:
        return 1 - (self.seen.idle_share or 0)

    @property
    def peak_share(self) -> float | None:
        """Of the nearer peak, over the time that the rates are based on."""
        if not self.rates:
            return None
        share = max(self.rates["compute_share"] or 0, self.rates["bandwidth_share"] or 0)
        return share if 0 < share <= 1 else None

    @property
    def above_floor(self) -> float | None:
        """The share of the step that is more than its work needs at the GPU's peaks."""
        return None if self.peak_share is None else 1 - self.peak_share * self.busy_share

    @property
    def waiting(self) -> float | None:
        return self.above_floor if self.seen.idle_share is None else self.seen.idle_share

    @property
    def waiting_for_launches(self) -> float | None:
        """Graphs may hide the whole wait behind the GPU's work, but only if some of it is for launches."""
        dispatch_ns = self.seen.idle_ns.get("dispatch", 0) + self.seen.idle_ns.get("graph_launch", 0)
        return 0.0 if self.seen.idle_ns and dispatch_ns < WORTH_TRYING * (self.seen.step_ns or 0) else self.waiting

    @property
    def waiting_or_unfused(self) -> float | None:
        if self.seen.idle_share is None:
            return self.above_floor
        return self.seen.idle_share + self.busy_share * self.seen.class_share(*STREAMING_CLASSES)

    @property
    def waits(self) -> str:
        """A sentence to follow a reason."""
        if not (self.seen.idle_share and self.seen.step_ns):
            return ""
        idle, step = (numbers.nanoseconds(self.seen.step_ns * share).text for share in (self.seen.idle_share, 1))
        return f" The GPU waits {idle} of a {step}{'' if self.seen.timed else ' traced'} {self.seen.phase} step."

    def at_half_the_bytes(self, *classes: str) -> float | None:
        """The share of the step that these kernels would save at the floor of 8-bit values."""
        if self.peak_share is None:
            return None
        share = self.seen.class_share(*classes) if self.seen.row else 1
        return self.busy_share * share * (1 - self.peak_share / 2)

    def vllm(self, code: str, argument: str, value: SettingValue, reason: str, gain: float | None) -> Advice:
        return vllm_advice(code, argument, value, reason, self.helps, gain)

    def other(self, code: str, setting: str, value: SettingValue, reason: str, gain: float | None) -> Advice:
        """`setting` is a flag, or a profile's key."""
        flag, key = (setting, None) if setting.startswith("--") else (None, setting)
        return {**self.vllm(code, "", value, reason, gain), "flag": flag, "key": key}


def advise_step(seen: Observed, context: RunContext, work: StepWork | None, rates: Roofline | None) -> list[Advice]:
    """The gains are shares of this phase's step time."""
    if context.device in ("cpu", "remote") or not seen.step_ns:
        return []
    step = _Step(seen, context, work, rates)
    found = [advice for rule in _RULES.get(context.engine or "", ()) for advice in rule(step)]
    return best_first([advice for advice in found if advice["max_gain"] is None or advice["max_gain"] >= WORTH_TRYING])


def best_first(advice: list[Advice]) -> list[Advice]:
    """What keeps the outputs comes first, then what keeps the engine and the batch, then the most gain."""
    return sorted(advice, key=lambda a: (a["alters_outputs"], a["code"] in ("engine", "batch"), -(a["max_gain"] or 0)))


def _vllm_graphs(step: _Step) -> Iterator[Advice]:
    options, seen = step.context.options, step.seen
    mode, largest = options.get("cudagraph_mode"), options.get("max_cudagraph_capture_size") or _VLLM_LARGEST_GRAPH
    # Without its settings, a vLLM shows as eager by small steps, and not one graph in the whole trace.
    looks_eager = not options and not step.context.has_graphs and 0 < (step.tokens or 0) <= largest
    if options.get("enforce_eager") or (looks_eager and seen.phase == "decode"):
        reason = f"vLLM runs without CUDA graphs{'' if looks_eager else ' or compiled kernels'}.{step.waits}"
        yield step.vllm("eager", "enforce_eager", False, reason, step.waiting_or_unfused)
    elif mode == "NONE" or mode == ("PIECEWISE" if seen.phase == "decode" else "FULL_DECODE_ONLY"):
        how = "partly outside" if mode == "PIECEWISE" else "outside"
        reason = f"Steps run {how} CUDA graphs, since cudagraph_mode is {mode}.{step.waits}"
        yield step.vllm(
            "graph_mode", "compilation_config.cudagraph_mode", "FULL_AND_PIECEWISE", reason, step.waiting_for_launches
        )
    elif (
        step.tokens and step.tokens > largest and (seen.graph_share or 0) < 0.5 and (options or step.context.has_graphs)
    ):
        timed = step.context.outside_graphs_tokens.get(seen.row["scenario"]) if seen.row else None
        size = graph_size(timed or step.tokens, largest, options.get("max_num_batched_tokens"))
        if size >= step.tokens:
            limit = f", whose largest holds {largest:,}" if options else ""
            reason = f"Steps of {step.tokens:,} tokens run outside CUDA graphs{limit}.{step.waits}"
            yield step.vllm("graph_size", "max_cudagraph_capture_size", size, reason, step.waiting_for_launches)


def _vllm_scheduling(step: _Step) -> Iterator[Advice]:
    if step.context.options.get("async_scheduling") is False and step.seen.phase == "decode":
        reason = f"vLLM schedules a step only once the one before has ended.{step.waits}"
        yield step.vllm("async_scheduling", "async_scheduling", True, reason, step.waiting)


def _vllm_precision(step: _Step) -> Iterator[Advice]:
    """Only where the GPU is the limit, and the run is known to use wide values."""
    context, work, rates = step.context, step.work, step.rates
    if not (work and rates and context.model and step.peak_share) or 1 - step.busy_share >= HOST_IDLE:
        return
    computes = (rates["compute_share"] or 0) > (rates["bandwidth_share"] or 0)
    if not computes and work.cache_bytes > work.weight_bytes:
        if context.options.get("cache_dtype") == "auto" and context.wide_cache:
            reason = f"The KV cache is {work.cache_bytes / work.total_bytes:.0%} of the bytes that a step moves."
            yield step.vllm("kv_cache_dtype", "kv_cache_dtype", "fp8", reason, step.at_half_the_bytes("attention"))
    elif not context.narrow_weights and (context.has_fp8 or not computes):
        reason = f"The weights are {work.weight_bytes / work.total_bytes:.0%} of the bytes that a step moves."
        reason = "FLOPs are the limit, and this GPU multiplies twice as fast in FP8." if computes else reason
        yield step.vllm("quantization", "quantization", "fp8", reason, step.at_half_the_bytes("gemm", "moe"))


def _hf(step: _Step) -> Iterator[Advice]:
    if not (profile := step.context.profile):
        return
    hf, seen = profile.hf, step.seen
    if seen.phase == "decode" and all(scenario.use_cache for scenario in profile.scenarios):
        if not hf.compile:
            reason = f"transformers launches each small kernel by itself.{step.waits}"
            yield step.other("compile", "hf.compile", True, reason, step.waiting_or_unfused)
        elif hf.compile_mode not in _HF_MODES_WITH_GRAPHS:
            reason = f"Compiling was not enough: compile mode {hf.compile_mode} has no CUDA graphs.{step.waits}"
            yield step.other("compile_mode", "hf.compile_mode", "reduce-overhead", reason, step.waiting_for_launches)
    kernels = seen.row["top_kernels"] if seen.row and seen.phase == "decode" else []
    if hf.cudnn_attention and not hf.compile and any("cudnn" in kernel["name"] for kernel in kernels):
        reason = f"cuDNN attention may cost CPU time at each new length.{step.waits}"
        yield step.other("cudnn_attention", "hf.cudnn_attention", False, reason, step.waiting)
    if not profile.own_loop_settings and (step.waiting_or_unfused or 0) >= WORTH_TRYING:
        reason = f"vLLM fuses kernels and replays CUDA graphs.{step.waits}"
        yield step.other("engine", "engine", "vllm", reason, step.above_floor)


def _sglang_graphs(step: _Step) -> Iterator[Advice]:
    if step.seen.phase != "decode" or step.seen.graph_share != 0 or not step.seen.step:
        return
    requests = math.ceil(step.seen.step.requests)
    reason = f"Decode steps of {requests:,} requests run outside CUDA graphs.{step.waits}"
    if requests > _SGLANG_SMALLEST_GRAPH_LIMIT:
        yield step.other(
            "graph_size", "--cuda-graph-max-bs", 1 << (requests - 1).bit_length(), reason, step.waiting_for_launches
        )
    elif not step.context.has_graphs:
        yield step.other("eager", "--disable-cuda-graph", False, reason, step.waiting_for_launches)


_RULES: dict[str, tuple[Callable[[_Step], Iterator[Advice]], ...]] = {
    "vllm": (_vllm_graphs, _vllm_scheduling, _vllm_precision),
    "hf": (_hf,),
    "sglang": (_sglang_graphs,),
}

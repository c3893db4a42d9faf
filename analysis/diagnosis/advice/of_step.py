"""Which settings could shorten a phase's mean step, and by how much at most.

A bound takes away all the time that the setting can touch, and adds none. No rule advises what is already on.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from harness.analysis.base import numbers
from harness.analysis.diagnosis.advice import vllm
from harness.analysis.diagnosis.advice.merge.own_form import in_own_form
from harness.analysis.diagnosis.advice.setting import PROFILE_ARGUMENTS, WORTH_TRYING, EngineSetting
from harness.analysis.diagnosis.context import RunContext
from harness.analysis.diagnosis.estimate import StepEstimate
from harness.analysis.diagnosis.observed import HOST_IDLE, STREAMING_CLASSES, ObservedStep
from harness.analysis.roofline.work import StepWork
from harness.analysis.schema.diagnosis import Advice, Goal, Roofline, SlowKernel
from harness.analysis.serving.graphs import decodes_in_pieces

if TYPE_CHECKING:
    from harness.analysis.runfolder.profile import Profile

_SGLANG_SMALLEST_GRAPH_LIMIT = 8  # requests; its default grows with the GPU's memory
# For a linear back end of vLLM's, the value of --linear-backend whose kernels take the same weights on the same GPUs.
_VLLM_OTHER_BACKENDS = {
    "CutlassFp8BlockScaledMMKernel": "triton",
    "DeepGemmFp8BlockScaledMMKernel": "triton",
    "FlashInferFp8DeepGEMMDynamicBlockScaledKernel": "triton",
    "CutlassInt8ScaledMMLinearKernel": "triton",
}
_HF_MODES_WITH_GRAPHS = ("reduce-overhead", "max-autotune")


@dataclass(frozen=True)
class _StepFacts:
    """What the rules read. Each share is of the step's time, and None where it is unknown."""

    step: ObservedStep
    context: RunContext
    work: StepWork | None
    rates: Roofline | None
    slow_kernel: SlowKernel | None

    @property
    def is_decode(self) -> bool:
        return self.step.phase == "decode"

    @property
    def tokens(self) -> int:
        """0 if they are unknown."""
        return math.ceil(self.step.size.tokens) if self.step.size else 0

    @property
    def busy_share(self) -> float:
        return 1 - (self.step.idle_share or 0)

    @property
    def peak_share(self) -> float | None:
        """Of the nearer peak, over the time that the rates are based on."""
        if not self.rates:
            return None
        share = max(self.rates["compute_share"] or 0, self.rates["bandwidth_share"] or 0)
        return share if 0 < share <= 1 else None

    @property
    def above_floor(self) -> float | None:
        """What is more than its work needs at the GPU's peaks."""
        return None if self.peak_share is None else 1 - self.peak_share * self.busy_share

    @property
    def waiting(self) -> float | None:
        return self.above_floor if self.step.idle_share is None else self.step.idle_share

    @property
    def waiting_for_launches(self) -> float | None:
        """Graphs may hide the whole wait behind the GPU's work, but only if some of it is for launches."""
        idle_ns = self.step.idle_ns
        launching_ns = idle_ns.get("dispatch", 0) + idle_ns.get("graph_launch", 0)
        if idle_ns and launching_ns < WORTH_TRYING * (self.step.step_ns or 0):
            return 0.0
        return self.waiting

    @property
    def waiting_or_unfused(self) -> float | None:
        if self.step.idle_share is None:
            return self.above_floor
        return self.step.idle_share + self.busy_share * self.step.class_share(*STREAMING_CLASSES)

    def at_half_the_bytes(self, *classes: str) -> float | None:
        """What these kernels would save at the floor of 8-bit values."""
        if self.peak_share is None:
            return None
        share = self.step.class_share(*classes) if self.step.row else 1
        return self.busy_share * share * (1 - self.peak_share / 2)

    def advise(self, setting: EngineSetting, reason: str, gain: float | None) -> Advice:
        helps: list[Goal] = ["tpot" if self.is_decode else "ttft", "tokens_per_s", "j_per_token"]
        return setting.advised(reason, helps, gain)

    def advise_for_wait(self, setting: EngineSetting, reason: str, gain: float | None) -> Advice:
        """The reason goes on to say how long the GPU waits."""
        step = self.step
        if step.idle_share and step.step_ns:
            idle, whole = numbers.nanoseconds(step.step_ns * step.idle_share), numbers.nanoseconds(step.step_ns)
            traced = "" if step.timed else " traced"
            reason += f" The GPU waits {idle.text} of a {whole.text}{traced} {step.phase} step."
        return self.advise(setting, reason, gain)


def advise_step(step: ObservedStep, context: RunContext, estimate: StepEstimate) -> list[Advice]:
    """The gains are shares of this phase's step time."""
    if context.off_gpu or not step.step_ns:
        return []
    facts = _StepFacts(step, context, estimate.work, estimate.rates, estimate.slow_kernel)
    found = [advice for rule in _RULES.get(context.engine, ()) for advice in rule(facts)]
    worth_it = [advice for advice in found if advice["max_gain"] is None or advice["max_gain"] >= WORTH_TRYING]
    return [in_own_form(advice, context) for advice in worth_it]


def best_first(advice: list[Advice]) -> list[Advice]:
    """What keeps the outputs comes first, then what matters end to end, then what keeps the engine and the batch."""

    def rank(each: Advice) -> tuple[bool, bool, bool, float]:
        gain = each["max_end_to_end_gain"]
        is_slight = gain is not None and gain < WORTH_TRYING
        return each["alters_outputs"], is_slight, each["code"] in ("engine", "batch"), -(gain or 0)

    return sorted(advice, key=rank)


def _vllm_graphs(facts: _StepFacts) -> Iterator[Advice]:
    options = facts.context.engine_options
    setting = vllm.for_graphs(facts.context, with_prompt=not facts.is_decode)
    if setting == vllm.GRAPHS_ON:
        reason = "vLLM runs without CUDA graphs or compiled kernels."
        yield facts.advise_for_wait(vllm.GRAPHS_ON, reason, facts.waiting_or_unfused)
    elif _looks_eager(facts):
        yield facts.advise_for_wait(vllm.GRAPHS_ON, "vLLM runs without CUDA graphs.", facts.waiting_or_unfused)
    elif setting:
        how = "partly outside" if decodes_in_pieces(options) else "outside"
        reason = f"Steps run {how} CUDA graphs, since cudagraph_mode is {options['cudagraph_mode']}."
        yield facts.advise_for_wait(setting, reason, facts.waiting_for_launches)
    elif _outgrows_graphs(facts):
        yield from _vllm_graph_size(facts)


def _looks_eager(facts: _StepFacts) -> bool:
    """Without its settings, a vLLM shows as eager by small decode steps, and not one graph in the whole trace."""
    if facts.context.engine_options or facts.context.has_graphs:
        return False
    return facts.is_decode and 0 < facts.tokens <= vllm.largest_graph(facts.context)


def _outgrows_graphs(facts: _StepFacts) -> bool:
    may_have_graphs = bool(facts.context.engine_options) or facts.context.has_graphs
    mostly_outside = (facts.step.graph_share or 0) < 0.5
    return may_have_graphs and mostly_outside and facts.tokens > vllm.largest_graph(facts.context)


def _vllm_graph_size(facts: _StepFacts) -> Iterator[Advice]:
    """A window holds few of a load's steps, so the size is chosen for all of them."""
    context, row = facts.context, facts.step.row
    of_load = context.load_steps.get(row["scenario"]) if row else None
    usual_tokens = of_load["outside_graphs_tokens"] if of_load else None
    size = vllm.graph_size(context, usual_tokens or facts.tokens)
    if size >= facts.tokens:
        limit = f", whose largest holds {vllm.largest_graph(context):,}" if context.engine_options else ""
        reason = f"Steps of {facts.tokens:,} tokens run outside CUDA graphs{limit}."
        yield facts.advise_for_wait(vllm.for_graph_size(size), reason, facts.waiting_for_launches)


def _vllm_scheduling(facts: _StepFacts) -> Iterator[Advice]:
    if facts.is_decode and facts.context.engine_options.get("async_scheduling") is False:
        reason = "vLLM schedules a step only once the one before has ended."
        yield facts.advise_for_wait(vllm.ASYNC_SCHEDULING, reason, facts.waiting)


def _vllm_backend(facts: _StepFacts) -> Iterator[Advice]:
    slow, step = facts.slow_kernel, facts.step
    if not (slow and step.step_ns) or 1 - facts.busy_share >= HOST_IDLE:
        return
    if other := _VLLM_OTHER_BACKENDS.get(slow["backend"] or ""):
        name = "linear_backend"
        setting = EngineSetting(name, other, "--linear-backend", PROFILE_ARGUMENTS + name, argument=name)
        reason = f"In {step.phase} steps {slow['backend']} reaches at most {slow['high_share']:.0%} of its roofline."
        yield facts.advise(setting, reason, min(slow["step_headroom_ns"] / step.step_ns, facts.busy_share))


def _vllm_precision(facts: _StepFacts) -> Iterator[Advice]:
    """Only where the GPU is the limit, and the run is known to use wide values."""
    work, rates = facts.work, facts.rates
    if not (work and rates and facts.peak_share) or facts.slow_kernel or 1 - facts.busy_share >= HOST_IDLE:
        return
    if (rates["compute_share"] or 0) > (rates["bandwidth_share"] or 0):
        if facts.context.has_fp8:
            yield from _vllm_weights(facts, "FLOPs are the limit, and this GPU multiplies twice as fast in FP8.")
    elif work.cache_bytes <= work.weight_bytes:
        share = work.weight_bytes / work.total_bytes
        yield from _vllm_weights(facts, f"The weights are {share:.0%} of the bytes that a step moves.")
    elif setting := vllm.narrow_cache(facts.context):
        reason = f"The KV cache is {work.cache_bytes / work.total_bytes:.0%} of the bytes that a step moves."
        yield facts.advise(setting, reason, facts.at_half_the_bytes("attention"))


def _vllm_weights(facts: _StepFacts, reason: str) -> Iterator[Advice]:
    if not facts.context.narrow_weights:
        yield facts.advise(vllm.NARROW_WEIGHTS, reason, facts.at_half_the_bytes("gemm", "moe"))


def _hf(facts: _StepFacts) -> Iterator[Advice]:
    if not (profile := facts.context.profile):
        return
    if facts.is_decode:
        yield from _hf_compiling(facts, profile)
        yield from _hf_cudnn(facts, profile)
    if not profile.own_loop_settings and (facts.waiting_or_unfused or 0) >= WORTH_TRYING:
        setting = EngineSetting("engine", "vllm", key="engine")
        yield facts.advise_for_wait(setting, "vLLM fuses kernels and replays CUDA graphs.", facts.above_floor)


def _hf_compiling(facts: _StepFacts, profile: "Profile") -> Iterator[Advice]:
    if not all(scenario.use_cache for scenario in profile.scenarios):
        return
    if not profile.hf.compile:
        reason = "transformers launches each small kernel by itself."
        yield facts.advise_for_wait(EngineSetting("compile", True, key="hf.compile"), reason, facts.waiting_or_unfused)
    elif profile.hf.compile_mode not in _HF_MODES_WITH_GRAPHS:
        setting = EngineSetting("compile_mode", "reduce-overhead", key="hf.compile_mode")
        reason = f"Compiling was not enough: compile mode {profile.hf.compile_mode} has no CUDA graphs."
        yield facts.advise_for_wait(setting, reason, facts.waiting_for_launches)


def _hf_cudnn(facts: _StepFacts, profile: "Profile") -> Iterator[Advice]:
    if not facts.step.row or profile.hf.compile or not profile.hf.cudnn_attention:
        return
    if any("cudnn" in kernel["name"] for kernel in facts.step.row["top_kernels"]):
        setting = EngineSetting("cudnn_attention", False, key="hf.cudnn_attention")
        yield facts.advise_for_wait(setting, "cuDNN attention may cost CPU time at each new length.", facts.waiting)


def _sglang_graphs(facts: _StepFacts) -> Iterator[Advice]:
    if not facts.is_decode or facts.step.graph_share != 0 or not facts.step.size:
        return
    requests = math.ceil(facts.step.size.requests)
    if requests > _SGLANG_SMALLEST_GRAPH_LIMIT:
        setting = EngineSetting("graph_size", 1 << (requests - 1).bit_length(), flag="--cuda-graph-max-bs")
    elif not facts.context.has_graphs:
        setting = EngineSetting("eager", False, flag="--disable-cuda-graph")
    else:
        return
    reason = f"Decode steps of {requests:,} requests run outside CUDA graphs."
    yield facts.advise_for_wait(setting, reason, facts.waiting_for_launches)


_RULES: dict[str | None, tuple[Callable[[_StepFacts], Iterator[Advice]], ...]] = {
    "vllm": (_vllm_graphs, _vllm_scheduling, _vllm_backend, _vllm_precision),
    "hf": (_hf,),
    "sglang": (_sglang_graphs,),
}

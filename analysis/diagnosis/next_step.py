"""What to try next, in words: the settings that address a verdict's situation, and what no setting can say."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from harness.analysis.diagnosis.advice.engines import levers_of
from harness.analysis.diagnosis.advice.words import as_typed, at_most
from harness.analysis.diagnosis.context import RunContext
from harness.analysis.diagnosis.observed import ObservedStep
from harness.analysis.diagnosis.verdict import Situation
from harness.analysis.diagnosis.waiting import main_cause
from harness.analysis.schema.diagnosis import Advice
from harness.analysis.schema.trace import IdleCause


class NextStep(NamedTuple):
    action: str  # one sentence, which a headline quotes
    more: str = ""

    @property
    def text(self) -> str:
        return f"{self.action} {self.more}".strip()


class _Remedy(NamedTuple):
    codes: tuple[str, ...]  # of the advice that addresses a situation
    afterwards: str


_NOT_KERNELS = "Faster kernels will not help."
_NOT_BATCH = "A larger batch will not help."
_NOT_PER_REQUEST = "A larger batch helps only with the part that is not per request."
_SMALLER_MODEL = "First check --model: one that is smaller than the traced one looks the same."

# `_filled` puts in {batch}, {Batch} and {viewer}.
_ANY_ENGINE: dict[Situation, NextStep] = {
    "host": NextStep("Launch fewer kernels, with CUDA graphs or torch.compile, or {batch}.", _NOT_KERNELS),
    "slow_kernel": NextStep(
        "Try another of the engine's back ends for these products, or another format of the weights.", _NOT_BATCH
    ),
    "no_routing": NextStep("Trace with --counters, or under `harness load --nsys`, to measure the experts that run."),
    "host_graphs": NextStep(
        "Look at the CPU work between the CUDA graphs in {viewer}, or use a faster CPU.",
        f"Scheduling, sampling and detokenizing are the usual costs. {_NOT_PER_REQUEST}",
    ),
    "communication": NextStep(
        "Try fewer GPUs per replica, and check the links with `nvidia-smi topo -m`.",
        "Compare the ranks' times too: a rank that waits for a slower one shows it as communication.",
    ),
    "weights": NextStep("{Batch} or quantize the weights, since reading them is the cost."),
    "cache": NextStep(
        "Quantize the KV cache or shorten the contexts, since reading it is the cost.", "A larger batch adds to it."
    ),
    "memory": NextStep("Analyze with --model to see whether the weights or the KV cache are what is read."),
    "compute": NextStep("Use FP8 if the GPU has it, cache shared prefixes, or add GPUs.", _NOT_BATCH),
    "unfused": NextStep(
        "Fuse the elementwise, normalization and copy kernels, with torch.compile or an engine such as vLLM."
    ),
    "small_kernels": NextStep("{Batch}, and see the top kernels: they are too small or too slow for this GPU."),
    "thin_margin": NextStep("To rule out the CPU, time the same work without a profiler, as `harness profile` does."),
    "shared_gpu": NextStep("To rule out the CPU, run again on a GPU that nothing else uses."),
    "stall": NextStep("Warm up at the full shape before tracing, or look at the long step in {viewer}."),
    "pipeline": NextStep("Keep more requests in flight, so that every stage has a step to work on."),
    "lost_kernels": NextStep("Record again, as the warning says."),
    "untraced_work": NextStep(
        "Synchronize before the capture opens, trace several steps, and use a GPU that is not shared."
    ),
    "no_trace": NextStep("Run again with --nsys to see whether the GPU waits for the CPU."),
    "no_gpu": NextStep("Run on a local NVIDIA GPU with --nsys for a verdict."),
    "no_model": NextStep("Analyze with --model and the model's config.json or hub name."),
    "odd_model": NextStep("Go by the kernel classes and the top kernels."),
    "no_tokens": NextStep(
        "Trace ranges that count each step's tokens: a newer engine's, or your own harness.phase('prefill', tokens=N)."
    ),
    "no_peaks": NextStep("Analyze with --peak-tflops and --peak-gb-per-s."),
    "over_peak": NextStep("Check --model, --weight-bits and the peaks."),
}
_MORE_TOKENS = NextStep("{Batch} or use a faster CPU.", _NOT_KERNELS)
_FUSED_ALREADY = NextStep(
    "See the top kernels: the engine leaves these elementwise, normalization and copy kernels unfused."
)
_BY_ENGINE: dict[str | None, dict[Situation, NextStep]] = {
    "vllm": {"host": _MORE_TOKENS, "unfused": _FUSED_ALREADY},
    "sglang": {"host": _MORE_TOKENS, "unfused": _FUSED_ALREADY},
    "hf": {
        "host": _MORE_TOKENS,
        "cache": NextStep(
            "Shorten the contexts, or use an engine whose paged KV cache is only read.",
            "transformers' default cache is also copied at every step.",
        ),
    },
    "ollama": {
        "host": NextStep("Check with `ollama ps` that the whole model is on the GPU, or raise OLLAMA_NUM_PARALLEL."),
        "weights": NextStep("Use a narrower quantization, or share each read of the weights with OLLAMA_NUM_PARALLEL."),
        "cache": NextStep("Read less KV cache, with OLLAMA_KV_CACHE_TYPE=q8_0 or shorter contexts."),
    },
    # A trace cannot tell which program ran llama.cpp's kernels, and Ollama is one of them.
    "llama.cpp": {
        "host": NextStep(
            "Check that the whole model is on the GPU, or serve more requests at once.",
            "For llama-server these are --n-gpu-layers and --parallel; for Ollama, `ollama ps` and "
            "OLLAMA_NUM_PARALLEL.",
        ),
        "weights": NextStep(
            "Use a narrower quantization, or share each read of the weights among more requests.",
            "For llama-server that is --parallel; for Ollama, OLLAMA_NUM_PARALLEL.",
        ),
        "cache": NextStep(
            "Read less KV cache, with the cache type q8_0 or shorter contexts.",
            "For llama-server that is --cache-type-k and --cache-type-v; for Ollama, OLLAMA_KV_CACHE_TYPE.",
        ),
    },
}
_NARROW_ALREADY: dict[Situation, NextStep] = {
    "weights": NextStep("{Batch}, since reading the weights is the cost and they are already quantized."),
    "compute": NextStep(
        "Cache shared prefixes or add GPUs.",
        "A larger batch will not help, and where only the weights are quantized, the GPU still multiplies in 16 bits.",
    ),
    "cache": NextStep("Shorten the contexts, since reading the KV cache is the cost and it is already quantized."),
}
_BY_IDLE_CAUSE: dict[IdleCause, NextStep] = {
    "between_steps": NextStep(
        "Use a faster CPU core, or do less between steps: detokenizing, logprobs and stop strings cost time for each "
        "request.",
        _NOT_PER_REQUEST,
    ),
    "prepare": NextStep("Use a faster CPU core, or {batch} to share the preparation among more tokens.", _NOT_KERNELS),
    "dispatch": NextStep("{Batch}, so that each kernel outlasts the next launch, or use a faster CPU core."),
    "graph_launch": NextStep("{Batch}, so that a graph outlasts the next launch, or use a faster CPU core."),
    "sync": NextStep(
        "Find the calls that read a result back, such as .item() and .cpu(), in {viewer}, and defer them."
    ),
}
_COVER_WITH_GRAPHS = NextStep("Have the server's CUDA graphs cover steps of this size, or use a faster CPU core.")

_FOR_THE_HOST = _Remedy(
    ("eager", "graph_mode", "graph_size", "async_scheduling", "compile", "compile_mode", "cudnn_attention", "engine"),
    _NOT_KERNELS,
)
_REMEDIES: dict[Situation, _Remedy] = {
    "host": _FOR_THE_HOST,
    "host_graphs": _FOR_THE_HOST,
    "unfused": _Remedy(("eager", "compile", "engine"), "That fuses the elementwise, normalization and copy kernels."),
    "slow_kernel": _Remedy(("linear_backend",), "Or use another format of the weights."),
    "weights": _Remedy(("quantization",), "Or {batch}, which shares each read of the weights."),
    "cache": _Remedy(("kv_cache_dtype",), "Or shorten the contexts."),
    "compute": _Remedy(("quantization",), _NOT_BATCH),
}
_TRAITS: dict[str | None, Literal["has_rules", "offloads"]] = {
    "vllm": "has_rules",  # `advice.of_step` has found whether its graphs could do more
    "sglang": "has_rules",
    "hf": "has_rules",
    "ollama": "offloads",  # a layer that it runs on the CPU looks like any cause of waiting
    "llama.cpp": "offloads",
}


def next_step(situation: Situation, step: ObservedStep, context: RunContext, advice: Sequence[Advice]) -> NextStep:
    """The most particular that there is."""
    found = (
        _by_settings(situation, step, context, advice)
        or _if_narrow_already(situation, context)
        or _by_idle_cause(situation, step, context)
        or _BY_ENGINE.get(context.engine, {}).get(situation)
        or _ANY_ENGINE[situation]
    )
    if situation == "slow_kernel" and context.given.model:
        found = found._replace(action=f"{found.action} {_SMALLER_MODEL}")
    return _filled(found, step, context)


def _by_settings(
    situation: Situation, step: ObservedStep, context: RunContext, advice: Sequence[Advice]
) -> NextStep | None:
    if not (remedy := _REMEDIES.get(situation)):
        return None
    settings = [_setting(each, step, context) for each in advice if each["code"] in remedy.codes]
    if not settings:
        return None
    best, *others = settings
    more = remedy.afterwards
    if others:
        more += f" Also try {', or '.join(others)}."
    return NextStep(f"Try {best}.", more)


def _setting(advice: Advice, step: ObservedStep, context: RunContext) -> str:
    notes = []
    if gains := _gains(advice, step):
        notes.append(gains)
    if advice["alters_outputs"]:
        notes.append("it changes the outputs")
    typed = as_typed(advice, in_profile=bool(context.profile))
    return f"{typed} ({'; '.join(notes)})" if notes else typed


def _gains(advice: Advice, step: ObservedStep) -> str:
    """A step's own share flatters, so it comes second, and never alone."""
    whole, own = advice["max_end_to_end_gain"], advice["max_gain"]
    if whole is None or own is None:
        return ""
    text = f"{at_most(whole)} off the {'time' if step.timed else 'traced time'} end to end"
    if step.batch_size:
        text += f" at batch size {step.batch_size}"
    if at_most(own) != at_most(whole):
        text += f", and up to {own:.0%} off a {step.phase} step"
    return text


def _if_narrow_already(situation: Situation, context: RunContext) -> NextStep | None:
    narrow = not context.wide_cache if situation == "cache" else context.narrow_weights
    return _NARROW_ALREADY.get(situation) if narrow else None


def _by_idle_cause(situation: Situation, step: ObservedStep, context: RunContext) -> NextStep | None:
    if situation not in ("host", "host_graphs") or _TRAITS.get(context.engine) == "offloads":
        return None
    if not (cause := main_cause(step)):
        return None
    if cause == "dispatch":
        if context.under_load and not step.graph_share:
            return _COVER_WITH_GRAPHS
        graphs_untried = situation == "host" and _TRAITS.get(context.engine) != "has_rules"
        if graphs_untried:
            return None
    return _BY_IDLE_CAUSE[cause]


def _filled(template: NextStep, step: ObservedStep, context: RunContext) -> NextStep:
    batch = _how_to_batch_more(step, context)
    return NextStep(*(text.format(viewer=context.viewer, batch=batch, Batch=batch.capitalize()) for text in template))


def _how_to_batch_more(step: ObservedStep, context: RunContext) -> str:
    slots, batch_size, name = context.limits.slots, step.batch_size or 0, levers_of(context).SLOTS
    if slots and slots == batch_size:
        return f"raise {name} above {slots:,} with the batch size"
    if slots and slots < batch_size:
        return f"raise {name} above {slots:,}"
    if context.under_load:
        return "let each step hold more tokens"
    return "raise the batch size"

"""What to try next, in words: the settings that address a verdict's situation, and what no setting can say."""

from collections.abc import Sequence

from harness.analysis.diagnosis.context import RunContext
from harness.analysis.diagnosis.observed import Observed
from harness.analysis.diagnosis.settings import as_typed
from harness.analysis.diagnosis.waiting import CAUSES, main_cause
from harness.analysis.schema.diagnosis import Advice

# A headline quotes only the first sentence, so that one is the action.
_ANY_ENGINE = {
    "host": "Launch fewer kernels, with CUDA graphs or torch.compile, or {batch}. Faster kernels will not help.",
    "host_graphs": "Look at the CPU work between the CUDA graphs in {viewer}, or use a faster CPU. Scheduling, "
    "sampling and detokenizing are the usual costs. A larger batch helps only with the part that is not per request.",
    "communication": "Try fewer GPUs per replica, and check the links with `nvidia-smi topo -m`. Compare the ranks' "
    "times too: a rank that waits for a slower one shows it as communication.",
    "weights": "{Batch} or quantize the weights, since reading them is the cost.",
    "cache": "Quantize the KV cache or shorten the contexts, since reading it is the cost. A larger batch adds to it.",
    "memory": "Analyze with --model to see whether the weights or the KV cache are what is read.",
    "compute": "Use FP8 if the GPU has it, cache shared prefixes, or add GPUs. A larger batch will not help.",
    "unfused": "Fuse the elementwise, normalization and copy kernels, with torch.compile or an engine such as vLLM.",
    "small_kernels": "{Batch}, and see the top kernels: they are too small or too slow for this GPU.",
    "thin_margin": "To rule out the CPU, time the same work without a profiler, as `harness profile` does.",
    "shared_gpu": "To rule out the CPU, run again on a GPU that nothing else uses.",
    "stall": "Warm up at the full shape before tracing, or look at the long step in {viewer}.",
    "pipeline": "Keep more requests in flight, so that every stage has a step to work on.",
    "lost_kernels": "Record again, as the warning says.",
    "untraced_work": "Synchronize before the capture opens, trace several steps, and use a GPU that is not shared.",
    "no_trace": "Run again with --nsys to see whether the GPU waits for the CPU.",
    "no_gpu": "Run on a local NVIDIA GPU with --nsys for a verdict.",
    "no_model": "Analyze with --model and the model's config.json or hub name.",
    "odd_model": "Go by the kernel classes and the top kernels.",
    "no_tokens": "Put token counts in the ranges, as in harness.phase('prefill', tokens=N).",
    "no_peaks": "Analyze with --peak-tflops and --peak-gb-per-s.",
    "over_peak": "Check --model, --weight-bits and the peaks.",
}
_ENGINES_WITH_RULES = ("vllm", "sglang", "hf")  # `step_advice` has found whether their graphs could do more
_MORE_TOKENS = "{Batch} or use a faster CPU. Faster kernels will not help."
_FUSED_ALREADY = "See the top kernels: the engine leaves these elementwise, normalization and copy kernels unfused."
_BY_ENGINE = {
    **{("host", engine): _MORE_TOKENS for engine in _ENGINES_WITH_RULES},
    **{("unfused", engine): _FUSED_ALREADY for engine in ("vllm", "sglang")},
    ("host", "ollama"): "Check with `ollama ps` that the whole model is on the GPU, or raise OLLAMA_NUM_PARALLEL.",
    ("weights", "ollama"): "Use a narrower quantization, or share each read of the weights with OLLAMA_NUM_PARALLEL.",
    ("cache", "ollama"): "Read less KV cache, with OLLAMA_KV_CACHE_TYPE=q8_0 or shorter contexts.",
    ("cache", "hf"): "Shorten the contexts, or use an engine whose paged KV cache is only read. transformers' default "
    "cache is also copied at every step.",
}
_NARROW_ALREADY = {
    "weights": "{Batch}, since reading the weights is the cost and they are already quantized.",
    "compute": "Cache shared prefixes or add GPUs. A larger batch will not help, and where only the weights are "
    "quantized, the GPU still multiplies in 16 bits.",
    "cache": "Shorten the contexts, since reading the KV cache is the cost and it is already quantized.",
}
_FOR_THE_HOST = ("eager", "graph_mode", "graph_size", "async_scheduling", "compile", "compile_mode", "cudnn_attention")
# For a situation: the codes of the advice that addresses it, and what follows that advice.
_ADDRESSED = {
    "host": ((*_FOR_THE_HOST, "engine"), " Faster kernels will not help."),
    "host_graphs": ((*_FOR_THE_HOST, "engine"), " Faster kernels will not help."),
    "unfused": (("eager", "compile", "engine"), " That fuses the elementwise, normalization and copy kernels."),
    "weights": (("quantization",), " Or {batch}, which shares each read of the weights."),
    "cache": (("kv_cache_dtype",), " Or shorten the contexts."),
    "compute": (("quantization",), " A larger batch will not help."),
}


def next_step(situation: str, seen: Observed, context: RunContext, advice: Sequence[Advice]) -> str:
    codes, afterwards = _ADDRESSED.get(situation, ((), ""))
    narrow = not context.wide_cache if situation == "cache" else context.narrow_weights
    cause = main_cause(seen) if situation in ("host", "host_graphs") and context.engine != "ollama" else None
    if fitting := [each for each in advice if each["code"] in codes]:
        first, *others = (_setting(each, seen, context) for each in fitting)
        text = f"Try {first}.{afterwards}" + (f" Also try {', or '.join(others)}." if others else "")
    elif narrow and situation in _NARROW_ALREADY:
        text = _NARROW_ALREADY[situation]
    elif cause == "dispatch" and context.served and not seen.graph_share:
        text = "Have the server's CUDA graphs cover steps of this size, or use a faster CPU core."
    elif cause and (cause != "dispatch" or situation == "host_graphs" or context.engine in _ENGINES_WITH_RULES):
        text = CAUSES[cause].remedy
    else:
        text = _BY_ENGINE.get((situation, context.engine or "")) or _ANY_ENGINE[situation]
    batch = "let each step hold more tokens" if context.served else "raise the batch size"
    if context.slots and context.slots <= (seen.batch_size or 0):
        batch = f"raise max_num_seqs above {context.slots:,}"
        batch += " with the batch size" if context.slots == seen.batch_size else ""
    return text.format(viewer=context.viewer, batch=batch, Batch=batch.capitalize())


def _setting(advice: Advice, seen: Observed, context: RunContext) -> str:
    notes = []
    if advice["max_gain"] is not None:
        notes.append(f"at most {advice['max_gain']:.0%} off a {'' if seen.timed else 'traced '}step")
    if advice["alters_outputs"]:
        notes.append("it changes the outputs")
    return as_typed(advice, in_profile=bool(context.profile)) + (f" ({'; '.join(notes)})" if notes else "")

"""What to try next, for each situation that a verdict finds and for the engine that ran."""

from harness.analysis.diagnosis.context import RunContext
from harness.analysis.diagnosis.observed import Observed

# A headline quotes only the first sentence, so that one is the action.
_ANY_ENGINE = {
    "host": "Launch fewer kernels, with CUDA graphs or torch.compile, or raise the batch size. Faster kernels will not "
    "help.",
    "host_graphs": "Look at the CPU work between the CUDA graphs in {viewer}, or use a faster CPU. Scheduling, "
    "sampling and detokenizing are the usual costs. A larger batch helps only with the part that is not per request.",
    "communication": "Try fewer GPUs per replica, and check the links with `nvidia-smi topo -m`. Compare the ranks' "
    "times too: a rank that waits for a slower one shows it as communication.",
    "weights": "Raise the batch size or quantize the weights, since reading them is the cost.",
    "cache": "Quantize the KV cache or shorten the contexts, since reading it is the cost. A larger batch adds to it.",
    "compute": "Use FP8 if the GPU has it, cache shared prefixes, or add GPUs. A larger batch will not help.",
    "unfused": "Fuse the elementwise, normalization and copy kernels, with torch.compile or an engine such as vLLM.",
    "small_kernels": "Try a larger batch, and see the top kernels: they are too small or too slow for this GPU.",
    "thin_margin": "To rule out the host, time the same work without a profiler, as `harness profile` does.",
    "shared_gpu": "To rule out the host, run again on a GPU that nothing else uses.",
    "stall": "Warm up at the full shape before tracing, or look at the long step in {viewer}.",
    "lost_kernels": "Record again, as the warning says.",
    "untraced_work": "Synchronize before the capture opens, trace several steps, and use a GPU that is not shared.",
    "no_trace": "Run again with --nsys to see whether the GPU waits for the host.",
    "no_gpu": "Run on a local NVIDIA GPU with --nsys for a verdict.",
    "no_model": "Analyze with --model and the model's config.json or hub name.",
    "odd_model": "Go by the kernel classes and the top kernels.",
    "no_tokens": "Put token counts in the ranges, as in harness.phase('prefill', tokens=N).",
    "no_peaks": "Analyze with --peak-tflops and --peak-gb-per-s.",
    "over_peak": "Check --model, --weight-bits and the peaks.",
}
# These name our own flags, so they are for runs of `harness profile`.
_OUR_RUN = {
    ("host", "hf"): "Try --engine vllm (CUDA graphs), --set hf.compile=true or a larger batch. Faster kernels will not "
    "help.",
    ("host", "hf compiled"): "Try --engine vllm (CUDA graphs) or a larger batch. Compiling was not enough.",
    ("host", "vllm eager"): "Turn CUDA graphs on with --set vllm.enforce_eager=false.",
    ("cache", "hf"): "Try --engine vllm, whose paged KV cache is only read. transformers' default cache is also "
    "copied at every step.",
    ("unfused", "hf"): "Fuse the elementwise, normalization and copy kernels: --set hf.compile=true or --engine vllm.",
    ("unfused", "vllm eager"): "Let vLLM compile and fuse the model with --set vllm.enforce_eager=false.",
    ("weights", "vllm"): "Raise the batch size, or read fewer bytes of weights with --set vllm.args.quantization=fp8.",
    ("cache", "vllm"): "Read less KV cache, with --set vllm.args.kv_cache_dtype=fp8 or shorter contexts.",
    ("compute", "vllm"): "Try --set vllm.args.quantization=fp8 on Ada or newer. If prompts share a prefix, try "
    "--set vllm.prefix_caching=true. A larger batch will not help.",
}
_BY_ENGINE = {
    ("host", "vllm"): "Batch more tokens per step, or have vLLM's CUDA graphs cover steps of this size. They now run "
    "mostly outside graphs: see cudagraph_capture_sizes and enforce_eager.",
    ("host", "sglang"): "Batch more tokens per step, or have SGLang's CUDA graphs cover these steps. See "
    "--disable-cuda-graph and --cuda-graph-max-bs.",
    ("host", "ollama"): "Check with `ollama ps` that the whole model is on the GPU, or raise OLLAMA_NUM_PARALLEL.",
    ("weights", "ollama"): "Use a narrower quantization, or share each read of the weights with OLLAMA_NUM_PARALLEL.",
    ("cache", "ollama"): "Read less KV cache, with OLLAMA_KV_CACHE_TYPE=q8_0 or shorter contexts.",
}
_NARROW_ALREADY = {
    "weights": "Raise the batch size, since reading the weights is the cost and they are already quantized.",
    "compute": "Cache shared prefixes or add GPUs. A larger batch will not help, and where only the weights are "
    "quantized, the GPU still multiplies in 16 bits.",
}
_CUDNN = " cuDNN attention may cost CPU time at each new length: also try --set hf.cudnn_attention=false."


def next_step(situation: str, seen: Observed, context: RunContext) -> str:
    if situation in _NARROW_ALREADY and context.model and context.model.precision.expert_bits < 16:
        return _NARROW_ALREADY[situation]
    engine = context.engine or ""
    if engine == "hf" and context.profile and context.profile.hf.compile:
        engine = "hf compiled"
    if engine == "vllm" and context.profile and context.profile.vllm.enforce_eager:
        engine = "vllm eager"
    key = (situation, engine)
    advice = (_OUR_RUN.get(key) if context.profile else None) or _BY_ENGINE.get(key) or _ANY_ENGINE[situation]
    advice = advice.replace("{viewer}", context.viewer)
    kernels = seen.row["top_kernels"] if seen.row else []
    if key == ("host", "hf") and seen.phase == "decode" and any("cudnn" in kernel["name"] for kernel in kernels):
        return advice + _CUDNN
    return advice

"""What to try next, for each situation that a verdict finds and for the engine that ran."""

from harness.analysis.diagnosis.observed import Observed
from harness.analysis.diagnosis.setting import Setting

_ANY_ENGINE = {
    "host": "Launch fewer kernels: replay the step from a CUDA graph, fuse it with torch.compile, or raise the batch "
    "size. Faster kernels will not help.",
    "host_graphs": "The step is already a CUDA graph, so look at the CPU work between steps (scheduling, sampling, "
    "detokenizing) in Nsight, or raise the batch size.",
    "communication": "Try fewer GPUs per replica, check the links with `nvidia-smi topo -m`, and compare the ranks' "
    "times: a rank that waits for a slower one shows it as communication.",
    "weights": "Reading the weights is the cost: share it among more requests with a larger batch, or quantize them.",
    "cache": "Reading the KV cache is the cost, and a larger batch adds to it: quantize the cache or shorten contexts.",
    "compute": "A larger batch will not help. Use FP8 if the GPU has it, cache shared prefixes, or add GPUs.",
    "unfused": "Fuse the elementwise, normalization and copy kernels, with torch.compile or an engine such as vLLM.",
    "small_kernels": "The kernels are too small or too slow for this GPU: try a larger batch, and see the top ones.",
    "thin_margin": "Time the same work without nsys, as `harness profile --nsys` does in its timed pass.",
    "stall": "Warm up at the full shape before tracing, or look at the long step in Nsight.",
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
    ("host", "hf"): "Launch fewer kernels: try --engine vllm, which replays CUDA graphs, or --set hf.compile=true, or "
    "a larger batch. Faster kernels will not help.",
    ("host", "hf compiled"): "The model is already compiled: try --engine vllm, which replays CUDA graphs, or a larger "
    "batch.",
    ("host", "vllm eager"): "Turn CUDA graphs on with --set vllm.enforce_eager=false.",
    ("unfused", "hf"): "Fuse the elementwise, normalization and copy kernels: --set hf.compile=true or --engine vllm.",
    ("unfused", "vllm eager"): "Let vLLM compile and fuse the model with --set vllm.enforce_eager=false.",
    ("weights", "vllm"): "Reading the weights is the cost: raise the batch size, or quantize them, as with "
    "--set vllm.args.quantization=fp8.",
    ("cache", "vllm"): "Reading the KV cache is the cost: try --set vllm.args.kv_cache_dtype=fp8, or shorter contexts.",
    ("compute", "vllm"): "A larger batch will not help. Try --set vllm.args.quantization=fp8 on Ada or newer, or "
    "--set vllm.prefix_caching=true if prompts share a prefix.",
}
_BY_ENGINE = {
    ("host", "vllm"): "These steps run mostly outside CUDA graphs: check that eager mode is off and that vLLM's "
    "cudagraph_capture_sizes cover their token counts, or batch more tokens per step.",
    ("host", "sglang"): "These steps run mostly outside CUDA graphs: check --disable-cuda-graph and "
    "--cuda-graph-max-bs, or batch more tokens per step.",
    ("host", "ollama"): "Check with `ollama ps` that the whole model is on the GPU, or raise OLLAMA_NUM_PARALLEL.",
    ("weights", "ollama"): "Reading the weights is the cost: use a narrower quantization, or share it among "
    "concurrent requests with OLLAMA_NUM_PARALLEL.",
    ("cache", "ollama"): "Reading the KV cache is the cost: try OLLAMA_KV_CACHE_TYPE=q8_0, or shorter contexts.",
}
_NARROW_ALREADY = {
    "weights": "Reading the weights is the cost, and they are already quantized: raise the batch size.",
    "compute": "A larger batch will not help. Cache shared prefixes or add GPUs; weights that are quantized alone "
    "still multiply in 16 bits, and cost time to unpack.",
}
_CUDNN = " cuDNN attention may cost CPU time at each new length: also try --set hf.cudnn_attention=false."


def next_step(situation: str, seen: Observed, setting: Setting) -> str:
    if situation in _NARROW_ALREADY and setting.model and setting.model.precision.expert_bits < 16:
        return _NARROW_ALREADY[situation]
    key = (situation, _variant(setting))
    advice = (_OUR_RUN.get(key) if setting.profile else None) or _BY_ENGINE.get(key) or _ANY_ENGINE[situation]
    if key == ("host", "hf") and seen.phase == "decode" and seen.row:
        advice += _CUDNN * any("cudnn" in kernel["name"] for kernel in seen.row["top_kernels"])
    return advice


def _variant(setting: Setting) -> str:
    if setting.engine == "hf" and setting.option("hf", "compile"):
        return "hf compiled"
    if setting.engine == "vllm" and setting.option("vllm", "enforce_eager"):
        return "vllm eager"
    return setting.engine or ""

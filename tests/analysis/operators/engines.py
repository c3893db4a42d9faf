"""Made-up steps, with each right answer. None is a recording, and compiled kernels' names are only typical ones.

The orders of latent attention and of shared experts are those of vLLM 0.26's Python source.
"""

import json
from typing import NamedTuple

from harness.analysis.evidence.options import Options
from harness.analysis.pipeline import summarize
from harness.analysis.schema.options import DiagnosisOptions
from tests.analysis.trace.synthetic import Synthetic


class Kernel(NamedTuple):
    operator: str
    name: str
    stream: int = 7


LLAMA = {
    "model_type": "llama", "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 3,
    "num_attention_heads": 8, "num_key_value_heads": 2, "vocab_size": 32000,
}  # fmt: skip
MIXTRAL = LLAMA | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
QWEN_MOE = LLAMA | {
    "model_type": "qwen2_moe", "num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 2048,
}  # fmt: skip
DEEPSEEK = LLAMA | {
    "model_type": "deepseek_v3", "num_key_value_heads": 8, "q_lora_rank": 256, "kv_lora_rank": 128,
    "qk_nope_head_dim": 64, "qk_rope_head_dim": 32, "v_head_dim": 64, "n_routed_experts": 16, "n_shared_experts": 1,
    "num_experts_per_tok": 4, "moe_intermediate_size": 512, "first_k_dense_replace": 1,
}  # fmt: skip
HYBRID = LLAMA | {
    "model_type": "qwen3_5_text", "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_key_head_dim": 64, "linear_value_head_dim": 64,
    "linear_conv_kernel_dim": 4, "head_dim": 128,
}  # fmt: skip

GEMM = "nvjet_tst_64x8_64x16_4x1_v_bz_TNT"
NORM = Kernel("norm", "vllm::fused_add_rms_norm_kernel<c10::BFloat16, 8>")
SILU = "vllm::act_and_mul_kernel<c10::BFloat16, &vllm::silu_kernel<c10::BFloat16>, true>"
ATTEND = [
    Kernel("rope", "vllm::rotary_embedding_kernel<c10::BFloat16, true>"),
    Kernel("kv_write", "vllm::reshape_and_cache_flash_kernel<__nv_bfloat16>"),
    Kernel("attention", "flashinfer::BatchDecodeWithPagedKVCacheKernel<2, 1>"),
    Kernel("attention", "flashinfer::PersistentVariableLengthMergeStatesKernel<8>"),
]
ALL_REDUCE = Kernel("communication", "vllm::cross_device_reduce_1stage<__nv_bfloat16, 2>")
FUSED_ALL_REDUCE = Kernel(
    "communication", "flashinfer::trtllm_allreduce_fusion::allreduce_fusion_kernel_oneshot_lamport"
)


def torch(operator, functor):
    return Kernel(operator, f"at::native::vectorized_elementwise_kernel<4, at::native::{functor}<float> >")


def plain(operator):
    return [Kernel(operator, GEMM)]


def split_k(operator):
    return [*plain(operator), Kernel(operator, "cublasLt::splitKreduce_kernel<32, 16, int>")]


def fp8(operator):
    return [
        Kernel("quantize", "vllm::dynamic_per_token_scaled_fp8_quant_kernel_strided<c10::BFloat16>"),
        Kernel(operator, "cutlass::device_kernel<vllm::cutlass_3x_gemm_sm90_fp8<cutlass::float_e4m3_t> >"),
    ]


def marlin(operator):
    return [Kernel(operator, f"marlin::Marlin<__half, 256, {blocks}>") for blocks in (4, 1)]


def awq(operator):
    return [
        Kernel(operator, "vllm::awq::gemm_forward_4bit_cuda_m16nXk32<128>"),
        Kernel(operator, "at::native::reduce_kernel<128, 4, at::native::ReduceOp<c10::Half, sum_functor<float> > >"),
    ]


def bitsandbytes(operator):
    return [Kernel("quantize", "kDequantizeBlockwise<__nv_bfloat16, 512, 64, 8, 2>"), *plain(operator)]


def lora(operator):
    return [*plain(operator), Kernel(operator, "_lora_shrink_kernel"), Kernel(operator, "_lora_expand_kernel")]


def mlp(product=plain):
    return [*product("gate_up_proj"), Kernel("activation", SILU), *product("down_proj")]


def layer(product=plain, block=None, between=(NORM,), attend=ATTEND):
    return [*product("qkv_proj"), *attend, *product("o_proj"), *between, *(block or mlp(product)), *between]


def step(*layers, gather=()):
    """One layer stands for three alike."""
    return [
        Kernel("prepare", "_compute_slot_mappings_kernel"),
        Kernel("embedding", "at::native::indexSelectSmallIndex<c10::BFloat16>"),
        Kernel("norm", "vllm::rms_norm_kernel<c10::BFloat16>"),
        *(kernel for one in (layers if layers[1:] else layers * 3) for kernel in one),
        *plain("lm_head"),
        *gather,
        torch("sampling", "direct_copy_kernel_cuda"),
        Kernel("sampling", "at::native::reduce_kernel<512, 1, at::native::ArgMaxOps<float> >"),
    ]


TOP_K = Kernel("router", "vllm::moe::topkGatingSoftmax<4, 8, 4>")
EXPERTS = [
    Kernel("experts", "vllm::moe::moe_align_block_size_kernel<int>"),
    Kernel("experts", "vllm::moe::count_and_sort_expert_tokens_kernel<int>"),
    Kernel("experts", "fused_moe_kernel"),
    Kernel("experts", SILU),
    Kernel("experts", "fused_moe_kernel"),
    Kernel("experts", "vllm::moe::moe_sum_kernel<c10::BFloat16, 2>"),
]
ROUTED = [*plain("router"), TOP_K, *EXPERTS]
BLACKWELL = [
    *plain("router"),
    Kernel("router", "moe::dev::routing::routingCustom::routingIndicesClusterKernel<float>"),
    Kernel(
        "experts", "bmm_E2m1_E2m1E2m1_Fp32_Ab16_Bb16_Cb16_t128x8x512u2_s5_et128x8_rM_TN_transOut_swiGlu_dynB_sm100f"
    ),
    Kernel("experts", "Bmm_Bfloat16_E2m1E2m1_Fp32_t128x16x256_s6_et128x16_TN_transOut_bN_clmp_dynBatch_sm100f"),
    Kernel("experts", "moe::dev::finalize::finalizeKernelVecLoad<float>"),
]
SHARED_FIRST = [*mlp(), *plain("router"), *ROUTED]
SHARED_LAST = [*ROUTED, *mlp(split_k)]
# Qwen2-MoE gates its shared expert. vLLM runs that after the router's product, or beside the routed experts.
_GATED = [*mlp(), *plain("router")]
SHARED_AFTER_ROUTER = [*plain("router"), *_GATED, TOP_K, *EXPERTS]
SHARED_BESIDE = [*ROUTED[:4], *(kernel._replace(stream=13) for kernel in _GATED), *ROUTED[4:]]
QUANTIZED_SHARED = [*plain("router"), *mlp(fp8), TOP_K, *EXPERTS]
BATCHED = [*ROUTED[:2], *(Kernel("experts", name) for name in ("batched_triton_kernel", SILU, "batched_triton_kernel"))]
LOOPED = [
    *plain("router"),
    Kernel("router", "softmax_warp_forward<float, 3>"),
    Kernel("router", "at::native::sbtopk::gatherTopK<float>"),
    *[Kernel("experts", GEMM), torch("experts", "silu_kernel"), Kernel("experts", GEMM), Kernel("experts", GEMM)] * 2,
]
LATENT = [
    NORM,
    *plain("qkv_proj"),
    NORM,
    ATTEND[0],
    Kernel("kv_write", "vllm::concat_and_cache_mla_kernel<__nv_bfloat16>"),
    *plain("qkv_proj"),
    Kernel("attention", "flash::flash_fwd_splitkv_mla_kernel<576>"),
    *plain("qkv_proj"),
]
_INDEXER = ("vllm::indexer_k_quant_and_cache_kernel<float>", "deep_gemm::sm90_fp8_mqa_logits<64>", "topKPerRowDecode")
SPARSE = [*LATENT[:4], *plain("qkv_proj") * 2, *(Kernel("attention", name) for name in _INDEXER), *LATENT[4:]]
_FLASH = Kernel("attention", "cutlass::device_kernel<flash::FlashAttnFwdSm90<192> >")
LATENT_PREFILL = [*LATENT[:6], _FLASH]
# A later chunk expands the cached context and merges its result; then the decoding requests take their own path.
LATENT_MIXED = [
    *LATENT_PREFILL,
    *plain("attention"),
    _FLASH,
    Kernel("attention", "merge_attn_states_kernel"),
    *plain("attention"),
    *LATENT[6:],
]
DELTA_RULE = [
    *plain("qkv_proj"),
    Kernel("attention", "_causal_conv1d_update_kernel"),
    Kernel("attention", "fused_recurrent_gated_delta_rule_fwd_kernel"),
    Kernel("norm", "layer_norm_fwd_kernel"),
]
UNFUSED_ATTENTION = [
    *plain("qkv_proj") * 2,
    *plain("attention"),
    torch("attention", "MulFunctor"),
    Kernel("attention", "softmax_warp_forward<float, 9>"),
    *plain("attention"),
]


def write(path, steps, ranks=1):
    """Every step is one graph, at batch 4. The kernel at place n lasts 10 µs and n ns."""
    trace = Synthetic()
    for pid in range(1, ranks + 1):
        trace.rows["TARGET_INFO_GPU"].append((pid - 1, "NVIDIA H100 80GB HBM3", None))
        for number, kernels in enumerate(steps):
            at = number * 10**7
            trace.range("decode p=0 d=4 c=400 r=4", at, at + 100, pid=pid)
            launch = trace.call(at + 1, "cudaGraphLaunch_v10000", pid=pid)
            for place, kernel in enumerate(kernels):
                start = at + 1000 + place * 11_000
                trace.work(launch, start, start + 10_000 + place, pid, gpu=pid - 1, name=kernel.name)
                rows = trace.rows["CUPTI_ACTIVITY_KIND_KERNEL"]
                rows[-1] = (*rows[-1][:3], kernel.stream, *rows[-1][4:])
    return trace.write(path)


def expected(kernels, times=1):
    sums = {}
    for place, kernel in enumerate(kernels):
        sums[kernel.operator] = sums.get(kernel.operator, 0) + (10_000 + place) * times
    return sums


def summary_of(path, model, **options):
    """`model` is a config, a name or None."""
    if isinstance(model, dict):
        (config := path.with_name("config.json")).write_text(json.dumps(model))
        model = str(config)
    return summarize([path], Options(diagnosis=DiagnosisOptions(model=model), **options))


def operators(summary, phase="decode"):
    (row,) = (row for row in summary["phases"] if row["phase"] == phase)
    for key in "kernels", "kernel_ns":
        assert sum(one[key] for one in row["operators"]) == row[key]
    return {one["operator"]: one for one in row["operators"]}


def times(summary, phase="decode"):
    return {name: one["kernel_ns"] for name, one in operators(summary, phase).items()}

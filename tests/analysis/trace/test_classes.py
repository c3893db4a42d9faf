import sqlite3
from collections import Counter
from contextlib import closing

import pytest

from harness.analysis.base.errors import UsageError
from harness.analysis.trace import classes, kernel_rules
from harness.analysis.trace.classes import kind_of, load_classifier, roles_of
from harness.analysis.trace.kernel_rules import built_in_rules
from harness.analysis.trace.kernel_traits import NO_ROLE, KernelKind, Role, class_traits

# Model-labelled names in the style of each library, with template arguments cut short.
NAMES = {
    "gemm": [
        "nvjet_sm90_tst_256x8_64x6_4x1_v_bz_TNT",
        "ampere_bf16_s16816gemm_bf16_128x128_ldg8_f2f_stages_32x5_tn",
        "sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize128x128x64_warpgroupsize1x1x1_execute_kernel__5x_cublas",
        "volta_sgemm_128x64_nn",
        "std::enable_if<!T7, void>::type internal::gemvx::kernel<int, int, __half>(cublasGemvParamsEx<T1>)",
        "void cutlass::Kernel2<cutlass_80_tensorop_bf16_s16816gemm_relu_bf16_64x64_32x6_tn_align8>(T1::Params)",
        "void cutlass::device_kernel<vllm::cutlass_3x_gemm_sm90_fp8<cutlass::float_e4m3_t>::GemmKernel>(T1::Params)",
        "void marlin::Marlin<__half, (long)1125899906843648, (int)256>(const int4 *, const int4 *)",
        "void deep_gemm::sm90_fp8_gemm_1d2d_impl<(unsigned int)0, (deep_gemm::GemmType)0>(float *)",
        "void kgemm_4bit_inference_naive<__nv_bfloat16, (int)128, (int)16>(int, int, int, T1 *)",
        "void mul_mat_vec_q<(ggml_type)12, (int)1>(const void *, const void *, float *)",
        "void mul_mat_q_stream_k_fixup<(ggml_type)12, (int)64>(const int *)",
        "_w8a8_block_fp8_matmul",
        "triton_tem_fused_mm_silu_3",
        "void tensorrt_llm::kernels::weight_only::kernel<KernelDetails<FP16DetailsA>>(T1 *)",
    ],
    "attention": [
        "void vllm::paged_attention_v2_kernel<unsigned short, (vllm::Fp8KVCacheDataType)0>(float *)",
        "void pytorch_flash::flash_fwd_splitkv_kernel<Flash_fwd_kernel_traits<(int)128>>(Flash_fwd_params)",
        "fmha_cutlassF_bf16_aligned_64x128_rf_sm80(PyTorchMemEffAttention::AttentionKernel<cutlass::bfloat16_t>)",
        "void flashinfer::BatchDecodeWithPagedKVCacheKernel<(flashinfer::PosEncodingMode)0>(T9)",
        "void flashinfer::PersistentVariableLengthMergeStatesKernel<(unsigned int)8>(T5 *)",
        "void cutlass::device_kernel<flash::enable_sm90_or_later<flash::FlashAttnFwdSm90<cutlass::gemm::X>>>(T1)",
        "kernel_unified_attention_2d",
        "_fwd_grouped_kernel_stage1",
        "_fwd_kernel",
        "void tensorrt_llm::kernels::mmha::masked_multihead_attention_kernel<unsigned short>(Params)",
        "kernel_mha",
        "void flash_attn_ext_f16<(int)128>(const char *)",
        "void soft_max_f32<(bool)1>(const float *)",
        "cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16_knob_7_64x128x128_4x1x1_kernel0_0",
        "void <unnamed>::softmax_warp_forward<float, float, float, (int)9>(T2 *)",
        "fused_recurrent_gated_delta_rule_fwd_kernel",
    ],
    "normalization": [
        "std::enable_if<T2>(int)0&&vllm::_typeConvert<T1>::exists, void>::type vllm::fused_add_rms_norm_kernel<T>()",
        "void flashinfer::norm::FusedAddRMSNormKernel<(unsigned int)8, __nv_bfloat16>(T2 *)",
        "void rms_norm_f32<(int)1024>(const float *, float *)",
        "void vllm::rms_norm_static_fp8_quant_kernel<c10::BFloat16>(T2 *)",
        "void tensorrt_llm::kernels::generalRmsNorm<__half2>(const T1 *)",
        "triton_red_fused__to_copy_add_mean_mul_pow_rsqrt_0",
        "_layer_norm_fwd_kernel",
    ],
    "elementwise": [
        "void vllm::act_and_mul_kernel<c10::BFloat16, &vllm::silu_kernel<c10::BFloat16>>(T1 *)",
        "void flashinfer::activation::act_and_mul_kernel<__nv_bfloat16, &silu>(T1 *)",
        "void unary_gated_op_kernel<&op_silu, float>(const T2 *)",
        "void k_bin_bcast<&op_add, float, float, float>(const T2 *)",
        "triton_poi_fused_mul_silu_slice_1",
        "void at::native::vectorized_elementwise_kernel<(int)8, at::native::GeluCUDAKernelImpl(T &)>(int, T2, T3)",
    ],
    "rope": [
        "void vllm::rotary_embedding_kernel<c10::BFloat16, (bool)1>(const long *, T1 *)",
        "void flashinfer::BatchQKApplyRotaryPosIdsCosSinCacheKernel<(bool)0>(T5 *)",
        "void rope_neox<(bool)1, (bool)0, float>(const T3 *)",
        "_triton_mrope_forward",
    ],
    "kv_and_copies": [
        "void vllm::reshape_and_cache_flash_kernel<__nv_bfloat16, (vllm::Fp8KVCacheDataType)0>(const T1 *)",
        "void vllm::concat_and_cache_mla_kernel<__nv_bfloat16>(const T1 *)",
        "void flashinfer::AppendPagedKVCacheKernel<(unsigned int)128>(paged_kv_t)",
        "create_flashinfer_kv_indices_triton",
        "void k_set_rows<float, long, __half>(const T1 *)",
        "void cpy_f32_f16<&cpy_1_f32_f16>(const char *)",
        "void at::native::<unnamed>::CatArrayBatchedCopy<OpaqueType<(unsigned int)2>>(T1 *)",
    ],
    "quantization": [
        "void kDequantizeBlockwise<__nv_bfloat16, (int)512, (int)64>(float *, unsigned char *)",
        "void kInt8VectorQuant<__half, (int)1024, (int)1>(T1 *)",
        "void vllm::dynamic_per_token_scaled_fp8_quant_kernel<c10::BFloat16>(T2 *)",
        "void marlin::gptq_marlin_repack_kernel<(int)256>(const unsigned int *)",
        "quantize_q8_1(const float *, void *, long)",
        "_per_token_group_quant_fp8",
    ],
    "moe": [
        "fused_moe_kernel",
        "void vllm::moe::topkGatingSoftmax<(int)4, (int)8>(const float *)",
        "void marlin_moe_wna16::Marlin<__half>(const int4 *)",
        "void tensorrt_llm::kernels::cutlass_kernels::expandInputRowsKernel<__nv_bfloat16>(const T1 *)",
    ],
    "sampling": [
        "void flashinfer::sampling::TopKTopPSamplingFromProbKernel<(unsigned int)1024>(T6 *)",
        "void at::native::reduce_kernel<(int)512, at::native::ReduceOp<float, at::native::ArgMaxOps<float>>>(T3)",
        "void at_cuda_detail::cub::DeviceSegmentedRadixSortKernel<Policy900>(const T4 *)",
        "void tensorrt_llm::kernels::batchApplyPenalty<float>(const T1 *)",
    ],
    "communication": [
        "ncclDevKernel_AllReduce_Sum_bf16_RING_LL(ncclDevKernelArgsStorage<(unsigned long)4096>)",
        "void vllm::cross_device_reduce_1stage<__nv_bfloat16, (int)2>(vllm::RankData *)",
        "void flashinfer::trtllm_allreduce_fusion::allreduce_fusion_kernel_oneshot_lamport<float>(Params)",
        "void deep_ep::internode_ll::dispatch<(bool)1>(void *)",
    ],
    "unclassified": ["k_prefill(float *, int)", "my_kernel", "", "<<<(", "=1+1"],
}


# Names that hold another class's words, and ROCm's.
MISLEADING = {
    "bmm_Bfloat16_E2m1E2m1_Fp32_Ab16_Bb16_t128x8x512_s5_et128x8_m128x8x64_c1x1x1_rM_TN_transOut_dynB_sm100f": "moe",
    "bmm_MxE4m3_MxE2m1MxE4m3_Fp32_t128x8x256_s3_et128x8_m128x8x32_rM_TN_biasM_swiGlu_dynBatch_sm100f": "moe",
    "void cutlass::device_kernel<dpsk::grouped_gemm::cuda::m_grouped_fp8_ptp128c::GemmKernel>(Params)": "moe",
    "triton_poi_fused_marlin_gemm_mul_silu_slice_3": "elementwise",
    "triton_poi_fused_constant_pad_nd_moe_forward_0": "elementwise",
    "triton_poi_fused_add_all_reduce_1": "elementwise",
    "triton_red_fused_cutlass_scaled_mm_mul_silu_1": "elementwise",
    "triton_red_fused_fused_add_rms_norm_marlin_gemm_1": "normalization",
    "triton_red_fused__to_copy_add_mean_moe_forward_mul_pow_rsqrt_0": "normalization",
    "triton_red_fused_mm_mul_sigmoid_t_2": "gemm",
    "void tensorrt_llm::kernels::fp8_blockscale_gemm::scale_1x128_kernel<__nv_bfloat16>(float*)": "quantization",
    "void dpsk::ep::internode::dispatch<false, 4, true, 4>(int4*)": "communication",
    "Cijk_Alik_Bljk_BBS_BH_Bias_HA_S_SAV_UserArgs_MT64x32x256_MI16x16x1_SN_LDSB1": "gemm",
    "void wvSplitK_hf_sml_<__hip_bfloat16, 64, 2, 16, 8, 2, 1>(int, int)": "gemm",
    "void ck_tile::kentry<1, ck_tile::Rmsnorm2dFwd<Pipeline>>(Kargs)": "normalization",
    "void ck_tile::kentry<2, ck_tile::MoeSortingKernel<Problem>>(Kargs)": "moe",
    "aiter::pa_bf16_noquant_gqa8_1tg_4w": "attention",
    "_finalize_matmul_scatter_bf16": "moe",
    "_reduce_grouped": "moe",
    "__amd_rocclr_copyBuffer": "kv_and_copies",
    "void vllm::topKPerRowPrefill<512, false>(const float*, int*)": "attention",
    "void deep_gemm::sm100_paged_mqa_logits<1u, 32u>(unsigned int)": "attention",
    "_gemma_rmsnorm_kernel": "normalization",
    "void flashinfer::norm::GemmaRMSNormKernel<8>(float*)": "normalization",
    "_gemma4_routing_kernel": "moe",
    "void cutlass::Kernel<Launch>(GemmArguments)": "gemm",
    "stopping_criteria_mask": "elementwise",
}


def test_a_kernel_is_not_classed_by_its_neighbours_or_namespace():
    classify = load_classifier()
    assert {name: classify(name) for name in MISLEADING} == MISLEADING


@pytest.mark.parametrize("expected", NAMES)
def test_kernels_of_other_libraries(expected):
    classify = load_classifier()
    assert {name: classify(name) for name in NAMES[expected] if classify(name) != expected} == {}


@pytest.mark.parametrize("name", ["qwen2_eager", "vllm_0_26", "two_gpus_2026_2", "autograd_2025_1", "minimal_schema"])
def test_under_3_percent_of_a_real_trace_is_unclassified(trace, name):
    classify, class_ns = load_classifier(), Counter()
    query = "SELECT value, end - start FROM CUPTI_ACTIVITY_KIND_KERNEL JOIN StringIds ON id = demangledName"
    with closing(sqlite3.connect(trace(name))) as db:
        for kernel, time_ns in db.execute(query):
            class_ns[classify(kernel)] += time_ns
    assert class_ns["unclassified"] < 0.03 * class_ns.total()
    assert class_ns["gemm"] > 0.05 * class_ns.total()


def test_a_users_rules_go_first(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text(
        '[[rule]]\nclass = "head"\nregex = "^NVJET.*_TNT$"\n[[rule]]\nclass = "mine"\nname = "K_Prefill"\n',
        encoding="utf-8-sig",
    )
    classify = load_classifier(path)
    assert [classify(name) for name in ("nvjet_TNT", "nvjet_NNT", "k_prefill(int)")] == ["head", "gemm", "mine"]
    assert classify("other<k_prefill>(int)") == "unclassified"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[[rule]", "not TOML"),
        ('gemm = ["x"]', "nothing else"),
        ("rule = [1]", "no class"),
        ('[[rule]]\nclass = "x"', "matches nothing"),
        ('[[rule]]\nclass = "x"\nnames = ["y"]', "unknown key names"),
        ('[[rule]]\nclass = "x"\nname = "y"\nkind = "norm"', "unknown key kind"),
        ('[[rule]]\nclass = "x"\nregex = "("', "does not compile"),
        ('[[rule]]\nclass = "x"\nname = [""]', "not empty"),
    ],
)
def test_a_bad_table_names_its_fault(tmp_path, text, cause):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(UsageError, match=cause):
        load_classifier(tmp_path / "bad.toml")


DECODES = Role.ATTENTION | Role.DECODE_ATTENTION
NORMS = Role.NORM | Role.PER_TOKEN


def traits(name, classify=None):
    kernel_class = (classify or load_classifier())(name)
    return kernel_class, kind_of(name, kernel_class).name.lower(), roles_of(name, kernel_class)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("void cublasLt::splitKreduce_kernel<32, 16, int>(Params)", ("gemm", "product_tail", Role.PRODUCT)),
        ("void cutlass::Kernel2<cutlass_80_s16816gemm_relu_bf16>(Params)", ("gemm", "product", Role.PRODUCT)),
        ("void vllm::moe::moe_sum_vec_kernel<float>(float*)", ("moe", "expert_helper", Role.PRODUCT)),
        ("void vllm::moe::moeTopK<256, int>(float const*)", ("moe", "routing", Role.PRODUCT)),
        ("void vllm::paged_attention_v2_kernel<Fp8KVCacheDataType>(float*)", ("attention", "attention", DECODES)),
        ("smxx::decode::get_mla_metadata_kernel(Params)", ("attention", "plan", NO_ROLE)),
        ("void (anonymous namespace)::mla_plan_kernel(int*)", ("attention", "plan", NO_ROLE)),
        ("softmax_warp_backward", ("attention", "softmax", Role.ATTENTION | Role.TRAINING)),
        (
            "void vllm::concat_and_cache_mla_rope_fused_kernel<float>()",
            ("rope", "rope", Role.PER_TOKEN | Role.CACHE_WRITE),
        ),
        ("void at::native::CatArrayBatchedCopy<float>()", ("kv_and_copies", "concatenate", Role.CACHE_WRITE)),
        ("_relu_squared_static_fp8_quant_kernel", ("quantization", "activation", Role.PER_TOKEN)),
        ("triton_poi_fused_xielu_0", ("elementwise", "activation", Role.PER_TOKEN)),
        ("triton_red_fused_rmsnorm_0", ("normalization", "norm", NORMS)),
        ("triton_red_fused_embedding_rms_norm_0", ("normalization", "embedding_with_norm", NORMS | Role.EMBEDDING)),
        ("triton_red_fused_mm_mul_sigmoid_t_2", ("gemm", "compiled", Role.PRODUCT)),
        ("_gumbel_sample_kernel", ("sampling", "choice", Role.CHOICE)),
        ("_sample_step_kernel", ("sampling", "choice", NO_ROLE)),
        ("void fast_hadamard_transform_kernel<Traits>(HadamardParamsBase)", ("elementwise", "general", NO_ROLE)),
        ("fused_adamw_kernel", ("unclassified", "unknown", Role.TRAINING)),
        ("_rejection_kernel", ("sampling", "verification", Role.CHOICE)),
        ("_get_num_sampled_and_rejected_kernel", ("sampling", "sampling", NO_ROLE)),
        ("my_metadata_sum", ("unclassified", "unknown", NO_ROLE)),
    ],
)
def test_a_name_gives_the_class_the_kind_and_the_roles(name, expected):
    assert traits(name) == expected


def test_the_operators_and_phase_inference_agree_on_what_a_kernel_does():
    told_by_kind = {
        KernelKind.PRODUCT: Role.PRODUCT,
        KernelKind.EXPERT_PRODUCT: Role.PRODUCT,
        KernelKind.ATTENTION: Role.ATTENTION,
        KernelKind.NORM: Role.NORM,
        KernelKind.ACTIVATION: Role.PER_TOKEN,
        KernelKind.CACHE_WRITE: Role.CACHE_WRITE,
        KernelKind.GATHER: Role.EMBEDDING,
    }
    seen = set()
    for rule in built_in_rules():
        for word in (*rule.patterns.name, *rule.patterns.anywhere, *rule.hints.name, *rule.hints.anywhere):
            kind = kind_of(word, rule.kernel_class)
            if kind in told_by_kind:
                assert told_by_kind[kind] in roles_of(word, rule.kernel_class), word
                seen.add(kind)
    assert seen == told_by_kind.keys()


def test_no_word_of_a_rule_is_hidden_by_an_earlier_rule_of_its_class():
    for rule in built_in_rules():
        for word in (*rule.patterns.name, *rule.patterns.anywhere):
            if rule.kind and rule.kind != class_traits(rule.kernel_class).usual_kind:
                assert kind_of(word, rule.kernel_class) == rule.kind, word


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("my_mm", ("gemm", "product", Role.PRODUCT)),
        ("my_mm_splitk_reduce", ("gemm", "product_tail", Role.PRODUCT)),
        ("my_decode", ("attention", "attention", DECODES)),
        ("my_silu", ("mine", "unknown", Role.PER_TOKEN)),
    ],
)
def test_a_users_class_gets_the_kinds_and_roles_of_that_class(tmp_path, name, expected):
    rules = {"gemm": "my_mm", "attention": "my_decode", "mine": "my_silu"}
    path = tmp_path / "mine.toml"
    path.write_text("".join(f'[[rule]]\nclass = "{one}"\nname = "{word}"\n' for one, word in rules.items()))
    assert traits(name, load_classifier(path)) == expected


@pytest.fixture
def add_rule(tmp_path, monkeypatch):
    """Puts a rule at the head of a copy of the built-in table."""

    def forget():
        for cached in kernel_rules._built_in_table, built_in_rules, classes._rules_for, classes._rules_of_second_jobs:
            cached.cache_clear()

    def add(text):
        (path := tmp_path / "classes.toml").write_text(f"[[rule]]\n{text}\n{kernel_rules._BUILT_IN.read_text()}")
        monkeypatch.setattr(kernel_rules, "_BUILT_IN", path)
        forget()

    yield add
    forget()


def test_a_new_kernel_is_one_rule(add_rule):
    assert traits("_sparse_logits_kernel") == ("sampling", "sampling", NO_ROLE)
    add_rule('class = "attention"\nkind = "attention"\ntells = "decode_attention"\nname = "sparse_logits"')
    assert traits("_sparse_logits_kernel") == ("attention", "attention", DECODES)


@pytest.mark.parametrize(
    ("line", "cause"),
    [('kind = "nrom"', "one of: product,"), ('tells = ["decode"]', "decode_attention"), ('hint = "y"', "hint.name")],
)
def test_a_slip_in_the_built_in_table_names_the_choices(add_rule, line, cause):
    add_rule(f'class = "gemm"\nname = "x"\n{line}')
    with pytest.raises(UsageError, match=cause):
        load_classifier()

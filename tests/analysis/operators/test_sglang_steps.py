"""SGLang's steps on an NVIDIA GPU. Their kernels' names and order are those of its source, in 0.5.16."""

import pytest

from harness.analysis.trace.classes import UNCLASSIFIED, load_classifier, roles_of
from harness.analysis.trace.kernel_traits import Role
from tests.analysis.operators import engines as e
from tests.analysis.operators.engines import Kernel, expected, plain, split_k, summary_of, times, write

INDEX = "at::native::index_elementwise_kernel<128, 4, at::native::gpu_index_kernel<at::native::index_kernel_impl> >"
INDEX_PUT = "at::native::index_elementwise_kernel<128, 4, at::native::index_put_kernel_impl<OpaqueType<8> > >"
COPY = (
    "at::native::elementwise_kernel<128, 4, at::native::gpu_kernel_impl_nocast<at::native::direct_copy_kernel_cuda> >"
)
SCAN = ("at_cuda_detail::cub::DeviceScanInitKernel<int>", "at_cuda_detail::cub::DeviceScanKernel<long>")
ARGMAX = "at::native::reduce_kernel<512, 1, at::native::ReduceOp<float, at::native::ArgMaxOps<float> > >"
NORM = Kernel("norm", "void flashinfer::norm::FusedAddRMSNormKernel<8u, __nv_bfloat16>(T2 *, T2 *)")
ROPE = Kernel("rope", "void <unnamed>::fused_rope_kernel<true, 128l, true, __nv_bfloat16, long, 16u>(FusedRopeParams)")
STORE = Kernel("kv_write", "void <unnamed>::store_kvcache<512l, 1, true, long>(<unnamed>::StoreKVCacheParams)")
ACTIVATION = Kernel("activation", "void <unnamed>::act_and_mul_kernel<__nv_bfloat16, (ActivationKind)0, true>()")


def named(operator, *names):
    return [Kernel(operator, name) for name in names]


DECODE = named("attention", "_fwd_grouped_kernel_stage1", "_fwd_kernel_stage2")
ATTENDING = {
    "decode": [ROPE, STORE, *DECODE],
    "extend": [ROPE, STORE, *named("attention", COPY, COPY, COPY, "_fwd_kernel")],
    "deterministic": [ROPE, STORE, *named("attention", "_fwd_kernel_unified")],
    "norms of heads, and a rotation that stores": [
        Kernel("norm", "void <unnamed>::fused_qknorm_warp<128l, true, __nv_bfloat16>(<unnamed>::QKNormParams)"),
        Kernel("rope", "void <unnamed>::fused_rope_store_kernel<true, 128l, true, __nv_bfloat16, long, 16u>()"),
        *DECODE,
    ],
}
SAMPLING = {
    "greedy": (COPY, ARGMAX, INDEX_PUT),
    "pytorch": (
        *(COPY, "at::native::cunn_SoftMaxForward<4, float, at::native::SoftMaxForwardEpilogue>"),
        *("at_cuda_detail::cub::DeviceSegmentedRadixSortKernel<float>", "at::native::tensor_kernel_scan_innermost_dim"),
        "at::native::distribution_elementwise_grid_stride_kernel<float, at::native::exponential_kernel<float> >",
        *(ARGMAX, "at::native::_scatter_gather_elementwise_kernel<128, 8>", INDEX_PUT),
    ),
}
PREPARING = (
    *("void <unnamed>::resolve_future_token_ids_kernel<long>()", "alloc_decode_kernel", INDEX, INDEX_PUT, *SCAN),
    *("write_req_to_token_pool_triton", "compute_position_kernel", "void <unnamed>::clamp_position_kernel<long>()"),
    *("create_flashinfer_kv_indices_triton", "get_num_kv_splits_triton"),
    "at::native::multi_tensor_apply_kernel<at::native::TensorListMetadata<2>, at::native::Copy<long, long> >",
)


def step(attending, sampling):
    layer = e.layer(
        block=[*plain("gate_up_proj"), ACTIVATION, *split_k("down_proj")], between=(NORM,), attend=attending
    )
    return [
        *named("prepare", *PREPARING),
        Kernel("embedding", "at::native::vectorized_gather_kernel<16, long>"),
        Kernel("norm", "void flashinfer::norm::RMSNormKernel<8u, __nv_bfloat16>(T2 *)"),
        *layer * 3,
        *named("other", *SCAN, INDEX),  # picks each prompt's last position
        *plain("lm_head"),
        *named("sampling", *sampling),
    ]


@pytest.mark.parametrize("sampling", SAMPLING)
@pytest.mark.parametrize("attending", ATTENDING)
def test_every_kernel_gets_its_operator_and_a_class(tmp_path, attending, sampling):
    kernels = step(ATTENDING[attending], SAMPLING[sampling])
    assert times(summary_of(write(tmp_path / "t.sqlite", [kernels] * 2), e.LLAMA)) == expected(kernels, 2)
    classify = load_classifier()
    assert [kernel.name for kernel in kernels if classify(kernel.name) == UNCLASSIFIED] == []
    assert not any(Role.TRAINING in roles_of(kernel.name, classify(kernel.name)) for kernel in kernels)

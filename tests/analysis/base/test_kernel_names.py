"""Names as nsys gives them on an H100."""

import pytest

from harness.analysis.base.kernel_names import brief, with_arguments

NORM = (
    "std::enable_if<T2>(int)0&&vllm::_typeConvert<T1>::exists, void>::type "
    "vllm::fused_add_rms_norm_kernel<c10::BFloat16, (int)8, (bool)1>(T1 *, long)"
)
FLASH = "void cutlass::device_kernel<flash::enable_sm90_or_later<flash::FlashAttnFwdSm90<(int)2>>>(T1::Params)"
FILL = "void at::native::vectorized_elementwise_kernel<(int)4, at::native::FillFunctor<int>>(int, T2, T3)"


@pytest.mark.parametrize(
    ("name", "short", "briefly", "fully"),
    [
        (NORM, "fused_add_rms_norm_kernel", "fused_add_rms_norm_kernel", "fused_add_rms_norm_kernel<BFloat16, 8, 1>("),
        (FLASH, "device_kernel", "FlashAttnFwdSm90<2>", "FlashAttnFwdSm90<2>"),
        (
            FILL,
            "vectorized_elementwise_kernel",
            "vectorized_elementwise FillFunctor",
            "vectorized_elementwise_kernel<4",
        ),
        ("nvjet_tst_64x8", "nvjet_tst_64x8", "nvjet_tst_64x8", "nvjet_tst_64x8"),
        ("kernel(int)", "kernel", "kernel", "kernel"),
        ("a(b[", "", "a(b[", "a(b["),
    ],
)
def test_a_name_starts_with_what_ran(name, short, briefly, fully):
    assert brief(name, short).startswith(briefly)
    assert with_arguments(name, short).startswith(fully)

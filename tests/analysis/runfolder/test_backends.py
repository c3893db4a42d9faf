import pytest

from harness.analysis.runfolder.backends import Backends, read_backends


@pytest.mark.parametrize(
    ("said", "found"),
    [
        ("Selected TritonFp8BlockScaledMMKernel for Fp8LinearMethod", Backends(("TritonFp8BlockScaledMMKernel",))),
        ("Using MarlinLinearKernel for AutoGPTQLinearMethod", Backends(("MarlinLinearKernel",))),
        ("Using TRITON Unquantized MoE backend out of potential backends: []", Backends(experts=("TRITON",))),
        ("Using FlashInfer CUTLASS Unquantized MoE backend out of", Backends(experts=("FlashInfer CUTLASS",))),
        ("Using 'MARLIN' Mxfp4 MoE backend.", Backends(experts=("MARLIN",))),
        ("Using FLASH_ATTN attention backend out of potential backends: []", Backends()),
    ],
)
def test_each_rank_says_the_same(said, found, tmp_path):
    (tmp_path / "workload.log").write_text(f"(Worker pid=1) INFO 01-02 13:59:41 [a.py:604] {said}\n" * 2)
    assert read_backends(tmp_path) == found

from types import SimpleNamespace

import pytest

from harness.capture import first_look
from harness.config.profilefile import Overrides


def sizes(source="quick", **overrides):
    return [size for _, size in first_look.load_for_this_machine(source, Overrides(**overrides)).cells()]


@pytest.fixture
def h200(monkeypatch):
    monkeypatch.setattr(first_look, "cuda_boards", lambda: [SimpleNamespace(name="NVIDIA H200")])


@pytest.mark.parametrize(
    ("gpu", "expected"),
    [("Tesla T4", [6, 12]), ("NVIDIA A100-SXM4-80GB", [12, 24]), ("NVIDIA B200", [48, 96]), ("New card", [12, 24])],
)
def test_a_faster_card_gets_larger_batches(gpu, expected):
    assert first_look.batch_sizes_for(gpu) == expected


@pytest.mark.parametrize("overrides", [{}, {"keys": {"engine": "vllm"}}, {"only": ["prefill640_decode32"]}])
def test_the_default_run_is_fitted_to_the_gpu(h200, overrides):
    assert sizes(**overrides) == [24, 48]


@pytest.mark.parametrize(
    "overrides",
    [
        {"keys": {"batch_sizes": [1, 8]}},
        {"assignments": ["batch_sizes=[1, 8]"]},
        {"keys": {"model": "random:llama3-8b"}},
        {"every_scenario": {"prompt_tokens": 8000}},
        {"assignments": ["hf.device=cpu"]},
    ],
)
def test_the_users_own_work_keeps_its_batch_sizes(h200, overrides):
    assert sizes(**overrides) == [1, 8]


def test_without_a_gpu_the_batches_stay_small(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert sizes() == [1, 8]

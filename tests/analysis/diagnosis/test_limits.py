"""A limit of vLLM's gets the same setting, whether a batch or a load met it."""

import copy

import pytest

from harness.analysis.diagnosis import DiagnosisOptions
from harness.analysis.diagnosis.run import diagnose
from harness.analysis.pipeline import summarize
from tests.conftest import RUNS
from tests.loads import VLLM_OPTIONS, preempting, write_load

CACHE_CODES, GRAPH_CODES = ("kv_cache", "kv_cache_dtype"), ("eager", "graph_mode")


@pytest.fixture(scope="module")
def recorded():
    return summarize([RUNS / "quick-h100"])


def settings(summary, codes):
    return {each["flag"]: each["value"] for each in summary["findings"]["advice"] if each["code"] in codes}


def of_batch(recorded, options):
    """Its decode waits for the host, and its largest batch was preempted."""
    summary = copy.deepcopy(recorded)
    summary["run"]["engine"] |= {"name": "vllm", "options": VLLM_OPTIONS | options}
    summary["cells"][-1]["preemptions"] = 3
    return diagnose(summary, DiagnosisOptions()).summary


def of_load(path, options):
    """The host is launching throughout its steps, and one request is preempted."""
    requests, steps = preempting()
    cache = {"capacity_tokens": 104}
    return summarize([write_load(path, requests, steps=steps, options=VLLM_OPTIONS | options, cache=cache)])


@pytest.mark.parametrize(
    ("options", "codes", "expected"),
    [
        ({}, CACHE_CODES, {"--gpu-memory-utilization": 0.95, "--kv-cache-dtype": "fp8"}),
        ({"num_gpu_blocks_override": 7, "cache_dtype": "fp8"}, CACHE_CODES, {"--num-gpu-blocks-override": 14}),
        ({"kv_cache_memory_bytes": 500, "cache_dtype": "fp8"}, CACHE_CODES, {"--kv-cache-memory-bytes": 1000}),
        ({"gpu_memory_utilization": 0.97, "cache_dtype": "fp8"}, CACHE_CODES, {}),
        ({}, GRAPH_CODES, {}),
        ({"enforce_eager": True, "cudagraph_mode": "PIECEWISE"}, GRAPH_CODES, {"--enforce-eager": False}),
        *(
            ({"cudagraph_mode": mode}, GRAPH_CODES, {"--compilation-config.cudagraph_mode": "FULL_AND_PIECEWISE"})
            for mode in ("NONE", "PIECEWISE", "FULL_DECODE_ONLY")
        ),
    ],
)
def test_a_batch_and_a_load_get_the_same_setting(recorded, tmp_path, options, codes, expected):
    assert settings(of_batch(recorded, options), codes) == expected
    assert settings(of_load(tmp_path, options), codes) == expected


def test_a_load_in_piecewise_graphs_still_hears_of_steps_too_large_for_them(tmp_path):
    summary = of_load(tmp_path, {"cudagraph_mode": "PIECEWISE", "max_cudagraph_capture_size": 16})
    gains = {each["code"]: each["max_gain"] for each in summary["findings"]["advice"]}
    assert gains["graph_mode"] == pytest.approx(70 / 100)  # of the streams' 100 ms, 70 pass during decode steps
    assert gains["graph_size"] == pytest.approx(1)  # both first tokens come from one large step

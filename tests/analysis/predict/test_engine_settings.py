import copy
from dataclasses import replace

import pytest

from harness.analysis.base.errors import UsageError
from harness.analysis.predict.changes import RefusedSettings, UnknownSetting, by_name, with_changes
from harness.analysis.predict.engines import settings_of
from harness.analysis.predict.settings import CannotSimulate
from harness.analysis.steptime.shapes import FULL_GRAPH, NO_GRAPH, PIECEWISE_GRAPHS


def edited(fitted, *flags, **options):
    run = copy.deepcopy(fitted.samples.run)
    run["engine"]["options"] |= options
    run["load"]["settings"]["command"] += flags
    return run


def test_a_runs_graphs_and_cache_are_derived_as_vllm_recorded_them(large, small):
    for samples in (large.samples, small.samples):
        engine = samples.run["engine"]
        assert list(samples.settings.graph_sizes) == engine["options"]["cudagraph_capture_sizes"]
        assert samples.settings.cache_blocks == engine["cache"]["blocks"]


@pytest.mark.parametrize(
    ("changes", "largest"),
    [
        ({"max-num-seqs": 16}, 32),
        ({"max-num-seqs": "3"}, 4),
        ({"max-num-seqs": 64, "max-num-batched-tokens": 100}, 100),
        ({"max-num-batched-tokens": "8K"}, 512),
        ({"--max_num_batched_tokens": "8k", "max-cudagraph-capture-size": 2050}, 2048),
        ({"max-cudagraph-capture-size": 2048}, 512),
        ({"enforce-eager": "True"}, 0),
    ],
)
def test_the_largest_graph_follows_the_other_settings(large, changes, largest):
    assert by_name(with_changes(large.model.settings, changes))["max-cudagraph-capture-size"] == largest


def test_what_the_server_was_given_stays(large):
    given = settings_of(edited(large, "--max-cudagraph-capture-size=1024", "--long_prefill_token_threshold", "64"))
    changed = with_changes(given, {"max-num-seqs": 16, "max-num-batched-tokens": 4096})
    assert (changed.graph_sizes[-1], changed.long_prefill_token_threshold) == (1024, 64)


def test_a_steps_graph_follows_its_tokens_and_the_mode(large):
    def kinds(**fields):
        return replace(large.model.settings, **fields).graph_kinds([8, 8, 513], [False, True, True]).tolist()

    assert kinds() == [FULL_GRAPH, PIECEWISE_GRAPHS, NO_GRAPH]
    assert kinds(cudagraph_mode="FULL_DECODE_ONLY") == [FULL_GRAPH, NO_GRAPH, NO_GRAPH]
    assert kinds(cudagraph_mode="PIECEWISE") == [PIECEWISE_GRAPHS, PIECEWISE_GRAPHS, NO_GRAPH]


def test_the_cache_follows_its_bytes_and_then_ignores_the_utilization(large):
    settings = large.model.settings
    assert with_changes(settings, {"kv-cache-memory-bytes": "12e9"}).cache_blocks == 5722  # as a real server had
    assert with_changes(settings, {"gpu-memory-utilization": 0.9}).cache_blocks == settings.cache_blocks


def test_the_cache_gains_all_memory_that_the_utilization_adds(large):
    settings = settings_of(edited(large, kv_cache_memory_bytes=None, gpu_memory_utilization=0.2))
    assert settings.block_bytes == 16 * 32 * 2 * 8 * 128 * 2
    added = with_changes(settings, {"gpu-memory-utilization": "0.3"}).cache_blocks - settings.cache_blocks
    assert added == int(0.1 * settings.gpu_memory_bytes / settings.block_bytes)
    with pytest.raises(CannotSimulate, match="new cache's size is unknown"):
        with_changes(replace(settings, block_bytes=None), {"gpu-memory-utilization": "0.3"})


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"max-num-seq": 4}, UnknownSetting, "Did you mean max-num-seqs"),
        ({"quantization": "fp8"}, UnknownSetting, "vLLM, these can: max-num-seqs"),
        ({"max-num-seqs": 1024}, RefusedSettings, "more slots"),
        ({"kv-cache-memory-bytes": "100M"}, RefusedSettings, "below max-model-len"),
        ({"kv-cache-memory-bytes": "1T"}, RefusedSettings, "that the weights leave"),
        ({"long-prefill-token-threshold": 9000}, RefusedSettings, "above max-model-len"),
        ({"max-num-seqs": 0}, UsageError, "from 1 up"),
        ({"max-num-seqs": "1.5"}, UsageError, "whole number"),
        ({"max-num-batched-tokens": "1e30"}, UsageError, "from 1 to"),
        ({"gpu-memory-utilization": 90}, UsageError, "such as 0.9"),
        ({"enforce-eager": "maybe"}, UsageError, "true or false"),
    ],
)
def test_wrong_settings_are_refused_with_the_reason(large, changes, error, words):
    with pytest.raises(error, match=words):
        with_changes(large.model.settings, changes)


def test_pipeline_stages_cannot_be_simulated(large):
    with pytest.raises(CannotSimulate, match="pipeline stages"):
        settings_of(edited(large, pipeline_parallel_size=2))

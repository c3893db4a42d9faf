"""Predictions of SGLang: of a real server on a CPU, and of one that has a recorded GPU's step times."""

import copy
from dataclasses import replace

import numpy as np
import pytest

import harness
from harness.analysis.base.errors import UsageError
from harness.analysis.predict.changes import RefusedSettings, UnknownSetting, by_name, with_changes
from harness.analysis.predict.engines import settings_of
from harness.analysis.predict.settings import CannotSimulate
from harness.analysis.predict.simulation import simulate
from harness.analysis.steptime.shapes import FULL_GRAPH, NO_GRAPH, PIECEWISE_GRAPHS
from tests.analysis.predict.conftest import as_run, at_rate, fitted
from tests.conftest import unpack_run

PROMPT_GRAPHS = [*range(4, 33, 4), *range(48, 257, 16), *range(288, 513, 32)]
OPTIONS = {
    "max_running_requests": 48,
    "chunked_prefill_size": 512,
    "max_prefill_tokens": 16384,
    "context_length": 8192,
    "mem_fraction_static": 0.85,
    "max_total_tokens": None,
    "schedule_policy": "fcfs",
    "enable_mixed_chunk": False,
    "disable_radix_cache": False,
    "disable_overlap_schedule": False,
    "cuda_graph_backend_decode": "full",
    "cuda_graph_max_bs_decode": 256,
    "cuda_graph_bs_decode": [1, 2, 4, 8, 12, 16, 24, 32, 40, 48],
    "cuda_graph_backend_prefill": "breakable",
    "cuda_graph_bs_prefill": PROMPT_GRAPHS,
}
TOKEN_BYTES = 131_072  # of Llama 3 8B's cache


def on_sglang(model, *flags, **options):
    run = copy.deepcopy(model.run)
    run["engine"] |= {"name": "sglang", "options": OPTIONS | options}
    run["engine"]["cache"] |= {"block_tokens": 1, "blocks": 800_000, "capacity_tokens": 800_000}
    words = ["sglang", "serve", "--model-path", "m", "--max-running-requests", "48", *flags]
    run["load"]["settings"]["command"] = words
    return replace(model, run=run, settings=settings_of(run))


@pytest.fixture(scope="module")
def queued(tmp_path_factory):
    return unpack_run("sglang-queued-cpu", tmp_path_factory.mktemp("runs"))


def test_a_real_servers_steps_are_predicted(queued):
    measured, predicted = (each(queued).summary["loads"] for each in (harness.analyze, harness.predict))
    for real, ours in zip(measured, predicted, strict=True):
        for count in ("steps", "prompt_steps", "prefill_tokens", "decode_tokens", "decode_positions", "preemptions"):
            assert ours["steps"][count] == pytest.approx(real["steps"][count], rel=0.03), (real["name"], count)
    assert predicted[-1]["steps"]["preemptions"] == 1
    assert predicted[-1]["steps"]["kv_cache_full"] == pytest.approx(measured[-1]["steps"]["kv_cache_full"], abs=0.05)


def test_its_own_flags_are_set_and_varied(queued, tmp_path):
    summary = harness.predict(
        queued,
        concurrency=16,
        requests=32,
        settings={"max-running-requests": 16, "disable-radix-cache": True},
        vary={"max-total-tokens": [600, 8000]},
        output=tmp_path / "out",
    ).summary
    assert [row["settings"]["max-total-tokens"] for row in summary["prediction"]["grid"]] == [8000, 600]
    changed = {"max-running-requests": 16, "max-total-tokens": 8000, "disable-radix-cache": True}
    assert summary["prediction"]["changed"] == changed
    assert summary["loads"][0]["steps"]["most_requests"] == summary["loads"][0]["steps"]["slots"] == 16
    assert harness.analyze(tmp_path / "out").summary == summary
    with pytest.raises(UnknownSetting, match="For SGLang, these can: max-running-requests"):
        harness.predict(queued, settings={"max-num-seqs": 8})


def test_its_advice_has_a_predicted_effect(queued):
    advice = harness.analyze(queued).summary["findings"]["advice"]
    [larger] = [one for one in advice if "max_total_tokens" in (one["settings"] or {})]
    assert larger["predicted"]["ttft_change"] < -0.1


@pytest.mark.parametrize("mixed", [False, True])
def test_a_simulated_log_adds_up_and_gives_its_model_back(large, mixed):
    model = on_sglang(large.model, enable_mixed_chunk=mixed)
    changes = {"max-total-tokens": 20_000, "schedule-conservativeness": 0.01}
    simulation = simulate(model, at_rate(12), with_changes(model.settings, changes), keep_steps=True)
    evidence = as_run(simulation)
    steps, spans = evidence.step_logs[0].steps, evidence.step_logs[0].spans
    assert ((steps.prefill_tokens > 0) & (steps.decode_positions > 0)).any() == mixed
    assert simulation.replicas[0].preemptions == spans.preempted.sum() > 0
    assert (steps.discarded_tokens >= 0).all()
    last = np.append(np.diff(spans.request) > 0, True)
    lengths = (spans.context_tokens + spans.end_step - spans.first_step)[last]
    assert (lengths == simulation.requests.prompt_tokens + simulation.requests.output_tokens - 1).all()

    again = simulate(fitted(evidence).model, at_rate(12))
    assert again.settings.cache_tokens == 20_000
    assert np.median(again.latencies.e2e_ms) == pytest.approx(np.median(simulation.latencies.e2e_ms), rel=0.05)


def test_each_phase_has_its_own_graphs(large):
    settings, tokens = on_sglang(large.model).settings, np.array([1, 13, 49, 513])
    of_decodes, of_prompts = settings.graph_kinds(tokens, False), settings.graph_kinds(tokens, True)
    assert of_decodes.tolist() == [FULL_GRAPH, FULL_GRAPH, NO_GRAPH, NO_GRAPH]
    assert of_prompts.tolist() == [NO_GRAPH, PIECEWISE_GRAPHS, PIECEWISE_GRAPHS, NO_GRAPH]
    assert settings.padded_tokens(tokens, of_decodes).tolist() == [1, 16, 49, 513]
    assert settings.padded_tokens(tokens, of_prompts).tolist() == [1, 16, 64, 513]


@pytest.mark.parametrize(
    ("changes", "follows"),
    [
        ({"max-running-requests": 20}, {"cuda-graph-max-bs-decode": 20}),
        ({"max-running-requests": 1000}, {"cuda-graph-max-bs-decode": 256}),
        ({"cuda-graph-max-bs-decode": 100}, {"cuda-graph-max-bs-decode": 48}),
        ({"chunked-prefill-size": "1Ki"}, {"cuda-graph-max-bs-prefill": 1024, "max-total-tokens": 800_000}),
        ({"chunked-prefill-size": -1}, {"disable-prefill-cuda-graph": True}),
        ({"max-total-tokens": 60}, {"max-running-requests": 30}),
        ({"max-total-tokens": 10**7}, {"max-total-tokens": 800_000}),
    ],
)
def test_what_it_derives_follows(large, changes, follows):
    assert by_name(with_changes(on_sglang(large.model).settings, changes)).items() >= follows.items()


def test_the_cache_gets_the_memory_that_a_fraction_or_a_chunk_leaves(large):
    settings = on_sglang(large.model).settings
    larger = with_changes(settings, {"mem-fraction-static": 0.9})
    assert larger.cache_tokens - 800_000 == pytest.approx(0.05 * settings.gpu_memory_bytes / TOKEN_BYTES, abs=2)
    long_chunks = {"chunked-prefill-size": 8192}
    lost_bytes = (800_000 - with_changes(settings, long_chunks).cache_tokens) * TOKEN_BYTES
    assert lost_bytes == pytest.approx(9 * 2**30, rel=0.01)
    with_fraction = on_sglang(large.model, "--mem-fraction-static", "0.85").settings
    assert with_changes(with_fraction, long_chunks).cache_tokens == 800_000


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"mem-fraction-static": 0.05}, RefusedSettings, "no room for a request"),
        ({"chunked-prefill-size": 0}, UsageError, "cannot be 0"),
        ({"schedule-conservativeness": "low"}, UsageError, "such as 1.3"),
        ({"max-runing-requests": 8}, UnknownSetting, "Did you mean max-running-requests"),
        ({"cuda-graph-backend-prefill": "breakable"}, UnknownSetting, "For SGLang, these can"),
    ],
)
def test_wrong_settings_are_refused_with_the_reason(large, changes, error, words):
    with pytest.raises(error, match=words):
        with_changes(on_sglang(large.model).settings, changes)


def test_a_server_that_schedules_in_another_way_is_refused(large):
    with pytest.raises(CannotSimulate, match="--schedule-policy is not simulated"):
        on_sglang(large.model, schedule_policy="lpm")
    with pytest.raises(CannotSimulate, match="--enable-hierarchical-cache is not simulated"):
        on_sglang(large.model, "--enable-hierarchical-cache")

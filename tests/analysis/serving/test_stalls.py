"""Steps far longer than their work explains: which they are, why, and that nothing else is blamed for them."""

import json
import shutil
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import harness
from harness.analysis.runfolder.files import MANIFEST, SERVER_COMPILES, WORKLOAD_LOG
from harness.analysis.schema.serving import TIME_CAUSES
from harness.analysis.serving.stalls import stalled_s
from tests.conftest import unpack_run
from tests.loads import VLLM_OPTIONS, at_ms, request, write_load

JIT = "[jit_monitor.py:135] Triton kernel JIT compilation during inference: fused_moe_kernel. This causes a latency"


def simulated_steps(seed):
    """A server from a small model to a large one on a slow host: graphs up to 256 tokens, and prompts to 100,000."""
    rng = np.random.default_rng(seed)
    size, host_s, count = rng.uniform(1, 30), rng.uniform(0.015, 0.2), 3000
    decode = rng.integers(0, 120, count)
    prefill = np.where(rng.random(count) < 0.1, np.minimum(rng.lognormal(6, 1.5, count), 8192), 0).astype(int)
    before = np.where(prefill == 8192, rng.integers(0, 100_000, count), 0)
    tokens = np.maximum(prefill + decode, 1)
    context, pairs = 1000 * decode + prefill + before + 1, prefill * (prefill + before)
    gpu_s = size * (1e-3 + 4e-6 * tokens + 1e-8 * context + 2e-10 * pairs)
    time_s = np.maximum(gpu_s, np.where(tokens > 256, host_s, 0.002)) * rng.lognormal(0, 0.15, count)
    return time_s, (tokens, context, pairs)


@pytest.mark.parametrize("seed", range(40))
def test_long_prompts_and_a_slow_host_are_no_stalls_but_steps_of_ten_times_their_time_are(seed):
    time_s, work = simulated_steps(seed)
    assert not stalled_s(time_s, *work).any()
    usual = np.flatnonzero(work[0] < 2000)
    stalls = np.sort(np.random.default_rng(seed).choice(usual, 4, replace=False))
    added_s = np.maximum(10 * time_s[stalls], 0.6)
    time_s[stalls] += added_s
    found_s = stalled_s(time_s, *work)
    assert np.flatnonzero(found_s).tolist() == stalls.tolist()
    assert found_s[stalls] == approx(added_s, rel=0.15)


def test_a_step_with_none_like_it_is_no_stall():
    prefill = np.array([0] * 20 + [50])
    assert not stalled_s(np.array([0.002] * 20 + [0.9]), prefill + 1, prefill).any()
    assert not len(stalled_s(np.empty(0), np.empty(0)))


def one_at_a_time(path, stall_ms=600, **options):
    """Ten requests, 2 s apart, of a prompt's step of 20 ms and two decodes of 5. The fifth one's prompt stalls."""
    requests, steps = [], []
    for number in range(10):
        name, start = f"r0-{number}", 2000 * number
        first = start + 20 + stall_ms * (number == 4)
        steps += [(start, first, {name: (400, 0)}), (first, first + 5, {name: (0, 1)})]
        steps.append((first + 5, first + 10, {name: (0, 1)}))
        requests.append(request(number, start, first + 1, first + 11, prompt=400, output=3))
    return write_load(path, requests, steps=steps, options=VLLM_OPTIONS | options)


def test_a_stall_is_a_part_of_its_own_and_changes_no_other(tmp_path):
    [calm] = harness.analyze(one_at_a_time(tmp_path / "calm", 0)).summary["loads"]
    summary = harness.analyze(one_at_a_time(tmp_path / "stalled"), slo="ttft=100").summary
    [load] = summary["loads"]
    assert calm["stalls"] == []
    assert load["stalls"] == [{"start_ns": at_ms(8000), "duration_ms": 620, "cause": "unknown"}]
    for split in ("ttft_split", "e2e_split"):
        assert load[split] == approx(calm[split] | {"stall_ms": 60}, abs=0.2)
    assert (load["misses"]["cause"], load["slowest"][0]["explanation"]) == (
        "stall",
        "lost 600 ms while the engine stalled",
    )
    assert load["steps"]["outside_graphs"]["ttft_share"] == approx(20 / 81, abs=0.01)
    assert (
        "the engine stalled, in a step of 620 ms, for a cause that is unknown." in summary["findings"]["headlines"][2]
    )


def test_a_stall_that_keeps_a_finished_token_from_the_client_is_not_time_outside(tmp_path):
    steps = [(10 * at, 10 * at + 10, {"r0-0": (0, 1) if at else (9, 0)}) for at in range(9)]
    steps += [(90, 100, {"r0-0": (0, 1), "r0-1": (9, 0)}), (100, 710, {"r0-0": (0, 1)})]
    requests = [request(0, 0, 10, 711, output=11), request(1, 90, 711, 711, output=1)]
    row = harness.analyze(write_load(tmp_path, requests, steps=steps, options=VLLM_OPTIONS)).load_requests.iloc[1]
    assert (row["stall_ms"], row["outside_ms"]) == approx((600, 11), abs=5)


def test_the_idle_time_between_two_requests_of_another_client_is_no_stall(tmp_path):
    steps = [(900 * at, 900 * at + 10, {f"stranger{at}": (100, 0)}) for at in range(2)]
    steps += [(1000 + 20 * at, 1010 + 20 * at, {f"r0-{at}": (100, 0)}) for at in range(8)]
    requests = [request(at, (1000 + 20 * at) * bool(at), 1010 + 20 * at, 1010 + 20 * at, output=1) for at in range(8)]
    assert harness.analyze(write_load(tmp_path, requests, steps=steps, options={})).summary["loads"][0]["stalls"] == []


def cause_of(run):
    [stall] = harness.analyze(run).summary["loads"][0]["stalls"]
    return stall["cause"]


@pytest.mark.parametrize("zone", [UTC, timezone(timedelta(hours=-8))])
@pytest.mark.parametrize(("logged_ms", "cause"), [(8600, "compile"), (-3000, "compile"), (12_000, "unknown")])
def test_a_line_of_the_log_explains_its_own_stall_and_later_ones(tmp_path, zone, logged_ms, cause):
    run, logged = one_at_a_time(tmp_path), datetime.fromtimestamp(at_ms(logged_ms) / 1e9, zone)
    manifest = json.loads((run / MANIFEST).read_bytes())
    (run / MANIFEST).write_text(json.dumps(manifest | {"started": logged.isoformat()}))
    (run / WORKLOAD_LOG).write_bytes(b"\xff\n" + f"(EngineCore pid=1) WARNING {logged:%m-%d %H:%M:%S} {JIT}\n".encode())
    assert cause_of(run) == cause


@pytest.mark.parametrize(("step_ms", "cause"), [((8000, 8620), "compile"), ((2000, 2020), "unknown")])
def test_the_hooks_record_says_just_which_steps_compiled(tmp_path, step_ms, cause):
    run = one_at_a_time(tmp_path)
    (run / WORKLOAD_LOG).write_text(f"WARNING {datetime.fromtimestamp(at_ms(2000) / 1e9, UTC):%m-%d %H:%M:%S} {JIT}\n")
    (run / SERVER_COMPILES).write_text("start_ns,end_ns\n{},{}\n17".format(*map(at_ms, step_ms)))
    assert cause_of(run) == cause


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    """An expert model on an H100. vLLM logged one compilation, in the warm-up."""
    return unpack_run("vllm-moe", tmp_path_factory.mktemp("runs"))


def test_an_expert_models_two_compilations_are_found_and_not_blamed_on_graphs(experts):
    result = harness.analyze(experts)
    (first, second), findings = result.summary["loads"], result.summary["findings"]
    assert [(round(stall["duration_ms"]), stall["cause"]) for stall in first["stalls"]] == [
        (607, "compile"),
        (579, "compile"),
    ]
    assert (second["stalls"], first["misses"]["cause"]) == ([], "stall")
    assert any("steps of 607 ms and 579 ms, to compile a kernel" in line for line in findings["headlines"])
    assert max(advice["max_gain"] for advice in findings["advice"]) < 0.25
    parts = result.load_requests[[f"{cause}_ms" for cause in TIME_CAUSES]]
    assert (parts >= 0).all(axis=None) and list(parts.sum(axis=1)) == approx(list(result.load_requests["e2e_ms"]))


def test_what_the_gpu_draws_during_a_stall_is_not_in_the_fitted_costs(experts, tmp_path):
    summary, run = harness.analyze(experts).summary, shutil.copytree(experts, tmp_path / "run")
    stall = summary["loads"][0]["stalls"][0]

    log = pd.read_csv(run / "load_power_log.csv")
    into_s = (log["timestamp"] - stall["start_ns"] / 1e9 - 0.2).clip(0, 0.2)
    log["counter_j"] += 400 * into_s
    log[[name for name in log if name.startswith("power")]] += (
        400 * into_s.between(0, 0.2, "neither").to_numpy()[:, None]
    )
    log.to_csv(run / "load_power_log.csv", index=False)
    drawn = harness.analyze(run).summary
    assert drawn["loads"][0]["energy_j"] == approx(summary["loads"][0]["energy_j"] + 80, abs=10)
    for cost in ("j_per_step", "j_per_prefill_token", "j_per_decode_token"):
        assert drawn["cost_model"][cost]["value"] == approx(summary["cost_model"][cost]["value"], rel=0.01)

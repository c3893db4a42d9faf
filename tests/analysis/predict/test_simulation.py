import random
from dataclasses import replace

import numpy as np
import pytest

from harness.analysis.base.errors import UsageError
from harness.analysis.pipeline import analyze_evidence
from harness.analysis.predict import stepcost, tally
from harness.analysis.predict.changes import with_changes
from harness.analysis.predict.planned import predict_loads
from harness.analysis.predict.simulation import simulate
from harness.analysis.serving.run import analyze_loads
from harness.analysis.traffic.arrivals import Traffic, closed_loop
from harness.analysis.traffic.lengths import Lengths, Mix, Shape
from tests.analysis.predict.conftest import MIX, as_run, at_rate


def analyzed(*simulations):
    evidence = as_run(*simulations)
    return analyze_loads(evidence, evidence.inputs.manifest)


def most_under_way(requests):
    return max(np.count_nonzero((requests.planned_s <= at) & (at < requests.last_s)) for at in requests.planned_s)


def test_the_usual_analysis_reads_a_simulation_as_a_load_run(large):
    calm, overloaded = (simulate(large.model, at_rate(rate), keep_steps=True) for rate in (5, 30))
    serving = analyzed(calm, overloaded)
    for simulation, load in zip((calm, overloaded), serving.loads, strict=True):
        row, replica = load.row, simulation.replicas[0]
        assert (row["status"], row["completed"], row["failed"]) == ("done", 200, 0)
        assert row["ttft_ms"]["mean"] == pytest.approx(simulation.latencies.ttft_ms.mean())
        assert row["energy_j"] == pytest.approx(simulation.energy_j, rel=1e-3)
        assert (row["steps"]["steps"], row["steps"]["preemptions"]) == (replica.steps, replica.preemptions)
        assert sum(row["e2e_split"].values()) == pytest.approx(row["e2e_ms"]["mean"])
    first, second = (load.row for load in serving.loads)
    assert (first["steps"]["preemptions"], first["queue_growing"]) == (0, False)
    assert first["steps"]["decode_tokens"] == first["output_tokens"] - 200
    assert second["queue_growing"]
    assert second["e2e_split"]["preemption_ms"] > 0
    assert second["steps"]["kv_cache_full"]["ttft_share"] > 0.5


def test_a_predicted_load_has_the_causes_of_the_measured_one(large):
    loads = predict_loads(large.model, large.samples.run, large.serving, keep_steps=True)
    for predicted, measured in zip(
        analyzed(*(load.simulation for load in loads)).loads, large.serving.loads, strict=True
    ):
        margin_ms = 0.04 * measured.row["e2e_ms"]["mean"]
        assert predicted.row["e2e_split"] == pytest.approx(measured.row["e2e_split"], abs=margin_ms)


def test_the_whole_analysis_gives_advice_on_a_simulation(small):
    settings = with_changes(small.model.settings, {"max-num-seqs": 16})
    summary = analyze_evidence(as_run(simulate(small.model, at_rate(20), settings, keep_steps=True))).summary
    assert summary["run"]["engine"]["options"]["max_cudagraph_capture_size"] == 32
    assert summary["loads"][0]["steps"]["slots_full"]["ttft_share"] > 0.5
    assert "max-num-seqs" in str(summary["findings"])


def test_without_its_steps_a_simulation_still_gives_latencies_and_joules(large):
    simulation = simulate(large.model, at_rate(5))
    assert simulation.replicas[0].runs is None
    (load,) = analyzed(simulation).loads
    assert (load.row["steps"], load.row["energy_j"]) == (None, pytest.approx(simulation.energy_j, rel=1e-3))


def test_without_a_power_log_joules_are_unknown(large):
    simulation = simulate(replace(large.model, power=None), at_rate(5), keep_steps=True)
    assert simulation.energy_j is None
    assert analyzed(simulation).loads[0].row["energy_j"] is None


def test_power_stays_between_idle_and_the_limit(large):
    model = replace(large.model, power=replace(large.model.power, limit_w=400))
    power_w = simulate(model, Traffic(range(2), [Shape(4000, 200)] * 2, [0, 10])).power_w(0)
    assert (power_w.min(), power_w.max()) == (model.power.idle_w, 400)


def test_the_seed_decides_the_result(small):
    first, again, other = (simulate(small.model, at_rate(40), seed=seed).requests.last_s for seed in (1, 1, 2))
    assert (first == again).all()
    assert (first != other).any()


@pytest.mark.parametrize("server", ["large", "small"])
def test_timing_runs_of_steps_at_once_is_as_timing_each(server, request, monkeypatch):
    model = request.getfixturevalue(server).model
    model = replace(model, host=replace(model.host, jitter=0))
    at_once = simulate(model, at_rate(8))
    monkeypatch.setattr(stepcost, "_LONGEST_RUN", 1)
    monkeypatch.setattr(tally, "_MOST_CELLS", 1000)
    each = simulate(model, at_rate(8))
    assert at_once.latencies.e2e_ms.mean() == pytest.approx(each.latencies.e2e_ms.mean(), rel=0.01)
    assert at_once.energy_j == pytest.approx(each.energy_j, rel=0.01)


@pytest.mark.parametrize(("replicas", "router"), [(1, "round-robin"), (3, "round-robin"), (3, "least-loaded")])
def test_a_closed_loop_keeps_its_streams_busy_until_its_time_is_up(large, replicas, router):
    requests = simulate(large.model, closed_loop(MIX, 6, 20, None), replicas=replicas, router=router).requests
    assert most_under_way(requests) == 6
    assert sorted(requests.planned_s[6:]) == sorted(requests.last_s[requests.last_s < 20])


def test_each_replica_behind_a_router_is_a_server_of_its_own(large):
    model = replace(
        large.model,
        host=replace(large.model.host, scatter=np.ones(1)),
        front_end=replace(large.model.front_end, scatter=np.ones(1)),
    )
    for traffic in (at_rate(30), closed_loop(MIX, 20, None, 200)):
        for router in ("round-robin", "least-loaded"):
            own = simulate(model, traffic, replicas=3, router=router).of_replica(1).requests
            shapes = list(map(Shape, own.prompt_tokens.tolist(), own.output_tokens.tolist()))
            alone = simulate(model, Traffic(range(len(shapes)), shapes, own.planned_s.tolist())).requests
            assert alone.last_s == pytest.approx(own.last_s)


def test_the_least_loaded_router_avoids_a_busy_replica(large):
    traffic = Traffic(range(5), [Shape(100, 4000), *[Shape(100, 10)] * 4], [0, 1, 2, 3, 4])
    in_turn, by_load = (
        simulate(large.model, traffic, replicas=2, router=one) for one in ("round-robin", "least-loaded")
    )
    assert in_turn.requests.replica.tolist() == [0, 1, 0, 1, 0]
    assert by_load.requests.replica.tolist() == [0, 1, 1, 1, 1]


def test_replicas_add_up_their_joules_and_each_has_its_causes(large):
    simulation = simulate(large.model, at_rate(20), replicas=2, keep_steps=True)
    evidence = as_run(simulation)
    assert len(evidence.inputs.manifest["gpus"]) == 2
    assert analyzed(simulation).loads[0].row["energy_j"] == pytest.approx(simulation.energy_j, rel=1e-3)
    row = analyzed(simulation.of_replica(0)).loads[0].row
    assert row["steps"]["prefill_tokens"] == simulation.requests.prompt_tokens[::2].sum()


def test_an_unused_replica_idles(large):
    one, two = (simulate(large.model, at_rate(1, requests=1), replicas=count) for count in (1, 2))
    assert two.energy_j - one.energy_j == pytest.approx(large.model.power.idle_w * one.duration_s)


def test_a_shared_prefix_is_computed_once_unless_the_cache_is_off(large):
    traffic = Traffic(range(3), [Shape(1200, 5, (7, 8))] * 3, [0, 1, 2])
    off = with_changes(large.model.settings, {"enable-prefix-caching": False})
    assert simulate(large.model, traffic).requests.cached_tokens.tolist() == [0, 1024, 1024]
    assert simulate(large.model, traffic, off).requests.cached_tokens.tolist() == [0, 0, 0]


def test_a_request_that_the_server_would_refuse_is_an_error(large):
    with pytest.raises(UsageError, match="8,200 tokens, and the server takes 8,192"):
        simulate(large.model, Traffic(range(1), [Shape(8000, 200)], [0]))
    with pytest.raises(UsageError, match="file's prompts"):
        simulate(large.model, at_rate(1, mix=Mix(None, Lengths(5, 5), 0)))


@pytest.mark.parametrize("seed", range(30))
def test_any_simulations_log_adds_up(small, seed):
    draw = random.Random(seed)
    settings = replace(
        small.model.settings,
        max_num_seqs=draw.choice([1, 4, 32]),
        max_num_batched_tokens=draw.choice([32, 256, 4096]),
        long_prefill_token_threshold=draw.choice([0, 50]),
        cache_blocks=draw.choice([50, 100, 5000]),
        async_scheduling=draw.random() < 0.7,
    )
    shapes = [
        Shape(draw.randint(1, 600), draw.choice([1, 2, 30, 150]), (draw.randint(0, 1),) * draw.randint(0, 3))
        for _ in range(60)
    ]
    traffic = replace(draw.choice([at_rate(10, 60), at_rate(500, 60), closed_loop(MIX, 9, None, 60)]), shapes=shapes)
    simulation = simulate(small.model, traffic, settings, keep_steps=True)
    requests, log = simulation.requests, as_run(simulation).step_logs[0]
    assert ((requests.planned_s < requests.queued_s) & (requests.queued_s < requests.first_s)).all()
    assert (requests.first_s <= requests.last_s).all()
    steps, spans = log.steps, log.spans
    assert ((steps.host_start_ns <= steps.start_ns) & (steps.start_ns < steps.end_ns)).all()
    assert (steps.host_end_ns <= steps.end_ns + 1).all()
    served = np.zeros((3, len(steps.end_ns)), int)
    for first, end, prefill, decode, context in zip(
        spans.first_step, spans.end_step, spans.prefill_tokens, spans.decode_tokens, spans.context_tokens, strict=True
    ):
        served[:2, first:end] += [[prefill], [decode]]
        served[2, first:end] += context + (prefill + decode) * np.arange(1, end - first + 1)
    assert (served == [steps.prefill_tokens, steps.decode_tokens, steps.context_tokens]).all()
    assert served[:2].sum(axis=0).max() <= settings.max_num_batched_tokens
    assert spans.preempted.sum() == simulation.replicas[0].preemptions

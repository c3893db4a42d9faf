from dataclasses import replace

import numpy as np
import pytest

from harness.analysis.base.errors import UsageError
from harness.analysis.predict.changes import with_changes
from harness.analysis.predict.model import fit_model
from harness.analysis.predict.planned import UnknownSharing, hold_out, planned_traffic, predict_loads
from harness.analysis.predict.samples import pooled_steps
from harness.analysis.predict.settings import CannotSimulate
from harness.analysis.predict.simulation import simulate
from harness.analysis.serving.slo import met
from harness.analysis.steptime.hosttime import HostTime
from harness.analysis.steptime.leastsquares import RARE, fit_times, nonnegative
from harness.analysis.steptime.shapes import NO_GRAPH
from harness.analysis.traffic.arrivals import Traffic, closed_loop
from harness.analysis.traffic.calibration import CalibrationLimits, calibration_loads
from harness.analysis.traffic.lengths import Lengths, Mix, Shape
from tests.analysis.predict.conftest import MIX, as_run, at_rate, evidence_of, fitted
from tests.conftest import unpack_run
from tests.loads import request, write_load


def median_errors(loads, name):
    pairs = [(load.simulation.latencies, load.measured.requests.latencies) for load in loads]
    return [abs(np.nanmedian(getattr(ours, name)) / np.nanmedian(getattr(real, name)) - 1) for ours, real in pairs]


def calibrated(model, settings):
    """A model that is fitted to a calibration of the server that this one stands for."""
    graph_tokens = max(settings.graph_sizes, default=0)
    limits = CalibrationLimits(
        settings.max_num_seqs,
        settings.max_num_batched_tokens,
        settings.max_model_len,
        settings.cache_tokens,
        graph_tokens,
    )
    loads = calibration_loads(limits)
    return fitted(as_run(*(simulate(model, load.traffic, settings, keep_steps=True) for load in loads)))


def test_held_out_loads_are_predicted_within_the_promised_errors(large):
    loads = list(hold_out(large.samples, large.serving))
    assert len(loads) == 3
    assert np.mean(median_errors(loads, "tpot_ms")) < 0.04
    assert np.mean(median_errors(loads, "e2e_ms")) < 0.045
    assert np.mean(median_errors(loads, "ttft_ms")) < 0.15
    assert np.mean([abs(load.simulation.energy_j / load.measured.row["energy_j"] - 1) for load in loads]) < 0.05
    for load in loads:
        within = met(large.serving.slo, load.simulation.latencies).mean()
        assert within == pytest.approx(load.measured.row["slo_share"], abs=0.1)


def test_a_server_that_its_host_bounds_is_reproduced(small):
    loads = predict_loads(small.model, small.samples.run, small.serving)
    assert max(median_errors(loads, "ttft_ms")) < 0.15
    assert np.median(median_errors(loads, "tpot_ms")) < 0.1
    full_s, _, no_graph_s = small.model.host.launch_s
    assert full_s < 0.003 < 0.015 < no_graph_s


def test_a_stall_changes_no_fitted_time(large, tmp_path):
    evidence = evidence_of(unpack_run("vllm-chunked-h200", tmp_path))
    steps, requests = evidence.step_logs[0].steps, evidence.load_requests
    at = np.flatnonzero(steps.prefill_tokens)[150]
    stall_ns = steps.host_start_ns[at]
    for times_ns in (steps.host_start_ns, steps.start_ns, steps.host_end_ns, steps.end_ns):
        times_ns[at + (times_ns is steps.host_start_ns or times_ns is steps.start_ns) :] += 10**9
    for times_ns in (evidence.step_logs[0].requests.received_ns, evidence.step_logs[0].requests.queued_ns):
        times_ns[times_ns > stall_ns] += 10**9
    for name in ("planned_ns", "sent_ns", "first_ns", "last_ns", "end_ns"):
        requests.loc[requests[name] > stall_ns, name] += 10**9
    stalled = fitted(evidence)
    assert stalled.samples.loads[0].stalled.any()
    for name in ("ttft_ms", "tpot_ms"):
        ours, clean = (np.mean(getattr(simulate(one.model, at_rate(8)).latencies, name)) for one in (stalled, large))
        assert ours == pytest.approx(clean, rel=0.02)


def test_time_that_the_host_waited_for_the_gpu_is_not_its_own(small):
    work, times = pooled_steps(small.samples.loads)
    waited_s = 0.03 * ((work.kind == NO_GRAPH) & (np.arange(len(work.kind)) % 2 == 0))
    blocked = replace(times, host_s=times.host_s + waited_s, lead_s=times.lead_s + 2 * waited_s)
    host = HostTime.fit(work, blocked, small.model.gpu.of_steps(work))
    assert host.launch_s == pytest.approx(small.model.host.launch_s, rel=0.05)


@pytest.mark.parametrize("slots", [4, 128])
def test_a_calibration_gives_back_an_expert_model_whose_time_is_concave(small, slots):
    knots = np.array([1, 4, 16, 64, 512])
    slopes_s, fixed_s = [500e-6, 200e-6, 40e-6, 3e-6, 9e-6], [0, 0, 2e-3, 0]
    truth = replace(small.model, gpu=replace(small.model.gpu, knots=knots, size_s=np.array(slopes_s + fixed_s)))
    settings = with_changes(truth.settings, {"max-num-seqs": slots})
    found = calibrated(truth, settings)
    assert sum(load.row["duration_s"] for load in found.serving.loads) < 75
    for name in found.serving.load_names.values():
        assert (fit_model([found.samples.without([name])]).seen.steps.sum(axis=0) >= 3).all()

    real, predicted = (simulate(model, at_rate(5), settings).latencies.ttft_ms for model in (truth, found.model))
    assert np.median(predicted) == pytest.approx(np.median(real), rel=0.05)
    assert found.model.front_end.request_s == pytest.approx(truth.front_end.request_s, rel=0.25)

    other = with_changes(settings, {"max-num-batched-tokens": 1024, "max-cudagraph-capture-size": 1024})
    real, predicted = (simulate(model, closed_loop(MIX, slots, None, 300), other) for model in (truth, found.model))
    assert not predicted.coverage.unseen
    assert np.median(predicted.latencies.tpot_ms) == pytest.approx(np.median(real.latencies.tpot_ms), rel=0.04)
    assert predicted.energy_j == pytest.approx(real.energy_j, rel=0.05)


def test_a_kind_of_step_that_the_run_never_showed_is_named(large):
    assert simulate(large.model, at_rate(8)).coverage.unseen == ()
    for changes in ({"max-num-batched-tokens": 8192}, {"enforce-eager": True}):
        assert simulate(large.model, at_rate(8), with_changes(large.model.settings, changes)).coverage.unseen == (
            "no_graph",
        )


def test_graphs_for_prompts_need_a_step_that_showed_the_gpus_time(small):
    short = Mix(Lengths(20, 600), Lengths(20, 60), 0)
    model = fitted(as_run(simulate(small.model, at_rate(5, mix=short), keep_steps=True))).model
    graphs = with_changes(model.settings, {"max-cudagraph-capture-size": 2048})
    assert simulate(model, at_rate(5, mix=short)).coverage.unseen == ()
    assert simulate(model, at_rate(5), graphs).coverage.unseen == ("gpu_bound_prompt",)


def test_what_lies_beyond_the_measured_steps_is_named(large):
    many = closed_loop(Mix(Lengths(20, 60), Lengths(50, 100), 0), 200, None, 400)
    (beyond,) = simulate(large.model, many).coverage.beyond
    assert (beyond.quantity, beyond.simulated) == ("requests", 200)
    assert beyond.measured == max(load.row["steps"]["most_requests"] for load in large.serving.loads)


def test_another_run_of_the_server_adds_its_kinds_of_step(small):
    eager = with_changes(small.model.settings, {"enforce-eager": True})
    first = fitted(as_run(simulate(small.model, at_rate(5), eager, keep_steps=True)))
    alone = simulate(first.model, at_rate(5), small.model.settings).coverage
    assert ("full_graph" in alone.unseen, alone.assumed) == (True, ("uncompiled",))
    both = simulate(fit_model([first.samples, small.samples]), at_rate(5), small.model.settings).coverage
    assert (both.unseen, both.assumed) == ((), ())


def test_runs_of_different_models_are_not_fitted_together(large, small):
    with pytest.raises(UsageError, match="differ in their model"):
        fit_model([large.samples, small.samples])


def test_a_single_load_cannot_be_held_out(large):
    one = large.samples.without([load.name for load in large.samples.loads[1:]])
    assert list(hold_out(one, replace(large.serving, loads=large.serving.loads[:1]))) == []
    assert len(pooled_steps(one.loads)[0].kind) == len(one.loads[0].work.kind)


def test_shared_prompts_are_predicted_only_if_their_traffic_is_known(large):
    traffic = Traffic(range(20), [Shape(1200, 20, (7, 8))] * 20, [float(second) for second in range(20)])
    (load,) = fitted(as_run(simulate(large.model, traffic, keep_steps=True))).serving.loads
    again = simulate(large.model, planned_traffic(load))
    assert again.requests.cached_tokens.tolist() == [0] + [1024] * 19

    load.requests.table["reusable_tokens"] = None  # as in an older run
    with pytest.raises(UnknownSharing, match="shared text"):
        planned_traffic(load)

    class Source:
        def timed(self, entry):
            return traffic

    assert planned_traffic(load, Source()).shapes == traffic.shapes


def test_a_run_with_no_steps_is_refused_with_the_run_to_make(tmp_path):
    with pytest.raises(CannotSimulate, match=r"no record of a server's steps.*--calibrate"):
        fitted(evidence_of(write_load(tmp_path, [request(0, 0, 10, 20)])))


def test_long_gaps_that_recur_count_in_the_gap_where_nothing_overlaps_them(small):
    work, times = pooled_steps(small.samples.loads)
    crowded = replace(times, gap_s=np.where(np.arange(len(work.kind)) % 5, 1e-3, 11e-3))
    host = HostTime.fit(work, crowded, small.model.gpu.of_steps(work), overlaps=False)
    assert host.gap_s + host.gap_request_s * work.requests.mean() == pytest.approx(3e-3, rel=0.1)


@pytest.mark.parametrize(("slow_steps", "mean_ms"), [(5, 1), (200, 2.8)])
def test_slow_steps_count_in_the_mean_unless_they_are_rare(slow_steps, mean_ms):
    time_s = np.where(np.arange(1000) < slow_steps, 10e-3, 1e-3)
    assert 1e3 * fit_times(np.ones((1000, 1)), time_s, RARE) == pytest.approx([mean_ms])


@pytest.mark.parametrize("seed", range(20))
def test_least_squares_reach_the_optimum_with_nothing_below_0(seed):
    draws = np.random.default_rng(seed)
    design, target = draws.normal(size=(30, 12)) * 10.0 ** draws.integers(-3, 6, 12), draws.normal(size=30)
    solution = nonnegative(design, target)
    gains = design.T @ (target - design @ solution) / np.linalg.norm(design, axis=0)
    assert (solution >= 0).all()
    assert gains.max() < 1e-6
    assert np.abs(gains[solution > 0]).max() < 1e-6

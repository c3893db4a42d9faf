"""Servers whose truth is known: the recorded 8B model, given drafts of a known cost and acceptance."""

import json
import shlex
from dataclasses import replace

import numpy as np
import pytest

import harness
from harness.analysis.diagnosis.advice.words import as_typed
from harness.analysis.pipeline import analyze_evidence
from harness.analysis.predict.acceptance import Acceptance, drawn_outcomes
from harness.analysis.predict.changes import with_changes
from harness.analysis.predict.drafting import Drafting, DraftTime
from harness.analysis.predict.drafts import DraftSettings
from harness.analysis.predict.plan import TrafficPlan
from harness.analysis.predict.settings import CannotSimulate, EngineSettings
from harness.analysis.predict.simulation import simulate
from harness.analysis.predict.whatif import FittedRun
from harness.analysis.runfolder.speculation import speculation_of
from harness.analysis.schema.options import Prices
from harness.analysis.steptime.shapes import FULL_GRAPH, PIECEWISE_GRAPHS
from harness.analysis.traffic.arrivals import Traffic, open_loop
from harness.analysis.traffic.lengths import Lengths, Mix
from harness.analysis.tuning.forecast import Forecaster
from harness.tune.commands import advised_flags, with_flags
from tests.analysis.predict.conftest import as_run, evidence_of, fitted
from tests.conftest import unpack_run

MIX = Mix(Lengths(100, 300), Lengths(100, 300), 0)
LIGHT, HEAVY = open_loop(MIX, 2, 1, None, 60), open_loop(MIX, 25, 1, None, 250)
DRAFT_S = 2e-3  # a plain decode step takes about 5.5 ms
WHOLE, UNEVEN = [0, 0, 0, 0, 1], [4, 1, 1, 0, 4]


def speculating(plain, share, method="eagle"):
    has_model = method != "ngram"
    drafts = DraftSettings(tokens=4, method=method, stops_overlap=not has_model)
    acceptance = Acceptance.of(np.array(WHOLE if has_model else UNEVEN), share)
    config = json.dumps({"method": method, "num_speculative_tokens": 4})
    run = json.loads(json.dumps(plain.run))
    run["load"]["settings"]["command"] += ["-sc", config]
    run["engine"]["options"]["async_scheduling"] = has_model
    return replace(
        plain,
        run=run,
        settings=replace(plain.settings, drafts=drafts, async_scheduling=has_model),
        gpu=plain.gpu.less(-DRAFT_S * has_model, 0, 0, 0),
        drafting=Drafting(drafts, acceptance, {}, [DraftTime(DRAFT_S)] * 3, "recorded", 0, [0, 0, 0]),
    )


def measured(model, *traffics, records_draft=True):
    """The analysis of a run of that server."""
    evidence = as_run(*(simulate(model, traffic, seed=1, keep_steps=True) for traffic in traffics))
    for entry, traffic in zip(evidence.inputs.manifest["load"]["loads"], traffics, strict=True):
        if traffic.concurrency:
            entry |= {"rate": None, "concurrency": traffic.concurrency}
    steps = evidence.step_logs[0].steps
    if records_draft and model.settings.drafts.has_model:
        steps.drafting.draft_start_ns[:] = steps.end_ns - round(DRAFT_S * 1e9)
    return analyze_evidence(evidence).summary


def true_changes(model, plain, traffic):
    with_it, without = simulate(model, traffic, seed=1), simulate(plain, traffic, seed=1)
    idle_j = 0 if traffic.concurrency else plain.power.idle_w * (with_it.duration_s - without.duration_s)
    return {
        "e2e": with_it.latencies.e2e_ms.sum() / without.latencies.e2e_ms.sum() - 1,
        "tpot": with_it.latencies.tpot_ms.sum() / without.latencies.tpot_ms.sum() - 1,
        "j_per_token": with_it.energy_j / (without.energy_j + idle_j) - 1,
    }


def payoffs(summary):
    return [load["speculation"]["payoff"] for load in summary["loads"]]


@pytest.mark.parametrize(
    ("method", "share", "verdicts"),
    [
        ("eagle", 0.6, ["pays", "pays"]),
        ("eagle", 0.01, ["costs", "costs"]),
        ("ngram", 0.9, ["pays", "pays"]),
        ("ngram", 0.01, ["costs", "costs"]),
    ],
)
def test_the_verdict_and_its_interval_hold_the_truth(large, method, share, verdicts):
    model = speculating(large.model, share, method)
    found = payoffs(measured(model, LIGHT, HEAVY))
    assert [payoff["time"] for payoff in found] == verdicts
    for payoff, traffic in zip(found, (LIGHT, HEAVY), strict=True):
        for name, change in true_changes(model, large.model, traffic).items():
            assert payoff[name]["low"] < change < payoff[name]["high"], name
            assert 1 + payoff[name]["change"] == pytest.approx(1 + change, rel=0.1), name


@pytest.mark.parametrize(("key", "figure"), [("time_break_even", "e2e"), ("energy_break_even", "j_per_token")])
def test_a_server_at_the_break_even_gains_nothing(large, key, figure):
    for payoff, traffic in zip(
        payoffs(measured(speculating(large.model, 0.6), LIGHT, HEAVY)), (LIGHT, HEAVY), strict=True
    ):
        model = speculating(large.model, payoff[key]["accepted_share"])
        assert true_changes(model, large.model, traffic)[figure] == pytest.approx(0, abs=0.05)
        assert payoff[key]["tokens_per_step"] == pytest.approx(1 + 4 * payoff[key]["accepted_share"], rel=0.04)


@pytest.mark.parametrize(("share", "verdict"), [(0.05, "costs"), (0.6, "pays")])
def test_in_a_closed_loop_joules_follow_the_time(large, share, verdict):
    model, traffic = speculating(large.model, share), Traffic(range(300), MIX, concurrency=48)
    [payoff] = payoffs(measured(model, traffic))
    assert (payoff["time"], payoff["energy"]) == (verdict, verdict)
    for name, change in true_changes(model, large.model, traffic).items():
        assert payoff[name]["low"] < change < payoff[name]["high"], name


def test_at_the_break_even_it_is_too_close_to_call(large):
    [payoff] = payoffs(measured(speculating(large.model, 0.6), LIGHT))
    summary = measured(speculating(large.model, payoff["time_break_even"]["accepted_share"]), LIGHT)
    assert payoffs(summary)[0]["time"] == "too_close"
    assert "too close to call in time" in summary["findings"]["headlines"][1]


def test_a_draft_of_unknown_cost_gives_a_range_that_begins_at_none(large):
    model = speculating(large.model, 0.3)
    [known], [unknown] = (payoffs(measured(model, LIGHT, records_draft=each)) for each in (True, False))
    assert (known["draft_basis"], unknown["draft_basis"]) == ("recorded", "assumed")
    assert unknown["e2e"]["low"] < known["e2e"]["low"] < known["e2e"]["high"] < unknown["e2e"]["high"]
    assert unknown["time_break_even"]["tokens_per_step_low"] < 1.1


def test_where_it_does_not_pay_the_advice_is_in_the_users_own_flag(large):
    summary = measured(speculating(large.model, 0.01), LIGHT)
    advice = {each["code"]: each for each in summary["findings"]["advice"]}
    assert as_typed(advice["speculation"], in_profile=False) == "without -sc"
    flag, config = shlex.split(as_typed(advice["draft_tokens"], in_profile=False))
    assert (flag, json.loads(config)) == ("-sc", {"method": "eagle", "num_speculative_tokens": 2})
    assert advice["speculation"]["predicted"]["e2e_change"] < advice["draft_tokens"]["predicted"]["e2e_change"] < 0
    for drafts in (["-sc", config], ["-sc.method", "ngram", "-sc.num_speculative_tokens", "3"]):
        tuned = with_flags(["vllm", "serve", "m", *drafts, "--port", "1"], advised_flags(advice["speculation"]))
        assert tuned == ["vllm", "serve", "m", "--port", "1"]
    paying = measured(speculating(large.model, 0.6), LIGHT)["findings"]["advice"]
    assert not {"speculation", "draft_tokens"} & {each["code"] for each in paying}


def test_without_steps_it_is_unknown_and_says_what_would_tell(tmp_path):
    evidence = replace(evidence_of(unpack_run("vllm-eagle", tmp_path)), step_logs={})
    for load in evidence.inputs.manifest["load"]["loads"]:
        load["metrics"] |= {"drafts": 1000.0, "drafted_tokens": 3000.0, "accepted_tokens": 1500.0}
    summary = analyze_evidence(evidence).summary
    assert {(payoff["time"], payoff["e2e"]) for payoff in payoffs(summary)} == {("unknown", None)}
    assert "50% of drafted tokens accepted" in summary["findings"]["headlines"][1]
    assert "harness load -- vllm serve" in summary["findings"]["headlines"][1]


@pytest.mark.parametrize("method", ["eagle", "ngram"])
@pytest.mark.parametrize("cache_blocks", [100_000, 260])
def test_a_simulated_log_adds_up(large, method, cache_blocks):
    model = speculating(large.model, 0.5, method)
    simulation = simulate(model, HEAVY, replace(model.settings, cache_blocks=cache_blocks), keep_steps=True)
    evidence = as_run(simulation)
    steps, spans = evidence.step_logs[0].steps, evidence.step_logs[0].spans
    lengths = spans.end_step - spans.first_step
    assert (lengths @ spans.decode_positions, lengths.sum()) == (steps.decode_positions.sum(), steps.requests.sum())
    assert spans.drafting.produced_tokens.sum() == steps.decode_tokens.sum()
    [load] = analyze_evidence(evidence).summary["loads"]
    assert load["speculation"]["acceptance"] == pytest.approx(0.5, abs=0.02)
    assert load["steps"]["preemptions"] == simulation.replicas[0].preemptions
    assert (load["steps"]["preemptions"] > 0) == (cache_blocks == 260)
    if not load["steps"]["preemptions"]:
        assert steps.decode_tokens.sum() == (simulation.requests.output_tokens - 1).sum()


def test_a_closed_loop_of_more_decodes_than_the_budget_holds_is_served(large):
    model = speculating(large.model, 0.5)
    simulation = simulate(
        model, Traffic(range(300), Mix(Lengths(10, 20), MIX.output_tokens, 0), concurrency=150), keep_steps=True
    )
    steps = as_run(simulation).step_logs[0].steps
    assert steps.positions.max() == model.settings.max_num_batched_tokens == steps.decode_positions.max()
    assert steps.decode_tokens.sum() == (simulation.requests.output_tokens - 1).sum()


def test_outcomes_follow_the_acceptance_by_position():
    acceptance = Acceptance.of(np.array([0, 0, 0, 1]), 0.5, [1.0, 0.5, 0.0])
    gained = drawn_outcomes(acceptance, 0).of(3, 0, 40_000).gained_tokens
    assert np.bincount(gained, minlength=5) / len(gained) == pytest.approx([0, 0, 0.5, 0.5, 0], abs=0.01)
    assert acceptance.cut_to(1).accepted_tokens == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("method", ["eagle", "ngram"])
@pytest.mark.parametrize("spread", [(), (0.2, 1, 1.8)])
def test_requests_that_differ_in_their_acceptance_do_so_in_a_prediction(large, method, spread):
    model = speculating(large.model, 0.4, method)
    model = model.accepting(replace(model.drafting.acceptance, spread=spread))
    traffic = open_loop(MIX, 4, 1, None, 300)
    real = simulate(model, traffic, seed=1, keep_steps=True)
    refitted = fitted(as_run(real)).model
    assert refitted.drafting.acceptance.accepted_share == pytest.approx(0.4, abs=0.02)
    assert bool(refitted.drafting.acceptance.spread) == bool(spread)
    predicted_ms, real_ms = simulate(refitted, traffic).latencies.tpot_ms, real.latencies.tpot_ms
    assert predicted_ms.mean() == pytest.approx(real_ms.mean(), rel=0.03)
    assert np.quantile(predicted_ms, 0.95) == pytest.approx(np.quantile(real_ms, 0.95), rel=0.1)


def test_a_host_that_waits_for_the_gpu_is_not_taken_for_a_slow_one(large):
    """An n-gram drafter's does, so its steps end on the host when they end on the GPU."""
    model = speculating(large.model, 0.5, "ngram")
    evidence = as_run(simulate(model, LIGHT, seed=1, keep_steps=True))
    evidence.step_logs[0].steps.host_end_ns[:] = evidence.step_logs[0].steps.end_ns
    [payoff] = payoffs(analyze_evidence(evidence).summary)
    truth = true_changes(model, large.model, LIGHT)["tpot"]
    assert payoff["tpot"]["low"] < truth < payoff["tpot"]["high"]
    assert 1 + payoff["tpot"]["change"] == pytest.approx(1 + truth, rel=0.15)


def test_a_draft_whose_time_is_unknown_is_counted_from_its_shape(eagle):
    evidence = evidence_of(eagle)
    engine = evidence.inputs.manifest["engine"]
    draft = {**engine["model"], "config": {**engine["model"]["config"], "num_hidden_layers": 1}, "tensors": None}
    draft["weight_bytes"] = draft["parameters"] = None
    engine["speculation"] = {**speculation_of(evidence.inputs.manifest), "draft": draft}
    drafting = fitted(evidence).model.drafting
    assert drafting.basis == "counted"
    assert drafting.gpu[0].step_s < 1.28e-3 < drafting.gpu[2].step_s  # as traced


def test_graphs_hold_whole_decodes():
    limits = {"max_num_seqs": 16, "max_num_batched_tokens": 512, "max_model_len": 512, "cache_blocks": 99}
    settings = EngineSettings(**limits, drafts=DraftSettings(tokens=2))
    assert settings.graph_sizes[-1] == 2 * 16 * 3
    kinds = settings.kinds_of(0, np.array([12, 11]), np.array([4, 4]))
    assert kinds.tolist() == [FULL_GRAPH, PIECEWISE_GRAPHS]
    assert settings.padded_tokens(np.array([12, 11]), kinds).tolist() == [18, 16]
    assert with_changes(settings, {"num-speculative-tokens": 0}).graph_sizes[-1] == 2 * 16


@pytest.fixture(scope="module")
def eagle(tmp_path_factory):
    return unpack_run("vllm-eagle", tmp_path_factory.mktemp("runs"))


def test_a_recorded_server_is_reproduced(eagle):
    summary = harness.predict(eagle, check=eagle).summary
    assert max(summary["prediction"]["check"]["mean_error"][name] for name in ("tpot", "e2e", "energy")) < 0.06
    assert summary["prediction"]["held_out_error"]["tpot"] < 0.06
    for load in summary["loads"]:
        assert load["speculation"]["tokens_per_step"] == pytest.approx(2.45, abs=0.07)
        assert load["speculation"]["payoff"]["draft_basis"] == "traced"
        assert load["speculation"]["payoff"]["draft_share"] == pytest.approx(0.28, abs=0.04)


def test_the_server_without_it_can_be_asked_for(eagle):
    """The same model without a draft, on the same kind of GPU, took 3.2 ms for a step of one request."""
    summary = harness.predict(eagle, concurrency=[1], duration_s=5, settings={"num-speculative-tokens": 0}).summary
    [load] = summary["loads"]
    assert (load["speculation"], summary["prediction"]["changed"]["num-speculative-tokens"]) == (None, 0)
    assert load["tpot_ms"]["median"] == pytest.approx(3.2, rel=0.06)
    assert "--speculative-config" not in summary["run"]["load"]["settings"]["command"]


def test_a_saved_prediction_keeps_its_drafts_and_its_payoff(eagle, tmp_path):
    made = harness.predict(eagle, rate=[10], duration_s=10, replicas=2, output=tmp_path / "out").summary
    opened = harness.analyze(tmp_path / "out").summary
    assert made["loads"][0]["speculation"]["payoff"]["time"] == "pays"
    assert made["loads"][0]["speculation"]["tokens_per_step"] == pytest.approx(2.45, abs=0.1)
    assert (opened["loads"], opened["findings"]) == (made["loads"], made["findings"])
    assert "Where speculation breaks even" in (tmp_path / "out" / "report.html").read_text()


def test_a_grid_ranks_the_lengths_of_drafts(eagle):
    grid = harness.predict(eagle, vary={"num-speculative-tokens": [0, 1, 3]}).summary["prediction"]["grid"]
    assert [row["settings"]["num-speculative-tokens"] for row in grid] == [3, 1, 0]


def test_a_tuning_tells_a_speculating_servers_settings_apart(eagle):
    run = FittedRun.read(eagle)
    plan = TrafficPlan.of_run(run.model.run, run.serving)
    forecaster = Forecaster(run.model, plan, run.serving.slo, Prices(), queue_counts=True)
    few, some, many = (forecaster.outlook(with_changes(run.model.settings, {"max-num-seqs": n})) for n in (2, 64, 128))
    assert few != some
    assert some is many


def test_drafts_that_did_not_run_are_refused(eagle, large):
    for model, tokens in ((FittedRun.read(eagle).model, 4), (large.model, 1)):
        with pytest.raises(CannotSimulate, match="nothing tells how many"):
            with_changes(model.settings, {"num-speculative-tokens": tokens})
    with pytest.raises(CannotSimulate, match="drafts 4 tokens with eagle, and the one that was fitted does not"):
        simulate(large.model, LIGHT, speculating(large.model, 0.5).settings)


def test_drafts_that_the_run_does_not_describe_are_refused(eagle):
    evidence = evidence_of(eagle)
    evidence.inputs.manifest["load"]["settings"]["command"] = ["./serve.sh"]
    with pytest.raises(CannotSimulate, match="does not record how"):
        fitted(evidence)


def test_a_recorded_server_has_vllms_counts_and_a_payoff_that_holds_a_measured_one(tmp_path):
    """The plain server's host launched steps faster, so the change is near the low end of its interval."""
    folder = unpack_run("vllm-eagle-h200", tmp_path)
    plain = harness.analyze(unpack_run("vllm-plain-h200", tmp_path)).summary["loads"]
    for load, without in zip(harness.analyze(folder).summary["loads"], plain, strict=True):
        counts, payoff = load["speculation"], load["speculation"]["payoff"]
        assert counts["basis"] == "steps"
        assert all(counts[key] == load["server"][key] > 0 for key in ("drafts", "drafted_tokens", "accepted_tokens"))
        assert load["steps"]["decode_tokens"] == without["steps"]["decode_tokens"]
        assert (payoff["time"], payoff["draft_basis"]) == ("pays", "recorded")
        assert payoff["e2e"]["low"] < load["e2e_ms"]["mean"] / without["e2e_ms"]["mean"] - 1 < payoff["e2e"]["high"]
    in_one, piecewise, outside = FittedRun.read(folder).model.drafting.slower_launch_s
    assert 0 == in_one < piecewise < outside < 5e-3

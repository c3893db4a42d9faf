"""Which of a grid's settings run, on a simulated vLLM whose truth is known."""

import json
import shlex
from dataclasses import replace

import pytest
from click.testing import CliRunner

from harness.analysis.predict.changes import with_changes
from harness.analysis.predict.plan import TrafficPlan
from harness.analysis.predict.whatif import FittedRun
from harness.analysis.report.tuning import render
from harness.analysis.runfolder.files import TUNE_JOURNAL
from harness.analysis.schema.options import Prices
from harness.analysis.schema.serving import Slo
from harness.analysis.traffic.lengths import Lengths, Seconds
from harness.analysis.tuning.forecast import Forecaster
from harness.cli import main
from harness.tune.flags import SplitCommand
from harness.tune.journal import Journal
from harness.tune.space import grid
from tests.conftest import unpack_run
from tests.tune.conftest import ended, server
from tests.tune.simulated_server import SimulatedVllm, slowed

FLAGS = {
    "seqs": "--max-num-seqs={seqs}",
    "budget": "--max-num-batched-tokens={budget}",
    "graph": "--max-cudagraph-capture-size={graph}",
    "len": "--max-model-len={len}",
    "other": "--other={other}",
    "cache": "--kv-cache-memory-bytes={cache}",
    "eager": "{eager}",
}
GRID = ("seqs=128,32,256", "budget=8192,4096,2048,1024", "graph=256,512,1024,2048")
FEW = ("seqs=128,4", "graph=256,1024,2048")
LOAD = {"rates": (40,), "requests": 100, "prompt_tokens": (Lengths(500, 1500),), "output_tokens": (Lengths(20, 60),)}


def vllm(*vary, **load):
    flags = [FLAGS[axis.partition("=")[0]] for axis in vary]
    return server(*vary, command=("vllm", "serve", "m", "--api-key", "not-a-real-key-0123", *flags), **LOAD | load)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    model = FittedRun.read(unpack_run("vllm-load-h100", tmp_path_factory.mktemp("runs"))).model
    model.run["load"]["settings"]["slo"] = None
    return replace(model, host=replace(model.host, launch_s=(0.002, 0.008, 0.019)))


@pytest.fixture
def started(model, tmp_path, monkeypatch):
    def start(model=model, **how):
        simulated = SimulatedVllm(model, tmp_path, **how)
        monkeypatch.setattr(FittedRun, "read", simulated.read)
        return simulated

    return start


def ran(tuning):
    return [" ".join(trial["settings"].values()) for trial in tuning["trials"]]


def causes(tuning):
    return {" ".join(row["settings"].values()): row["cause"] for row in tuning["ruled_out"]}


def test_conversations_are_ranked_by_the_cache_that_keeps_their_histories(simulate, started):
    talk = {"rates": (8,), "requests": 200, "turns": Lengths(4, 4), "think_s": Seconds(1, 1)}
    subject = vllm("cache=500M,600M,700M,8G", **talk, prompt_tokens=(Lengths(1500, 2000),))
    tuning, _ = simulate(subject, started().run)
    assert ran(tuning)[:2] == ["500M", "8G"]
    assert tuning["trials"][1]["predicted"] == pytest.approx(tuning["trials"][1]["value"], rel=0.15)


def test_a_grid_of_48_takes_few_trials_to_one_of_the_best(simulate, started, capsys):
    subject, truth = vllm(*GRID), started()
    tuning, _ = simulate(subject, truth.run)
    assert tuning["best"]["confirmed"] and tuning["complete"] and len(tuning["trials"]) <= 4
    assert (len(tuning["trials"]) + len(tuning["ruled_out"]), tuning["untried"]) == (48, [])
    large = [one.setting for one in grid(subject.axes) if int(one.setting["graph"]) > 512]
    e2e_ms = [truth.truth(subject.work(setting))[0].figures["e2e"] for setting in (tuning["best"]["settings"], *large)]
    assert e2e_ms[0] < 1.05 * min(e2e_ms)
    assert tuning["best"]["settings"] == {"seqs": "128", "budget": "8192", "graph": "2048"}  # the least change
    for trial in tuning["trials"]:
        assert trial["predicted"] == pytest.approx(trial["value"], rel=0.3)
        assert f"size={trial['settings']['graph']}" in trial["command"]
    render.print_tuning(tuning)
    screen = capsys.readouterr().out
    assert "Predicted only, not run" in screen and len(screen.splitlines()) < 42
    assert "not-a-real-key" not in screen + render.as_json(tuning) + render.as_page(tuning)


def test_settings_that_simulate_as_the_baseline_or_are_refused_never_start(simulate, started):
    tuning, orders = simulate(vllm("seqs=128,256,16384", "budget=8192", "graph=256", "len=8192,1024"), started().run)
    assert (len(orders), tuning["best"]["verdict"]) == (1, "baseline")
    assert sorted(causes(tuning).values()) == ["refused"] * 4 + ["same_steps"]
    assert tuning["headlines"][0].startswith("No setting is predicted to beat the baseline")


def test_a_queue_that_would_grow_rules_out_the_best_figure(simulate, started):
    tuning, _ = simulate(vllm("seqs=128,2", "graph=256"), started().run, goal="tpot")
    assert causes(tuning) == {"2 256": "queue_grows"}
    assert tuning["ruled_out"][0]["predicted"] < tuning["trials"][0]["value"]


def test_so_does_the_slo(simulate, started):
    subject = vllm("seqs=128,2", "graph=2048", rates=(), concurrencies=(8,), slo=Slo(ttft_ms=150, share=0.8))
    assert causes(simulate(subject, started().run, goal="tpot")[0]) == {"2 2048": "misses_slo"}


def test_where_nothing_meets_the_slo_only_the_nearest_runs(simulate, started):
    tuning, _ = simulate(vllm(*FEW, slo=Slo(e2e_ms=20)), started().run)
    assert (ran(tuning), tuning["best"]) == (["128 256", "128 2048"], None)


def test_an_axis_that_cannot_be_simulated_costs_a_trial_for_each_value(simulate, started):
    truth = started(hidden=lambda command: 0.7 if "other=c" in command else 1.0)
    tuning, _ = simulate(vllm("other=a,b,c", *FEW), truth.run, rounds=0)
    assert [one for one in ran(tuning) if one[0] != "c"] == ["a 128 256", "a 128 2048", "b 128 2048"]
    assert len(tuning["trials"]) <= 5  # the best value may need a second, for a kind of step that it has not shown
    assert tuning["best"]["name"] == "other-c_seqs-128_graph-2048"


@pytest.mark.parametrize("slowdown", [1.6, None])
def test_a_trial_that_the_model_got_wrong_or_that_failed_makes_its_likes_run(simulate, started, slowdown):
    truth = started(hidden=lambda command: slowdown if "seqs=128" in command and "tokens=8192" in command else 1.0)
    subject = vllm("seqs=4,128", "budget=8192,2048", "graph=2048")
    tuning, _ = simulate(subject, truth.run, rounds=0)
    assert "128 8192 2048" in ran(tuning)
    assert tuning["best"]["name"] == "seqs-128_budget-2048_graph-2048"


def test_a_finalist_that_fails_its_fresh_runs_gives_way_to_a_setting_that_was_ruled_out(simulate, started):
    truth = started()

    def run(order):
        fails = order.run.endswith("winner") and "graph-2048" in order.run
        return ended(order, None, status="failed") if fails else truth.run(order)

    tuning, _ = simulate(vllm("graph=256,1024,2048"), run)
    assert (tuning["best"]["name"], tuning["best"]["confirmed"]) == ("graph-1024", True)


def test_compiling_is_run_since_it_is_not_modelled(simulate, started):
    tuning, _ = simulate(vllm("eager=--enforce-eager,--no-enforce-eager", "seqs=128,256"), started().run, rounds=0)
    assert [trial["settings"]["eager"] for trial in tuning["trials"]] == ["--enforce-eager", "--no-enforce-eager"]


def test_a_search_for_the_capacity_is_predicted_too(simulate, started):
    subject = vllm("seqs=4,2,128", "graph=256", rates=(), requests=40, find_capacity=True, slo=Slo(ttft_ms=150))
    tuning, _ = simulate(subject, started().run, rounds=0)
    assert (ran(tuning), tuning["best"]["name"]) == (["4 256", "128 256"], "seqs-128_graph-256")


def test_bounds_and_resuming_take_the_same_path_and_run_all_runs_the_rest(simulate, started, tmp_path):
    subject, truth = vllm(*FEW), started()
    tuning, _ = simulate(subject, truth.run, Journal(tmp_path, {}), max_trials=1)
    assert len(tuning["trials"]) == 1 and tuning["untried"] and "higher --max-trials" in tuning["headlines"][-1]
    tuning, _ = simulate(subject, truth.run, Journal.read(tmp_path), starts=0)
    assert (tuning["stopped_by"], len(tuning["trials"])) == ("max_time", 1)
    whole, _ = simulate(subject, truth.run, Journal.read(tmp_path))
    assert simulate(subject, truth.run, Journal.read(tmp_path)) == (whole, [])

    journal = json.loads((tmp_path / TUNE_JOURNAL).read_bytes())
    del journal["predictions"]  # as an earlier release kept it
    (tmp_path / TUNE_JOURNAL).write_text(json.dumps(journal))
    tuning, _ = simulate(subject, truth.run, Journal.read(tmp_path), run_all=True)
    assert (len(tuning["trials"]), tuning["ruled_out"], tuning["untried"]) == (6, [], [])
    assert "earlier_trials" in {trial["predicted_from"] for trial in tuning["trials"]}


def test_without_a_step_log_every_setting_runs(simulate):
    tuning, _ = simulate(vllm(*FEW), lambda order: ended(order, 1.0, e2e=1.0), rounds=0)
    assert (len(tuning["trials"]), {trial["predicted"] for trial in tuning["trials"]}) == (6, {None})


def test_a_shared_simulation_is_what_each_settings_own_would_be(model):
    def forecaster():
        return Forecaster(model, TrafficPlan.of(vllm(*FEW).load), None, Prices(), queue_counts=True)

    shared, outlooks = forecaster(), []
    for slots, budget, cache in (256, 8192, 4e9), (128, 7000, 3e9), (8, 8192, 4e9), (128, 1024, 4e9), (128, 8192, 25e7):
        changes = {"max-num-seqs": slots, "max-num-batched-tokens": budget, "kv-cache-memory-bytes": int(cache)}
        settings = with_changes(model.settings, changes | {"max-cudagraph-capture-size": 2048})
        outlooks.append(shared.outlook(settings))
        assert outlooks[-1] == forecaster().outlook(settings)
    assert outlooks[0] is outlooks[1]


def test_a_command_is_split_into_what_can_be_simulated_and_the_rest():
    command = SplitCommand.of(shlex.split("env A=1 vllm serve --enforce-eager m --max_num_seqs 8 -q fp8"))
    assert command.family == ("env", "A=1", "vllm", "serve", "m", "-q", "fp8")
    assert command.flags == {"enforce-eager": True, "max-num-seqs": "8"}


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (
            "--rate 10 --duration 20",
            "usually up to 10, and 12 if every setting has to run, and any retests\nTime: 3 min",
        ),
        ("--concurrency 4 --requests 9 --run-all --rounds 0", "Starts: up to 6\nTime: unknown"),
    ],
)
def test_a_dry_run_counts_the_starts(tmp_path, flags, said):
    words = f"--dry-run {flags} --vary s=1,2,3,4,5,6 -- true --port {{port}} --max-num-seqs {{s}}".split()
    assert said in CliRunner().invoke(main, ["tune", "-o", str(tmp_path), *words]).output


@pytest.mark.parametrize(("requests", "tokens"), [(3, 1), (8, 4)])
def test_a_few_steps_that_all_wait_for_the_host_still_give_a_model(simulate, started, model, requests, tokens):
    load = {"rates": (), "concurrencies": (1,), "requests": requests, "output_tokens": (Lengths(tokens, tokens),)}
    subject = vllm("seqs=128,4", prompt_tokens=(Lengths(8, 8),), **load)
    baseline = simulate(subject, started(slowed(model, gpu=0.02)).run, rounds=0)[0]["trials"][0]
    assert baseline["predicted"] == pytest.approx(baseline["value"], rel=0.3)

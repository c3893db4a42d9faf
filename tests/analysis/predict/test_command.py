"""`harness predict` and `harness.predict`, on a recorded run of Llama 3 8B whose every step is in a graph."""

import csv
import json
import math
import shutil
import sqlite3
from contextlib import closing

import pytest
from click.testing import CliRunner

import harness
from harness.analysis.compare import compare
from harness.analysis.predict import stretch
from harness.analysis.report.sections.predicted import tables
from harness.cli import main
from tests.conftest import unpack_run

LENGTHS = ("--prompt-tokens", "500-1500", "--output-tokens", "100-300")
SLO = ("--slo", "ttft=500,tpot=25")


def run(*words, status=0):
    result = CliRunner().invoke(main, list(map(str, words)))
    assert result.exit_code == status, result.output
    return result


def predicted(folder, *words):
    return json.loads(run("predict", folder, *words, "--format", "json").stdout)


def write_replay(path, requests=240, gap_ms=250):
    rows = [
        {"timestamp": gap_ms * at, "input_length": 1200, "output_length": 40, "hash_ids": [at % 3, 10 + at, 1000 + at]}
        for at in range(requests)
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def saved(large_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("predictions") / "own"
    return folder, predicted(large_run, "-o", folder)


def test_with_no_options_it_predicts_the_runs_own_loads_and_nothing_unsimulated(saved, large):
    _, summary = saved
    for ours, theirs in zip(summary["loads"], (load.row for load in large.serving.loads), strict=True):
        assert (ours["name"], ours["sent"], ours["predicted"]) == (theirs["name"], theirs["sent"], True)
        assert ours["tpot_ms"]["median_low"] < theirs["tpot_ms"]["median"] < ours["tpot_ms"]["median_high"]
        assert ours["energy_low_j"] < theirs["energy_j"] < ours["energy_high_j"] < 1.25 * ours["energy_low_j"]
        assert ours["slo_share_low"] <= theirs["slo_share"] <= ours["slo_share_high"]
        assert sum(ours["e2e_split"].values()) == pytest.approx(ours["e2e_ms"]["mean"])
        assert [ours[key] for key in ("itl_ms", "send_lag_ms", "client", "server", "stalls")] == [None] * 5
    assert summary["findings"]["headlines"][0].startswith("Predicted")
    assert 0 < summary["prediction"]["held_out_error"]["tpot"] < 0.1
    assert (summary["sizing"], summary["cost_model"], summary["power"]) == (None, None, None)


def test_its_folder_opens_again_and_is_marked_throughout(saved, tmp_path):
    folder, summary = saved
    assert harness.analyze(shutil.copytree(folder, tmp_path / "moved")).summary == summary
    page = (folder / "report.html").read_text()
    assert "Time to first token (predicted)" in page
    assert "Loads (predicted)" in page
    assert not [words for words in ("95%)", "95% interval", "sensor", "torch allocated") if words in page]
    assert next(csv.DictReader((folder / "summary.csv").read_text().splitlines()))["predicted"] == "true"
    with closing(sqlite3.connect(folder / "results.db")) as database:
        assert database.execute("SELECT DISTINCT predicted FROM load_requests").fetchall() == [(1,)]
    assert "itself a prediction" in run("predict", folder, status=1).stderr


@pytest.mark.parametrize("name", ["prediction.json", "simulation.npz"])
def test_a_damaged_folder_is_named(saved, tmp_path, name):
    folder = shutil.copytree(saved[0], tmp_path / "damaged")
    (folder / name).write_bytes((folder / name).read_bytes()[:500])
    assert "Run `harness predict` again" in run("analyze", folder, status=1).stderr


def test_compare_sets_it_beside_the_measurement(saved, large_run):
    comparison = compare(large_run, saved[0], labels=["real", "guess"])
    assert comparison["runs"][1]["label"] == "guess (predicted)"
    medians = [one for one in comparison["pairs"][0]["changes"] if one["metric"] == "tpot_median_ms"]
    assert len(medians) == len(saved[1]["loads"])
    assert all(one["low"] < 0 < one["high"] and not one["note"] for one in medians)


def test_it_writes_nothing_unasked_and_never_over_a_measurement(large_run, saved):
    before = {path: path.stat().st_mtime_ns for path in large_run.iterdir()}
    assert "measured run" in run("predict", large_run, "-o", large_run, "--force", status=2).stderr
    assert "--force" in run("predict", large_run, "-o", saved[0], status=2).stderr
    run("predict", large_run, "--rate", 1000, "--requests", 300, *SLO, "--require-slo", status=3)
    assert {path: path.stat().st_mtime_ns for path in large_run.iterdir()} == before


def test_more_traffic_and_longer_prompts_are_sized_in_the_first_line(large_run):
    asked = ("--rate", 10, *LENGTHS, "--speed", 3, "--scale-prompts", 2, "--duration", 20, *SLO)
    summary = predicted(large_run, *asked, "--find-replicas", "--gpu-hour-price", 3, "--kwh-price", 0.5)
    [load], sizing = summary["loads"], summary["sizing"]
    assert (load["rate"], load["workload"], load["meets_slo"]) == (30, "1000-3000 in, 100-300 out", True)
    assert 1 < sizing["replicas_low"] <= sizing["gpus"] <= sizing["replicas_high"]
    assert sizing["kwh_per_day"] == pytest.approx(load["mean_w"] * 24 / 1000, rel=0.15)
    assert sizing["cost_per_day"] == pytest.approx(72 * sizing["gpus"] + 0.5 * sizing["kwh_per_day"])
    assert f"it takes {sizing['gpus']} GPUs" in summary["findings"]["headlines"][0]
    assert "replicas_unchecked" in [notice["code"] for notice in summary["warnings"]]
    assert sum(load["e2e_split"].values()) == pytest.approx(load["e2e_ms"]["mean"])
    run("predict", large_run, *asked, "--replicas", sizing["replicas"] - 1, "--require-slo", status=3)


def test_an_slo_that_a_lone_request_misses_has_no_size(large_run):
    asked = ("--rate", 1, "--requests", 30, "--slo", "tpot=1", "--find-replicas")
    assert "No number of replicas" in run("predict", large_run, *asked, status=1).stderr


def test_intervals_are_wider_near_saturation(large_run):
    def width(load):
        return math.log(load["ttft_ms"]["median_high"] / load["ttft_ms"]["median_low"])

    light, heavy = predicted(large_run, "--rate", "2,26", *LENGTHS, "--requests", 500)["loads"]
    assert width(light) < 0.6 < width(heavy)


def test_a_replays_capacity_is_a_speed_with_an_interval(large_run, tmp_path):
    summary = predicted(large_run, "--replay", write_replay(tmp_path / "day.jsonl"), *SLO, "--find-capacity")
    found = summary["capacity"]
    assert found["low"] < found["rate"] < found["next_rate"] < found["high"] < 1.5 * found["low"]
    assert found["rate"] == pytest.approx(4 * found["speed"], rel=1e-3)
    assert summary["sizing"]["load"] == f"speed {found['speed']:g}"


def test_a_stretched_replay_shares_as_much(large_run, tmp_path):
    replay = write_replay(tmp_path / "day.jsonl", 60)
    plain, doubled = (
        harness.predict(large_run, replay=replay, scale_prompts=factor, scale_outputs=factor).summary["loads"][0]
        for factor in (1, 2)
    )
    assert [doubled[key] / plain[key] for key in ("prompt_tokens", "output_tokens")] == [2, 2]
    assert doubled["cached_share"] == pytest.approx(plain["cached_share"], abs=0.01)
    assert plain["cached_share"] > 0.3


def test_a_grid_is_ranked_and_says_what_has_no_figure(large_run):
    vary = {"max-num-seqs": [4, 64, 1024]}
    settings = {"max-cudagraph-capture-size": 512}
    summary = harness.predict(large_run, rate=8, requests=60, settings=settings, vary=vary).summary
    grid = summary["prediction"]["grid"]
    assert [one["settings"]["max-num-seqs"] for one in grid] == [64, 4, 1024]
    assert "refuses more slots" in grid[2]["no_figure"]
    assert grid[0]["loads"] == summary["loads"]


def test_a_prediction_has_the_command_that_would_measure_it(large_run):
    summary = harness.predict(large_run, rate=2, requests=30, settings={"max-num-batched-tokens": 256}).summary
    command = " ".join(summary["run"]["load"]["settings"]["command"])
    assert (command.count("--max-num-batched-tokens"), "--max-num-batched-tokens 256" in command) == (1, True)


def test_settings_that_change_nothing_are_called_a_tie(large_run):
    summary = harness.predict(large_run, rate=2, requests=30, vary={"max-model-len": [4000, 8000]}).summary
    assert "the best of 2 settings (tied with 1 other)" in summary["findings"]["headlines"][0]


def test_a_long_loads_causes_come_from_a_stretch_and_are_saved(large_run, tmp_path, monkeypatch):
    monkeypatch.setattr(stretch, "_MOST_STEPS", 2000)
    summary = predicted(large_run, "--concurrency", 8, *LENGTHS, "--requests", 200, "-o", tmp_path / "long")
    [load] = summary["loads"]
    assert summary["prediction"]["causes_from_stretch"] == ["concurrency 8"]
    assert load["steps"]["decode_tokens"] < load["output_tokens"] / 2
    assert sum(load["ttft_split"].values()) == pytest.approx(load["ttft_ms"]["mean"])
    assert harness.analyze(tmp_path / "long").summary == summary


def test_check_gives_each_figure_beside_its_measurement(large_run, large):
    check = predicted(large_run, "--check", large_run)["prediction"]["check"]
    medians = {one["load"]: one["measured"] for one in check["figures"] if one["figure"] == "tpot_ms_median"}
    assert medians == {load.row["name"]: load.row["tpot_ms"]["median"] for load in large.serving.loads}
    assert check["in_interval_share"] >= 0.9
    assert all(None not in (one["low"], one["high"]) for one in check["figures"])
    assert "Measured" in run("predict", large_run, "--check", large_run).stdout


def test_a_checked_share_stays_on_its_side_of_what_the_slo_wants(large_run):
    summary = predicted(large_run, "--check", large_run, "--slo", "ttft=200")
    check = summary["prediction"]["check"]
    share = next(one for one in check["figures"] if one["figure"] == "slo_share")
    check["figures"] = [share | {"predicted": 0.9897, "measured": 0.9898}]
    [table] = tables(summary)
    cells = dict(zip(table.columns, table.rows[0], strict=True))
    assert (cells["Predicted"].text.split()[0], cells["Measured"].text) == ("98.97%", "98.98%")


def test_what_lies_beyond_the_measured_is_named(large_run):
    settings = {"max-num-batched-tokens": 2048, "max-cudagraph-capture-size": 2048}
    summary = harness.predict(large_run, rate=2, requests=20, prompt_tokens=4000, settings=settings).summary
    assert "steps of over 512 tokens (up to 2,048)" in summary["prediction"]["beyond_measured"]


def test_an_unseen_kind_of_step_gives_no_figure_and_names_the_run_that_would(large_run):
    result = run("predict", large_run, "--set", "enforce-eager=true", "--format", "json", status=1)
    assert not result.stdout
    assert "`harness load --calibrate -- " in result.stderr
    assert "--enforce-eager`" in result.stderr


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (("--set", "max-num-seq=4"), "Did you mean max-num-seqs?"),
        (("--set", "max-num-seqs"), "NAME=VALUE"),
        (("--set", "max-num-seqs=4", "--vary", "max_num_seqs=8,16"), "twice"),
        (("--vary", "max-num-seqs=8,many"), "cannot be 'many'"),
        (("--set", "gpu-memory-utilization=0.9"), "Give only kv-cache-memory-bytes"),
        (("--set", "kv-cache-memory-bytes=145g"), "that the weights leave"),
        (("--set", "kv-cache-memory-bytes=99g", "--set", "max-model-len=40000"), "32,768 positions"),
        (("--replicas", 0), "--replicas cannot be 0"),
        (("--find-replicas", "--find-capacity"), "Give one of them"),
        (("--check", ".", "--rate", 3), "from the other run"),
        (("--scale-prompts", 100), "max-model-len"),
    ],
)
def test_a_wrong_question_is_refused(large_run, words, said):
    assert said in run("predict", large_run, *words, status=2).stderr


def test_loads_with_stalls_are_not_held_out(tmp_path):
    folder = unpack_run("vllm-moe", tmp_path)
    unstalled = [load for load in harness.analyze(folder).summary["loads"] if not load["stalls"]]
    summary = harness.predict(folder).summary
    assert summary["prediction"]["held_out_loads"] <= len(unstalled) < len(summary["loads"])
    assert "stalls_left_out" in [notice["code"] for notice in summary["warnings"]]


def test_a_folder_that_is_no_run_names_the_command_that_makes_one(tmp_path):
    assert "`harness load`" in run("predict", tmp_path, status=1).stderr


def test_a_run_without_steps_is_refused(large_run, tmp_path):
    folder = shutil.copytree(large_run, tmp_path / "run", ignore=shutil.ignore_patterns("server_*"))
    assert "harness load --calibrate" in run("predict", folder, status=1).stderr

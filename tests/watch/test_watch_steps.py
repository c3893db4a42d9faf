"""A watch with steps, made from loads that were recorded on a GPU: what their client saw is the truth."""

import json
import shutil
from statistics import fmean

import pytest

import harness
from harness.analysis.base.errors import HarnessError
from harness.analysis.diagnosis.headlines import of_load
from harness.analysis.evidence.options import Options
from harness.analysis.pipeline import summarize
from harness.analysis.runfolder import watched_steps
from harness.analysis.runfolder.files import MANIFEST, WATCHED_METRICS, WATCHED_STEPS
from harness.analysis.runfolder.load_requests import read_requests
from harness.analysis.runfolder.watched import Bucket, Histogram, MetricsSpan, append_span
from harness.analysis.serving.slo import parse_slo
from harness.analysis.traffic.replay import read_replay
from tests.conftest import unpack_run
from tests.watched_loads import as_watch


def without_slo(folder):
    """So that no headroom is searched for."""
    manifest = json.loads((folder / MANIFEST).read_text())
    manifest["load"]["settings"]["slo"] = None
    (folder / MANIFEST).write_text(json.dumps(manifest))
    return folder


@pytest.fixture(autouse=True)
def _short_searches(monkeypatch):
    monkeypatch.setattr("harness.analysis.predict.watched.MOST_REQUESTS", 400)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return unpack_run("vllm-chunked-h200", tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="module")
def steady(run):
    """At 11 requests/s, with requests under way at both edges."""
    return without_slo(as_watch(run, run.parent / "steady", 0, inset_s=2, part_bytes=15_000))


@pytest.fixture(scope="module")
def summary(steady):
    return summarize([steady])


@pytest.fixture
def copy(steady, tmp_path):
    return shutil.copytree(steady, tmp_path / "copy")


def ended_in(run, summary):
    requests, periods = read_requests(run), summary["periods"]
    return requests[requests["last_ns"].between(periods[0]["start_ns"], periods[-1]["end_ns"])]


def codes(summary):
    return {notice["code"] for notice in summary["warnings"]}


def parts_of(folder):
    return sorted((folder / WATCHED_STEPS).glob("*/part-*"))


def test_it_has_the_requests_that_ended_whole_even_if_they_began_before(run, steady, summary):
    [load], theirs = summary["loads"], ended_in(run, summary)
    assert len(parts_of(steady)) > 8
    assert (theirs["sent_ns"] < summary["periods"][0]["start_ns"]).sum() > 5
    assert (load["basis"], load["completed"], load["failed"]) == ("steps", len(theirs), 0)
    assert (load["prompt_tokens"], load["output_tokens"]) == (
        theirs["prompt_tokens"].sum(),
        theirs["output_tokens"].sum(),
    )
    assert load["requests_per_s"] == pytest.approx(len(theirs) / 8, rel=0.01)
    assert load["e2e_ms"]["mean"] == pytest.approx((theirs["last_ns"] - theirs["sent_ns"]).mean() / 1e6, rel=0.01)
    assert sum(load["e2e_split"].values()) == pytest.approx(load["e2e_ms"]["mean"])
    assert load["e2e_split"]["outside_ms"] < 0.02 * load["e2e_ms"]["mean"]
    assert sum(period["completed"] for period in summary["periods"]) == load["completed"]
    assert {period["basis"] for period in summary["periods"]} == {"steps"}
    assert "analyze this run with --slo" in summary["findings"]["headlines"][-1]


def test_a_requests_joules_are_those_of_the_load(run, steady, summary):
    watched, loaded = (harness.analyze(folder).load_requests.set_index("id") for folder in (steady, run))
    assert watched["with_idle_j"].mean() == pytest.approx(loaded["with_idle_j"][watched.index].mean(), rel=0.2)
    assert watched["energy_j"].corr(loaded["energy_j"]) > 0.9
    [load] = summary["loads"]
    assert load["idle_j"] + load["requests_j"] + load["others_j"] == pytest.approx(load["energy_j"])
    assert load["energy_j"] == pytest.approx(sum(period["energy_j"] for period in summary["periods"]), rel=0.05)


def test_a_long_watch_is_read_a_stretch_at_a_time_to_the_same_figures(steady, summary, monkeypatch):
    monkeypatch.setattr(watched_steps, "STRETCH_BYTES", 150_000)
    [whole], [load] = summary["loads"], (long := summarize([steady]))["loads"]
    assert "busiest_stretch" in codes(long)
    assert load["steps"]["steps"] < whole["steps"]["steps"]
    for name in ("basis", "completed", "output_tokens", "requests_per_s", "ttft_ms", "tpot_ms"):
        assert load[name] == whole[name]
    assert load["e2e_split"] == pytest.approx(whole["e2e_split"], rel=0.1, abs=1)
    assert load["j_per_request"] == pytest.approx(whole["j_per_request"], rel=0.05)
    assert long["periods"] == summary["periods"]


@pytest.mark.parametrize("lost", [slice(0, 5), slice(5, 6), slice(-5, None)])
def test_with_steps_lost_the_counts_are_the_metrics(copy, summary, lost):
    for part in parts_of(copy)[lost]:
        shutil.rmtree(part)
    [load] = (found := summarize([copy]))["loads"]
    assert "steps_incomplete" in codes(found)
    assert (load["basis"], load["completed"]) == ("metrics", pytest.approx(summary["loads"][0]["completed"], abs=1))
    assert load["steps"]["steps"] > 0


@pytest.mark.parametrize("damage", ["part.json", "server_steps.csv"])
def test_damaged_steps_cost_only_themselves(copy, damage):
    (parts_of(copy)[3] / damage).write_text("nonsense\n")
    found = summarize([copy])
    assert (found["loads"][0]["basis"], "steps_unusable" in codes(found)) == ("metrics", True)


def test_another_servers_steps_are_not_taken_for_its_own(copy, summary):
    (copy / WATCHED_METRICS).unlink()
    start_ns, end_ns = summary["periods"][0]["start_ns"], summary["periods"][-1]["end_ns"]
    append_span(copy, MetricsSpan(start_ns, end_ns, 8, {"requests": 1, "prompt_tokens": 50}))
    found = summarize([copy])
    assert (found["loads"][0]["completed"], "steps_unusable" in codes(found)) == (1, True)


def test_two_servers_that_log_at_once_are_replicas_if_the_metrics_count_both(copy, summary):
    [server], [one] = (copy / WATCHED_STEPS).iterdir(), summary["loads"]
    shutil.copytree(server, server.with_name("server-2-2"))
    assert "steps_unusable" in codes(summarize([copy]))
    (copy / WATCHED_METRICS).unlink()
    start_ns, end_ns = summary["periods"][0]["start_ns"], summary["periods"][-1]["end_ns"]
    append_span(copy, MetricsSpan(start_ns, end_ns, 8, {"requests": 2 * one["completed"]}))
    [both] = summarize([copy])["loads"]
    assert [replica["requests"] for replica in both["replicas"]] == [one["completed"]] * 2


def test_the_headroom_is_that_of_predict_and_lies_above_what_was_measured_to_hold(steady):
    found = summarize([steady], Options(slo=parse_slo("ttft=1000,tpot=40")))
    headroom = found["headroom"]
    assert 17 < headroom["capacity_per_s"] < 28  # this server kept up with 17, and one with twice its cache not with 28
    assert headroom["times_low"] <= headroom["times"] <= headroom["times_high"]
    assert headroom["times"] * headroom["requests_per_s"] == pytest.approx(headroom["capacity_per_s"], rel=0.01)
    assert found["findings"]["headlines"][1].startswith("Predicted: this server has room for 1.")
    assert "Beyond the measured: " in found["findings"]["headlines"][1]
    assert headroom["more"]["times"] > headroom["times"]
    predicted = harness.predict(steady, slo="ttft=1000,tpot=40", find_capacity=True).summary
    assert predicted["capacity"]["speed"] == headroom["times"]


def test_an_slo_that_no_rate_meets_has_no_headroom(steady):
    headroom = summarize([steady], Options(slo=parse_slo("tpot=1")))["headroom"]
    assert (headroom["times"], "however seldom" in headroom["why_unknown"]) == (None, True)


def test_predict_takes_its_traffic_with_its_hits(tmp_path):
    folder = without_slo(as_watch(unpack_run("vllm-chats", tmp_path), tmp_path / "watch", 0))
    [watched] = summarize([folder])["loads"]
    [same], [more] = (harness.predict(folder, **asked).summary["loads"] for asked in ({}, {"speed": 2, "replicas": 2}))
    assert same["completed"] == more["completed"] == watched["completed"]
    assert same["cached_share"] == pytest.approx(watched["cached_share"], abs=0.03)
    assert same["e2e_ms"]["median"] == pytest.approx(watched["e2e_ms"]["median"], rel=0.2)
    assert more["requests_per_s"] == pytest.approx(2 * same["requests_per_s"], rel=0.15)
    [poisson] = harness.predict(folder, rate=5).summary["loads"]
    assert poisson["cached_share"] == pytest.approx(watched["cached_share"], abs=0.05)


def test_a_watch_with_no_steps_says_what_a_prediction_takes(copy):
    shutil.rmtree(copy / WATCHED_STEPS)
    with pytest.raises(HarnessError, match="HARNESS_STEP_LOG=DIR"):
        harness.predict(copy)


def test_a_replay_of_steps_has_their_very_requests(run, steady, summary):
    replay, theirs = read_replay(steady, speed=2), ended_in(run, summary)
    lengths = sorted(zip(theirs["prompt_tokens"], theirs["output_tokens"], strict=True))
    assert (sorted(shape[:2] for shape in replay.traffic.shapes), replay.is_drawn) == (lengths, False)
    assert replay.traffic.duration_s == pytest.approx(
        (theirs["sent_ns"].max() - theirs["sent_ns"].min()) / 2e9, abs=0.02
    )


def test_a_replay_of_metrics_has_their_counts_buckets_and_totals(tmp_path):
    prompts, outputs = (
        Histogram(9_000, [Bucket(50, 100, 20), Bucket(200, 500, 20)]),
        Histogram(440, [Bucket(10, 20, 40)]),
    )
    counts = {"requests": 40, "prefix_cache_queries": 9_000, "prefix_cache_hits": 4_500}
    append_span(tmp_path, MetricsSpan(10**9, 5 * 10**9, 4))
    with pytest.raises(HarnessError, match="count no request"):
        read_replay(tmp_path, speed=1)
    histograms = {"prompt_length": prompts, "output_length": outputs}
    append_span(tmp_path, MetricsSpan(5 * 10**9, 9 * 10**9, 4, counts, histograms))
    replay = read_replay(tmp_path, speed=1)
    shapes = replay.traffic.shapes
    assert (replay.is_drawn, len(shapes), {shape.output_tokens for shape in shapes}) == (True, 40, {11})
    assert sum(50 < shape.prompt_tokens <= 100 for shape in shapes) == 20
    assert fmean(shape.prompt_tokens for shape in shapes) == pytest.approx(225, abs=1)
    assert fmean(shape.block_ends[0] for shape in shapes) == pytest.approx(112, abs=1)
    assert 3 < replay.traffic.duration_s <= 4


def test_its_headlines_blame_no_network_and_leave_out_a_slight_gain(summary):
    [load] = summary["loads"]
    outside = {**load, "ttft_split": {**load["ttft_split"], "outside_ms": 1e3}}
    assert "front end)" in of_load._why(outside)
    assert "the network" in of_load._why({**outside, "basis": "client"})
    advice = summary["findings"]["advice"][0]
    slight = {**advice, "max_gain": 0.06, "max_end_to_end_gain": 0.005}
    assert not of_load._to_try([slight], load)
    assert of_load._to_try([slight], {**load, "meets_slo": False})
    assert of_load._to_try([{**slight, "max_gain": 0.3}], load)

"""What a load's prefix cache was worth: on a recorded run, and on loads whose every miss has a known cause."""

import json
import shutil

import pandas as pd
import pytest
from click.testing import CliRunner

import harness
from harness.analysis.diagnosis.advice.effect import _is_gain
from harness.analysis.runfolder.files import replica_files
from harness.analysis.schema.cache import misses_by_cause
from harness.cli import main
from harness.tune.commands import advised_flags
from tests import loads
from tests.analysis.serving.test_replicas import write_replicas
from tests.conftest import RUNS, unpack_run

REPLAY = RUNS.parent / "chats.jsonl"
ENGINE = {"options": loads.VLLM_OPTIONS, "cache": {"capacity_tokens": 100_000, "block_tokens": 16}}


@pytest.fixture
def chats(tmp_path):
    shutil.copy(REPLAY, tmp_path)
    return unpack_run("vllm-chats", tmp_path)


def only_load(run):
    [load] = harness.analyze(run).summary["loads"]
    return load


def causes(cache):
    counts = misses_by_cause(cache)
    assert sum(counts.values()) == cache["missed_tokens"] == cache["reusable_tokens"] - cache["hit_tokens"]
    return {cause: tokens for cause, tokens in counts.items() if tokens}


def edit_manifest(run, change):
    manifest = json.loads((run / "manifest.json").read_text())
    change(manifest)
    (run / "manifest.json").write_text(json.dumps(manifest))


def as_by_url(run, *, usage, **metrics):
    if usage:
        sent, served = pd.read_csv(run / "load_requests.csv", dtype=str), pd.read_csv(run / "server_requests.csv")
        sent["cached_tokens"] = sent["id"].map(served.set_index("request_id")["cached_tokens"])
        sent.to_csv(run / "load_requests.csv", index=False)
    for path in run.glob("server_*.csv"):
        path.unlink()
    edit_manifest(run, lambda m: (m.update(engine=None), m["load"]["loads"][0]["metrics"].update(metrics)))


def test_a_recorded_cache_that_was_too_small_is_diagnosed_and_its_advice_gets_the_hits_back(chats):
    summary = harness.analyze(chats).summary
    [load] = summary["loads"]
    cache = load["cache"]
    assert (round(load["cached_share"], 2), round(cache["reusable_share"], 2)) == (0.52, 0.77)
    assert causes(cache) == {"evicted": 89_600}
    assert any("hit 52% of prompt tokens, where 77% was possible" in line for line in summary["findings"]["headlines"])

    [advice] = [one for one in summary["findings"]["advice"] if one["code"] == "prefix_cache"]
    assert advice["flag"] == "--kv-cache-memory-bytes"
    assert advice["predicted"]["is_gain"]
    before, after = (
        harness.predict(chats, settings={"kv-cache-memory-bytes": size}).summary["loads"][0]
        for size in (3 * 10**9, 2 * advice["value"])
    )
    assert before["cache"]["evicted_tokens"] == pytest.approx(89_600, rel=0.05)
    assert causes(after["cache"]) == {}
    assert before["energy_j"] - after["energy_j"] == pytest.approx(cache["lost_j"], rel=0.15)
    assert cache["lost_ms"] == pytest.approx(89_600 * 0.0106, rel=0.15)  # the slope of predict's own model of a step


def test_the_hits_by_size_are_those_of_a_simulated_cache(chats):
    cache = only_load(chats)["cache"]
    [at_needed] = [size for size in cache["by_size"] if size["tokens"] == cache["needed_tokens"]]
    assert at_needed["cached_share"] == pytest.approx(0.95 * cache["reusable_share"], abs=0.001)
    for size in (cache["by_size"][12], cache["by_size"][16], at_needed):
        settings = {"kv-cache-memory-bytes": size["tokens"] * 114_688}
        [simulated] = harness.predict(chats, settings=settings).summary["loads"]
        assert size["cached_share"] == pytest.approx(simulated["cached_share"], abs=0.02)


@pytest.mark.parametrize(
    ("usage", "metrics", "cause"),
    [(True, {}, "evicted"), (False, {"cache_tokens": 26_144}, "evicted"), (False, {}, "unexplained")],
)
def test_a_url_alone_tells_what_it_can(chats, usage, metrics, cause):
    as_by_url(chats, usage=usage, **metrics)
    cache = only_load(chats)["cache"]
    assert cache["basis"] == ("usage" if usage else "metrics")
    assert causes(cache)[cause] == pytest.approx(89_600, rel=0.01)
    assert cache["needed_tokens"] == pytest.approx(44_544, rel=0.02)
    assert cache["lost_ms"] is None
    assert (cache["lost_j"] is not None) == usage
    assert (cache["evicted_tokens"] is None) == (cause == "unexplained")


@pytest.mark.parametrize("change", ["gone", "other lengths", "other times", "other digest"])
def test_an_older_run_takes_no_file_but_its_own(chats, change):
    file, rows = chats.parent / REPLAY.name, pd.DataFrame(map(json.loads, REPLAY.read_text().splitlines()))
    rows.loc[80, "output_length"] += int(change == "other lengths")
    rows.loc[80, "timestamp"] += 5 * (change == "other times")
    rows.to_json(file, orient="records", lines=True)
    if change == "gone":
        file.unlink()
    if change == "other digest":
        edit_manifest(chats, lambda manifest: manifest["load"]["settings"].update(replay_digest="0" * 16))

    summary = harness.analyze(chats).summary

    cache = summary["loads"][0]["cache"]
    assert (cache["reusable_share"], cache["evicted_tokens"], cache["lost_j"]) == (None, None, None)
    assert cache["saved_j"] > 0
    assert "sharing_unknown" in [notice["code"] for notice in summary["warnings"]]


@pytest.mark.parametrize(
    ("utilization", "flag", "value"),
    [
        (0.5, "--gpu-memory-utilization", 0.54),
        (0.94, "--gpu-memory-utilization", 0.95),
        (0.95, "--kv-cache-dtype", "fp8"),
    ],
)
def test_a_cache_that_has_no_fixed_size_grows_as_far_as_the_gpu_has_room(chats, utilization, flag, value):
    options = {"kv_cache_memory_bytes": None, "gpu_memory_utilization": utilization}
    edit_manifest(chats, lambda manifest: manifest["engine"]["options"].update(options))
    advice = {one["flag"]: one for one in harness.analyze(chats).summary["findings"]["advice"]}
    assert advice[flag]["value"] == value
    assert ("room for only" in advice[flag]["reason"]) == (utilization == 0.94)


def turn(conversation, number, start_ms, *, turns=2, cached=0, **fields):
    """Each adds 100 tokens and gets 40, in 100 ms."""
    history, request = 140 * (number - 1), 10 * conversation + number - 1
    return loads.request(
        *(request, start_ms, start_ms + 10 * number, start_ms + 100),
        **{"prompt": history + 100, "output": 40, "cached_tokens": cached, "reusable_tokens": history},
        **{"conversation": conversation, "turn": number, "turns": turns, "reuses": request - 1 if history else None},
    )._replace(**fields)


@pytest.mark.parametrize(
    ("cached", "caching", "expected"),
    [
        (128, True, {"rounding": 12}),
        (96, True, {"rounding": 12, "retokenized": 32}),
        (48, True, {"rounding": 12, "unexplained": 80}),
        (0, False, {"caching_off": 140}),
    ],
)
def test_a_miss_in_a_cache_with_room_is_no_eviction(tmp_path, cached, caching, expected):
    engine = ENGINE | {"options": ENGINE["options"] | {"enable_prefix_caching": caching}}
    run = loads.write_load(tmp_path, [turn(0, 1, 0), turn(0, 2, 500, cached=cached)], **engine)
    assert causes(only_load(run)["cache"]) == expected


def test_a_prefix_that_is_still_in_its_prefill_is_not_yet_computed(tmp_path):
    first = loads.request(0, 0, 50, 60, cached_tokens=0, reusable_tokens=0)
    second = loads.request(1, 5, 55, 65, cached_tokens=0, reusable_tokens=64, reuses=0)
    assert causes(only_load(loads.write_load(tmp_path, [first, second], **ENGINE))["cache"]) == {"not_computed": 64}


@pytest.mark.parametrize("first_ms", [20, 55], ids=["in an earlier step", "in the same step"])
def test_a_shared_start_is_computed_once_though_a_later_request_got_to_the_server_first(tmp_path, first_ms):
    opening = {"turn": 1, "turns": 1}
    requests = [
        loads.request(0, 0, 50, 60, cached_tokens=64, reusable_tokens=0, conversation=0, **opening),
        loads.request(1, 1, 50, 60, cached_tokens=64, reusable_tokens=64, reuses=0, conversation=1, **opening),
        loads.request(2, 2, first_ms, 60, cached_tokens=0, reusable_tokens=64, reuses=0, conversation=2, **opening),
    ]
    load = only_load(loads.write_load(tmp_path, requests, **ENGINE))
    assert [load["cache"][key] for key in ("reusable_tokens", "missed_tokens", "other_hit_tokens")] == [128, 0, 0]
    assert load["conversations"]["turns"][0]["reusable_share"] == 128 / 300


def test_a_request_that_was_sent_after_a_warm_hit_did_not_cause_it(tmp_path):
    warm = loads.request(0, 0, 50, 60, cached_tokens=64, reusable_tokens=0)
    later = loads.request(1, 100, 150, 160, cached_tokens=0, reusable_tokens=64, reuses=0)
    cache = only_load(loads.write_load(tmp_path, [warm, later], **ENGINE))["cache"]
    assert (cache["other_hit_tokens"], cache["missed_tokens"]) == (64, 64)


def test_a_request_that_failed_unanswered_left_nothing_to_reuse(tmp_path):
    failed = loads.request(0, 0, None, None, end=5, failure="http_error", reusable_tokens=0)
    first = loads.request(1, 10, 50, 60, cached_tokens=0, reusable_tokens=64, reuses=0)
    second = loads.request(2, 70, 90, 99, cached_tokens=64, reusable_tokens=64, reuses=0)
    cache = only_load(loads.write_load(tmp_path, [failed, first, second], **ENGINE))["cache"]
    assert (cache["reusable_tokens"], cache["missed_tokens"]) == (64, 0)


@pytest.mark.parametrize(("capacity", "cause"), [(320, "evicted"), (100_000, "not_computed"), (None, "unexplained")])
def test_a_miss_after_a_wait_of_unknown_length_has_a_cause_only_if_the_caches_size_tells(tmp_path, capacity, cause):
    """Sixteen are sent at once and served in turn. The second eight begin as the first eight did."""
    requests = [
        loads.request(at, 0, 50 * at + 40, 50 * at + 45, cached_tokens=0, reusable_tokens=0) for at in range(16)
    ]
    requests[8:] = [row._replace(reusable_tokens=64, reuses=row.request - 8) for row in requests[8:]]
    engine = {"options": ENGINE["options"] | {"enable_prefix_caching": True}}
    if capacity:
        engine["cache"] = {"capacity_tokens": capacity, "block_tokens": 16}
    assert causes(only_load(loads.write_load(tmp_path, requests, **engine))["cache"]) == {cause: 8 * 64}


def test_conversations_by_turn_and_as_wholes(tmp_path):
    failed = {"failure": "http_error", "first_ns": None, "last_ns": None, "chunks": 0}
    requests = [
        *(turn(0, 1, 0, turns=3), turn(0, 2, 600, turns=3, cached=128), turn(0, 3, 1200, turns=3, cached=272)),
        *(turn(1, 1, 50, turns=5), turn(1, 2, 650, turns=5, **failed)),
    ]
    summary = harness.analyze(loads.write_load(tmp_path, requests, **ENGINE)).summary

    found = summary["loads"][0]["conversations"]
    assert (found["started"], found["completed"], found["not_sent"]) == (2, 1, 3)
    assert (found["duration_ms"]["median"], found["answering_ms"]["median"]) == pytest.approx((1300, 300))
    assert [(row["turn"], row["sent"], row["completed"]) for row in found["turns"]] == [(1, 2, 2), (2, 2, 1), (3, 1, 1)]
    assert [row["ttft_ms"]["median"] for row in found["turns"]] == pytest.approx([10, 20, 30])
    assert [row["cached_share"] for row in found["turns"]] == [0, 128 / 240, 272 / 380]
    assert "prefix_cache_hits" not in [notice["code"] for notice in summary["warnings"]]


@pytest.mark.parametrize(("reusable", "warns"), [(64, False), (0, True)])
def test_only_hits_that_were_not_meant_are_warned_of(tmp_path, reusable, warns):
    first = loads.request(0, 0, 50, 60, cached_tokens=0, reusable_tokens=0)
    second = loads.request(1, 100, 150, 160, cached_tokens=64, reusable_tokens=reusable, reuses=0)
    summary = harness.analyze(loads.write_load(tmp_path, [first, second])).summary
    assert ("prefix_cache_hits" in [notice["code"] for notice in summary["warnings"]]) == warns
    assert summary["loads"][0]["cache"]["reusable_share"] == 64 / 200


def test_a_comparison_shows_the_caches_and_judges_neither(tmp_path):
    runs = [
        loads.write_load(tmp_path / str(cached), [turn(0, 1, 0), turn(0, 2, 500, cached=cached)], **ENGINE)
        for cached in (0, 128)
    ]
    printed = CliRunner().invoke(main, ["compare", *map(str, runs), "--format", "json"])
    [pair] = json.loads(printed.stdout)["pairs"]
    changes = {change["metric"]: change for change in pair["changes"]}
    assert changes["cached_share"]["points"]["change"] == 128 / 340
    assert changes["conversation_median_ms"]["b"] == pytest.approx(600)
    assert changes["cached_share"]["verdict"] is None
    assert any("went from 0.0% to 37.6%" in line for line in pair["headlines"])


def test_a_turn_on_another_replica_misses_only_what_that_one_never_had(tmp_path):
    requests, steps = [turn(0, number, 500 * number, turns=3) for number in (1, 2, 3)], [[], []]
    for number, row in enumerate(requests, 1):
        steps[number % 2].append((500 * number, 500 * number + 100, {row.id: (row.prompt_tokens, 0)}))
    run = write_replicas(loads.write_load(tmp_path, requests, **ENGINE), steps)
    served = pd.read_csv(run / replica_files(1)[1])
    served.assign(cached_tokens=[0, 128]).to_csv(run / replica_files(1)[1], index=False)

    assert causes(only_load(run)["cache"]) == {"other_replica": 128 + 144, "rounding": 12 + 8}


@pytest.mark.parametrize(
    ("engine", "options", "flag", "value"),
    [
        ("vllm", {"kv_cache_memory_bytes": 3 * 10**9}, "--kv-cache-memory-bytes", 5_630_000_000),
        ("vllm", {"num_gpu_blocks_override": 1634}, "--num-gpu-blocks-override", 3070),
        ("vllm", {"enable_prefix_caching": False}, "--enable-prefix-caching", True),
        ("sglang", {"max_total_tokens": 26_144}, "--max-total-tokens", 48_999),
        ("sglang", {"mem_fraction_static": 0.5}, "--mem-fraction-static", 0.54),
    ],
)
def test_each_engine_gets_its_own_setting_in_a_form_that_tune_tries(chats, engine, options, flag, value):
    edit_manifest(chats, lambda run: run["engine"].update(name=engine, options=options))
    edit_manifest(chats, lambda run: run["load"]["settings"].update(command=[engine, "serve", "model"]))
    [advice] = [one for one in harness.analyze(chats).summary["findings"]["advice"] if one["code"] == "prefix_cache"]
    assert (advice["flag"], advice["value"]) == (flag, value)
    assert list(advised_flags(advice)) == [flag.lstrip("-")]


def test_the_page_charts_the_cache_and_the_turns(tmp_path, analyze):
    run = loads.write_load(tmp_path, [turn(0, 1, 0), turn(0, 2, 500, cached=128)], **ENGINE)
    printed = analyze(run, "--details").stdout
    page = (run / "report.html").read_text()
    assert all(name in page for name in ("cache_tokens", "cache_sizes", "turn_ttft", "turn_hits"))
    assert "Block rounding" in printed
    assert harness.analyze(run).turns["prompt_tokens"].tolist() == [100, 240]


def test_a_cache_that_saves_joules_and_little_time_is_still_advised():
    assert _is_gain(e2e_change=-0.03, goal_change=-0.049, energy_change=-0.14, slo_change=0)
    assert not _is_gain(e2e_change=0.03, goal_change=0.04, energy_change=-0.14, slo_change=0)
    assert not _is_gain(e2e_change=-0.03, goal_change=-0.049, energy_change=-0.14, slo_change=-0.05)


def test_a_predicted_cache_shows_its_hits_and_vouches_for_no_other_setting(chats):
    printed = CliRunner().invoke(main, ["predict", str(chats), "--vary", "kv-cache-memory-bytes=3g,6g"]).stdout
    words = " ".join(printed.split())
    assert "3000000000 52." in words
    assert "Try --max-cudagraph-capture-size" in words
    assert "no better" not in words


def test_a_server_with_no_hit_is_not_told_to_grow_its_cache(tmp_path):
    run = loads.write_load(tmp_path, [turn(0, 1, 0), turn(0, 2, 100)])
    findings = " ".join(harness.analyze(run).summary["findings"]["headlines"])
    assert "check that the server has prefix caching on" in findings
    assert "A cache of" not in findings
    assert "think time" not in findings


def test_replicas_that_evict_are_told_their_size_and_not_promised_a_routers_hits(chats):
    summary = harness.predict(chats, replicas=2, speed=2, settings={"kv-cache-memory-bytes": 2 * 10**9}).summary
    findings = " ".join(summary["findings"]["headlines"])
    assert f"A cache of {summary['loads'][0]['cache']['needed_tokens']:,} tokens" in findings
    assert "only those that its cache can hold" in findings

"""What a watch makes of pages with known counts."""

import itertools
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import harness
from harness.analysis.compare import compare
from harness.analysis.schema.serving import Slo
from harness.analysis.serving.watched.figures import span_figures
from harness.load.metrics import parse_metrics
from harness.load.metrics_page import read_page
from harness.load.metrics_spans import PageReading, SpanMaker
from tests.conftest import harness as command
from tests.metrics_server import Engine, write_watch


def steady(seconds, engine=None, **request):
    engine = engine or Engine()
    return [engine.page(), *(engine.serve(**request).page() for _ in range(seconds))]


@pytest.fixture
def watched(tmp_path):
    folders = (tmp_path / f"run{number}" for number in itertools.count())
    return lambda pages, routes=(), **options: (
        harness.analyze(write_watch(next(folders), pages, routes), **options).summary
    )


def said(summary):
    return " ".join(summary["findings"]["headlines"])


def codes(summary):
    return {notice["code"] for notice in summary["warnings"]}


def test_the_figures_are_of_the_watched_time_only(watched):
    before = Engine().serve(1000, queue=9).hold(2)
    summary = watched(steady(30, before, n=4, cached=25), gpu_hour_price=3.6)
    [load] = summary["loads"]
    wanted = {"basis": "metrics", "completed": 120, "requests_per_s": 4, "tokens_per_s": 44, "cached_share": 0.25}
    assert wanted.items() <= load.items()
    assert (load["ttft_ms"]["median_low"], load["ttft_ms"]["p99_high"]) == (20, 40)
    assert load["ttft_ms"]["mean"] == pytest.approx(30)
    assert load["cost_per_million_tokens"] == pytest.approx(1e3 / 44)
    assert summary["watch"]["time_shares"] == pytest.approx({"queue": 1 / 18, "prefill": 2 / 18, "decode": 15 / 18})
    assert [period["completed"] for period in summary["periods"]] == [20] * 6
    assert "median TTFT of 20–40 ms" in said(summary)


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.floats(0.001, 900), st.floats(0.001, 0.3), st.integers(1, 3)), min_size=1, max_size=30),
    st.floats(1, 1e4),
    st.floats(1, 300),
)
def test_the_truth_lies_within_every_range(requests, ttft_ms, tpot_ms):
    engine = Engine()
    spans = SpanMaker(PageReading(read_page(engine.page())))
    for ttft, tpot, output in requests:
        engine.serve(queue=0, prefill=ttft, tpot=tpot, output=output)
    found = span_figures(spans.span_to(PageReading(read_page(engine.page()))), Slo(ttft_ms, tpot_ms))
    ttft, tpot, output = np.array(requests).T
    share = np.mean((ttft <= ttft_ms / 1e3) & ((tpot <= tpot_ms / 1e3) | (output == 1)))
    assert found["slo_share_low"] - 1e-9 <= share <= found["slo_share_high"] + 1e-9
    for key, values in (("ttft_ms", ttft), ("tpot_ms", tpot[output > 1])):
        for rank, percent in (("median", 50), ("p99", 99)) if len(values) else ():
            low, high = found[key][f"{rank}_low"], found[key][f"{rank}_high"] or np.inf
            assert low - 1e-6 <= 1e3 * np.percentile(values, percent) <= high + 1e-6


@pytest.mark.parametrize(
    ("slo", "meets", "share", "words"),
    [
        ("ttft=40", True, 1, "The server met"),
        ("ttft=20", False, 0, "The server missed"),
        ("ttft=35", None, None, "lies inside the bucket 20–40 ms"),
    ],
)
def test_an_slo_inside_a_bucket_is_undecided(watched, slo, meets, share, words):
    summary = watched(steady(5), slo=slo)
    assert (summary["loads"][0]["meets_slo"], summary["loads"][0]["slo_share"]) == (meets, share)
    assert words in said(summary)


def test_a_share_within_two_limits_is_a_range_and_a_failure_is_a_miss(watched):
    engine = Engine()
    pages = [engine.page(), engine.serve(7).serve(2, queue=1).serve(1, tpot=0.2).page()]
    [load] = watched(pages, slo="ttft=100,tpot=100")["loads"]
    assert (load["slo_share_low"], load["slo_share_high"], load["meets_slo"]) == (0.7, 0.8, False)
    engine.ended["error"] += 10
    [load] = watched([pages[0], engine.page()], slo="ttft=5000")["loads"]
    assert (load["sent"], load["failed"], load["slo_share"]) == (20, 10, 0.5)


@pytest.mark.parametrize(
    ("readings", "kind", "words"),
    [
        ([(8, 5, 0.3)], "slots", "Try --max-num-seqs 16"),
        ([(5, 5, 0.97), (6, 4, 0.9)], "kv_cache", "Try --gpu-memory-utilization 0.95"),
        ([(3, 5, 0.1), (9, 2, 0.3), (6, 4, 0.2)], "token_budget", "--max-num-batched-tokens"),
        ([(8, 0, 0.99)], None, "No limit"),
    ],
)
def test_the_limit_that_binds_comes_with_its_setting(watched, readings, kind, words):
    engine = Engine()
    summary = watched([engine.serve().hold(*reading).page() for reading in readings * 12])
    assert (summary["watch"]["limit"] or {}).get("kind") == kind
    assert words in said(summary)


@pytest.mark.parametrize("down", [[], [None] * 3])
def test_a_restart_is_named_and_left_out(watched, down):
    summary = watched([*steady(10, Engine().serve(50), n=2), *down, *steady(10, n=2), *down, *steady(10, n=2)])
    assert (summary["loads"][0]["completed"], summary["loads"][0]["requests_per_s"]) == (60, 2)
    assert (summary["watch"]["restarts"], summary["watch"]["unread_s"]) == (2, 2 + 2 * len(down))
    assert "server_restarted" in codes(summary)


def test_a_new_process_is_a_restart_even_if_its_counts_are_higher(watched):
    old, new = steady(4), steady(4, Engine().serve(500))
    pages = [f"{page}process_start_time_seconds {at}\n" for at, own in enumerate((old, new)) for page in own]
    summary = watched(pages)
    assert (summary["loads"][0]["completed"], summary["watch"]["restarts"]) == (8, 1)


def test_a_missed_reading_loses_no_count(watched):
    pages = steady(12)
    pages[4:7] = [None] * 3
    summary = watched([*pages, None, None])
    assert (summary["loads"][0]["completed"], summary["loads"][0]["duration_s"]) == (12, 12)
    assert (summary["watch"]["missed_readings"], summary["periods"][-1]["state"]) == (5, "unread")
    assert "readings_missed" in codes(summary)


@pytest.mark.parametrize("servers", [2, 3])
@pytest.mark.parametrize("tell_start", [True, False])
def test_behind_a_balancer_no_figure_is_given(watched, servers, tell_start):
    engines = [Engine().serve(100 * (1 + at)) for at in range(servers)]
    turns = list(range(servers)) * 4
    summary = watched([engines[at].serve().page() + f"process_start_time_seconds {at}\n" * tell_start for at in turns])
    assert "load balancer" in said(summary)
    assert [summary["loads"][0][key] for key in ("completed", "tokens_per_s", "ttft_ms")] == [None] * 3


@pytest.mark.parametrize("turns", [[0, 1, 0], [1, 1, 1, 0, 0], [0, 0, 0, 1, 1, 1, 0]])
def test_one_fall_shows_a_balancer_if_no_new_server_could_have_counted_so_much(watched, turns):
    engines = [Engine().serve(100), Engine().serve(5000)]
    assert watched([engines[at].serve().page() for at in turns])["watch"]["balancer"]


def test_a_series_that_one_page_lacks_is_not_counted_from_zero(watched):
    pages = steady(6, Engine().serve(1000))
    pages[3] = pages[3].replace("vllm:generation", "#").replace("vllm:time_to", "#")
    [load] = watched(pages)["loads"]
    assert (load["output_tokens"], load["ttft_ms"]["n"]) == (66, 6)


def test_an_idle_server_has_no_latency_and_a_stalled_one_is_the_worst(watched):
    engine = Engine().serve(9)
    summary = watched([engine.page()] * 6, slo="ttft=100")
    assert "idle" in said(summary)
    assert [summary["loads"][0][key] for key in ("completed", "ttft_ms", "meets_slo")] == [0, None, None]
    summary = watched([*steady(20, engine, queue=3), *[engine.hold(4, 9).page()] * 60], slo="ttft=5000")
    assert summary["loads"][0]["meets_slo"] is None
    assert [period["state"] for period in summary["periods"] if period["worst"]] == ["stalled"]


def test_several_engines_add_up_and_one_model_can_be_chosen(tmp_path):
    engines = [Engine(0).hold(9), Engine(1).hold(1), Engine(0, "other").hold(1)]
    pages = ["".join(one.serve(1 + at).page() for at, one in enumerate(engines)) for _ in range(6)]
    summary = harness.analyze(write_watch(tmp_path / "all", pages)).summary
    assert [engine["completed"] for engine in summary["watch"]["engines"]] == [5, 10, 15]
    assert (summary["loads"][0]["completed"], summary["loads"][0]["server"]["running_mean"]) == (30, 11)
    assert "engines_summed" in codes(summary)
    assert "[m, engine 0] held 82%" in said(summary)
    assert harness.analyze(write_watch(tmp_path / "one", pages, model="other")).loads["completed"][0] == 15


def test_sglangs_totals_are_not_added_to_their_parts():
    lines = [
        f'sglang:num_queue_reqs{{dp_rank="{engine}",tp_rank="{2 * engine + rank}",priority="{priority}"}} {n}'
        for engine, rank in itertools.product(range(2), range(2))
        for priority, n in (("1", 2), ("", 5), ("2", 3))
    ]
    lines += [f'sglang:num_retracted_requests_total{{pp_rank="{rank}",priority=""}} 7' for rank in range(2)]
    lines += [f'sglang:generation_tokens_total{{priority="{priority}"}} 10' for priority in ("", "1")]
    assert parse_metrics("\n".join(lines)) == {"waiting": 10, "preemptions": 7, "output_tokens": 20}


def test_sglangs_slots_bind_although_its_gauge_counts_too_few(watched):
    def page(second):
        gaps = "sglang:inter_token_latency_seconds"
        counts = {"sglang:num_running_reqs": 1, "sglang:num_queue_reqs": 4, "sglang:num_requests_total": second}
        counts |= {f'{gaps}_bucket{{le="0.1"}}': 50 * second, f"{gaps}_sum": 2.9 * second}
        return "".join(f"{name} {value}\n" for name, value in counts.items())

    info = {"api_key": "sesame-1234567", "internal_states": [{"effective_max_running_requests_per_dp": 3}]}
    summary = watched(map(page, range(9)), {"/server_info": lambda: json.dumps(info)}, slo="tpot=100")
    assert "Try --max-running-requests 6" in said(summary)
    assert summary["loads"][0]["meets_slo"]
    assert "sesame" not in json.dumps(summary)


def test_odd_lines_cost_only_themselves():
    page = 'vllm:num_requests_running{model_name="a} 9\\" b"} 2 1700000000\r\nvllm:num_requests_waiting NaN\n'
    page += 'vllm:num_preemptions_total{cut="\nvllm:generation_tokens_created 1e9\nvllm:prompt_tokens_total 1e3'
    assert parse_metrics(page) == {"running": 2, "prompt_tokens": 1000}


def test_drafts_are_counted(watched):
    counts = {"drafts": 4, "draft_tokens": 8, "accepted_tokens": 6}
    pages = [
        page + "".join(f"vllm:spec_decode_num_{name}_total {at * count}\n" for name, count in counts.items())
        for at, page in enumerate(steady(5))
    ]
    summary = watched(pages)
    assert summary["loads"][0]["speculation"]["tokens_per_step"] == 2.5
    assert "75.0% of drafted tokens were accepted" in said(summary)


def test_the_reports_mark_the_worst_period_and_a_killed_watchers_folder_opens(tmp_path):
    engine = Engine()
    pages = [engine.serve(queue=2 if 20 < second <= 25 else 0.01).page() for second in range(41)]
    folder = write_watch(tmp_path / "run", pages)
    with (folder / "metrics.jsonl").open("a") as record:
        record.write('{"start_ns":18')
    done = command("analyze", folder, "--slo", "ttft=100", "--details", "--require-slo", status=3)
    assert [period["worst"] for period in json.loads((folder / "summary.json").read_text())["periods"]].index(True) == 4
    assert "1,000–2,500" in done.stdout
    assert "worst period, " in (folder / "report.html").read_text()
    with (folder / "metrics.jsonl").open("a") as record:
        record.write("\n")
    assert "metrics.jsonl is damaged on line 41" in command("analyze", folder, status=1).stderr


@pytest.mark.parametrize(("n", "verdict"), [(2, "worse"), (5, None)])
def test_two_watches_are_judged_only_under_like_traffic(tmp_path, n, verdict):
    runs = write_watch(tmp_path / "a", steady(30, n=2)), write_watch(tmp_path / "b", steady(30, n=n, queue=0.04))
    [pair] = compare(*runs)["pairs"]
    [ttft] = [change for change in pair["changes"] if change["metric"] == "ttft_ms"]
    assert (ttft["change"], ttft["verdict"]) == (pytest.approx(1), verdict)


def test_a_server_that_went_down_is_not_said_to_meet_the_slo(watched):
    summary = watched([*steady(10), *[None] * 20], slo="ttft=250")
    assert (summary["loads"][0]["slo_share"], summary["loads"][0]["meets_slo"]) == (1, None)
    assert said(summary).startswith("The server stopped answering after ")
    assert "for the watch's last 20 s" in said(summary)


def test_a_hung_server_is_not_advised_more_slots(watched):
    summary = watched([Engine().serve(5).hold(6, 3).page()] * 12)
    assert summary["watch"]["limit"] is None
    assert "no request finished" in said(summary)
    assert "limit" not in said(summary)


def test_a_queue_that_no_reading_caught_is_not_denied(watched):
    assert "Too few readings caught the queue" in said(watched(steady(10, queue=0.5)))
    assert "No limit was seen" in said(watched(steady(10)))


def test_the_worst_period_is_named_only_if_it_was_bad(watched):
    engine = Engine()
    pages = steady(10, engine) + steady(10, engine, prefill=0.2)[1:]
    assert "worst period" in said(watched(pages))
    assert "worst period" in said(watched(pages, slo="ttft=100"))
    assert "worst period" not in said(watched(pages, slo="ttft=500"))
    assert "worst period" not in said(watched(steady(20)))


def test_names_with_underscores_and_lengths_from_counters(watched):
    pages = [
        f"sglang_num_requests_total {n}\nsglang_prompt_tokens_total {90 * n}\nsglang_generation_tokens_total {7 * n}\n"
        for n in range(5)
    ]
    [load] = watched(pages)["loads"]
    assert (load["completed"], load["workload"]) == (4, "a mean of 90 in, 7 out")


def test_old_sglangs_time_per_output_token_is_no_tpot_or_itl():
    names = ("time_to_first_token", "time_per_output_token")
    page = read_page("\n".join(f'sglang:{name}_seconds_bucket{{le="0.1"}} 3' for name in names))
    assert [list(engine.buckets) for engine in page.engines.values()] == [["ttft"]]

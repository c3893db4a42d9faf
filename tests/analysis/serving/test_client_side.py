"""What follows from the client's rows alone, on loads whose times are made up and known."""

import numpy as np
import pytest

import harness
from harness.analysis.base.errors import UsageError
from harness.analysis.energy.costmodel import PREFILL_TOKENS
from harness.analysis.report.charts import loads as load_charts
from harness.analysis.runfolder.load_requests import as_columns
from harness.analysis.schema.serving import Slo
from harness.analysis.serving.capacity import RateOutcome, capacity, conflicting_rates
from harness.analysis.serving.percentiles import over_arrivals
from harness.analysis.serving.requests import TimedRequests
from harness.analysis.serving.required_slo import check_run
from harness.analysis.serving.slo import parse_slo
from harness.analysis.serving.work import estimated_work
from tests.loads import entry, request, write_load


def steady(count=40, *, load=0, ttft=50, **fields):
    """One every 100 ms, of 11 tokens that come 10 ms apart."""
    return [
        request(n, 100 * n, 100 * n + ttft, 100 * n + ttft + 100, load=load, output=11, **fields) for n in range(count)
    ]


def analyzed(path, requests, entries=None, **options):
    return harness.analyze(write_load(path, requests, entries), **options).summary


def codes(summary):
    return {notice["code"] for notice in summary["warnings"]}


def test_known_times(tmp_path):
    warm_up = request(0, -900, -100, -50, stage="warmup")
    summary = analyzed(tmp_path, [warm_up, *steady()], slo="ttft=60", gpu_hour_price=3.6)
    [load] = summary["loads"]
    assert (load["sent"], load["prompt_tokens"], load["output_tokens"]) == (40, 4000, 440)
    medians = [load[name]["median"] for name in ("ttft_ms", "tpot_ms", "itl_ms", "e2e_ms", "send_lag_ms")]
    assert medians == pytest.approx([50, 10, 10, 150, 0])
    assert load["requests_per_s"] == load["goodput_per_s"] == pytest.approx(10)
    assert load["cost_per_million_tokens"] == pytest.approx(1e6 * 0.001 * 4 / 440)
    assert (load["energy_j"], load["e2e_split"], load["cached_share"], summary["cost_model"]) == (None,) * 4
    assert codes(summary) == {"short_load"}


def test_a_share_reads_as_its_verdict_does(tmp_path):
    requests = [*steady(96)[:95], *steady(96, ttft=90)[95:]]
    summary = analyzed(tmp_path, requests, [entry(0, concurrency=4)], slo="ttft=60")
    assert "98.96% of requests were" in summary["findings"]["headlines"][0]
    assert "(98.96% within it)" in check_run(summary)["message"]


def test_a_chunks_gap_is_divided_over_its_tokens(tmp_path):
    [load] = analyzed(tmp_path, steady(chunks=3))["loads"]
    assert (load["itl_ms"]["n"], load["itl_ms"]["max"]) == (400, 10)


def test_a_price_of_unknown_joules_leaves_the_whole_cost_unknown(tmp_path):
    [load] = analyzed(tmp_path, steady(), gpu_hour_price=2, kwh_price=0.1)["loads"]
    assert load["cost_per_million_tokens"] is None and load["gpu_cost_per_million_tokens"] > 0


def test_failures_are_counted_by_cause_and_miss_the_slo(tmp_path):
    failed = [request(n, n, None, None, end=n + 1, output=0, failure="rate_limited", error="slow down") for n in (8, 9)]
    cut = request(10, 0, 5, 9, failure="cut")
    summary = analyzed(tmp_path, [*steady(7), *failed, cut], slo="ttft=60")
    [load] = summary["loads"]
    assert (load["completed"], load["failed"], load["slo_share"], load["ttft_ms"]["n"]) == (7, 3, 0.7, 7)
    assert [tuple(each.values()) for each in load["failures"]] == [("rate_limited", 2, "slow down"), ("cut", 1, None)]
    assert "2 of 10 requests were rate-limited" in summary["findings"]["headlines"][1]


@pytest.mark.parametrize("rows", [[], [request(0, 0, None, None, end=1, output=0, failure="refused")]])
def test_a_load_with_no_answer_has_no_figures(tmp_path, rows):
    [load] = analyzed(tmp_path, rows, slo="ttft=60")["loads"]
    assert (load["completed"], load["ttft_ms"], load["slowest"]) == (0, None, []) and not load["meets_slo"]


@pytest.mark.parametrize(("waited_ms", "meets"), [(10, None), (500, False)])
def test_a_cancelled_request_is_a_miss_only_if_it_was_overdue(tmp_path, waited_ms, meets):
    cancelled = request(5, 500, None, None, end=500 + waited_ms, output=0, failure="cancelled")
    [load] = analyzed(tmp_path, [*steady(5), cancelled], [entry(0, 10, status="cut")], slo="ttft=60")["loads"]
    assert load["meets_slo"] is meets


@pytest.mark.parametrize(
    ("slo", "rate", "next_rate"), [("ttft=10", None, 1), ("ttft=25", 1, 2), ("ttft=50", 2, 4), ("e2e=1s", 4, None)]
)
def test_capacity_follows_the_slo_that_analysis_is_given(tmp_path, slo, rate, next_rate):
    rows = [*steady(ttft=20), *steady(load=1, ttft=80), *steady(load=2, ttft=40), *steady(load=3, ttft=1)]
    entries = [entry(0, 1), entry(1, 4), entry(2, 2), entry(3, 9, status="pending")]
    assert analyzed(tmp_path, rows, entries, slo=slo)["capacity"] == {"rate": rate, "next_rate": next_rate}


def test_a_late_client_is_blamed_and_not_the_server(tmp_path):
    late = [request(n, 10 * n, 30 * n + 20, 30 * n + 30, sent=30 * n) for n in range(50)]
    summary = analyzed(tmp_path, late, slo="ttft=60")
    assert summary["loads"][0]["ttft_ms"]["max"] == pytest.approx(1000)
    assert summary["capacity"] == {"rate": None, "next_rate": None}
    assert "client_limited" in codes(summary) and "queue_growing" not in codes(summary)
    assert "the client was the limit" in summary["findings"]["headlines"][1]
    assert summary["loads"][0]["slowest"][0]["explanation"] == "was sent 980 ms late by the client"


def test_a_growing_queue_is_told(tmp_path):
    rows = [request(n, 100 * n, 120 * n + 50, 120 * n + 60, estimated=True) for n in range(50)]
    assert {"queue_growing", "tokens_estimated"} <= codes(analyzed(tmp_path, rows))


def test_intervals_hold_the_true_median_of_a_queue():
    """Each value is much like the one before, where an interval for independent values holds it half of the time."""
    random, held = np.random.default_rng(0), 0
    for _ in range(200):
        stats = over_arrivals(np.convolve(random.normal(size=1019), np.ones(20), "valid"))
        held += stats["median_low"] <= 0 <= stats["median_high"]
    assert held >= 180


def test_percentiles_are_numpys():
    values = np.random.default_rng(0).exponential(size=77)
    stats = over_arrivals(values)
    assert [stats[name] for name in ("median", "p90", "p99")] == pytest.approx(np.quantile(values, [0.5, 0.9, 0.99]))
    assert stats["p99_high"] is None


def test_an_slo_is_read_as_people_type_it():
    assert parse_slo(" TTFT = 200ms, tpot:20,e2e=1.5s,") == Slo(200, 20, 1500)


@pytest.mark.parametrize("text", ["", "ttft", "ttft=0", "ttft=-1", "itl=5", "ttft=1,ttft=2", "ttft=1,000", "ttft=nan"])
def test_a_wrong_slo_is_refused(text):
    with pytest.raises(UsageError):
        parse_slo(text)


def test_a_rate_that_met_the_slo_above_a_miss_is_no_capacity(tmp_path):
    rows = [*steady(ttft=20), *steady(load=1, ttft=80), *steady(load=2, ttft=20)]
    summary = analyzed(tmp_path, rows, [entry(0, 5), entry(1, 40), entry(2, 80)], slo="ttft=50")
    assert summary["capacity"] == {"rate": 5, "next_rate": 40}
    assert summary["findings"]["headlines"][0].startswith(
        "The capacity is unsettled: the loads conflict. At 40 requests/s"
    )
    assert "yet 80 requests/s met it. It held up to 5 requests/s." in summary["findings"]["headlines"][0]


def test_a_rate_that_both_met_and_missed_the_slo_is_a_conflict():
    outcomes = [RateOutcome(rate, 100, False, met, True, False) for rate, met in ((5, True), (8, True), (8, False))]
    assert (capacity(outcomes), conflicting_rates(outcomes)) == ({"rate": 5, "next_rate": 8}, [8])


def test_each_workload_has_its_own_capacity(tmp_path):
    rows = [*steady(ttft=20), *steady(load=1, ttft=80), *steady(load=2, ttft=20), *steady(load=3, ttft=90)]
    lengths = {"prompt_tokens": [[500, 1500], [500, 1500], [50, 50], [500, 1500]], "output_tokens": [[11, 11]]}
    entries = [entry(number, rate) for number, rate in enumerate((5, 8, 10, 9))]
    summary = harness.analyze(write_load(tmp_path, rows, entries, **lengths), slo="ttft=50").summary
    assert summary["capacity"] is None
    assert summary["capacities"] == [
        {"workload": "500-1500 in, 11 out", "rate": 5, "next_rate": 8},
        {"workload": "50 in, 11 out", "rate": 10, "next_rate": None},
    ]
    assert "500-1500 in, 11 out: 5 requests/s (8, 9 requests/s missed)" in summary["findings"]["headlines"][0]
    for chart in load_charts.latency(summary):
        for series in chart.series:
            assert series.is_limit() or list(series.x) in ([5, 8, 9], [10])


def test_a_rate_within_the_slo_whose_queue_grows_is_no_capacity(tmp_path):
    growing = [request(n, 50 * n, 100 * n + 50, 100 * n + 60, load=1) for n in range(100)]
    summary = analyzed(tmp_path, [*steady(), *growing], [entry(0, 10), entry(1, 20)], slo="tpot=20")
    assert [(load["meets_slo"], load["sustained"]) for load in summary["loads"]] == [(True, True), (True, False)]
    assert summary["capacity"] == {"rate": 10, "next_rate": 20}
    assert summary["loads"][1]["requests_per_s"] == pytest.approx(10, rel=0.02)
    assert summary["findings"]["headlines"][0].endswith("at 20 the queue kept growing.")


def test_a_load_too_short_for_its_requests_is_no_capacity_and_says_how_long_to_run(tmp_path):
    rows = [request(n, 250 * n, 250 * n + 600, 250 * n + 60_000, output=100) for n in range(120)]
    summary = analyzed(tmp_path, rows, [entry(0, 4)], slo="ttft=1000")
    assert summary["capacity"] == {"rate": None, "next_rate": None}
    assert summary["loads"][0]["requests_per_s"] == pytest.approx(4)
    assert "use --duration 300 or more" in summary["findings"]["headlines"][0]


def test_a_probes_miss_that_did_not_come_back_is_not_featured(tmp_path):
    rows = [*steady(ttft=80), *steady(80, load=1, ttft=20), *steady(load=2, ttft=80)]
    entries = [entry(0, 10, probe=True), entry(1, 10, probe=True, name="rate 10 #2"), entry(2, 20, probe=True)]
    summary = analyzed(tmp_path, rows, entries, slo="ttft=50")
    assert summary["capacity"] == {"rate": 10, "next_rate": 20}
    assert summary["findings"]["headlines"][1].startswith("At 20 requests/s")


def test_a_search_during_which_the_server_slowed_says_so(tmp_path):
    rows = [*steady(ttft=20), *steady(load=1, ttft=20), *steady(80, load=2, ttft=80)]
    entries = [entry(0, 5, probe=True), entry(1, 10, probe=True), entry(2, 10, probe=True, name="rate 10 #2")]
    summary = analyzed(tmp_path, rows, entries, slo="ttft=50")
    assert summary["capacity"] == {"rate": 5, "next_rate": 10}
    assert "Yet 10 held earlier in the search" in summary["findings"]["headlines"][0]


def test_a_slow_prefill_is_spread_over_its_time_and_a_wait_in_the_queue_is_not():
    """Each prompt takes 2 s, and the second waits for the first."""
    rows = [request(0, 0, 2000, 2000, prompt=8000, output=1), request(1, 0, 4000, 4000, prompt=8000, output=1)]
    work = estimated_work(TimedRequests.of(entry(0, 1), as_columns(rows)), np.arange(5.0))
    assert list(work.bins[:, PREFILL_TOKENS]) == pytest.approx([4000] * 4)

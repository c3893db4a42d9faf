"""Comparing load runs, on a simulated queue and on a recorded server."""

import heapq
import json
from dataclasses import asdict

import numpy as np
import pytest

from harness.analysis.base.errors import HarnessError, UsageError
from harness.analysis.compare import compare
from harness.analysis.compare.sources import load
from harness.analysis.evidence.options import Options
from harness.analysis.report.comparison.render import as_markdown, as_page
from harness.analysis.schema.serving import Slo
from tests import loads

SLOTS, TOKENS = 8, 20
SLO = asdict(Slo(ttft_ms=300))


def queue(seed, rate, slower=1.0, seconds=30, number=0):
    """Poisson arrivals at a server of 8 slots that can serve 40 a second. A fuller server decodes more slowly."""
    random = np.random.default_rng([seed, number])
    free_ms, requests = [number * 1e6] * SLOTS, []
    for at, planned in enumerate(number * 1e6 + np.sort(random.uniform(0, 1e3 * seconds, round(rate * seconds)))):
        start = max(planned, heapq.heappop(free_ms))
        first = start + slower * 40 * random.lognormal(0, 0.25)
        last = first + slower * (110 + 7 * sum(ms > start for ms in free_ms)) * random.lognormal(0, 0.1)
        heapq.heappush(free_ms, last)
        requests.append(loads.request(at, planned, first, last, load=number, output=TOKENS))
    return requests


def served(path, seed, rates=(20,), slower=1.0, edit=list, **settings):
    requests = [row for number, rate in enumerate(rates) for row in queue(seed, rate, slower, number=number)]
    entries = settings.pop("entries", [loads.entry(number, rate) for number, rate in enumerate(rates)])
    return loads.write_load(path, edit(requests), entries, **{"slo": SLO} | settings)


def kept(folder):
    path = folder.with_suffix(".json")
    path.write_text(json.dumps(load(folder, Options(), None)))
    return path


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    return kept(served(tmp_path_factory.mktemp("loads") / "baseline", 0))


def gate(*runs, **options):
    return compare(*runs, fail_over_pct=5, **options)["gate"]


def changes(result):
    return {(change["scenario"], change["metric"]): change for change in result["pairs"][0]["changes"]}


def test_equal_servers_seldom_trip_the_gate_even_near_saturation(tmp_path):
    runs = [kept(served(tmp_path / str(seed), seed, [36])) for seed in range(12)]
    statuses = [gate(a, b, figures="default,tail,e2e,itl,goodput")["status"] for a in runs for b in runs if a != b]
    assert statuses.count("tripped") <= len(statuses) / 20


@pytest.mark.parametrize("rate", [5, 30, 60])
def test_a_slower_server_trips_it_whether_idle_or_overloaded(tmp_path, rate):
    found = gate(served(tmp_path / "a", 1, [rate]), served(tmp_path / "b", 2, [rate], slower=1.3))
    assert found["exit_status"] == 3
    assert any(("throughput fell" if rate == 60 else "median TPOT rose") in line for line in found["failures"])


def test_a_recorded_run_passes_against_its_summary(tmp_path):
    folder = loads.write_serve_load(tmp_path / "run", slo=asdict(Slo(ttft_ms=200)), gpu_hour_price=2.0)
    result = compare(kept(folder), folder, fail_over_pct=5, figures="default,failures", strict=True)
    assert result["gate"]["status"] == "passed"
    found = changes(result)
    assert {"j_per_token", "cost_per_million_tokens", "goodput_per_s", "itl_median_ms"} < {name for _, name in found}
    assert found["all loads", "capacity_per_s"]["a"] == 40
    assert all(change["change"] == 0 for change in found.values())
    assert "rate 40" in as_markdown(result)
    assert "Median time to first token" in as_page(result)


@pytest.mark.parametrize(("status", "words"), [("pending", "did not run"), ("cut", "was cut short")])
def test_a_lost_load_fails(baseline, tmp_path, status, words):
    found = gate(baseline, served(tmp_path, 1, entries=[loads.entry(0, 20, status=status)]))
    assert found["status"] == "tripped"
    assert f"rate 20 finished in the baseline, but {words}." in found["failures"][0]


@pytest.mark.parametrize(("failed", "status"), [(1, "undecided"), (12, "tripped"), (600, "tripped")])
def test_new_failures_never_pass(baseline, tmp_path, failed, status):
    def refuse(rows):
        return [row._replace(failure="rate_limited") for row in rows[:failed]] + rows[failed:]

    found = gate(baseline, served(tmp_path, 0, edit=refuse))
    assert found["status"] == status
    assert any(f"({failed} of 600: rate_limited)" in line for line in found["failures"] + found["unjudged"])


def test_a_share_just_under_what_the_slo_wants_is_not_rounded_up_to_it(tmp_path):
    def with_late(count):
        rows = [loads.request(at, 50 * at, 50 * at + (400 if at < count else 40), 50 * at + 500) for at in range(990)]
        return loads.write_load(tmp_path / str(count), rows, slo=SLO)

    result = compare(with_late(0), with_late(10))
    assert "98.99%" in as_markdown(result)
    assert "98.99%" in as_page(result)


def test_another_slo_leaves_only_its_own_figures_unjudged(baseline, tmp_path):
    result = compare(baseline, served(tmp_path, 1, slo=asdict(Slo(ttft_ms=30))), fail_over_pct=5)
    assert result["gate"]["status"] == "undecided"
    assert changes(result)["rate 20", "slo_share"]["note"] == "different SLO"
    assert changes(result)["rate 20", "ttft_median_ms"]["judged"]
    assert "different_slo" in [warning["code"] for warning in result["warnings"]]


@pytest.mark.parametrize(
    ("other", "code"),
    [
        ({"burstiness": 0.2}, "different_work"),
        (
            {"prompt_tokens": [[900, 900]], "edit": lambda rows: [r._replace(prompt_tokens=900) for r in rows]},
            "different_work",
        ),
        ({"rates": [10]}, "unmatched_cells"),
    ],
)
def test_other_traffic_is_not_judged(baseline, tmp_path, other, code):
    result = compare(baseline, served(tmp_path, 1, slower=1.3, **other), fail_over_pct=5)
    assert (result["gate"]["status"], result["gate"]["exit_status"]) == ("undecided", 1)
    assert code in [warning["code"] for warning in result["warnings"]]


def test_capacity_searches_compare_though_their_probes_differ(tmp_path):
    def search(name, rates, slower):
        entries = [loads.entry(number, rate, probe=True) for number, rate in enumerate(rates)]
        return served(tmp_path / name, 3, rates, slower, entries=entries)

    found = gate(search("a", [30, 45], 1), search("b", [14, 21], 2))
    assert "capacity fell in all loads from 30" in found["failures"][0]
    assert not found["unjudged"]


def test_a_saved_capacity_is_restated_by_todays_rule(tmp_path):
    folder = served(tmp_path / "run", 3, [10, 45, 20])
    summary = load(folder, Options(), None)
    assert summary["capacity"] == {"rate": 20, "next_rate": 45}
    path = tmp_path / "older.json"
    path.write_text(json.dumps(summary | {"capacity": {"rate": 80, "next_rate": None}}))
    assert changes(compare(path, folder))["all loads", "capacity_per_s"]["change"] == 0


def test_a_run_that_missed_at_its_lowest_rate_is_said_to_have(tmp_path):
    found = gate(served(tmp_path / "a", 3, [20, 45]), served(tmp_path / "b", 3, [20, 45], slower=3))
    assert "b: Not judged (B missed the SLO at its lowest rate): capacity in all loads." in found["unjudged"]


@pytest.mark.parametrize(("key", "words"), [("run", "but no run"), ("slo", "but no SLO")])
def test_a_summary_that_lost_what_its_loads_rest_on_is_named_as_damaged(baseline, saved, key, words):
    edited = json.loads(baseline.read_text()) | {key: None}
    with pytest.raises(HarnessError, match=f"is damaged .*{words}"):
        compare(saved(edited), saved(edited))


def test_a_load_run_is_not_set_against_a_batch_run(baseline, summary, saved):
    with pytest.raises(UsageError, match="fixed batches"):
        compare(baseline, saved(summary))

"""Rules that batches and loads share, and facts that reach the report as data."""

import copy

import pytest

from harness.analysis.compare import compare
from harness.analysis.pipeline import summarize
from harness.analysis.report.comparison.render import as_markdown, as_page
from harness.analysis.report.comparison.screen import first_screen
from tests.loads import write_serve_load


@pytest.fixture(scope="module")
def _served(tmp_path_factory):
    return summarize([write_serve_load(tmp_path_factory.mktemp("served"))])


@pytest.fixture
def served(_served):
    return copy.deepcopy(_served)


def test_a_run_on_the_cpu_gets_the_same_drift_in_batches_and_loads(summary, served, saved):
    for on_gpu in (summary, served):
        on_cpu = copy.deepcopy(on_gpu)
        on_cpu["run"]["engine"]["device"] = "cpu"
        by_default = compare(saved(on_gpu), saved(on_cpu))["pairs"][0]["changes"]
        assert by_default == compare(saved(on_gpu), saved(on_gpu), drift_pct=10)["pairs"][0]["changes"]
        assert by_default != compare(saved(on_gpu), saved(on_gpu))["pairs"][0]["changes"]


@pytest.mark.parametrize(("longer", "differs"), [(1.015, False), (1.03, True)])
def test_cells_steps_and_loads_agree_on_what_is_another_length(summary, served, saved, longer, differs):
    other, other_served = copy.deepcopy(summary), copy.deepcopy(served)
    for row in (*other["cells"], *other_served["loads"]):
        row["prompt_tokens"] *= longer
    for row in other["phases"]:
        if row["phase"] == "prefill":
            row["prefill_tokens"] *= longer
    other_served["run"]["load"]["settings"]["prompt_file"] = "other.txt"

    batches, loads = compare(saved(summary), saved(other)), compare(saved(served), saved(other_served))
    for comparison in (batches, loads):
        assert ("different_work" in [notice["code"] for notice in comparison["warnings"]]) == differs
    (pair,) = batches["pairs"]
    ttft = next(change for change in pair["changes"] if change["metric"] == "ttft_ms")
    prefill = next(phase["kernel_time"] for phase in pair["phases"] if phase["kernel_time"]["phase"] == "prefill")
    assert (ttft["per"] == "token") == (prefill["per"] == "token") == differs


def test_a_loss_is_worded_from_its_cause_and_the_runs_kind(summary, served, saved):
    broken, cut = copy.deepcopy(summary), copy.deepcopy(served)
    broken["run"]["cells"][1]["traced"] = "out_of_memory"
    cut["loads"][0]["status"] = "cut"

    batches = compare(saved(summary), saved(broken), fail_over_pct=5, labels=["A", "B"])
    (lost,) = batches["pairs"][0]["lost_cells"]
    assert lost == {"scenario": "chat", "batch_size": 32, "status": "out_of_memory in the traced pass"}
    assert batches["gate"]["failures"] == [
        "B: chat bs=32 finished in the baseline, but ran out of memory in the traced pass."
    ]
    assert batches["gate"]["message"] == "Failed: 1 of the baseline's cells did not finish."

    loads = compare(saved(served), saved(cut), fail_over_pct=5)
    assert loads["gate"]["message"] == "Failed: 1 of the baseline's loads did not hold up."
    assert [comparison["runs"][0]["kind"] for comparison in (batches, loads)] == ["sweep", "load"]
    assert "| Load" in as_markdown(loads) and "| Load" not in as_markdown(batches)


def test_a_caveats_name_does_not_depend_on_its_wording(summary, saved):
    summary["cells"][0] |= {"throttled": True, "throttled_share": 0.5, "throttle_reasons": "heat"}
    comparison = compare(saved(summary), saved(summary))
    for run in comparison["runs"]:
        assert run["caveat_names"] == ["Random weights", "Throttling"]
        run["caveats"] = ["Its weights are random.", "It ran hot."]
    assert 'title="It ran hot.">Throttling<' in as_page(comparison)


@pytest.mark.parametrize("label", ["short", "a label that is too long to be shown whole on the screen"])
def test_the_first_screen_gives_the_gates_reason_once(summary, saved, label):
    paths = saved(summary), saved(summary | {"phases": []}), saved(summary)
    comparison = compare(*paths, fail_over_pct=5, labels=["A", label, "C"])
    (reason,) = comparison["pairs"][0]["unjudged"]
    assert [reason in finding for finding in first_screen(comparison, "", "").findings].count(True) == 1

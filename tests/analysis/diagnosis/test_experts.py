"""How many experts a step touches, on recordings of expert models with routing, with counters, and with neither."""

import contextlib
import csv
import json
import shutil
import sqlite3
from pathlib import Path

import pytest

from harness.analysis.evidence.options import Options
from harness.analysis.pipeline import summarize
from harness.analysis.report.sections import operators as section
from harness.analysis.runfolder.files import ROUTING
from harness.analysis.runfolder.routing import RoutingRow, read_routing
from harness.analysis.schema.options import DiagnosisOptions
from tests.analysis.operators import engines as e
from tests.analysis.operators.test_order import CASES
from tests.analysis.trace.synthetic import Synthetic, edited
from tests.conftest import unpack_run

EXPERT_BYTES = 12 * 3 * 2048 * 768 * 2  # of vllm-moe and vllm-routed
H100_BYTES_PER_NS = 3350


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return unpack_run("vllm-moe", tmp_path_factory.mktemp("moe"))


@pytest.fixture(scope="module")
def routed(tmp_path_factory):
    return unpack_run("vllm-routed", tmp_path_factory.mktemp("routed"))


@pytest.fixture(scope="module")
def recorded(routed):
    return summarize([routed])


def phases(summary):
    """Each measured row, with its experts' row."""
    rows = [row for row in summary["phases"] if row["diagnosis"]]
    assert len(rows) >= 2
    return [(row, next(one for one in row["operators"] if one["operator"] == "experts")) for row in rows]


def tokens(row):
    return (row["prefill_tokens"] + row["decode_tokens"]) / row["steps"]


def with_routing(routed, folder, change):
    """A copy of the run. `change` is given its records, and gives those to keep."""
    run = shutil.copytree(routed, folder / "run")
    with (run / ROUTING).open("w") as routing:
        csv.writer(routing).writerows([RoutingRow._fields, *change(read_routing(routed))])
    return run


def uses(summary):
    return [row["diagnosis"]["experts"] for row, _ in phases(summary)]


def codes(summary):
    return [notice["code"] for notice in summary["warnings"]]


def without_counters(run):
    for trace in run.glob("trace.*.sqlite"):
        with contextlib.closing(sqlite3.connect(trace)) as db:
            db.execute("DROP TABLE GPU_METRICS")
    return run


def config_of(run):
    return json.loads((run / "manifest.json").read_text())["engine"]["model"]["config"]


def test_the_counters_give_one_tokens_experts_and_more_than_even_routing_would(moe):
    found = phases(summarize([moe]))
    by_counters = {tokens(row): (row, own) for row, own in found if own["experts"]["basis"] == "counters"}
    row, own = by_counters[min(size for size in by_counters if size > 2)]
    assert own["experts"]["touched"] > 1.05 * 128 * (1 - (1 - 8 / 128) ** tokens(row))
    assert own["experts"]["imbalance"] is None
    assert "where the estimate" not in " ".join(row["diagnosis"]["evidence"])  # it would check nothing
    assert by_counters[1][1]["experts"]["touched"] == pytest.approx(8, rel=0.03)


def test_the_recorded_routing_gives_the_bytes_that_the_counters_measured(recorded):
    for row, own in phases(recorded):
        use, counters = own["experts"], row["counters"]
        assert use == row["diagnosis"]["experts"]
        assert (use["basis"], use["of"]) == ("routing", 128)
        moved_bytes = (counters["dram_read_bytes"] + counters["dram_write_bytes"]) / row["steps"]
        assert row["diagnosis"]["roofline"]["bytes_per_step"] == pytest.approx(moved_bytes, rel=0.05)
        if tokens(row) == 1:
            assert (use["touched"], use["imbalance"], use["for_padding"]) == (8, 1, 0)
            assert own["step_bytes"] == pytest.approx(8 * EXPERT_BYTES, rel=0.01)
        else:
            assert use["imbalance"] > 1.5
    assert "The busiest gets" in " ".join(recorded["findings"]["headlines"])
    assert {row[-1] for row in section.experts(recorded).rows} == {"recorded routing"}


@pytest.mark.parametrize("basis", ["counters", "time"])
def test_a_weaker_basis_holds_the_recorded_routing_in_its_range(routed, recorded, tmp_path, basis):
    run = with_routing(routed, tmp_path, lambda records: [])
    summary = summarize([run if basis == "counters" else without_counters(run)])
    for use, truth in zip(uses(summary), uses(recorded), strict=True):
        assert use["basis"] == basis
        assert use["low"] <= truth["touched"] <= use["high"]
        assert use["counted"] == pytest.approx(truth["touched"], rel=0.03)
    assert "routing_unusable" not in codes(summary)


def test_the_host_may_be_a_step_ahead(routed, recorded, tmp_path):
    run = with_routing(routed, tmp_path, lambda all_: [one._replace(began_ns=one.began_ns - 2_500_000) for one in all_])
    touched = [[use["touched"] for use in uses(summary)] for summary in (summarize([run]), recorded)]
    assert touched[0] == pytest.approx(touched[1], rel=0.01)


def test_too_few_routed_steps_fall_back(routed, tmp_path):
    summary = summarize([with_routing(routed, tmp_path, lambda records: records[::9])])
    assert {own["experts"]["basis"] for row, own in phases(summary) if row["steps"] > 9} == {"counters"}


@pytest.mark.parametrize(
    "damage",
    [
        {"busiest": 0},
        {"layers": 0},
        {"touched": 1},
        {"touched": 1536, "chosen": 1536},
        {"began_ns": 1},
        {"tokens": "x"},
    ],
    ids=str,
)
def test_damaged_routing_is_told_and_not_believed(routed, tmp_path, damage):
    summary = summarize([with_routing(routed, tmp_path, lambda records: [one._replace(**damage) for one in records])])
    assert {use["basis"] for use in uses(summary)} == {"counters"}
    assert "routing_unusable" in codes(summary)
    assert "over_peak" not in codes(summary)


def test_counters_that_show_far_more_than_all_experts_count_none(routed, tmp_path):
    trace = shutil.copy(routed / "trace.1.sqlite", tmp_path)
    summary = e.summary_of(Path(trace), config_of(routed) | {"moe_intermediate_size": 128})
    assert {use["basis"] for use in uses(summary)} == {"time"}


def test_a_cut_step_does_not_thin_the_counters_experts(routed, tmp_path):
    half_of_the_last = "SELECT start FROM CUPTI_ACTIVITY_KIND_KERNEL ORDER BY start DESC LIMIT 1 OFFSET 150"
    script = f"DELETE FROM CUPTI_ACTIVITY_KIND_KERNEL WHERE start > ({half_of_the_last})"
    script += "; DELETE FROM GPU_METRICS WHERE timestamp > (SELECT max([end]) + 40000 FROM CUPTI_ACTIVITY_KIND_KERNEL)"
    whole = e.summary_of(Path(shutil.copy(routed / "trace.1.sqlite", tmp_path)), config_of(routed))
    cut = e.summary_of(edited(routed / "trace.1.sqlite", tmp_path / "cut.sqlite", script), config_of(routed))
    assert [use["touched"] for use in uses(cut)] == pytest.approx([use["touched"] for use in uses(whole)], rel=0.01)
    assert "in a whole" in " ".join(cut["findings"]["headlines"])


@pytest.mark.parametrize("basis", ["counters", "time"])
def test_a_peak_that_is_too_low_does_not_bound_the_experts(routed, recorded, tmp_path, basis):
    run = with_routing(routed, tmp_path, lambda records: [])
    options = Options(diagnosis=DiagnosisOptions(peak_gb_per_s=2000))
    summary = summarize([run if basis == "counters" else without_counters(run)], options)
    assert "over_peak" in codes(summary)
    for use, truth in zip(uses(summary), uses(recorded), strict=True):
        assert use["low"] <= truth["touched"] <= use["high"]


def test_the_range_holds_the_experts_that_padding_went_to(routed, tmp_path):
    """The engine's graph for three tokens has four rows."""
    of_three = [one.touched / one.layers for one in read_routing(routed) if one.tokens == 3]
    script = "UPDATE NVTX_EVENTS SET text = 'decode p=0 d=3', textId = NULL WHERE coalesce(text, (SELECT value FROM "
    script += "StringIds WHERE id = textId)) GLOB 'decode p=0 *'; DROP TABLE GPU_METRICS"
    summary = e.summary_of(edited(routed / "trace.1.sqlite", tmp_path / "t.sqlite", script), config_of(routed))
    (use,) = (own["experts"] for row, own in phases(summary) if row["phase"] == "decode")
    assert 3 * 8 < max(of_three) <= use["high"] == 4 * 8


def by_time(folder, step_tokens):
    """Of a small model with 64 experts, two to a token, whose time bounds nothing."""
    trace = Synthetic()
    for number, count in enumerate(step_tokens):
        at = number * 10**7
        trace.range(f"decode p=0 d={count}", at, at + 100)
        launch = trace.call(at + 1, "cudaGraphLaunch_v10000")
        trace.work(launch, at + 1000, at + 10**6, name="a_kernel")
    model = e.MIXTRAL | {"num_local_experts": 64, "num_experts_per_tok": 2}
    (row,) = e.summary_of(trace.write(folder / "t.sqlite"), model)["phases"]
    return row["diagnosis"]["experts"]


def test_even_routing_goes_by_each_steps_own_size(tmp_path):
    use = by_time(tmp_path, [1] * 9 + [1024])
    assert (use["counted"], use["high"]) == pytest.approx(((9 * 2 + 64) / 10,) * 2)


def test_where_even_routing_is_impossible_the_time_bounds_the_experts(tmp_path):
    summary = summarize([unpack_run("vllm-mla", tmp_path)])
    busy = [(row, own) for row, own in phases(summary) if tokens(row) > 4]
    assert len(busy) >= 2
    for _, own in busy:
        use = own["experts"]
        assert (use["basis"], use["touched"], use["assumes"], use["low"]) == ("time", None, "fewest", 6)
        assert own["bytes"] == own["low_bytes"]
        assert own["high_bytes"] == pytest.approx(own["kernel_ns"] * H100_BYTES_PER_NS)
    assert "even routing would read more than their time allows" in " ".join(summary["findings"]["headlines"])
    assert "over_peak" not in [notice["code"] for notice in summary["warnings"]]


def test_wrong_peaks_are_not_taken_for_uneven_routing(tmp_path):
    summary = summarize([unpack_run("vllm-mla", tmp_path)], Options(diagnosis=DiagnosisOptions(peak_gb_per_s=1000)))
    assert "over_peak" in [notice["code"] for notice in summary["warnings"]]
    assert {row["bound"] for row, _ in phases(summary) if row["phase"] == "decode"} == {None}


def test_no_verdict_rests_on_the_fewest_experts_if_more_would_change_it(tmp_path):
    many = e.MIXTRAL | {"num_local_experts": 64, "intermediate_size": 5120, "vocab_size": 1000}
    summary = e.summary_of(e.write(tmp_path / "t.sqlite", [CASES["experts"][1]]), many)
    (diagnosis,) = (row["diagnosis"] for row in summary["phases"])
    assert diagnosis["experts"]["assumes"] == "fewest"
    assert (diagnosis["bound"], "how many experts" in diagnosis["evidence"][0]) == (None, True)

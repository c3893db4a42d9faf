"""How many experts a step touches, on recordings of an expert model with counters and of one without."""

import csv
import shutil

import pytest

from harness.analysis.evidence.options import Options
from harness.analysis.pipeline import summarize
from harness.analysis.report.sections import operators as section
from harness.analysis.runfolder.files import ROUTING, SERVER_STEPS
from harness.analysis.runfolder.routing import RoutingRow
from harness.analysis.schema.options import DiagnosisOptions
from tests.analysis.operators import engines as e
from tests.analysis.operators.test_order import CASES
from tests.conftest import unpack_run

EXPERT_BYTES = 12 * 3 * 2048 * 768 * 2  # of vllm-moe
H100_BYTES_PER_NS = 3350


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return unpack_run("vllm-moe", tmp_path_factory.mktemp("moe"))


def phases(summary):
    """Each measured row, with its experts' row."""
    rows = [row for row in summary["phases"] if row["diagnosis"]]
    assert len(rows) >= 2
    return [(row, next(one for one in row["operators"] if one["operator"] == "experts")) for row in rows]


def tokens(row):
    return (row["prefill_tokens"] + row["decode_tokens"]) / row["steps"]


def with_routing(moe, folder, keep=1, early_ns=0):
    """Made-up routing at the real steps' times: each touches 8 experts more than a tenth of its tokens."""
    run = shutil.copytree(moe, folder / "run")
    with (run / SERVER_STEPS).open() as steps, (run / ROUTING).open("w") as routing:
        writer = csv.writer(routing)
        writer.writerow(RoutingRow._fields)
        for step in list(csv.DictReader(steps))[::keep]:
            count = int(step["prefill_tokens"]) + int(step["decode_tokens"])
            began_ns = int(next(iter(step.values()))) - early_ns
            writer.writerow([began_ns, count, 10, 80 + count, 80, 80 * count, 30 * count])
    return run


def test_the_counters_give_one_tokens_experts_and_more_than_even_routing_would(moe):
    found = phases(summarize([moe]))
    by_counters = {tokens(row): (row, own) for row, own in found if own["experts"]["basis"] == "counters"}
    row, own = by_counters[min(size for size in by_counters if size > 2)]
    assert own["experts"]["touched"] > 1.05 * 128 * (1 - (1 - 8 / 128) ** tokens(row))
    assert own["experts"]["imbalance"] is None
    assert "where the estimate" not in " ".join(row["diagnosis"]["evidence"])  # it would check nothing
    assert by_counters[1][1]["experts"]["touched"] == pytest.approx(8, rel=0.03)


@pytest.mark.parametrize("early_ns", [0, 2_500_000], ids=["in time", "the host is a step ahead"])
def test_each_row_gets_its_own_steps_routing_whatever_the_counters_say(moe, tmp_path, early_ns):
    before, summary = phases(summarize([moe])), summarize([with_routing(moe, tmp_path, early_ns=early_ns)])
    for (row, own), (row_before, own_before) in zip(phases(summary), before, strict=True):
        use, tenth = own["experts"], tokens(row) / 10
        assert use == row["diagnosis"]["experts"]
        assert (use["basis"], use["of"], use["imbalance"]) == ("routing", 128, pytest.approx(3))
        assert (use["touched"], use["for_padding"]) == pytest.approx((8 + tenth, tenth), rel=0.01)
        fewer = (own_before["experts"]["counted"] - use["touched"]) * EXPERT_BYTES
        in_phase = [each["diagnosis"]["roofline"]["bytes_per_step"] for each in (row_before, row)]
        assert own_before["step_bytes"] - own["step_bytes"] == pytest.approx(fewer)
        assert in_phase[0] - in_phase[1] == pytest.approx(fewer)
    assert "The busiest gets 3.0 times" in " ".join(summary["findings"]["headlines"])
    assert {row[-1] for row in section.experts(summary).rows} == {"recorded routing"}


def test_too_few_routed_steps_or_a_damaged_file_fall_back(moe, tmp_path):
    run = with_routing(moe, tmp_path, keep=9)
    assert "routing" not in {own["experts"]["basis"] for row, own in phases(summarize([run])) if row["steps"] > 9}
    (run / ROUTING).write_text("began_ns\n1\n")
    summary = summarize([run])
    assert "routing_unusable" in [notice["code"] for notice in summary["warnings"]]
    assert "counters" in {own["experts"]["basis"] for _, own in phases(summary)}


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

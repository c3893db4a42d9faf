"""Figures that must agree with each other, on the recorded runs."""

import pytest
from pytest import approx

from harness.analysis.cells.limits import above_limit
from harness.analysis.pipeline import summarize
from harness.analysis.report.sections import phases
from tests.conftest import RUNS, unpack_run


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    return summarize([unpack_run("vllm-sweep-h100", tmp_path_factory.mktemp("sweep"))])


@pytest.fixture(scope="module")
def quick():
    return summarize([RUNS / "quick-h100"])


def phase(summary, name):
    cell = next(c for c in summary["cells"] if (c["scenario"], c["batch_size"]) == ("prefill640_decode512", 256))
    return next(row for row in cell["phases"] if row["phase"] == name)


@pytest.mark.parametrize("name", ["sweep", "quick"])
def test_mean_watts_are_the_joules_over_the_time_in_every_row(request, name):
    summary = request.getfixturevalue(name)
    rows = [(cell, cell["wall_ms"]["mean"]) for cell in summary["cells"]]
    rows += [(row, row["time_ms"]) for cell in summary["cells"] for row in cell["phases"]]
    rows += [(row, row["window_ns"] / 1e6 if row["steps"] else None) for row in summary["phases"]]
    metered = [(row, time_ms) for row, time_ms in rows if row["mean_w"]]
    assert len(metered) > 3 * len(summary["cells"])
    for row, time_ms in metered:
        assert row["mean_w"] * row["energy_time_ms"] / 1e3 == approx(row["energy_j"])
        assert time_ms is None or row["energy_time_ms"] == approx(time_ms, rel=0.002)
    assert "measurements_missing" not in [notice["code"] for notice in summary["warnings"]]


def test_decode_has_the_joules_that_the_counter_shows_for_its_time(sweep):
    """The counter rose by 2,092 J from the first decode step to the last. It lags, so that holds a little prefill."""
    assert phase(sweep, "decode")["energy_j"] == approx(2092, rel=0.04)


def test_throttling_has_its_reason_and_share_also_in_the_findings(sweep):
    mixed, decode = phase(sweep, "mixed"), phase(sweep, "decode")
    assert mixed["throttle_reasons"] == "power cap"
    assert 0 < decode["throttled_share"] < mixed["throttled_share"] <= 1
    assert "J/token), throttled (power cap) for" in " ".join(sweep["findings"]["headlines"])
    assert "the GPU was throttled (power cap) for" in " ".join(phases.power(sweep, brief=False).notes)


def test_short_names_tell_the_kernels_of_one_wrapper_apart(sweep):
    kernels = [kernel for row in sweep["phases"] for kernel in row["top_kernels"]]
    wrapped = {kernel["short_name"].partition("<")[0] for kernel in kernels if kernel["function"] == "device_kernel"}
    assert wrapped == {"FlashAttnFwdSm90", "FlashAttnFwdCombine"}


def test_a_mean_above_the_limit_is_explained_or_doubted(sweep):
    assert "bursts exceed it" in " ".join(phases.power(sweep, brief=False).notes)
    for limit_w, doubted in ((300, [True]), (1000, [])):
        notices = above_limit(sweep["run"] | {"gpus": [{"power_limit_w": limit_w}]}, sweep["cells"])
        assert [notice["code"] == "power_long_above_limit" for notice in notices] == doubted

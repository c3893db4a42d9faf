"""The recorded H200 trace with the readings taken during it, through the command line."""

import json

import numpy as np
from pytest import approx

from tests.conftest import RECORDED, harness

BUFFERED = np.loadtxt(RECORDED / "energy_buffered.csv", delimiter=",", skiprows=1)
POLLED = np.loadtxt(RECORDED / "energy_polled.csv", delimiter=",", skiprows=1)


def analyze(trace, log):
    return json.loads(harness("analyze", trace, "--power", log, "--format", "json").stdout)


def write_log(folder, time_s, power_w, source):
    lines = [f"{when:.6f},{watts},{source}\n" for when, watts in zip(time_s, power_w, strict=True)]
    (folder / "log.csv").write_text("timestamp,power_w,source\n" + "".join(lines))
    return folder / "log.csv"


def per_step(summary, scenario, phase):
    (row,) = (row for row in summary["phases"] if (row["scenario"], row["phase"]) == (scenario, phase))
    return [row[key] / row["steps"] for key in ("energy_low_j", "energy_j", "energy_high_j")]


def test_buffered_samples_resolve_a_20_ms_prefill(trace, tmp_path):
    summary = analyze(trace("energy"), write_log(tmp_path, BUFFERED[:, 0] / 1e6, BUFFERED[:, 1] / 1e3, "buffered"))
    low, prefill, high = per_step(summary, "interleaved", "prefill")
    assert 15.4 < prefill < 18.5
    assert 0.85 * prefill < low < prefill < high < 1.15 * prefill
    assert per_step(summary, "interleaved", "decode")[1] == approx(1.21, rel=0.05)
    assert per_step(summary, "prefill_alone", "prefill")[1] == approx(16.7, rel=0.02)
    assert not [warning for warning in summary["warnings"] if warning["code"].startswith(("power", "energy"))]

    times_ns = [row[key] for row in summary["phases"] for key in ("first_ns", "last_ns") if row[key] is not None]
    span_ns = summary["traces"][0]["epoch_ns"] + np.array([min(times_ns), max(times_ns)])
    # The counter was first read 1 s after the first kernel, so the sum may be a little over it.
    counted_j = np.diff(np.interp(span_ns, POLLED[:, 1], POLLED[:, 2]))[0] / 1e3
    assert sum(row["energy_j"] or 0 for row in summary["phases"]) == approx(counted_j, rel=0.02)


def test_one_second_averages_warn_and_give_a_wide_interval(trace, tmp_path):
    summary = analyze(trace("energy"), write_log(tmp_path, POLLED[:, 1] / 1e9, POLLED[:, 3] / 1e3, "average"))
    low, _, high = per_step(summary, "interleaved", "prefill")
    assert low < 11 and high > 18.5
    assert "power_averaged" in [warning["code"] for warning in summary["warnings"]]


def test_cells_shorter_than_the_average_do_not_claim_the_same_joules(trace):
    summary = analyze(trace("qwen2_eager"), RECORDED / "qwen2_eager_power_log.csv")
    assert sum(row["energy_j"] or 0 for row in summary["phases"]) == approx(summary["power"]["energy_j"], rel=0.06)

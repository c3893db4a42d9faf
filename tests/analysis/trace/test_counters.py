"""GPU metrics, recorded over known work."""

import contextlib
import sqlite3

import pytest

from harness.analysis.evidence.options import Options
from harness.analysis.pipeline import summarize
from harness.analysis.schema.options import DiagnosisOptions
from harness.analysis.trace.scrub import scrub
from tests.analysis.trace.synthetic import analyze, edited


def counters(path):
    return {row["phase"]: row["counters"] for row in analyze(path).phases if row["scenario"]}


def test_bytes_are_the_known_ones_in_a_scrubbed_export(trace, tmp_path):
    path = edited(trace("counters"), tmp_path / "t.sqlite", "")
    scrub(path)
    found = counters(path)
    assert found["decode"]["dram_read_bytes"] == pytest.approx(92.48e9, rel=0.01)
    assert found["other"]["dram_read_bytes"] == pytest.approx(25.77e9, rel=0.01)
    assert found["other"]["dram_write_bytes"] == pytest.approx(25.77e9, rel=0.01)
    assert found["prefill"]["tensor_active"] == pytest.approx(0.935, abs=0.005)


def test_fewer_samples_give_the_same_bytes(trace, tmp_path):
    script = """
        CREATE TABLE coarse AS SELECT min(timestamp) AS timestamp, typeId, metricId, round(avg(value)) AS value
            FROM GPU_METRICS GROUP BY (rowid - 1) / 30, metricId;
        DROP TABLE GPU_METRICS; ALTER TABLE coarse RENAME TO GPU_METRICS"""
    found = counters(edited(trace("counters"), tmp_path / "t.sqlite", script))
    assert found["decode"]["dram_read_bytes"] == pytest.approx(92.48e9, rel=0.01)


@pytest.mark.parametrize(
    "script",
    [
        "DELETE FROM GPU_METRICS WHERE timestamp BETWEEN 125e6 AND 135e6",
        "DELETE FROM GPU_METRICS",
        "UPDATE GPU_METRICS SET typeId = typeId + 1; UPDATE TARGET_INFO_GPU_METRICS SET typeId = typeId + 1",
    ],
    ids=["lost samples", "no samples", "another GPU's"],
)
def test_work_that_was_not_sampled_is_unknown(trace, tmp_path, script):
    assert counters(edited(trace("counters"), tmp_path / "t.sqlite", script))["decode"] is None


def eager_decode(trace, tmp_path, script):
    summary = summarize([edited(trace("counters_eager"), tmp_path / "t.sqlite", script)])
    (row,) = [row for row in summary["phases"] if row["phase"] == "decode"]
    return row, " ".join(notice["message"] for notice in summary["warnings"] if notice["code"] == "counters_unusable")


@pytest.mark.parametrize("late_ns", [0, 20_000, -27_000])
def test_short_kernels_between_idle_time_keep_their_bytes_wherever_a_sample_is_stamped(trace, tmp_path, late_ns):
    """A step must read 3.09 GB of weights and 0.15 GB of KV cache. All samples together, idle or not, hold 3.46."""
    row, warning = eager_decode(trace, tmp_path, f"UPDATE GPU_METRICS SET timestamp = timestamp + {late_ns}")
    assert 3.24e9 < row["counters"]["dram_read_bytes"] / row["steps"] < 3.46e9
    assert row["counters"]["sm_active"] == pytest.approx(0.4, abs=0.02)
    assert not warning


def test_samples_that_do_not_line_up_with_the_kernels_are_unknown_with_the_reason(trace, tmp_path):
    row, warning = eager_decode(trace, tmp_path, "UPDATE GPU_METRICS SET timestamp = timestamp + 130000")
    assert row["counters"] is None
    assert "active between the traced kernels" in warning


def test_a_metric_that_is_absent_is_unknown_alone(trace, tmp_path):
    script = "DELETE FROM TARGET_INFO_GPU_METRICS WHERE metricName LIKE 'DRAM Read%'"
    found = counters(edited(trace("counters"), tmp_path / "t.sqlite", script))["prefill"]
    assert (found["dram_read_bytes"], found["dram_active"]) == (None, None)
    assert found["tensor_active"] > 0.9


def test_counters_give_verdicts_with_no_model(trace):
    rows = {row["phase"]: row for row in summarize([trace("counters")])["phases"] if row["steps"]}
    assert (rows["prefill"]["bound"], rows["decode"]["bound"]) == ("compute", "memory")
    assert "a measured 69% of peak bandwidth" in rows["decode"]["diagnosis"]["evidence"][0]


def test_only_operators_with_long_kernels_get_counters(trace, tmp_path):
    """Made-up samples at 200 kHz over a real trace: half of the bandwidth throughout."""
    path = edited(
        trace("vllm_0_26"), tmp_path / "t.sqlite", "UPDATE TARGET_INFO_GPU SET memoryBandwidth = 2000000000000"
    )
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        first, last = db.execute("SELECT min(start), max(end) FROM CUPTI_ACTIVITY_KIND_KERNEL").fetchone()
        (gpu,) = db.execute("SELECT id FROM TARGET_INFO_GPU").fetchone()
        db.execute(
            f"CREATE TABLE TARGET_INFO_GPU_METRICS AS SELECT {gpu} typeId, 1 metricId, 'DRAM Read Bandwidth' metricName"
        )
        db.execute("CREATE TABLE GPU_METRICS (timestamp INTEGER, typeId INTEGER, metricId INTEGER, value INTEGER)")
        db.executemany(f"INSERT INTO GPU_METRICS VALUES (?, {gpu}, 1, 50)", zip(range(first, last + 5000, 5000)))
    summary = summarize([path], Options(diagnosis=DiagnosisOptions(model="qwen2-1.5b")))
    decode = next(row for row in summary["phases"] if row["phase"] == "decode")
    (head,) = [row for row in decode["operators"] if row["counters"]]
    assert head["operator"] == "lm_head"
    assert head["counters"]["dram_read_bytes"] == pytest.approx(1000 * head["kernel_ns"], rel=0.03)

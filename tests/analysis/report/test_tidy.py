"""The tables of the Python API and of results.db."""

import sqlite3
from contextlib import closing

import pandas as pd
import pytest

import harness
from harness.analysis.report.tidy import TABLES
from tests.conftest import RECORDED


def test_the_api_gives_data_frames_for_a_trace(trace):
    result = harness.analyze(str(trace("qwen2_eager")), power=RECORDED / "qwen2_eager_power_log.csv")
    expected = {"prefill": 841147555, "decode": 139496322, "other": 8896693}
    for frame in (result.phases, result.kernels, result.kernel_classes):
        assert frame.groupby("phase").kernel_ns.sum().to_dict() == expected
    assert result.steps.kernel_ns.sum() == expected["prefill"] + expected["decode"]
    assert result.cells.empty
    assert "ttft_ms_mean" in result.cells
    assert result.power.power_w.between(50, 800).all()
    with pytest.raises(AttributeError, match="cell_phases"):
        result.phase  # noqa: B018
    with pytest.raises(harness.HarnessError, match="does not exist"):
        harness.analyze("absent.sqlite")


def test_the_api_takes_range_names_and_leaves_the_unknown_missing(trace):
    result = harness.analyze(trace("late"), phase={"mixed": "^prefill"}, label="mine")
    assert set(result.phases.phase) == {"mixed", "decode", "other"}
    assert result.phases.energy_j.isna().all()
    assert result.steps.prefill_tokens.isna().all()
    assert result.summary["label"] == "mine"


def test_the_database_and_the_api_hold_the_same_tables(run, analyze):
    files = set(run.iterdir())
    result = harness.analyze(run)
    assert set(run.iterdir()) == files
    assert harness.Analysis.__annotations__.keys() == TABLES.keys()
    analyze(run)
    with closing(sqlite3.connect(run / "results.db")) as db:
        for name in TABLES:
            frame, rows = getattr(result, name), db.execute(f"SELECT * FROM {name}")
            assert list(frame) == [column[0] for column in rows.description]
            values = [
                tuple(None if pd.isna(value) else value for value in row) for row in frame.itertuples(index=False)
            ]
            assert values == rows.fetchall(), name
            assert bool(values) != name.startswith(("load", "turns", "replicas", "periods")), name
    assert result.cell_steps.start_ns.tolist() == pd.read_csv(run / "steps.csv").start_ns.tolist()

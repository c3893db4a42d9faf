"""The Python API, results.db, the timeline and the Perfetto export."""

import gzip
import itertools
import json
import sqlite3
from collections import Counter, defaultdict
from contextlib import closing

import numpy as np
import pandas as pd
import pytest

import harness
from harness.analysis.evidence.inputs import find_inputs
from harness.analysis.evidence.options import Options
from harness.analysis.evidence.reading import read_evidence
from harness.analysis.report.tidy import TABLES
from harness.analysis.timeline import thinning
from tests.conftest import RECORDED


def evidence_of(path):
    return read_evidence(find_inputs([path], Options()))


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
            assert values == rows.fetchall() != [], name
    assert result.cell_steps.start_ns.tolist() == pd.read_csv(run / "steps.csv").start_ns.tolist()


def test_power_lines_up_with_the_phases_in_both_passes(pristine):
    drawn = thinning.timelines(evidence_of(pristine))
    assert [each["title"] for each in drawn] == ["Timed pass", "Traced pass"]
    for each in drawn:
        power = each["tracks"][0]
        assert [track["quantity"] for track in each["tracks"]] == ["power_w", "gpu_clock_mhz", "mem_clock_mhz"]
        peak_s = power["time_s"][np.argmax(power["values"])] - 0.01
        assert any(band["start_s"] <= peak_s <= band["end_s"] for band in each["bands"] if band["phase"] != "decode")


@pytest.mark.parametrize("most_bands", [40, 12])  # runs of like steps fit in the first, but not in the second
def test_a_thinned_timeline_keeps_every_step_and_the_peaks(pristine, monkeypatch, most_bands):
    def steps(drawn):
        return Counter(band["phase"] for band in drawn["bands"] for _ in range(band["steps"]))

    evidence = evidence_of(pristine)
    whole = thinning.timelines(evidence)
    monkeypatch.setattr(thinning, "MOST_BANDS", most_bands)
    monkeypatch.setattr(thinning, "MOST_POINTS", 30)
    for full, thin in zip(whole, thinning.timelines(evidence), strict=True):
        assert len(thin["bands"]) <= most_bands < len(full["bands"])
        assert steps(thin) == steps(full)
        assert sum(len(track["values"]) for track in thin["tracks"]) <= 30
        assert max(thin["tracks"][0]["values"]) == max(full["tracks"][0]["values"])


def exported(analyze, source, folder):
    analyze(source, "-o", folder, "--perfetto")
    events = json.loads(gzip.decompress((folder / "perfetto.json.gz").read_bytes()))["traceEvents"]
    assert min(event.get("ts", 0) for event in events) >= 0
    tracks = defaultdict(list)
    for event in (event for event in events if event["ph"] == "X"):
        tracks[event["pid"], event["tid"]].append(event)
    assert tracks.keys() == {(event["pid"], event["tid"]) for event in events if event.get("name") == "thread_name"}
    for slices in tracks.values():
        assert all(one["ts"] + one["dur"] <= other["ts"] + 1e-4 for one, other in itertools.pairwise(slices))
    return events


def test_perfetto_gets_every_kernel_with_its_phase(trace, analyze, tmp_path):
    times_ns = Counter()
    for event in exported(analyze, trace("threads"), tmp_path):
        if event.get("cat", "phase") != "phase":
            times_ns[event["cat"]] += round(event["dur"] * 1000)
    assert times_ns == {"prefill": 23081996, "decode": 8687520, "other": 339232}


def test_perfetto_has_phases_kernels_and_power_on_one_axis(pristine, analyze, tmp_path):
    events = exported(analyze, pristine, tmp_path)
    steps = [event for event in events if event.get("cat") == "phase" and event["name"] == "mixed"]
    kernels = [event for event in events if event.get("cat") == "mixed"]
    assert kernels
    assert all(any(step["ts"] <= kernel["ts"] < step["ts"] + step["dur"] for step in steps) for kernel in kernels)
    peak = max((event for event in events if "power_w" in event.get("args", {})), key=lambda e: e["args"]["power_w"])
    during = [
        e["name"] for e in events if e.get("cat") == "phase" and e["ts"] <= peak["ts"] + 1e4 <= e["ts"] + e["dur"]
    ]
    assert during in (["prefill"], ["mixed"])

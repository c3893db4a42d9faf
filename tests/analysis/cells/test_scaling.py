"""Kernel time scaled up from traced windows, against a trace of the whole generation."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest

import harness
from harness.analysis.cells.passes import PhaseSteps
from harness.analysis.cells.scaling import carry_over
from harness.analysis.pipeline import summarize
from tests.runs import edit_manifest, write_run


def traced(folder, scope, **options):
    defaults = {"scenarios": [("s", 640, 200)], "batch_sizes": [32], "repeats": 2, "power": False}
    return write_run(folder / scope, trace=scope, **defaults | options)


def phases(path):
    return {row["phase"]: row for row in summarize([path])["cells"][0]["phases"]}


def edit_trace(path, *statements):
    with closing(sqlite3.connect(path / "trace.sqlite")) as db, db:
        for statement in statements:
            db.execute(statement)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"scenarios": [("s", 1, 512)], "batch_sizes": [256]},  # step time triples as the context grows
        {"engine": "vllm"},
        {"engine": "vllm", "batch_sizes": [256]},  # two decode steps in five have a draining batch
    ],
)
def test_windows_give_the_figures_of_a_whole_trace(tmp_path, options):
    scaled, whole = phases(traced(tmp_path, "windows", **options)), phases(traced(tmp_path, "all", **options))
    assert scaled.keys() == whole.keys()
    for phase, row in whole.items():
        for key in ("share", "kernel_ns", "busy_ns"):
            assert scaled[phase][key] == pytest.approx(row[key], rel=0.05), (phase, key)
        assert (scaled[phase]["estimated"], row["estimated"]) == (True, False)
    assert sum(row["share"] for row in scaled.values()) == pytest.approx(1)
    assert scaled["other"]["kernel_ns"] == 4000


def test_a_generation_that_fits_in_one_window_is_measured(tmp_path):
    summary = summarize([traced(tmp_path, "windows", scenarios=[("s", 64, 6)])])
    recorded = {row["phase"]: row["kernel_ns"] for row in summary["phases"]}
    assert {row["phase"]: row["kernel_ns"] for row in summary["cells"][0]["phases"]} == recorded
    assert not any(row["estimated"] for row in summary["cells"][0]["phases"])


def test_one_stalled_kernel_is_not_scaled_up(tmp_path):
    path = traced(tmp_path, "windows")
    before = phases(path)["decode"]["kernel_ns"]
    edit_trace(path, "UPDATE CUPTI_ACTIVITY_KIND_KERNEL SET end = end + 80000000 WHERE correlationId = 10")
    assert phases(path)["decode"]["kernel_ns"] == pytest.approx(before, rel=0.02)
    assert [notice["code"] for notice in summarize([path])["cells"][0]["warnings"]] == ["steps_uneven"]


def test_a_lost_step_falls_back_on_the_mean(tmp_path):
    path = traced(tmp_path, "windows")
    before = phases(path)["decode"]["kernel_ns"]
    edit_trace(
        path,
        "DELETE FROM NVTX_EVENTS WHERE rowid = 2",
        "DELETE FROM CUPTI_ACTIVITY_KIND_KERNEL WHERE correlationId BETWEEN 5 AND 8",
    )
    assert phases(path)["decode"]["kernel_ns"] == pytest.approx(before, rel=0.03)
    assert "steps_unmatched" in [notice["code"] for notice in summarize([path])["warnings"]]


def test_a_phase_that_the_trace_lacks_leaves_every_share_unknown(tmp_path):
    path = traced(tmp_path, "windows")
    edit_trace(path, "DELETE FROM NVTX_EVENTS WHERE text LIKE 'decode%'")
    (cell,) = summarize([path])["cells"]
    assert [row["share"] for row in cell["phases"]] == [None, None]
    assert [notice["code"] for notice in cell["warnings"]] == ["cell_not_in_trace"]


def test_a_half_traced_cell_is_not_scaled(tmp_path):
    path = traced(tmp_path, "windows")
    edit_manifest(path, lambda run: run["cells"][0].update(traced="failed"))
    assert [row["kernel_ns"] for row in phases(path).values()] == [None, None]


@pytest.mark.parametrize("scope", ["windows", "all"])
def test_tracing_slowdown_compares_like_steps(tmp_path, scope):
    (cell,) = summarize([traced(tmp_path, scope, engine="vllm", batch_sizes=[128], tracing_slowdown=1.4)])["cells"]
    found = [cell["tracing_slowdown"], *(row["tracing_slowdown"] for row in cell["phases"] if row["steps"])]
    assert found == pytest.approx([1.4] * 4, rel=0.04)


def test_inferred_steps_give_phases_to_a_trace_without_step_ranges(tmp_path):
    path = traced(tmp_path, "all", scenarios=[("s", 640, 20)], batch_sizes=[1])
    expected = {phase: row["kernel_ns"] for phase, row in phases(path).items()}
    edit_trace(path, "DELETE FROM NVTX_EVENTS WHERE text NOT LIKE 'generate%'")
    edit_trace(path, "UPDATE CUPTI_ACTIVITY_KIND_RUNTIME SET start = start + 1000, end = end + 1000")
    steps = path / "steps.csv"
    steps.write_text(steps.read_text().replace(",0,0,1,,,", ",0,1,1,,,"))
    found = phases(path)
    assert {phase: row["kernel_ns"] for phase, row in found.items()} == expected
    assert found["decode"]["inferred"]


def test_windows_of_a_real_vllm_trace_give_its_whole_decode_time(trace):
    steps = harness.analyze(trace("vllm_0_26")).steps.query("phase == 'decode'")
    assert len(steps) == 62
    for cell in (steps[:31], steps[31:]):  # batches of 1 and 8
        tokens, costs = cell.decode_tokens.to_numpy(float), cell.kernel_ns.to_numpy(float)
        contexts, none = tokens * (512 + np.arange(len(cell))), 0 * tokens
        columns = [np.ones(len(cell)), none, tokens, tokens, none, contexts, tokens, costs]
        windows = np.r_[0:3, 14:17, 26:29]
        seen = PhaseSteps(3, False, *(column[windows] for column in columns))
        assert carry_over(costs[windows], seen, PhaseSteps(1, False, *columns)) == pytest.approx(costs.sum(), rel=0.02)

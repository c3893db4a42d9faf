"""A recorded trace of vLLM, taken as windows that opened and closed while it worked."""

import contextlib
import shutil
import sqlite3
from dataclasses import replace

import pytest

from harness.analysis.energy.traces import trace_energy
from harness.analysis.evidence.windows import client_steps
from harness.analysis.powerlog import read_power_log
from harness.analysis.runfolder.load import LoadRequest
from harness.analysis.runfolder.load_requests import append_requests
from harness.analysis.trace.attribution.run import attribute
from harness.analysis.trace.attribution.windows import Window
from harness.analysis.trace.classes import load_classifier


def copy(source, target, script=""):
    shutil.copy(source, target)
    with contextlib.closing(sqlite3.connect(target)) as db:
        db.executescript(script)
    return target


def read(paths, windows=()):
    return attribute(paths, classify=lambda name: "other", windows=windows)


def rows(attribution, *, warmup):
    return {(row["scenario"], row["phase"]): row for row in attribution.phases if row["warmup"] == warmup}


@pytest.fixture(scope="module")
def whole(trace):
    return read([trace("vllm_0_26")])


def window(whole, name, scenario, steps=list):
    info = whole.traces[0]
    return Window(name, scenario, info["epoch_ns"] + info["first_ns"], info["epoch_ns"] + info["last_ns"], steps)


def test_windows_with_the_same_steps_are_two_loads_and_not_two_ranks(trace, whole, tmp_path):
    paths = [copy(trace("vllm_0_26"), tmp_path / f"trace.{n}.sqlite") for n in (0, 1)]
    both = read(paths, [window(whole, "trace.0", "rate 5"), window(whole, "trace.1", "rate 40")])
    assert both.total["kernel_ns"] == 2 * whole.total["kernel_ns"]
    assert len(both.steps.row) == 2 * len(whole.steps.row)
    loads = rows(both, warmup=False)
    assert loads["rate 5", "decode"]["steps"] == loads["rate 40", "decode"]["steps"] == 60
    assert loads["rate 5", "decode"]["batch_size"] is None


def test_the_time_between_two_windows_has_no_joules(trace, whole, tmp_path):
    first, gap_ns = window(whole, "trace.0", "rate 5"), 60 * 10**9
    later = replace(window(whole, "trace.1", "rate 40"), start_ns=first.start_ns + gap_ns, end_ns=first.end_ns + gap_ns)
    move = "UPDATE TARGET_INFO_SESSION_START_TIME SET utcEpochNs = utcEpochNs + "
    paths = [copy(trace("vllm_0_26"), tmp_path / f"trace.{n}.sqlite", f"{move}{n * gap_ns}") for n in (0, 1)]
    times_s = (first.start_ns / 1e9 - 5 + tick / 10 for tick in range(800))
    (tmp_path / "power.csv").write_text("timestamp,power_w\n" + "".join(f"{time_s},100\n" for time_s in times_s))
    energy = trace_energy(read(paths, [first, later]), read_power_log(tmp_path / "power.csv"))
    joules = sum(row["energy_j"] or 0 for row in (*energy.phases, *(row for _, row in energy.extra_rows)))
    assert joules == pytest.approx(2 * 100 * whole.traces[0]["last_ns"] / 1e9, rel=0.2)


def test_steps_that_the_close_cuts_change_no_figure_per_step_and_are_no_loss(trace, whole, tmp_path):
    closed_ns = int(whole.steps.start_ns[-2] + whole.steps.end_ns[-2]) // 2
    script = f"""
        DELETE FROM CUPTI_ACTIVITY_KIND_KERNEL WHERE start > {closed_ns};
        CREATE TABLE IF NOT EXISTS DIAGNOSTIC_EVENT (timestamp, timestampType, source, severity, text);
        INSERT INTO DIAGNOSTIC_EVENT (timestamp, timestampType, source, severity, text)
            VALUES (0, 1, 1, 2, 'Number of incomplete CUPTI events dropped: 31.')"""
    path, windows = copy(trace("vllm_0_26"), tmp_path / "trace.0.sqlite", script), [window(whole, "trace.0", "rate 5")]
    cut, uncut = read([path], windows), read([copy(trace("vllm_0_26"), tmp_path / "trace.0.db.sqlite")])
    assert "dropped_events" in [notice["code"] for notice in read([path]).warnings]
    assert cut.warnings == uncut.warnings
    kernels = whole.steps.kernels[whole.steps.prefill_tokens == 0]
    assert rows(cut, warmup=False)["rate 5", "decode"]["kernels"] == kernels[:-2].sum()
    assert sum(row["kernels"] for row in cut.phases) == cut.total["kernels"] < whole.total["kernels"]


def test_a_server_with_no_ranges_gets_its_steps_from_its_kernels(trace, whole, tmp_path):
    path = copy(trace("vllm_0_26"), tmp_path / "trace.0.sqlite", "DELETE FROM NVTX_EVENTS")
    found = attribute([path], classify=load_classifier(), windows=[window(whole, "trace.0", "rate 5")])
    decode_steps = sum(row["steps"] for row in whole.phases if row["phase"] == "decode")
    assert rows(found, warmup=False)["rate 5", "decode"]["steps"] == decode_steps
    assert [notice["code"] for notice in found.warnings] == ["inferred_phases"]


def test_kernels_that_show_no_steps_get_phases_from_the_clients_times_and_no_steps(trace, whole, tmp_path):
    path = copy(trace("vllm_0_26"), tmp_path / "trace.0.sqlite", "DELETE FROM NVTX_EVENTS")
    steps, epoch_ns = whole.steps, whole.traces[0]["epoch_ns"]
    last = next(at for at in range(2, len(steps.row)) if steps.prefill_tokens[at]) - 1
    sent, first, end = (epoch_ns + int(ns) for ns in (whole.traces[0]["first_ns"], steps.end_ns[0], steps.end_ns[last]))
    times = dict(planned_ns=sent, sent_ns=sent, first_ns=first, last_ns=end, end_ns=end)  # noqa: C408
    counts = {"asked_output_tokens": last + 1, "output_tokens": last + 1, "prompt_tokens": 640, "chunks": 0}
    rest = {"load": 0, "stage": "traced", "request": 0, "id": "a", "estimated": False, "chunks_spread": False}
    append_requests(tmp_path, [LoadRequest(**dict.fromkeys(LoadRequest._fields) | times | counts | rest)], b"")
    recorded = {"trace": "trace.0", "scenario": "rate 5", "start_ns": sent, "end_ns": end}
    found = read([path], [Window(**recorded, client_steps=lambda: client_steps(tmp_path, recorded))])
    prefill, decode = (rows(found, warmup=False)["rate 5", phase] for phase in ("prefill", "decode"))
    assert (prefill["steps"], prefill["prefill_tokens"], decode["steps"]) == (0, 640, 0)
    assert (decode["step_kernel_ns"], decode["step_window_ns"]) == (None, None)
    assert decode["kernel_ns"] == pytest.approx(steps.kernel_ns[1 : last + 1].sum(), rel=0.05)
    assert {"approximate_phases", "uncounted_steps"} & {notice["code"] for notice in found.warnings} == {
        "approximate_phases"
    }


def test_a_window_whose_kernels_outside_graphs_were_lost_says_so(trace, whole, tmp_path):
    script = "DELETE FROM CUPTI_ACTIVITY_KIND_KERNEL WHERE graphNodeId IS NULL"
    windows = [window(whole, "trace.0", "rate 5")]
    for edit, is_lost in ("", False), (script, True):
        found = read([copy(trace("vllm_0_26"), tmp_path / "trace.0.sqlite", edit)], windows)
        assert ("launches_without_kernels" in [notice["code"] for notice in found.warnings]) == is_lost
        assert (("rate 5", "decode") in rows(found, warmup=False)) != is_lost

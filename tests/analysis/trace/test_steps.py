"""What counts as a step, and what is measured for it."""

import pytest

from harness.analysis.runfolder.records import Step
from harness.analysis.trace.attribution import range_times
from tests.analysis.trace.synthetic import EPOCH_NS, Synthetic, analyze, by_phase, codes

DECODE = "execute_context_0(0)_generation_8(8)"


@pytest.fixture
def run(tmp_path):
    return lambda trace, **options: analyze(trace.write(tmp_path / "t.sqlite"), **options)


def test_an_engines_range_inside_ours_is_the_same_step_and_ours_names_it(run):
    trace = Synthetic().range("prefill p=5 d=0", 0, 40).range("execute_new_0_cached_1", 10, 20)
    trace.range("decode p=0 d=8", 50, 90).range(DECODE, 60, 70)
    for at in 5, 15, 30, 55, 65, 80:
        trace.kernel(at)
    found = run(trace)
    keys = "steps", "kernels", "prefill_tokens", "decode_tokens", "host_ns"
    assert by_phase(found, *keys) == {"prefill": (1, 3, 5, 0, 40), "decode": (1, 3, 0, 8, 40)}
    assert found.steps.kernels.tolist() == [3, 3]
    assert codes(found) == ["approximate_phases"]


def test_a_range_around_several_steps_is_no_step(run):
    trace = Synthetic().range("decode p=0 d=99", 0, 90).range("decode_step_1", 10, 20).range("decode_step_2", 30, 40)
    (row,) = run(trace.kernel(15).kernel(25).kernel(35)).phases
    assert (row["steps"], row["kernels"], row["decode_tokens"], row["step_kernel_ns"]["mean"]) == (2, 3, None, 10)


def test_set_up_steps_count_as_warm_up_and_rows_need_no_kernels(run):
    trace = Synthetic().range("generate [a] bs=2", 0, 99).range("WARMUP [a] bs=2", 0, 30)
    trace.range("prefill p=8 d=0", 0, 30).range("decode p=0 d=2", 40, 50).range("decode p=0 d=2", 60, None)
    trace.rows["DIAGNOSTIC_EVENT"].append((3, "CUDA driver version is not supported."))
    found = run(trace)
    rows = [(r["warmup"], r["phase"], r["steps"], r["kernels"], r["host_ns"], r["window_ns"]) for r in found.phases]
    assert rows == [(False, "decode", 2, 0, 49, None), (True, "prefill", 1, 0, 30, None)]
    assert found.steps.start_ns.tolist() == [0, 40, 60]
    assert codes(found) == ["no_kernels"]
    assert "driver version is not supported" in found.warnings[0]["message"]


@pytest.mark.parametrize(
    ("launches", "warnings"), [((5, 15), ["steps_without_kernels"]), ((5, 15, 25), []), ((5, 35), [])]
)
def test_last_steps_without_kernels_are_reported_as_lost(run, launches, warnings):
    trace = Synthetic()
    for start in 0, 10, 20, 30:
        trace.range("decode p=0 d=1", start, start + 9)
    for at in launches:
        trace.kernel(at)
    assert codes(run(trace)) == warnings


def test_waits(run):
    trace = Synthetic().range("generate [a] bs=1", 0, 99).range("decode", 0, 40).range("decode", 50, 90)
    trace.kernel(1, 100, 110).kernel(2, 130, 140).kernel(3, 145, 150, kind="MEMCPY")
    replay = trace.call(51, "cudaGraphLaunch_v10000")
    trace.work(replay, 200, 210).work(replay, 205, 220).call(60, "cudaStreamSynchronize_v3020", ns=25)
    found = run(trace)
    (row,) = found.phases
    assert (row["kernel_ns"], row["busy_ns"], row["window_ns"], row["idle_ns"]) == (45, 40, 70, 25)
    assert row["waits"] == {
        "launches": 3,
        "graph_kernel_ns": 25,
        "empty_graph_launches": 0,
        "gaps": 2,
        "longest_gap_ns": 20,
        "between_steps_ns": 50,
        "sync_calls": 1,
        "sync_ns": 25,
    }
    assert (row["first_ns"], row["last_ns"], found.spans[0].end_ns) == (0, 220, 220)


def test_request_timing_gives_inferred_phases(run):
    trace = Synthetic().range("generate [a] bs=1", 0, 999)
    for at in 5, 110, 250, 300:
        trace.kernel(at, pid=2)
    timed = [
        Step("prefill", 64, 0, 1, 64, EPOCH_NS + 100, EPOCH_NS + 200, inferred=True),
        Step("decode", 0, 31, 1, 80, EPOCH_NS + 200, EPOCH_NS + 400, inferred=True, count=31),
    ]
    found = run(trace, inferred_steps=timed)
    expected = {"prefill": (1, 1, 1, 0), "decode": (2, 2, 31, 31), "other": (1, 0, 0, 0)}
    assert by_phase(found, "kernels", "inferred_kernels", "steps", "decode_tokens") == expected
    assert {row["scenario"] for row in found.phases} == {"a"}
    assert codes(found) == ["unphased_time"]
    trace.rows["TARGET_INFO_SESSION_START_TIME"].clear()
    assert codes(run(trace, inferred_steps=timed)) == ["no_clock", "no_phases"]


def test_time_by_range_name_is_split_by_phase_and_bounded(run, monkeypatch):
    trace = Synthetic().range("prefill", 0, 40).range("decode", 50, 90).range("idle", 92, 99).range("loop", 0, 95)
    trace.range("mlp", 1, 30).range("mlp", 5, 20).range("mlp", 55, 60).kernel(10).kernel(25).kernel(56)
    rows = {(r["name"], r["phase"]): (r["count"], r["host_ns"], r["kernels"]) for r in run(trace).ranges}
    assert (rows["mlp", "prefill"], rows["mlp", "decode"], rows["loop", None]) == ((2, 44, 2), (1, 5, 1), (1, 95, 3))
    monkeypatch.setattr(range_times, "MAX_RANGE_ROWS", 2)
    found = run(trace)
    assert (len(found.ranges), found.ranges[0]["name"], found.total["ranges_left_out"]) == (2, "loop", 4)


def test_very_deep_nesting(run):
    trace = Synthetic()
    for level in range(20_000):
        trace.range(("prefill", "decode")[level % 2], level, 50_000 - level)
    found = run(trace.kernel(10).kernel(25_000).kernel(50_000 - 4))
    assert by_phase(found, "kernels", "steps") == {"prefill": (1, 0), "decode": (2, 1)}


@pytest.mark.parametrize(
    ("message", "warns"),
    [
        ("Number of incomplete CUPTI events dropped: 12. Incomplete events appear when...", True),
        ("CUPTI could not allocate enough buffers for the trace.", True),
        ("Number of incomplete CUPTI events dropped: 0.", False),
        ("Not all CUDA events might have been collected.", False),
        ("Sampling events were lost in the interval 1 - 2 (1) ns.", False),
    ],
)
def test_only_real_losses_are_warned_of(run, message, warns):
    trace = Synthetic().range("decode", 0, 9).kernel(1)
    trace.rows["DIAGNOSTIC_EVENT"].append((2, message))
    assert codes(run(trace)) == ["dropped_events"] * warns


def test_warnings_of_missing_parts(run):
    trace = Synthetic().range("decode", 0, 9).range("prefill", 0, 9, pid=77).kernel(1).kernel(None).kernel(2, 50, 0)
    found = run(trace, phases=["mixed=absent"])
    assert codes(found) == ["process_without_kernels", "missing_launches", "invalid_times", "unmatched_phase"]
    assert "process 77" in found.warnings[0]["message"]
    assert (found.total["kernels"], found.total["kernel_ns"]) == (3, 20)

"""Several processes, GPUs and traces as one run."""

from unittest import mock

import pytest

import harness
from harness.analysis.base.errors import UsageError
from harness.analysis.trace.attribution import ranks
from tests.analysis.trace.synthetic import EPOCH_NS, Synthetic, analyze, by_phase, codes, edited

NAMES = ["prefill p=64 d=0", *["decode p=0 d=2"] * 9]


def rank(trace, pid=1, gpu=0, at=0, names=NAMES):
    for index, name in enumerate(names):
        start = at + 100 * index
        trace.range(name, start, start + 50, pid)
        trace.kernel(start + 1, start + 10, start + 40, pid, gpu=gpu)
        trace.kernel(start + 2, start + 40, start + 50, pid, gpu=gpu, name="ncclAllReduce")
    return trace


def test_ranks_count_steps_and_tokens_once_and_time_on_every_gpu(tmp_path):
    found = analyze(rank(rank(Synthetic()), pid=2, gpu=1, at=3).write(tmp_path / "t.sqlite"))
    keys = "steps", "decode_tokens", "kernel_ns", "busy_ns", "gpus"
    assert by_phase(found, *keys) == {"prefill": (1, 0, 80, 80, 2), "decode": (9, 18, 720, 720, 2)}
    assert (found.steps.start_ns[0], found.steps.end_ns[0], found.steps.kernels[0]) == (10, 53, 4)
    assert [(r["pid"], r["gpu"], r["communication_share"]) for r in found.ranks] == [(1, "0", 0.25), (2, "1", 0.25)]
    assert found.ranks[0]["phase_ns"] == {"prefill": 40, "decode": 360}


@pytest.mark.parametrize(
    ("second", "steps"),
    [
        ({"at": 5000}, 20),
        ({"at": 50, "gpu": 0}, 20),
        ({"at": 50}, 10),
        ({"names": [name.replace("d=2", "d=3") for name in NAMES]}, 20),
        ({"at": 100, "names": NAMES[1:]}, 10),
    ],
    ids=["later", "in turns on one GPU", "a pipeline", "other tokens", "a rank whose capture opened a step later"],
)
def test_which_processes_are_ranks(tmp_path, second, steps):
    found = analyze(rank(rank(Synthetic()), pid=2, **{"gpu": 1, **second}).write(tmp_path / "t.sqlite"))
    assert sum(by_phase(found, "steps").values()) == steps


@pytest.mark.parametrize("names", [NAMES, NAMES[1:]], ids=["unlike steps", "like steps"])
def test_a_full_pipeline_counts_each_step_once(tmp_path, names):
    trace = Synthetic()
    for stage in range(6):  # each starts a step as the one before starts its next
        rank(trace, pid=9 - stage, gpu=stage, at=100 * stage, names=names)
    found = analyze(trace.write(tmp_path / "t.sqlite"))
    assert by_phase(found, "steps", "decode_tokens", "kernel_ns")["decode"] == (9, 18, 6 * 360)
    assert codes(found) == ["pipeline_stages"]


def test_many_engines_are_each_tried_against_a_few(tmp_path):
    trace = Synthetic()
    for engine in range(60):
        for gpu in 0, 1:
            rank(trace, pid=1 + engine + 100 * gpu, gpu=gpu, at=5000 * engine + gpu)
    with mock.patch.object(ranks, "_align", wraps=ranks._align) as align:
        found = analyze(trace.write(tmp_path / "t.sqlite"))
    assert by_phase(found, "steps") == {"prefill": 60, "decode": 540}
    assert align.call_count < 4 * 120


@pytest.mark.parametrize(("skew_ns", "warnings"), [(0, []), (3600 * 10**9, ["clock_skew"])])
def test_a_trace_per_rank_each_on_its_own_clock(trace, tmp_path, skew_ns, warnings):
    shift = 7 * 10**9
    tables = ["NVTX_EVENTS", *(f"CUPTI_ACTIVITY_KIND_{kind}" for kind in ("RUNTIME", "KERNEL", "MEMCPY", "MEMSET"))]
    script = "".join(f"UPDATE {table} SET start = start + {shift}, end = end + {shift};" for table in tables)
    script += f"UPDATE TARGET_INFO_SESSION_START_TIME SET utcEpochNs = utcEpochNs - {shift} + {skew_ns};"
    script += "UPDATE TARGET_INFO_GPU SET uuid = 'another'"
    one = analyze(trace("vllm_0_26"))
    both = analyze(trace("vllm_0_26"), edited(trace("vllm_0_26"), tmp_path / "rank1.sqlite", script))
    for alone, joined in zip(one.phases, both.phases, strict=True):
        assert all(joined[key] == alone[key] for key in ("steps", "prefill_tokens", "decode_tokens", "first_ns"))
        assert all(joined[key] == 2 * alone[key] for key in ("kernels", "kernel_ns", "busy_ns", "window_ns"))
    assert [row["trace"] for row in both.ranks] == [0, 1]
    assert codes(both) == warnings


def test_a_workers_trace_takes_its_scenarios_from_the_drivers(tmp_path):
    driver = Synthetic().range("generate [a] bs=2", 5000, 6000).write(tmp_path / "driver.sqlite")
    worker = rank(Synthetic(EPOCH_NS + 5000).range("WARMUP [a] bs=2", 0, 60))
    found = analyze(driver, worker.write(tmp_path / "worker.sqlite"))
    rows = [(row["scenario"], row["warmup"], row["phase"], row["kernels"]) for row in found.phases]
    assert rows == [("a", False, "decode", 18), ("a", True, "prefill", 2)]
    assert codes(found) == ["borrowed_scenarios"]
    clockless = analyze(driver, rank(Synthetic(None)).write(tmp_path / "worker.sqlite"))
    assert {row["scenario"] for row in clockless.phases} == {None}


def test_cuda_ordinals_are_mapped_to_gpus_for_each_process(tmp_path):
    trace = rank(rank(Synthetic()), pid=2)
    trace.rows["TARGET_INFO_GPU"] += [(gpu, "H100", f"abc{gpu}") for gpu in range(3)]
    trace.rows["TARGET_INFO_CUDA_DEVICE"] += [(1, 0, 1), (2, 0, 2)]
    found = analyze(trace.write(tmp_path / "t.sqlite"))
    assert [row["gpu"] for row in found.ranks] == ["GPU-abc1", "GPU-abc2"]
    assert [gpu["used"] for gpu in found.traces[0]["gpus"]] == [False, True, True]
    assert found.total["busy_ns"] == 800


def test_an_empty_trace_among_others_is_a_warning(trace, tmp_path):
    assert codes(analyze(trace("late"), Synthetic().write(tmp_path / "idle.sqlite"))) == ["empty_trace"]


def test_a_trace_named_twice_is_refused(trace):
    with pytest.raises(UsageError, match="twice"):
        analyze(trace("late"), trace("late"))


def test_a_stages_wait_for_the_others_is_not_blamed_on_the_host(tmp_path):
    trace = Synthetic()
    for stage in range(6):
        for step in range(9):
            at = 600 * step + 100 * stage
            trace.range("decode p=0 d=2", at, at + 90, 1 + stage)
            trace.kernel(at + 1, at + 5, at + 95, 1 + stage, gpu=stage)
    (row,) = harness.analyze(trace.write(tmp_path / "t.sqlite")).summary["phases"]
    assert (row["steps"], row["bound"]) == (9, None)
    assert "waiting for the others" in row["diagnosis"]["evidence"][0]


def test_known_replicas_are_no_ranks_even_in_step_with_each_other(tmp_path):
    path = rank(rank(Synthetic()), pid=2, gpu=1, at=3).write(tmp_path / "t.sqlite")
    found = analyze(path, replica_of={1: 0, 2: 1})
    assert by_phase(found, "steps", "decode_tokens", "gpus") == {"prefill": (2, 0, 1), "decode": (18, 36, 1)}

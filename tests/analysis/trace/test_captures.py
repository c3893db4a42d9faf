"""Torch traces that need care to add up: one rank's several files, and kernels whose recorded time is too long."""

import pytest

from tests.analysis.trace.test_torch import answer, document, event, save, steps, summarize, warnings

H100 = [{"id": number, "name": "NVIDIA H100 80GB HBM3"} for number in range(2)]


def capture(path, later_us=0, kernel=None, **where):
    events = [{**one, "ts": one["ts"] + later_us} for one in steps(**where)]
    events = [{**one, "name": kernel} if kernel and one["cat"] == "kernel" else one for one in events]
    return save(path, document(events, deviceProperties=H100))


def gpus(summary):
    return len({gpu["device"] for trace in summary["traces"] for gpu in trace["gpus"] if gpu["used"]})


@pytest.mark.parametrize(
    ("ranks", "captures"),
    [([(7, 0)], 2), ([(7, 0), (8, 1)], 3), ([(7, 0), (8, 0)], 2)],  # in the last, each process sees only its own GPU
)
def test_captures_of_a_rank_add_steps_and_no_gpus(tmp_path, ranks, captures):
    for number in range(captures):
        for pid, device in ranks:
            capture(tmp_path / f"{pid}-{number}.json", 10_000 * number, pid=pid, device=device)
    summary = summarize(tmp_path)
    assert answer(summary)["decode"] == (3 * captures, 3 * captures * len(ranks), 30_003 * captures * len(ranks))
    assert {row["gpus"] for row in summary["phases"]} == {gpus(summary)} == {len(ranks)}
    assert "clock_skew" not in warnings(summary)


def test_a_restarted_process_that_exchanges_no_data_is_no_second_rank(tmp_path):
    capture(tmp_path / "a.json", pid=7)
    capture(tmp_path / "b.json", 5_000_000, pid=8)
    summary = summarize(tmp_path)
    assert answer(summary)["decode"][0] == 6
    assert {row["gpus"] for row in summary["phases"]} == {gpus(summary)} == {1}


def test_a_copy_of_a_trace_is_left_out(tmp_path):
    for name in "a.json", "b.json":
        capture(tmp_path / name)
    summary = summarize(tmp_path)
    assert answer(summary) == answer(summarize(tmp_path / "a.json"))
    assert warnings(summary)["copied_trace"].startswith("b.json is a copy of a.json")


def test_ranks_whose_clocks_differ_are_still_two_gpus(tmp_path):
    capture(tmp_path / "a.json", kernel="ncclDevKernel_AllReduce", pid=7)
    capture(tmp_path / "b.json", 5_000_000, kernel="ncclDevKernel_AllReduce", pid=8)
    summary = summarize(tmp_path)
    assert answer(summary)["decode"][0] == 3
    assert {row["gpus"] for row in summary["phases"]} == {gpus(summary)} == {2}


def waiting_decode(ts):
    return [
        event("user_annotation", "step[DECODE bs=4]", ts, 60_400),
        event("cuda_runtime", "cudaLaunchKernel", ts + 1, 1, correlation=11),
        event("kernel", "write_req_to_token_pool", ts + 3, 2, 0, device=0, correlation=11),
        event("cuda_runtime", "cudaStreamSynchronize", ts + 3, 60_000, correlation=12),
        event("cuda_runtime", "cudaLaunchKernel", ts + 60_005, 2, correlation=13),
        event("kernel", "gemm", ts + 60_010, 300, 0, device=0, correlation=13),
    ]


@pytest.mark.parametrize("files", [1, 2])
def test_a_wait_for_work_that_the_trace_lacks_is_not_the_hosts_whatever_else_was_traced(tmp_path, files):
    prefill = [
        event("user_annotation", "step[EXTEND bs=4 toks=8192]", 600_000, 50),
        event("cuda_runtime", "cudaLaunchKernel", 600_001, 2, correlation=1),
        event("kernel", "gemm", 600_010, 99_000, 0, device=0, correlation=1),
    ]
    parts = [prefill, waiting_decode(500_000)] if files == 2 else [prefill + waiting_decode(500_000)]
    for number, events in enumerate(parts):
        save(tmp_path / f"{number}.json", document(events, deviceProperties=H100))
    summary = summarize(tmp_path)
    [decode] = [row for row in summary["phases"] if row["phase"] == "decode"]
    assert decode["diagnosis"]["bound"] != "host"
    assert "work that the trace lacks" in " ".join(decode["diagnosis"]["evidence"])


def replays(path, durations_us, streams=None):
    """Four replays of a graph of ten kernels, 100 µs apart, of 90 µs but for those given by replay and place."""
    events = []
    for replay in range(4):
        ts = 2000 * replay
        events.append(event("user_annotation", "decode p=0 d=1", ts, 20))
        events.append(event("cuda_runtime", "hipGraphLaunch", ts + 1, 5, correlation=replay + 1))
        for place in range(10):
            where = {"device": 0, "stream": (streams or {}).get(place, 7), "correlation": replay + 1}
            duration_us = durations_us.get((replay, place), 90)
            events.append(event("kernel", f"k{place}", ts + 10 + 100 * place, duration_us, 0, **where))
    return summarize(save(path / "trace.json", document(events[::-1])))


@pytest.mark.parametrize(
    "durations_us",
    [
        {(1, 3): 40_000},
        {(3, 3): 40_000},
        {(1, 3): 400},
        {(1, 3): 40_100, (1, 4): 40_001},  # both were stamped at once
        {(replay, 3): 3000 for replay in range(4)},
    ],
)
def test_a_kernel_that_outlasts_later_ones_of_its_stream_is_cut(tmp_path, durations_us):
    summary = replays(tmp_path, durations_us)
    assert summary["total"]["kernel_ns"] == 1000 * (40 * 90 + 10 * len(durations_us))
    assert f"let {len(durations_us)} of the kernels" in warnings(summary)["overlong_kernels"]


@pytest.mark.parametrize(
    ("durations_us", "streams"),
    [
        ({(1, 3): 150}, None),  # the next one starts early, and ends after it
        ({(1, 3): 400}, {3: 8}),
        ({(replay, 3): 400 for replay in range(4)}, None),  # a branch of the graph
    ],
)
def test_real_overlaps_stay(tmp_path, durations_us, streams):
    summary = replays(tmp_path, durations_us, streams)
    assert summary["total"]["kernel_ns"] == 1000 * (40 * 90 + sum(us - 90 for us in durations_us.values()))
    assert "overlong_kernels" not in warnings(summary)

"""Transfer and waiting in collectives, on made-up ranks whose answer is known and on two public traces."""

import numpy as np
import pytest

import harness
from tests.analysis.trace.synthetic import EPOCH_NS, Synthetic, analyze

TRANSFER_NS, COUNT = 9_000, 200


def collective_ends(seed):
    """Nearly periodic layers, with a pause after each step."""
    random = np.random.default_rng(seed)
    pauses = np.where(np.arange(COUNT) % 20 == 0, random.integers(500_000, 900_000, COUNT), 0)
    return np.cumsum(random.integers(99_000, 101_000, COUNT) + pauses)


def rank(trace, gpu, ends, waits_ns, compute_ns=5_000):
    for end, wait_ns in zip(ends.tolist(), np.broadcast_to(waits_ns, len(ends)).tolist(), strict=True):
        start = end - TRANSFER_NS - wait_ns
        trace.kernel(start - compute_ns - 2, start - compute_ns, start, pid=gpu + 1, gpu=gpu)
        trace.kernel(start - 1, start, end, pid=gpu + 1, gpu=gpu, name="ncclAllReduce")
    return trace


def split(ranks):
    return [(row["collectives"], row["transfer_ns"], row["waiting_ns"], row["awaited_ns"]) for row in ranks]


def test_two_groups_in_one_trace_each_have_their_own_slowest_rank(tmp_path):
    trace = Synthetic()
    for gpu, (seed, wait_ns) in enumerate([(1, 80_000), (1, 0), (1, 30_000), (2, 0), (2, 75_000)]):
        rank(trace, gpu, collective_ends(seed), wait_ns)
    own = [(80_000, 0), (0, 110_000), (30_000, 0), (0, 75_000), (75_000, 0)]
    expected = [(COUNT, COUNT * TRANSFER_NS, COUNT * waited, COUNT * awaited) for waited, awaited in own]
    summary = harness.analyze(trace.write(tmp_path / "t.sqlite")).summary
    assert split(summary["ranks"]) == expected
    assert (
        "GPU 1 (process 2) causes 100% of the waiting in its group of 3 ranks" in summary["findings"]["headlines"][-1]
    )


def test_ranks_on_two_machines_may_have_the_same_process_and_gpu_numbers(tmp_path):
    waits_ns = {"a.sqlite": 40_000, "b.sqlite": 0}
    paths = [rank(Synthetic(), 0, collective_ends(6), ns).write(tmp_path / name) for name, ns in waits_ns.items()]
    said = harness.analyze(paths).summary["findings"]["headlines"][-1]
    assert "GPU 0 (process 1 in b.sqlite) causes 100% of the waiting." in said


def test_evenly_spaced_collectives_are_paired_in_their_order(tmp_path):
    ends = np.arange(1, COUNT + 1) * 100_000 + np.random.default_rng(7).integers(0, 1_000, (2, COUNT))
    paths = [rank(Synthetic(), gpu, ends[gpu], 0).write(tmp_path / f"{gpu}.sqlite") for gpu in (0, 1)]
    assert [row["collectives"] for row in analyze(*paths).ranks] == [COUNT, COUNT]


@pytest.mark.parametrize("epoch_ns", [EPOCH_NS + 7_000_000, None])
def test_a_trace_for_each_rank_with_a_wrong_and_drifting_clock_and_a_late_start(tmp_path, epoch_ns):
    ends = collective_ends(3)
    first = rank(Synthetic(), 0, ends, 40_000).write(tmp_path / "a.sqlite")
    second = rank(Synthetic(epoch_ns), 1, (ends[6:] * 1.0005).astype(int), 0).write(tmp_path / "b.sqlite")
    count = COUNT - 6
    transfer_ns, waited_ns = count * TRANSFER_NS, count * 40_000
    assert split(analyze(first, second).ranks) == [
        (count, transfer_ns, waited_ns, 0),
        (count, transfer_ns, 0, waited_ns),
    ]


def test_ranks_of_two_engines_are_no_peers(tmp_path):
    paths = [rank(Synthetic(), gpu, collective_ends(gpu), 0).write(tmp_path / f"{gpu}.sqlite") for gpu in (0, 1)]
    assert split(analyze(*paths).ranks) == [(0, None, None, None)] * 2


def test_a_wait_in_a_warm_up_blames_nobody(tmp_path):
    ends, trace = collective_ends(4), Synthetic()
    for gpu in 0, 1:
        trace.range("WARMUP [s] bs=1", 0, int(ends[9]), pid=gpu + 1)
        rank(trace, gpu, ends, (np.arange(COUNT) < 10) * 50_000 * gpu)
    assert split(analyze(trace.write(tmp_path / "t.sqlite")).ranks) == [(190, 190 * TRANSFER_NS, 0, 0)] * 2


@pytest.mark.parametrize(
    ("waits_ns", "compute_ns", "said"),
    [
        ((40_000, 0), 45_000, "GPU 1 (process 2) causes 100% of the waiting. Its other kernels take 8.00 ms longer"),
        ((40_000, 0), 5_000, "so look at what its CPU does"),
        ((np.arange(COUNT) % 2 * 9_000, (np.arange(COUNT) + 1) % 2 * 9_000), 5_000, "No one rank is slowest"),
    ],
)
def test_the_findings_say_who_is_slowest_and_why(tmp_path, waits_ns, compute_ns, said):
    ends = collective_ends(5)
    trace = rank(rank(Synthetic(), 0, ends, waits_ns[0]), 1, ends, waits_ns[1], compute_ns)
    assert said in harness.analyze(trace.write(tmp_path / "t.sqlite")).summary["findings"]["headlines"][-1]


def test_longer_kernels_count_only_before_the_collectives_that_do(tmp_path):
    ends, trace = collective_ends(5), Synthetic()
    for gpu in 0, 1:
        trace.range("WARMUP [s] bs=1", 0, int(ends[9]), pid=gpu + 1)
    rank(rank(trace, 0, ends[:-20], 40_000), 1, ends, 0, 45_000)
    said = harness.analyze(trace.write(tmp_path / "t.sqlite")).summary["findings"]["headlines"][-1]
    assert "Its other kernels take 6.80 ms longer" in said  # 170 times 40 µs


@pytest.mark.parametrize(("name", "count", "slowest"), [("vllm_dsa_2gpu_h100", 7, 0), ("two_gpus_2026_2", 33, 1)])
def test_public_traces_of_two_gpus(trace, name, count, slowest):
    summary = harness.analyze(trace(name)).summary
    for row in summary["ranks"]:
        assert (row["collectives"], row["transfer_ns"] + row["waiting_ns"]) == (count, row["communication_ns"])
    assert f"GPU {slowest} (process" in summary["findings"]["headlines"][-1]

"""Finds the processes that are ranks of one engine, so that their steps count once, and sums time by rank."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from harness.analysis.runfolder.records import PHASES
from harness.analysis.schema.trace import RankRow
from harness.analysis.trace.arrays import Bools, Ints, max_by, min_by, running_total, slices, stack, sum_by, take
from harness.analysis.trace.attribution.tally import StepSums, Tally
from harness.analysis.trace.read.metadata import pid_of

_AGREEMENT = 0.8  # the share of steps that must coincide
_EDGE_STEPS = 2  # a capture may open or close this many steps apart in two ranks


@dataclass(frozen=True)
class Merged:
    """The steps of all traces, each engine's counted once."""

    steps: StepSums
    trace: Ints  # whose clock each step is on
    number: list[Ints]  # for each trace, its steps' indexes in `steps`
    skew_ns: int  # the most that the Unix times of one engine's ranks differ by


@dataclass(frozen=True)
class _Sequence:
    """The steps of one process."""

    trace: int
    index: Ints
    steps: StepSums


def merge_ranks(tallies: Sequence[Tally]) -> Merged:
    steps = stack([tally.steps for tally in tallies])
    sizes = [len(tally.steps.row) for tally in tallies]
    trace = np.repeat(np.arange(len(tallies)), sizes)
    leader, skew_ns = _find_leaders(tallies, len(trace))
    counted = leader == np.arange(len(leader))
    number, size = (np.cumsum(counted) - 1)[leader], int(counted.sum())
    same_clock = trace == trace[leader]
    merged = replace(
        take(steps, counted),
        first=min_by(number[same_clock], steps.first[same_clock], size),
        last=max_by(number[same_clock], steps.last[same_clock], size),
        kernels=sum_by(number, steps.kernels, size),
        kernel_ns=sum_by(number, steps.kernel_ns, size),
        busy_ns=sum_by(number, steps.busy_ns, size),
    )
    return Merged(merged, trace[counted], np.split(number, np.cumsum(sizes)[:-1]), skew_ns)


def _find_leaders(tallies: Sequence[Tally], size: int) -> tuple[Ints, int]:
    """For each step, the step that stands for it: itself, or its like in an earlier rank."""
    leader, skew_ns = np.arange(size), 0
    engines: list[_Sequence] = []
    no_scenario = tallies[0].trace.rules.rows - len(PHASES)
    # The longest sequence leads, so that a step which one rank's capture missed still counts once.
    for rank in sorted(_sequences(tallies), key=lambda sequence: -len(sequence.index)):
        for engine in engines:
            if match := _align(engine, rank, no_scenario):
                theirs, ours, offset_ns = match
                leader[rank.index[ours]] = engine.index[theirs]
                epochs = [tallies[one.trace].trace.metadata.epoch_ns for one in (engine, rank)]
                if epochs[0] is not None and epochs[1] is not None:
                    skew_ns = max(skew_ns, abs(epochs[1] + offset_ns - epochs[0]))
                break
        else:
            engines.append(rank)
    return leader, skew_ns


def _sequences(tallies: Sequence[Tally]) -> list[_Sequence]:
    found = []
    firsts = running_total(np.array([len(tally.steps.row) for tally in tallies]))
    for trace, tally in enumerate(tallies):
        order = np.lexsort((tally.steps.host_start, tally.steps.process))
        for part in slices(tally.steps.process[order]).values():
            found.append(_Sequence(trace, order[part] + firsts[trace], take(tally.steps, order[part])))
    return found


def _align(engine: _Sequence, rank: _Sequence, no_scenario: int) -> tuple[slice, slice, int] | None:
    """The stretches of the two that are the same steps at the same times, and the offset between their clocks."""
    longer, shorter = len(engine.index), len(rank.index)
    for shift in sorted(range(-_EDGE_STEPS, 2 * _EDGE_STEPS + 1), key=abs):
        first, end = max(shift, 0), min(longer, shorter + shift)
        if end - first < max(longer - 2 * _EDGE_STEPS, longer * _AGREEMENT):
            continue
        theirs, ours = slice(first, end), slice(first - shift, end - shift)
        a, b = take(engine.steps, theirs), take(rank.steps, ours)
        work_a, work_b = ((one.row % len(PHASES), one.prefill_tokens, one.decode_tokens) for one in (a, b))
        if not np.array_equal(work_a, work_b):
            continue
        offset_ns = 0 if engine.trace == rank.trace else int(np.sort(b.host_start - a.host_start)[len(a.row) // 2])
        together = (b.host_start - offset_ns <= _ended(a)) & (a.host_start <= _ended(b) - offset_ns)
        together &= (a.row == b.row) | (np.maximum(a.row, b.row) >= no_scenario)
        if together.mean() >= _AGREEMENT:
            return theirs, ours, offset_ns
    return None


def _ended(steps: StepSums) -> Ints:
    """The last moment of each step, on the host or on the GPU."""
    ended: Ints = np.maximum(np.maximum(steps.host_end, steps.last) - 1, steps.host_start)
    return ended


def rank_rows(index: int, tally: Tally, communicates: Bools) -> list[RankRow]:
    """`communicates` has an entry for each kernel name."""
    names, size = tally.names, len(tally.ranks)
    kernels = sum_by(names.rank, names.kernels, size)
    communication_ns = sum_by(names.rank, names.kernel_ns * communicates[names.name], size)
    by_phase = sum_by(names.rank * len(PHASES) + names.row % len(PHASES), names.kernel_ns, size * len(PHASES))
    uuids = {gpu["id"]: gpu["uuid"] for gpu in tally.trace.metadata.gpus}
    rows = []
    for number, rank in sorted(enumerate(tally.ranks), key=lambda pair: (pair[1].gpu, pair[1].process)):
        phase_ns = by_phase.reshape(size, -1)[number].tolist()
        if kernels[number]:
            rows.append(
                RankRow(
                    trace=index,
                    pid=pid_of(rank.process),
                    gpu=uuids.get(rank.gpu) or str(rank.gpu),
                    kernels=int(kernels[number]),
                    kernel_ns=sum(phase_ns),
                    busy_ns=int(tally.rank_busy_ns[number]),
                    communication_ns=int(communication_ns[number]),
                    communication_share=int(communication_ns[number]) / sum(phase_ns) if any(phase_ns) else None,
                    phase_ns={phase: ns for phase, ns in zip(PHASES, phase_ns, strict=True) if ns},
                )
            )
    return rows

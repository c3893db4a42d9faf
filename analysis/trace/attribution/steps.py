"""Finds the phase ranges among a trace's ranges, and which of them are steps."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from harness.analysis.runfolder.records import PHASES, Step
from harness.analysis.trace.arrays import FOREVER, Bools, Ints, stack, take
from harness.analysis.trace.attribution.intervals import Lanes
from harness.analysis.trace.attribution.ranges import Ranges
from harness.analysis.trace.dialects import StepName

OTHER = PHASES.index("other")
UNKNOWN = -1
TIMED_PROCESS = -2  # holds the steps that are known from the requests' timing alone


@dataclass(frozen=True)
class PhaseRanges:
    thread: Ints
    start: Ints
    end: Ints  # for a range that ends early, the start of the next
    phase: Ints  # index into PHASES
    step: Ints  # index into HostSteps; -1 for a range around several steps


@dataclass(frozen=True)
class HostSteps:
    """Steps as the host saw them."""

    thread: Ints
    start: Ints
    end: Ints
    phase: Ints
    prefill_tokens: Ints
    decode_tokens: Ints
    count: Ints  # above 1 for a window that stands for several steps


@dataclass(frozen=True)
class _Meaning:
    phase: Ints
    prefill_tokens: Ints
    decode_tokens: Ints
    ours: Ints
    engines: Ints
    ends_early: Ints


def find_steps(ranges: Ranges, meanings: Sequence[StepName | None]) -> tuple[PhaseRanges, HostSteps]:
    """`meanings` has an entry for each of the ranges' names."""
    is_phase = np.array([meaning is not None for meaning in meanings], bool)
    ranges = take(ranges, is_phase[ranges.name])
    meaning = take(_tabulate([m for m in meanings if m]), (np.cumsum(is_phase) - 1)[ranges.name])
    lasts_until = _prolonged(ranges, meaning.ends_early.astype(bool))
    real = meaning.phase != OTHER
    ranges, meaning, lasts_until = take(ranges, real), take(meaning, real), lasts_until[real]

    innermost, outer, inner = _nesting(ranges)
    step = np.where(innermost, np.cumsum(innermost) - 1, -1)
    # Our range is named from the scheduler's own counts and covers the whole step, so it overrules an engine's.
    ours = (meaning.ours[outer] & meaning.engines[inner]).astype(bool)
    start, end = ranges.start.copy(), ranges.end.copy()
    for column in start, end, meaning.phase, meaning.prefill_tokens, meaning.decode_tokens:
        column[inner[ours]] = column[outer[ours]]
    same = meaning.phase[outer] == meaning.phase[inner]
    outer, inner = outer[same], inner[same]
    step[outer] = step[inner]
    for tokens in meaning.prefill_tokens, meaning.decode_tokens:
        told = (tokens[inner] == UNKNOWN) & (tokens[outer] != UNKNOWN)
        tokens[inner[told]] = tokens[outer[told]]
    counts = meaning.prefill_tokens, meaning.decode_tokens, np.ones_like(step)
    steps = HostSteps(ranges.thread, start, end, meaning.phase, *counts)
    return PhaseRanges(ranges.thread, ranges.start, lasts_until, meaning.phase, step), take(steps, innermost)


def _tabulate(meanings: Sequence[StepName]) -> _Meaning:
    rows = [
        (
            PHASES.index(meaning.phase),
            UNKNOWN if meaning.prefill_tokens is None else meaning.prefill_tokens,
            UNKNOWN if meaning.decode_tokens is None else meaning.decode_tokens,
            meaning.dialect.maker == "harness",
            meaning.dialect.maker == "engine",
            meaning.dialect.ends_early,
        )
        for meaning in meanings
    ]
    return _Meaning(*np.array(rows, np.int64).reshape(-1, 6).T)


def _prolonged(ranges: Ranges, ends_early: Bools) -> Ints:
    """vLLM launches the LM head and the sampler after its range has closed."""
    early = np.flatnonzero(ends_early)
    end = ranges.end.copy()
    end[early] = FOREVER
    followed = ranges.thread[early[:-1]] == ranges.thread[early[1:]]
    end[early[:-1][followed]] = ranges.start[early[1:][followed]]
    return np.maximum(end, ranges.end)


def _nesting(ranges: Ranges) -> tuple[Bools, Ints, Ints]:
    """Which ranges hold no other; then the ranges that hold exactly one of those, and the one that each holds."""
    axis = Lanes(ranges.thread, ranges.start, ranges.end)
    # An empty range is taken to last 1 ns, so that it does not lie in a range that ends as it opens.
    end = axis.place(ranges.thread, np.maximum(ranges.end, ranges.start + 1))
    later_end = np.minimum.accumulate(np.append(end, FOREVER)[::-1])[::-1][1:]
    innermost = later_end > end
    leaves, outer = np.flatnonzero(innermost), np.flatnonzero(~innermost)
    first = np.cumsum(innermost)[outer]
    alone = np.append(end[leaves], FOREVER)[first + 1] > end[outer]
    return innermost, outer[alone], leaves[first[alone]]


def with_timed_steps(
    ranges: PhaseRanges, steps: HostSteps, timed: Sequence[Step], epoch_ns: int
) -> tuple[PhaseRanges, HostSteps]:
    """Add windows in Unix time as ranges of a process that launches nothing. They may overlap, so each has a thread."""
    rows = [
        (
            (TIMED_PROCESS << 24) + index,
            step.start_ns - epoch_ns,
            max(step.start_ns, step.end_ns) - epoch_ns,
            PHASES.index(step.phase),
            step.prefill_tokens,
            step.decode_tokens,
            step.count,
        )
        for index, step in enumerate(sorted(timed, key=lambda step: step.start_ns))
        if step.phase != "other" and step.count > 0
    ]
    added = HostSteps(*np.array(rows, np.int64).reshape(-1, 7).T)
    numbers = len(steps.start) + np.arange(len(rows))
    windows = PhaseRanges(added.thread, added.start, added.end, added.phase, numbers)
    return stack([ranges, windows]), stack([steps, added])

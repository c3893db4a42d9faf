"""Settles a trace's steps once its launch calls are known, and places the calls by them."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from harness.analysis.trace.arrays import FOREVER, Bools, Ints, take
from harness.analysis.trace.attribution.inference.windows import infer_steps
from harness.analysis.trace.attribution.intervals import Lanes
from harness.analysis.trace.attribution.launches import Launches
from harness.analysis.trace.attribution.ranges import Ranges
from harness.analysis.trace.attribution.steps import TIMED_PROCESS, PhaseRanges, find_steps
from harness.analysis.trace.attribution.traces import OpenTrace

_LIKE_A_STEP = 0.5  # of the usual step's time on the host


def settle(trace: OpenTrace, infer_with: Callable[[str], str] | None) -> tuple[OpenTrace, Launches]:
    """`infer_with` names a kernel's class, if steps are to be inferred where no range names one."""
    launches = Launches(trace.export)
    timed = (trace.steps.thread >> 24 == TIMED_PROCESS).any()
    if not timed and (idle := _idle_decodes(trace, launches)).any():
        phases, steps = find_steps(take(trace.ranges, ~idle), trace.meanings)
        trace = replace(trace, steps=steps, rules=trace.rules.with_phases(phases))
    if infer_with and (trace.by_client or not len(trace.steps.start)):
        inferred = infer_steps(trace.export, launches, infer_with)
        steps = inferred.steps
        numbers, drafts = np.arange(len(steps.start)), np.zeros(len(steps.start), bool)
        phases = PhaseRanges(steps.thread, steps.start, steps.end, steps.phase, numbers, drafts)
        if len(steps.start) or not trace.by_client:
            rules = trace.rules.with_phases(phases)
            trace = replace(trace, steps=steps, rules=rules, refusals=inferred.refusals, by_client=False)
    launches.place(trace.rules)
    return trace, launches


def _idle_decodes(trace: OpenTrace, launches: Launches) -> Bools:
    """Marks the ranges with a plain name of decode in which no kernel is launched. Tokenizers decode too."""
    plain = np.array([bool(m and m.dialect.maker == "plain" and m.phase == "decode") for m in trace.meanings], bool)
    idle: Bools = plain[trace.ranges.name]
    if not idle.any() or not launches.launching.any():
        return idle & False
    ranges = take(trace.ranges, idle)
    thread, time = launches.thread[launches.launching], launches.start[launches.launching]
    works = _holds(ranges, thread, time)
    if not works.all():
        lent = ~np.isin(thread, trace.rules.phases.thread)  # such a call takes another thread's phase
        works |= _holds(replace(ranges, thread=ranges.thread * 0), thread[lent] * 0, time[lent])
    if works.any() and not works.all():
        # A process that is killed keeps its last ranges and loses their launches. Those are steps, and get a warning.
        open_ns = np.minimum(ranges.end, trace.export.last_ns) - ranges.start
        threads, which = np.unique(ranges.thread, return_inverse=True)
        last_work = np.full(len(threads), -FOREVER)
        np.maximum.at(last_work, which[works], ranges.start[works])
        late = (last_work[which] > -FOREVER) & (ranges.start > last_work[which])
        works |= late & (open_ns >= _LIKE_A_STEP * np.median(open_ns[works]))
    idle[idle] = ~works
    return idle


def _holds(ranges: Ranges, thread: Ints, time: Ints) -> Bools:
    axis = Lanes(ranges.thread, ranges.start, ranges.end)
    calls = np.sort(axis.place(thread, time), kind="stable")
    low, high = (np.searchsorted(calls, axis.place(ranges.thread, edge)) for edge in (ranges.start, ranges.end))
    return np.asarray(low < high)

"""Time by range name: how long each was open, and the kernels launched inside it on its thread."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from harness.analysis.runfolder.records import PHASES
from harness.analysis.schema.trace import RangeRow
from harness.analysis.trace.arrays import FOREVER, Ints, factorize, is_sorted, pick, running_total, stack, sum_by
from harness.analysis.trace.attribution.intervals import Lanes, trim
from harness.analysis.trace.attribution.launches import Launches
from harness.analysis.trace.attribution.steps import OTHER
from harness.analysis.trace.attribution.traces import OpenTrace
from harness.analysis.trace.attribution.work import GpuWork

MAX_RANGE_ROWS = 2_000
_SERIAL = re.compile(r", (?:seq|op_id) = \d+.*")  # torch's emit_nvtx gives every call a name of its own
_BLOCK = 2**20


@dataclass(frozen=True)
class RangeTimes:
    key: Ints  # the name's number times len(PHASES), plus the phase
    count: Ints
    host_ns: Ints
    kernels: Ints
    kernel_ns: Ints
    unphased_ns: Ints


def time_ranges(trace: OpenTrace, numbers: dict[str, int], launches: Launches, work: GpuWork) -> RangeTimes:
    """`numbers` has each name's number, and all traces share it."""
    ranges, rules = trace.ranges, trace.rules
    folded = (_SERIAL.sub("", name) if " = " in name else name for name in trace.names)
    number = np.array([numbers.setdefault(name, len(numbers)) for name in folded], np.int64)
    around = rules.phase_range(ranges.thread, ranges.start)[0]
    around[ranges.end > pick(rules.phases.end, around, FOREVER)] = -1
    keys, group = factorize(number[ranges.name] * len(PHASES) + rules.phase(around))
    host_ns = sum_by(group, np.minimum(ranges.end, trace.export.last_ns) - ranges.start, len(keys))

    axis = Lanes(ranges.thread, ranges.start, ranges.end)
    calls = np.empty(len(launches.start), np.int64)
    for first in range(0, len(calls), _BLOCK):
        block = slice(first, first + _BLOCK)
        calls[block] = axis.place(launches.thread[block], launches.start[block])
    order = slice(None) if is_sorted(calls[:-1]) else np.argsort(calls[:-1], kind="stable")
    calls = calls[:-1][order]
    low, high = (np.searchsorted(calls, axis.place(ranges.thread, time)) for time in (ranges.start, ranges.end))
    del calls
    launching = low < high
    group_with_calls, high = group[launching], high[launching]
    low = trim(group_with_calls, low[launching], high)  # a range within one of its own name adds no kernels

    def inside(per_launch: Ints) -> Ints:
        before = running_total(per_launch[:-1][order])
        return sum_by(group_with_calls, before[high] - before[low], len(keys))

    unphased = (launches.contexts.phase_range < 0)[launches.context]
    sums = inside(work.launch_kernels), inside(work.launch_ns), inside(work.launch_ns * unphased)
    return RangeTimes(keys, np.bincount(group), host_ns, *sums)


def range_rows(traces: Sequence[RangeTimes], names: Sequence[str]) -> tuple[list[RangeRow], int]:
    """The rows with the most kernel time, then host time, and how many more there are."""
    times = stack(traces)
    keys, group = factorize(times.key)
    columns = times.count, times.host_ns, times.kernels, times.kernel_ns, times.unphased_ns
    count, host_ns, kernels, kernel_ns, unphased_ns = (sum_by(group, values, len(keys)) for values in columns)
    rows = []
    for index in np.lexsort((-host_ns, -kernel_ns))[:MAX_RANGE_ROWS]:
        name, phase = divmod(int(keys[index]), len(PHASES))
        rows.append(
            RangeRow(
                name=names[name],
                phase=None if phase == OTHER else PHASES[phase],
                count=int(count[index]),
                host_ns=int(host_ns[index]),
                kernels=int(kernels[index]),
                kernel_ns=int(kernel_ns[index]),
                unphased_ns=int(unphased_ns[index]),
            )
        )
    return rows, len(keys) - len(rows)

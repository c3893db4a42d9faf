"""Cuts short the kernels whose recorded time runs past later kernels of their stream.

ROCm can stamp a kernel's end long after it ended. A stream runs its launches in order, so the kernel was over when the
next one began. Two overlaps are real, and stay: a kernel may start before the one it depends on has ended, though it
cannot end sooner; and a graph's parallel branches may be recorded on one stream.
"""

from typing import NamedTuple

import numpy as np

from harness.analysis.trace.arrays import Bools, Ints, factorize, max_by
from harness.analysis.trace.read.torch_events import Columns

_SLACK_NS = 10_000  # for the stamps' own error
_FEWEST_REPEATS = 3  # a branch comes again in each layer and replay, and a fault does not


class Overruns(NamedTuple):
    kernels: int = 0
    removed_ns: int = 0


def cut_overruns(kernels: Columns) -> Overruns:
    """Changes their ends in place."""
    start, end = kernels["start"], kernels["end"]
    lanes = [kernels[column] for column in ("streamId", "deviceId", "globalPid")]
    order = np.lexsort((start, *lanes))
    begins_lane = np.any([np.diff(lane[order]) != 0 for lane in lanes], axis=0)
    count = removed_ns = 0
    for lane in np.split(order, np.flatnonzero(begins_lane) + 1):
        at = np.flatnonzero(
            _overruns(start[lane], end[lane], kernels["correlationId"][lane], kernels["demangledName"][lane])
        )
        next_start = start[lane[at + 1]]
        count += len(at)
        removed_ns += int((end[lane[at]] - next_start).sum())
        end[lane[at]] = next_start
    return Overruns(count, removed_ns)


def _overruns(start: Ints, end: Ints, launch: Ints, name: Ints) -> Bools:
    """Of one stream's kernels, in order of start."""
    valid_end = np.maximum(start, end)
    first_later_end = np.minimum.accumulate(valid_end[::-1])[::-1][1:]
    encloses = np.append(end[:-1] > first_later_end + _SLACK_NS, False)
    if not encloses.any():
        return encloses
    launches, which = factorize(launch)
    last_start = max_by(which, start, len(launches))[which]
    is_joined = encloses & (end <= last_start + _SLACK_NS)  # its own launch goes on after it, as after a branch
    repeats = np.bincount(name[is_joined], minlength=name.max() + 1)[name]
    is_branch = is_joined & (repeats >= _FEWEST_REPEATS)
    return np.asarray(encloses & ~is_branch)

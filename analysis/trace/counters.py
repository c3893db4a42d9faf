"""Shares the sampled GPU metrics among the kernels and copies that ran, as tallies that can be added up."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from harness.analysis.schema.counters import Counters
from harness.analysis.trace.arrays import Ints, running_total
from harness.analysis.trace.read.metrics import GpuMetrics, Samples

CounterSums = NDArray[np.floating]  # its last axis is _FIELDS. NaN stands for a metric that was not sampled

# A metric's field is the time for which that unit would have worked at its peak.
_METRICS = ("dram_read", "dram_write", "tensor", "sm")
_FIELDS = ("busy_ns", "sampled_ns", "long_ns", "stray_ns", "read_bytes", "write_bytes", *_METRICS)
_AT = {name: index for index, name in enumerate(_FIELDS)}
_SAMPLED = 0.98  # of the busy time
_LONG = 10  # samples. A shorter kernel shares too much of its first and last with its neighbours
_MOSTLY_LONG = 0.9
_LOST = 2.5  # usual periods since the sample before; some samples are then missing
_SHIFTS = sorted((n / 10 for n in range(-20, 21)), key=abs)  # in periods; of equally good ones, the smallest wins
_ALIGNING = 20_000  # samples are enough to choose a shift by
_BESIDE = 3  # periods from some work. SMs that are active further away do not bear on it
_STRAY = 0.05  # of the work's own SM activity


@dataclass(frozen=True)
class _Busy:
    """One GPU's work in order, without overlaps."""

    since: Ints
    until: Ints
    total_ns: Ints  # before each, and after the last

    def latest(self, time_ns: Ints) -> Ints:
        """The work that began last by each time, or else the first."""
        return np.maximum(np.searchsorted(self.since, time_ns, "right") - 1, 0)

    def by(self, time_ns: Ints) -> Ints:
        place = self.latest(time_ns)
        since = self.since[place]
        busy_ns: Ints = self.total_ns[place] + np.clip(time_ns, since, self.until[place]) - since
        return busy_ns


def nothing_counted(size: int) -> CounterSums:
    return np.zeros((size, len(_FIELDS)))


def count_work(metrics: Mapping[int, GpuMetrics], gpu: Ints, start: Ints, end: Ints) -> CounterSums:
    """For each kernel or copy. A sample goes to the work that ran in it, by its time there."""
    counted = np.zeros((len(start), len(_FIELDS)), np.float32)
    counted[:, _AT["busy_ns"]] = end - start
    for gpu_id, own in metrics.items():
        if not len(here := np.flatnonzero(gpu == gpu_id)):
            continue
        here = here[np.argsort(start[here], kind="stable")]
        # Where work overlaps, the earlier takes the time.
        reach = np.maximum.accumulate(end[here])
        since = np.maximum(start[here], np.append(start[here[0]], reach[:-1]))
        busy = _Busy(since, reach, running_total(reach - since))
        counted[here, _AT["busy_ns"]] = reach - since
        counted[here, _AT["read_bytes"] :] = np.nan
        shift_ns = _shift_ns(own.samples["sm"], busy) if "sm" in own.samples else 0
        for key, stamped in own.samples.items():
            samples = Samples(stamped.time_ns + shift_ns, stamped.percent)
            if key == "sm":
                counted[here, _AT["stray_ns"]] = _stray_ns(samples, busy)
            sampled_ns, counted[here, _AT[key]], period_ns = _share(samples, busy.by(samples.time_ns), busy.total_ns)
            counted[here, _AT["sampled_ns"]] = sampled_ns
            counted[here, _AT["long_ns"]] = np.where(sampled_ns >= _LONG * period_ns, sampled_ns, 0)
        for way in "read", "write":
            per_ns = (own.bytes_per_s or math.nan) / 1e9
            counted[here, _AT[f"{way}_bytes"]] = counted[here, _AT[f"dram_{way}"]] * per_ns
    return counted


def _shift_ns(sm: Samples, busy: _Busy) -> int:
    """What to add to the stamps so that the SMs are least often active for longer than any work ran.

    A kernel shorter than a sample loses its counts to the idle time beside it if the stamps are off by that much.
    """
    period_ns = _period_ns(sm)
    active = np.flatnonzero(sm.percent[:-1])
    active = active[:: len(active) // _ALIGNING + 1]
    since, until = sm.time_ns[active], sm.time_ns[active + 1]
    active_ns = np.minimum(until - since, period_ns) * (sm.percent[active] / 100)

    def excess_ns(shift_ns: int) -> float:
        return float(np.maximum(active_ns - (busy.by(until + shift_ns) - busy.by(since + shift_ns)), 0).sum())

    return min((round(shift * period_ns) for shift in _SHIFTS), key=excess_ns)


def _stray_ns(sm: Samples, busy: _Busy) -> CounterSums:
    """For each work, the SMs' activity in the samples beside it in which nothing ran."""
    period_ns = _period_ns(sm)
    stray = np.flatnonzero((np.diff(busy.by(sm.time_ns)) == 0) & (sm.percent[:-1] > 0))
    time_ns = sm.time_ns[stray]
    before = busy.latest(time_ns)
    after = np.minimum(before + 1, len(busy.since) - 1)
    behind_ns, ahead_ns = np.abs(time_ns - busy.until[before]), np.abs(busy.since[after] - time_ns)
    active_ns = period_ns * (sm.percent[stray] / 100) * (np.minimum(behind_ns, ahead_ns) <= _BESIDE * period_ns)
    return np.bincount(np.where(behind_ns <= ahead_ns, before, after), active_ns, len(busy.since)).astype(float)


def _period_ns(samples: Samples) -> float:
    return float(np.median(np.diff(samples.time_ns)))


def _share(samples: Samples, busy_by_then: Ints, busy: Ints) -> tuple[CounterSums, CounterSums, float]:
    """Each work's sampled time and its part of the metric, and the usual period. The axis is the GPU's busy time."""
    periods, worked_ns = np.diff(samples.time_ns), np.diff(busy_by_then)
    period_ns = _period_ns(samples)
    used = (worked_ns > 0) & (periods <= _LOST * period_ns)
    sampled_ns, active_ns = (
        np.diff(np.interp(busy, busy_by_then, np.append(0, np.cumsum(np.where(used, amount, 0)))))
        for amount in (worked_ns, periods * (samples.percent[:-1] / 100))
    )
    return sampled_ns, active_ns, period_ns


def sum_counted(group: Ints, counted: CounterSums, size: int) -> CounterSums:
    return np.column_stack([np.bincount(group, column, size) for column in counted.T])


def flaw(counted: CounterSums) -> str | None:
    """Why the samples cannot speak for this work."""
    busy_ns, sampled_ns, stray_ns, sm_ns = (counted[_AT[name]] for name in ("busy_ns", "sampled_ns", "stray_ns", "sm"))
    if sampled_ns < _SAMPLED * busy_ns:
        return "the samples miss part of the work. Record again with a lower --gpu-metrics-frequency"
    if stray_ns > _STRAY * sm_ns:
        return "the GPU was active between the traced kernels. Record again with no other process on the GPU"
    return None


def as_counters(counted: CounterSums, kernel_ns: float | None = None) -> Counters | None:
    """None unless the samples cover the work and line up with it. Most of `kernel_ns` must be in long kernels."""
    value = dict(zip(_FIELDS, counted.tolist(), strict=True))
    sampled_ns = value["sampled_ns"]
    if not sampled_ns or flaw(counted) or value["long_ns"] < _MOSTLY_LONG * (kernel_ns or 0):
        return None

    def known(amount: float) -> float | None:
        return None if math.isnan(amount) else amount

    def share(active_ns: float) -> float | None:
        return None if math.isnan(active_ns) else min(active_ns / sampled_ns, 1.0)

    return Counters(
        dram_read_bytes=known(value["read_bytes"]),
        dram_write_bytes=known(value["write_bytes"]),
        dram_active=share(value["dram_read"] + value["dram_write"]),
        tensor_active=share(value["tensor"]),
        sm_active=share(value["sm"]),
    )


def scaled(counters: Counters | None, factor: float) -> Counters | None:
    """For `factor` times the work."""
    if counters is None:
        return None
    read, written = (size and size * factor for size in (counters["dram_read_bytes"], counters["dram_write_bytes"]))
    return {**counters, "dram_read_bytes": read, "dram_write_bytes": written}

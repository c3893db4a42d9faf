"""Shares the sampled GPU metrics among the kernels and copies that ran, as tallies that can be added up."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from harness.analysis.schema.counters import Counters
from harness.analysis.trace.arrays import Ints, running_total
from harness.analysis.trace.read.metrics import GpuMetrics, Samples

Counted = NDArray[np.floating]  # its last axis is _FIELDS. NaN stands for a metric that was not sampled

# A metric's field is the time for which that unit would have worked at its peak.
_FIELDS = ("busy_ns", "sampled_ns", "long_ns", "read_bytes", "write_bytes", "dram_read", "dram_write", "tensor", "sm")
_AT = {name: index for index, name in enumerate(_FIELDS)}
_SAMPLED = 0.98  # of the busy time
_LONG = 10  # samples. A shorter kernel shares too much of its first and last with its neighbours
_MOSTLY_LONG = 0.9
_LOST = 2.5  # usual periods since the sample before; some samples are then missing


def nothing_counted(size: int) -> Counted:
    return np.zeros((size, len(_FIELDS)))


def count_work(metrics: Mapping[int, GpuMetrics], gpu: Ints, start: Ints, end: Ints) -> Counted:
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
        busy = running_total(reach - since)
        counted[here, _AT["busy_ns"]] = np.diff(busy)
        counted[here, _AT["read_bytes"] :] = np.nan
        for key, samples in own.samples.items():
            place = np.maximum(np.searchsorted(since, samples.time_ns, "right") - 1, 0)
            busy_by_then = busy[place] + np.clip(samples.time_ns, since[place], reach[place]) - since[place]
            sampled_ns, counted[here, _AT[key]], period_ns = _share(samples, busy_by_then, busy)
            counted[here, _AT["sampled_ns"]] = sampled_ns
            counted[here, _AT["long_ns"]] = np.where(sampled_ns >= _LONG * period_ns, sampled_ns, 0)
        for way in "read", "write":
            per_ns = (own.bytes_per_s or math.nan) / 1e9
            counted[here, _AT[f"{way}_bytes"]] = counted[here, _AT[f"dram_{way}"]] * per_ns
    return counted


def _share(samples: Samples, busy_by_then: Ints, busy: Ints) -> tuple[Counted, Counted, float]:
    """Each work's sampled time and its part of the metric, and the usual period. The axis is the GPU's busy time."""
    periods, worked_ns = np.diff(samples.time_ns), np.diff(busy_by_then)
    period_ns = float(np.median(periods))
    used = (worked_ns > 0) & (periods <= _LOST * period_ns)
    sampled_ns, active_ns = (
        np.diff(np.interp(busy, busy_by_then, np.append(0, np.cumsum(np.where(used, amount, 0)))))
        for amount in (worked_ns, periods * (samples.percent[1:] / 100))
    )
    return sampled_ns, active_ns, period_ns


def sum_counted(group: Ints, counted: Counted, size: int) -> Counted:
    return np.column_stack([np.bincount(group, column, size) for column in counted.T])


def as_counters(counted: Counted, kernel_ns: float | None = None) -> Counters | None:
    """None unless the samples cover the work. With `kernel_ns`, most of that time must be in long kernels."""
    value = dict(zip(_FIELDS, counted.tolist(), strict=True))
    sampled_ns = value["sampled_ns"]
    if not sampled_ns or sampled_ns < _SAMPLED * value["busy_ns"] or value["long_ns"] < _MOSTLY_LONG * (kernel_ns or 0):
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

"""One cell's joules over all GPUs in use, with their intervals."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from harness.analysis.base.stats import student_95
from harness.analysis.energy.estimator.estimate import Estimate, estimate
from harness.analysis.energy.estimator.fit import BURST_W
from harness.analysis.energy.estimator.readings import GpuReadings
from harness.analysis.energy.estimator.schedule import RESULTS, TOTAL, Schedule, StepTimes
from harness.analysis.powerlog.model import Floats

RESOLVED_WITHIN = 0.15  # a phase is resolved if its interval is within this share of its joules
_LONE_REPEAT_DOUBT = 0.05  # stands in for the spread between repeats where there is only one
_MOST_MISMATCH = 0.01  # a smaller one is within the error of the sum itself


@dataclass(frozen=True)
class Measured:
    """Arrays over PHASES and TOTAL, summed over the repeats. Joules are NaN where the log does not cover the time."""

    time_s: Floats
    joules: Floats
    low_j: Floats
    high_j: Floats
    bias_j: Floats  # the part of the half-width that more repeats hardly shrink
    pause_j: Floats  # the most by which the power in brief pauses can move the joules
    peak_w: Floats
    throttled_share: Floats
    throttle_reasons: NDArray[np.uint8]
    averaged: NDArray[np.bool_]  # lost in the source's averaging
    repeat_j: Floats  # the total of each repeat

    def error_j(self, result: int) -> float:
        """The longer side of the interval."""
        return float(max(self.high_j[result] - self.joules[result], self.joules[result] - self.low_j[result]))

    def resolved(self, result: int) -> bool:
        return bool(self.error_j(result) <= RESOLVED_WITHIN * self.joules[result] and not self.averaged[result])


def measure(
    timeline: StepTimes,
    cells: Sequence[int],
    gpus: Sequence[GpuReadings],
    idle_w: float | None,
    repeats_s: Floats | None = None,
) -> Measured | None:
    """None if the cell has no time or a GPU has no sample near it. With `repeats_s`, their scatter counts as error."""
    if not gpus or not all(gpu.period_s for gpu in gpus):
        return None
    sensors = [gpu.sensors for gpu in gpus]
    schedule = timeline.schedule(cells, 3 * max(s.reach_s for s in sensors), max(s.update_s for s in sensors))
    if schedule is None:
        return None
    parts_s = np.array([[schedule.own_s[0, 0], schedule.own_s[-1, 1]]]) if repeats_s is None else repeats_s
    each_idle_w = None if idle_w is None else idle_w / len(gpus)
    parts = [part for gpu in gpus if (part := estimate(gpu, schedule, parts_s, each_idle_w))]
    if len(parts) < len(gpus):
        return None
    return _combine(parts, schedule, gpus, idle_w, with_scatter=repeats_s is not None)


def measure_each(
    timeline: StepTimes, cells: int, gpus: Sequence[GpuReadings], idle_w: float | None
) -> list[Measured | None]:
    """Every cell of the timeline, such that together they have the joules of all their time.

    Under a slow sensor, neighbours that are fitted one by one can claim the same joules. Each part then gives way by
    the same share of its interval.
    """
    each = [measure(timeline, [cell], gpus, idle_w) for cell in range(cells)]
    known = {cell: one for cell, one in enumerate(each) if one and not np.isnan(one.joules[TOTAL])}
    if len(known) < 2 or not (whole := measure(timeline, list(known), gpus, idle_w)):
        return each
    short_j = whole.joules[TOTAL] - sum(one.joules[TOTAL] for one in known.values())
    rooms_j = np.array([((one.high_j if short_j > 0 else one.low_j) - one.joules)[:TOTAL] for one in known.values()])
    if abs(short_j) > _MOST_MISMATCH * whole.joules[TOTAL]:
        for (cell, one), shift_j in zip(known.items(), rooms_j * min(short_j / rooms_j.sum(), 0.9), strict=True):
            each[cell] = replace(one, joules=one.joules + np.append(shift_j, shift_j.sum()))
    return each


def _combine(
    parts: Sequence[Estimate],
    schedule: Schedule,
    gpus: Sequence[GpuReadings],
    idle_w: float | None,
    *,
    with_scatter: bool,
) -> Measured:
    """The GPUs' errors add up in full, since they share the workload and the kind of sensor."""
    time_s = schedule.elapsed_s[-1] @ RESULTS
    fitted_j, centre_j, noise_j, bias_j = np.sum([(p.joules, p.centre_j, p.noise_j, p.bias_j) for p in parts], axis=0)
    repeat_j = np.sum([part.repeat_j for part in parts], axis=0)
    error_j = np.hypot(bias_j, np.maximum(noise_j, _scatter_j(repeat_j)) if with_scatter else noise_j)
    lowest_w = sum(gpu.lowest_w for gpu in gpus)  # far above idle, if the log shows only work
    most_w = sum(max(BURST_W, 1.25 * gpu.highest_w) for gpu in gpus)
    least_w = 0.8 * min(idle_w or lowest_w / 4, sum(part.lowest_w for part in parts))
    joules = _plausible(fitted_j, time_s, least_w, most_w)
    low_j = np.minimum(centre_j - error_j, joules - error_j / 2)
    high_j = np.maximum(centre_j + error_j, joules + error_j / 2)
    low_j = np.maximum(low_j, least_w * time_s / 2)
    # A part has at most what the total leaves after the least that the others draw.
    left_j = high_j[TOTAL] - least_w * (time_s[TOTAL] - time_s)
    high_j = np.maximum(np.minimum(high_j, left_j), joules)
    uncovered = np.sum([schedule.between(*gpu.gaps_s.T).sum(axis=0) for gpu in gpus], axis=0) @ RESULTS > 1e-6
    joules[uncovered] = np.nan
    totals_j = np.maximum(repeat_j[:, TOTAL], 1e-12)
    return Measured(
        time_s=time_s,
        joules=joules,
        low_j=low_j,
        high_j=high_j,
        bias_j=bias_j + np.abs(centre_j - joules),
        pause_j=np.sum([part.pause_j for part in parts], axis=0),
        peak_w=np.sum([part.peak_w for part in parts], axis=0),
        throttled_share=np.fmax.reduce([part.throttled_share for part in parts]),
        throttle_reasons=np.bitwise_or.reduce([part.throttle_reasons for part in parts]),
        averaged=np.any([part.averaged for part in parts], axis=0),
        repeat_j=totals_j * joules[TOTAL] / totals_j.sum(),
    )


def _scatter_j(repeat_j: Floats) -> Floats:
    """The 95% half-width of the repeats' sum, from their spread."""
    freedom = len(repeat_j) - 1
    if not freedom:
        return np.abs(_LONE_REPEAT_DOUBT * repeat_j).ravel()
    scatter_j: Floats = student_95(freedom) * repeat_j.std(axis=0, ddof=1) * np.sqrt(len(repeat_j))
    return scatter_j


def _plausible(fitted_j: Floats, time_s: Floats, least_w: float, most_w: float) -> Floats:
    """Keep each part within what a GPU can draw. The others make up the difference, so that the sum stands."""
    floor_j, ceiling_j = least_w * time_s, most_w * time_s
    joules = np.clip(fitted_j, floor_j, ceiling_j)
    short_j = joules[TOTAL] - joules[:TOTAL].sum()
    room_j = (ceiling_j - joules if short_j > 0 else joules - floor_j)[:TOTAL]
    joules[:TOTAL] += short_j * room_j / (room_j.sum() or 1)
    return joules

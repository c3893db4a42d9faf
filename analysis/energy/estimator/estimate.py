"""One cell's joules on one GPU: the fit, and the errors that no fit can see."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from harness.analysis.base.stats import Z95
from harness.analysis.energy.estimator.fit import BURST_W, Fit, PowerModel
from harness.analysis.energy.estimator.readings import GpuReadings
from harness.analysis.energy.estimator.schedule import RESULTS, Indexes, Schedule
from harness.analysis.energy.estimator.sensors import Sensors
from harness.analysis.powerlog.model import Floats

# The allowances below are shares, chosen with scripts/bench/energy_coverage.py.
_EDGE_DOUBT = 0.16  # of the joules that cross a phase's edges in the sensor: its true response is no candidate's
_SHAPE_DOUBT = 0.08  # of the joules near the edges: power that rises or falls there looks like lag
_UNSEEN_DOUBT = {"buffered": 0.0, "instant": 0.3, "average": 0.8}  # of the most that blurred time could hold
_MOST_BLUR = 0.25  # an averaged source resolves no phase of which it shows less than three quarters


@dataclass(frozen=True)
class Estimate:
    """Arrays over PHASES and TOTAL. Errors are half-widths at 95%."""

    joules: Floats
    centre_j: Floats  # of the interval
    noise_j: Floats  # the error that more repeats shrink
    bias_j: Floats  # the error that they hardly do
    pause_j: Floats  # the most by which the power in brief pauses can move the joules
    lowest_w: float  # of the samples near the cell
    peak_w: Floats
    throttled_share: Floats  # of the time; NaN for unknown
    throttle_reasons: NDArray[np.uint8]  # NVML's bits
    averaged: NDArray[np.bool_]  # lost in the source's averaging
    repeat_j: Floats  # a row per repeat


def estimate(readings: GpuReadings, schedule: Schedule, repeats_s: Floats, idle_w: float | None) -> Estimate | None:
    """`repeats_s` holds the start and end of each repeat. None if no sample is near the cell."""
    sensors = readings.sensors
    near = _samples_near(readings.time_s, schedule, sensors)
    if not len(near):
        return None
    model = PowerModel(readings, near, schedule, sensors, idle_w)
    fit = model.fit(repeats_s)
    power_w, time_s = readings.power_w[near], schedule.elapsed_s[-1] @ RESULTS

    # Blur is the share of what the source shows during a phase that may stem from other time.
    held_s, shares = model.held(0.0) @ RESULTS, model.shares(sensors.blur_s + sensors.update_s)
    mingled = shares.T @ held_s / np.maximum(held_s.sum(axis=0), 1e-12)
    blur = np.clip(1 - np.sum(mingled * RESULTS, axis=0), 0, 1)
    highest_w = np.minimum(power_w.max() / np.maximum(1 - blur, 1e-3), max(power_w.max(), BURST_W))
    unseen_j = blur * time_s * highest_w

    # Snapshots fall into a short phase, or miss it, by chance. Any source may be one of snapshots.
    hits = time_s / sensors.update_s
    chance_j = np.exp(-hits) * time_s * max(power_w.max(), BURST_W)
    if readings.source == "instant":
        chance_j = np.maximum(chance_j, unseen_j / 2 / np.sqrt(np.maximum(hits, 0.5)))
    noise_j = np.hypot(Z95 * np.sqrt(fit.variance), chance_j)
    # Whether the board gets down to idle in a pause cannot be seen, so the interval spans all that it might draw.
    least_w, most_w = model.pause_doubt_w
    pause_j = np.abs(fit.pause_s) * (most_w - least_w) / 2
    bias_j = np.hypot(_edge_error_j(fit, time_s, mingled, blur), pause_j)
    bias_j = np.maximum(bias_j, _UNSEEN_DOUBT[readings.source] * unseen_j)
    scale, scale_sd = readings.counter_scale(schedule.own_s[0, 0], schedule.own_s[-1, 1])
    own = shares @ RESULTS
    purest = (own > 0) & (own >= 0.9 * own.max(axis=0))
    throttled_share, reasons = np.full(len(time_s), np.nan), np.zeros(len(time_s), np.uint8)
    if readings.throttled is not None:
        throttled_share = held_s[readings.throttled[near]].sum(axis=0) / np.maximum(held_s.sum(axis=0), 1e-12)
    if readings.throttle_reasons is not None:
        reasons = np.bitwise_or.reduce(readings.throttle_reasons[near, None] * (held_s > 0))
    return Estimate(
        joules=scale * fit.joules,
        centre_j=scale * (fit.centre_j + fit.pause_s * (least_w + most_w) / 2),
        noise_j=scale * noise_j,
        bias_j=scale * np.sqrt(bias_j**2 + Z95**2 * (fit.disagreement + (scale_sd * fit.joules) ** 2)),
        pause_j=scale * np.abs(fit.pause_s) * max(most_w, -least_w),
        lowest_w=float(power_w.min()),
        peak_w=np.max(purest * power_w[:, None], axis=0),
        throttled_share=throttled_share,
        throttle_reasons=reasons,
        averaged=(blur > _MOST_BLUR) & (readings.source == "average"),
        repeat_j=scale * fit.repeat_j,
    )


def _edge_error_j(fit: Fit, time_s: Floats, mingled: Floats, blur: Floats) -> Floats:
    """`mingled` is the share of each kind of time in what the source shows during each result."""
    contrast_w = np.abs(fit.level_w[:, None] - fit.joules / np.maximum(time_s, 1e-12)) * (1 - RESULTS)
    crossed_s = np.maximum(np.abs(fit.missed_s), mingled * time_s)
    error_j: Floats = _EDGE_DOUBT * np.sum(crossed_s * contrast_w, axis=0) + _SHAPE_DOUBT * blur * np.abs(fit.joules)
    return error_j


def _samples_near(time_s: Floats, schedule: Schedule, sensors: Sensors) -> Indexes:
    starts_s, ends_s = schedule.own_s[:, 0] - 2 * sensors.update_s, schedule.own_s[:, 1] + sensors.reach_s
    rows = np.arange(*np.searchsorted(time_s, [starts_s[0], ends_s[-1]]))
    near: Indexes = rows[time_s[rows] < ends_s[np.searchsorted(starts_s, time_s[rows], "right") - 1]]
    return near

"""Estimates one cell's joules on one GPU.

Each kind of time gets a power, by least squares of the samples on the share of each kind that they saw. What that
leaves unexplained is held backwards and added, so power need not be steady within a phase. What a sample saw depends
on the sensor's lag and window, which are unknown: the fit is repeated for many, weighted by how well they fit.
"""

from dataclasses import dataclass

import numpy as np

from harness.analysis.energy._readings import Readings
from harness.analysis.energy._schedule import BETWEEN, KINDS, PAUSE, REST, Indexes, Schedule
from harness.analysis.energy._sensors import Sensors, sensors_for
from harness.analysis.powerlog.model import Floats

# The results are for PHASES and then TOTAL. This maps the kinds of time to them.
OTHER, TOTAL = 3, 4
RESULTS = np.zeros((KINDS, 5))
RESULTS[range(BETWEEN), [0, 1, 2, OTHER, OTHER]] = RESULTS[:BETWEEN, TOTAL] = 1

_Z95 = 1.96
_TEMPER = 2.0  # no candidate is the real sensor, so evidence for one over another is discounted by this
_SHAPE_ERROR = 0.3  # the share of the joules moved across a phase's edges that is in doubt, whatever the fit says
_LEAST_NOISE, _USUAL_NOISE = 0.01, 0.04  # of a sample, as shares of the mean power
_BURST_W = 600.0  # a log of averages may never show how high a burst goes
_WEIGHING_SAMPLES = 600
_FITTED_SAMPLES = 40_000  # over all candidates of a cell; this bounds the time that it takes


@dataclass(frozen=True)
class Estimate:
    """Arrays over PHASES and TOTAL. Errors are half-widths at 95%."""

    joules: Floats
    noise_j: Floats  # the part of the error that more repeats shrink
    bias_j: Floats  # the part that they do not
    ceiling_j: float  # all that the samples around the cell hold
    peak_w: Floats
    throttled: Floats  # 1, 0, or NaN for unknown
    blur: Floats  # the share of what the source shows in a phase's time that stems from other time
    repeat_j: Floats  # a row per repeat


@dataclass(frozen=True)
class _Fit:
    joules: Floats
    variance: Floats
    moved_j: Floats
    repeat_j: Floats


def estimate(readings: Readings, schedule: Schedule, repeats_s: Floats, idle_w: float | None) -> Estimate | None:
    """`repeats_s` holds the start and end of each repeat. None if no sample is near the cell."""
    sensors = sensors_for(readings.source, readings.period_s)
    near = _samples_near(readings, schedule, sensors)
    if not len(near):
        return None
    model = _Model(readings, near, schedule, sensors, idle_w)
    weights, noise_w = model.weigh()
    chosen, weights = _draw(weights, int(np.clip(_FITTED_SAMPLES // len(near), 6, 60)))
    fits = [model.fit(sensor, noise_w, repeats_s) for sensor in chosen]
    each_j = np.array([fit.joules for fit in fits])
    joules = weights @ each_j
    variance = weights @ [fit.variance for fit in fits] + weights @ (each_j - joules) ** 2
    blur = model.blur()
    unseen_j = blur * model.time_s * model.range_w
    if readings.source == "instant":  # snapshots fall into a short phase, or miss it, by chance
        variance += (unseen_j / 2 / _Z95) ** 2 / np.maximum(model.time_s / sensors.update_s, 0.25)
    bias_j = _SHAPE_ERROR * (weights @ [fit.moved_j for fit in fits])
    if readings.source == "average":
        bias_j = np.maximum(bias_j, unseen_j * 0.75)
    scale, scale_sd = readings.counter_scale(schedule.own_s[0, 0], schedule.own_s[-1, 1])
    return Estimate(
        scale * joules,
        scale * _Z95 * np.sqrt(variance),
        scale * np.hypot(bias_j, _Z95 * max(scale_sd, _LEAST_NOISE / 2) * joules),
        scale * float(readings.power_w[near] @ readings.held_s[near]),
        *model.extremes(chosen[weights.argmax()]),
        blur,
        scale * np.tensordot(weights, [fit.repeat_j for fit in fits], 1),
    )


def _samples_near(readings: Readings, schedule: Schedule, sensors: Sensors) -> Indexes:
    starts_s, ends_s = schedule.own_s[:, 0] - 2 * sensors.update_s, schedule.own_s[:, 1] + sensors.reach_s
    rows = np.arange(*np.searchsorted(readings.time_s, [starts_s[0], ends_s[-1]]))
    time_s = readings.time_s[rows]
    near: Indexes = rows[time_s < ends_s[np.searchsorted(starts_s, time_s, "right") - 1]]
    return near


def _draw(weights: Floats, count: int) -> tuple[Indexes, Floats]:
    """At most `count` candidates that stand for all, taken at even steps of the summed weight."""
    chosen, times = np.unique(np.searchsorted(np.cumsum(weights), (np.arange(count) + 0.5) / count), return_counts=True)
    return chosen, times / count


class _Model:
    """The samples around one cell, and what is assumed of each kind's power before they are seen."""

    def __init__(
        self, readings: Readings, near: Indexes, schedule: Schedule, sensors: Sensors, idle_w: float | None
    ) -> None:
        self.schedule, self.sensors, self.period_s = schedule, sensors, readings.period_s
        self.stamp_s, self.power_w, self.held_s = readings.time_s[near], readings.power_w[near], readings.held_s[near]
        self.throttled = None if readings.throttled is None else readings.throttled[near]
        self.time_s: Floats = schedule.elapsed_s[-1] @ RESULTS
        self.mean_w = max(float(self.power_w.mean()), 1e-3)
        self.copies = sensors.update_s / self.period_s  # polling faster than the sensor updates adds no knowledge
        self.range_w = max(readings.highest_w, _BURST_W) if readings.source != "buffered" else readings.highest_w
        held = self._held(0.0)
        self.prior_w = (self.power_w @ held + 1e-9 * self.mean_w) / (held.sum(axis=0) + 1e-9)
        self.prior_sd_w = np.full(KINDS, max(readings.highest_w, _BURST_W) / 2)
        # A gap lies somewhere between idle and what the samples show around it.
        gaps = [PAUSE, REST, BETWEEN]
        around_w = self.prior_w[gaps]
        rest_w = np.minimum(0.15 * around_w if idle_w is None else idle_w, around_w)
        self.prior_w[gaps] = (rest_w + around_w) / 2
        self.prior_sd_w[gaps] = np.maximum((around_w - rest_w) / 3, 0.1 * self.mean_w)

    def weigh(self) -> tuple[Floats, float]:
        """Each candidate sensor's probability, and the noise of a sample under the best."""
        rows = self._telling_samples()
        seen = self._seen(self.stamp_s[rows], self.sensors.lag_s[:, None], self.sensors.window_s[:, None])
        surprise_w = self.power_w[rows] - seen @ self.prior_w
        gram, moment = seen.transpose(0, 2, 1) @ seen, (surprise_w[:, None] @ seen)[:, 0]
        noise_w = _USUAL_NOISE * self.mean_w
        for _ in range(2):  # the noise sets how much the prior counts, and the fit gives the noise
            ridge = self._ridge(noise_w)
            inverse = np.linalg.inv(gram + np.diag(ridge))
            shift_w = (inverse @ moment[..., None])[..., 0]
            squares = np.sum((surprise_w - (seen @ shift_w[..., None])[..., 0]) ** 2, axis=1)
            misfit = (squares + shift_w**2 @ ridge) / (noise_w**2 * self.copies)
            best = misfit.argmin()
            spare = len(rows) - np.trace(inverse[best] @ gram[best])
            noise_w = np.sqrt((squares[best] + 2 * (_USUAL_NOISE * self.mean_w) ** 2) / (spare + 2))
            noise_w = max(noise_w, _LEAST_NOISE * self.mean_w)
        weights = self.sensors.prior * np.exp((misfit[best] - misfit) / 2 / _TEMPER)
        return weights / weights.sum(), noise_w

    def fit(self, sensor: int, noise_w: float, repeats_s: Floats) -> _Fit:
        delay_s = self._delay_s(sensor)
        seen = self._seen(self.stamp_s, self.sensors.lag_s[sensor], self.sensors.window_s[sensor])
        held = self._held(delay_s) @ RESULTS
        ridge = self._ridge(noise_w)
        inverse = np.linalg.inv(seen.T @ seen + np.diag(ridge))
        level_w = self.prior_w + inverse @ (seen.T @ (self.power_w - seen @ self.prior_w))
        residual_w = self.power_w - seen @ level_w
        # Seconds of each kind that holding the samples leaves out of a result (above 0) or wrongly puts in (below 0).
        missed_s = self.schedule.elapsed_s[-1][:, None] * RESULTS - seen.T @ held
        gain_s = held + seen @ (inverse @ missed_s)  # joules per watt of each sample
        parts_j = gain_s * residual_w[:, None]
        scatter = np.maximum(noise_w**2 * np.sum(gain_s**2, axis=0), np.sum(parts_j**2, axis=0))
        assumed = (ridge * self.prior_sd_w) ** 2 @ (inverse @ missed_s) ** 2
        own_w = level_w @ (self.schedule.elapsed_s[-1][:, None] * RESULTS) / np.maximum(self.time_s, 1e-12)
        moved_j = np.sum(np.abs(missed_s * (level_w[:, None] - own_w)) * (1 - RESULTS), axis=0)
        cuts = np.searchsorted(self.stamp_s - delay_s, repeats_s[1:, 0])
        summed_j = np.vstack([np.zeros(TOTAL + 1), np.cumsum(parts_j, axis=0)])[[0, *cuts, -1]]
        repeat_j = self.schedule.between(*repeats_s.T) * level_w @ RESULTS + np.diff(summed_j, axis=0)
        return _Fit(self.power_w @ held + level_w @ missed_s, scatter * self.copies + assumed, moved_j, repeat_j)

    def blur(self) -> Floats:
        blur_s = self.sensors.blur_s
        seen = self._seen(self.stamp_s, 0.0, blur_s + self.sensors.update_s) @ RESULTS
        held = self._held(0.0) @ RESULTS
        blur: Floats = 1 - np.sum(seen * held, axis=0) / np.maximum(held.sum(axis=0), 1e-12)
        return blur

    def extremes(self, sensor: int) -> tuple[Floats, Floats]:
        """The highest reading among the samples that saw most of each phase, and whether any in it was throttled."""
        held = self._held(self._delay_s(sensor)) @ RESULTS / self.held_s[:, None]
        purest = (held > 0) & (held >= 0.9 * held.max(axis=0))
        peak_w = np.max(purest * self.power_w[:, None], axis=0)
        if self.throttled is None:
            return peak_w, np.full(TOTAL + 1, np.nan)
        return peak_w, np.any((self._held(0.0) @ RESULTS > 0)[self.throttled], axis=0).astype(float)

    def _telling_samples(self) -> Indexes:
        """Samples near a change of phase tell sensors apart, and a few others fix the levels."""
        if len(self.stamp_s) <= _WEIGHING_SAMPLES:
            return np.arange(len(self.stamp_s))
        reach_s = self.sensors.reach_s
        change = self._seen(self.stamp_s, -reach_s / 4, reach_s / 2) - self._seen(self.stamp_s, 0.0, reach_s * 1.5)
        edges = np.argsort(np.abs(change).sum(axis=1), kind="stable")[-_WEIGHING_SAMPLES * 2 // 3 :]
        return np.union1d(edges, np.linspace(0, len(self.stamp_s) - 1, _WEIGHING_SAMPLES // 3).astype(int))

    def _seen(self, stamp_s: Floats, lag_s: Floats | float, window_s: Floats | float) -> Floats:
        return self.schedule.between(stamp_s - lag_s - window_s, stamp_s - lag_s) / np.asarray(window_s)[..., None]

    def _held(self, delay_s: float) -> Floats:
        return self.schedule.between(self.stamp_s - delay_s - self.held_s, self.stamp_s - delay_s)

    def _delay_s(self, sensor: int) -> float:
        """How much older the middle of a sample's window is than the middle of the time that it stands for."""
        return float(self.sensors.lag_s[sensor] + (self.sensors.window_s[sensor] - self.period_s) / 2)

    def _ridge(self, noise_w: float) -> Floats:
        return self.copies * (noise_w / self.prior_sd_w) ** 2

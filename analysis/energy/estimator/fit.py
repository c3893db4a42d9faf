"""Fits the samples around one cell on one GPU.

Each kind of time gets a power, by least squares of the samples on the share of each kind that they saw. What that
leaves unexplained is held backwards and added, so power need not be steady within a phase. What a sample saw depends
on the sensor's lag and window, which are unknown: the fit is repeated for many, weighted by how well they fit.
"""

from dataclasses import dataclass

import numpy as np

from harness.analysis.energy.estimator.readings import GpuReadings
from harness.analysis.energy.estimator.schedule import (
    BETWEEN,
    FOREIGN,
    KINDS,
    PAUSE,
    REST,
    RESULTS,
    SETTLING_S,
    Indexes,
    Schedule,
)
from harness.analysis.energy.estimator.sensors import Sensors
from harness.analysis.powerlog.model import Floats

BURST_W = 900.0  # a log may never show how high a short burst goes; an H200 reaches this
_IDLE_SHARE = 0.15  # idle over working power, where idle was not measured
# No candidate is the real sensor, so evidence for one over another is discounted: by a factor, and by this share of
# the usual candidate's misfit, which keeps many samples from making one of them certain.
_TEMPER, _GRID_MISFIT = 1.5, 0.012
_LEAST_NOISE, _USUAL_NOISE = 0.01, 0.04  # of a sample, as shares of the mean power
_OUTSIDE_NOISE = 5  # times that of other samples, and more where many samples share one average
_LINGER_S = 0.0002  # the start of a pause is taken to draw halfway between the work and idle
_FIXED_SD = 1e-5  # of the mean power: a prior that the samples cannot move
_WEIGHING_SAMPLES = 450  # these two bound the time that a long cell takes
_FITTED_SAMPLES = 20_000


@dataclass(frozen=True)
class Fit:
    """Of one candidate sensor, or the mean over them. The last axis is over PHASES and TOTAL, except in `level_w`."""

    joules: Floats
    centre_j: Floats  # of the interval
    variance: Floats  # from the samples' noise and the priors
    disagreement: Floats  # the variance between candidates
    level_w: Floats  # of each kind of time
    missed_s: Floats  # seconds of each kind that held samples leave out of a result (above 0) or wrongly put in
    pause_s: Floats  # the joules that a result gains for each watt more in the brief pauses
    repeat_j: Floats  # a row per repeat


def _draw(log_weights: Floats, count: int) -> list[int]:
    """A few candidates that stand for all, taken at even steps of the summed weight."""
    summed = np.cumsum(np.exp(log_weights - log_weights.max()))
    return [int(sensor) for sensor in np.searchsorted(summed, (np.arange(count) + 0.5) / count * summed[-1])]


class PowerModel:
    """The samples around one cell, and what is assumed of each kind's power before they are seen."""

    def __init__(
        self, readings: GpuReadings, near: Indexes, schedule: Schedule, sensors: Sensors, idle_w: float | None
    ) -> None:
        self._schedule, self._sensors, self._period_s = schedule, sensors, readings.period_s
        self._stamp_s, self._power_w = readings.time_s[near], readings.power_w[near]
        self._held_s = readings.held_s[near]
        self._mean_w = max(float(self._power_w.mean()), 1e-3)
        self._copies = sensors.update_s / readings.period_s  # polling faster than the sensor updates adds nothing
        held = self.held((sensors.blur_s - sensors.update_s) / 2)
        self._prior_w = (self._power_w @ held + 1e-9 * self._mean_w) / (held.sum(axis=0) + 1e-9)
        self._prior_sd_w = np.full(KINDS, max(self._power_w.max(), BURST_W) / 2)
        # A gap lies between idle and what the samples show around it: nearer to idle, unless it is very brief.
        # It is expected no lower than the log ever goes, so a flat log reads the same everywhere.
        gaps = [PAUSE, REST, BETWEEN]
        around_w = self._prior_w[gaps]
        shown_w = np.minimum(max(readings.lowest_w, idle_w or 0), around_w)
        rest_w = np.minimum(idle_w or _IDLE_SHARE * readings.highest_w, shown_w)
        self._prior_w[gaps] = shown_w + (around_w - shown_w) * [0.5 * schedule.early_in_pauses(_LINGER_S), 0.2, 0.1]
        room_w = np.maximum(self._prior_w[gaps] - rest_w, (around_w - rest_w) * 2 / 3)
        self._prior_sd_w[gaps] = np.maximum(room_w / 2, 0.1 * self._mean_w)
        # Pauses grow when the host slows down, and then the steps draw less too. A fit would blame the pauses for
        # both, down to negative watts. So their power is not fitted, and its whole range goes into the interval.
        self._prior_sd_w[PAUSE] = _FIXED_SD * self._mean_w
        most_w = shown_w[0] + (around_w[0] - shown_w[0]) * schedule.early_in_pauses(SETTLING_S)
        self.pause_doubt_w = np.array([rest_w[0], most_w]) - self._prior_w[PAUSE]
        # One power is a poor model of whatever ran beside the cell, so samples that saw it count for less.
        outside = self.shares(sensors.blur_s + sensors.update_s)[:, FOREIGN:].sum(axis=1)
        self._trust = 1 / np.hypot(1, _OUTSIDE_NOISE * outside * sensors.blur_s / sensors.update_s)

    def fit(self, repeats_s: Floats) -> Fit:
        """`repeats_s` holds the start and end of each repeat, in order."""
        log_weights, noise_w = self._weigh()
        count = int(np.clip(_FITTED_SAMPLES // len(self._stamp_s), 4, 30))
        # A low-pass filter cannot be told from power that lingers after a step. Such sensors widen the interval, but
        # the estimate comes from plain windows, which claim less.
        every = _draw(log_weights, count)
        plain = _draw(np.where(self._sensors.decay_s == 0, log_weights, -np.inf), count)
        fits = {sensor: self._fit_one(sensor, noise_w, repeats_s) for sensor in {*every, *plain}}
        each_j = np.array([fits[sensor].joules for sensor in every])
        return Fit(
            joules=np.mean([fits[sensor].joules for sensor in plain], axis=0),
            centre_j=each_j.mean(axis=0),
            disagreement=each_j.var(axis=0),
            variance=np.mean([fits[sensor].variance for sensor in every], axis=0),
            level_w=np.mean([fits[sensor].level_w for sensor in every], axis=0),
            missed_s=np.mean([fits[sensor].missed_s for sensor in every], axis=0),
            pause_s=np.mean([fits[sensor].pause_s for sensor in every], axis=0),
            repeat_j=np.mean([fits[sensor].repeat_j for sensor in plain], axis=0),
        )

    def held(self, delay_s: float) -> Floats:
        """The seconds of each kind in the time that each sample stands for, moved back by the delay."""
        return self._schedule.between(self._stamp_s - delay_s - self._held_s, self._stamp_s - delay_s)

    def shares(self, window_s: float) -> Floats:
        """The share of each kind in a window that ends at each stamp."""
        return self._schedule.between(self._stamp_s - window_s, self._stamp_s) / window_s

    def _weigh(self) -> tuple[Floats, float]:
        """Each candidate sensor's log-probability, and the noise of a sample under the best."""
        rows = self._telling_samples()
        stamp_s = self._stamp_s[rows]
        seen = np.array([self._sensors.seen(self._schedule, stamp_s, at) for at in range(len(self._sensors.prior))])
        surprise_w = (self._power_w[rows] - seen @ self._prior_w) * self._trust[rows]
        seen *= self._trust[rows, None]
        gram, moment = seen.transpose(0, 2, 1) @ seen, seen.transpose(0, 2, 1) @ surprise_w[..., None]
        noise_w = usual_w = _USUAL_NOISE * self._mean_w
        for _ in range(3):  # the noise sets how much the priors count, and the fit gives the noise
            ridge = self._ridge(noise_w)
            inverse = np.linalg.inv(gram + np.diag(ridge))
            shift_w = inverse @ moment
            squares = np.sum((surprise_w - (seen @ shift_w)[..., 0]) ** 2, axis=1)
            misfit = (squares + shift_w[..., 0] ** 2 @ ridge) / (noise_w**2 * self._copies)
            best = misfit.argmin()
            spare = max(np.sum(self._trust[rows] ** 2) - np.trace(inverse[best] @ gram[best]), 0)
            noise_w = max(np.sqrt((squares[best] + 2 * usual_w**2) / (spare + 2)), _LEAST_NOISE * self._mean_w)
        excess = misfit - misfit[best]
        temper = _TEMPER + _GRID_MISFIT * (self._sensors.prior @ excess)
        return np.log(self._sensors.prior) - excess / 2 / temper, noise_w

    def _fit_one(self, sensor: int, noise_w: float, repeats_s: Floats) -> Fit:
        delay_s = self._sensors.age_s(sensor) - self._period_s / 2
        seen, held = self._sensors.seen(self._schedule, self._stamp_s, sensor), self.held(delay_s) @ RESULTS
        ridge = self._ridge(noise_w)
        weighted = seen * self._trust[:, None] ** 2
        inverse = np.linalg.inv(weighted.T @ seen + np.diag(ridge))
        level_w = self._prior_w + inverse @ (weighted.T @ (self._power_w - seen @ self._prior_w))
        missed_s = self._schedule.elapsed_s[-1][:, None] * RESULTS - seen.T @ held
        # The joules are linear in the samples, which gives their variance and each repeat's part of them.
        gain_s = held + weighted @ (inverse @ missed_s)
        residual_j = gain_s * (self._power_w - seen @ level_w)[:, None]
        scatter = np.maximum(noise_w**2 * np.sum(gain_s**2, axis=0), np.sum(residual_j**2, axis=0))
        assumed = (ridge * self._prior_sd_w) ** 2 @ (inverse @ missed_s) ** 2
        cuts = np.searchsorted(self._stamp_s - delay_s, repeats_s[1:, 0])
        summed_j = np.vstack([np.zeros_like(scatter), np.cumsum(residual_j, axis=0)])[[0, *cuts, -1]]
        joules = self._power_w @ held + level_w @ missed_s
        return Fit(
            joules=joules,
            centre_j=joules,
            disagreement=np.zeros_like(joules),
            variance=scatter * self._copies + assumed,
            level_w=level_w,
            missed_s=missed_s,
            pause_s=ridge[PAUSE] * inverse[PAUSE] @ missed_s,
            repeat_j=self._schedule.between(*repeats_s.T) * level_w @ RESULTS + np.diff(summed_j, axis=0),
        )

    def _telling_samples(self) -> Indexes:
        """Samples near a change of phase tell sensors apart, and a few others fix the levels."""
        count = len(self._stamp_s)
        if count <= _WEIGHING_SAMPLES:
            return np.arange(count)
        change = np.abs(self.shares(self._sensors.reach_s / 3) - self.shares(self._sensors.reach_s)).sum(axis=1)
        edges = np.argsort(change, kind="stable")[-_WEIGHING_SAMPLES * 3 // 4 :]
        return np.union1d(edges, np.linspace(0, count - 1, _WEIGHING_SAMPLES // 4).astype(int))

    def _ridge(self, noise_w: float) -> Floats:
        ridge: Floats = self._copies * (noise_w / self._prior_sd_w) ** 2
        return ridge

"""One GPU's log, prepared once: its usable samples, the time that they cover, and their scale against the counter."""

import weakref
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from harness.analysis.energy.estimator.sensors import Sensors, sensors_for
from harness.analysis.powerlog.model import POWER_CAP, Floats, GpuLog, Source

_GAP_PERIODS = 5  # a longer silence is a gap in the log; real buffered samples come up to 2.4 periods apart
_SHORTEST_GAP_S = 0.2
_COUNTER_MARGIN_S = 1.0  # the counter updates every 100 ms, so a short cell is scaled together with its surroundings
_FEWEST_UPDATES = 10
_SCALE_SD = 0.01  # how far samples are taken to stray from the counter where that cannot be checked
_LEAST_SCALE_SD = 0.003
_HELD_DOWN = 0.95  # of the usual clock
_STATUS_LAG_S = 0.1  # NVML's clock and flags trail the GPU's own clock counter by about one of their updates


@dataclass(frozen=True)
class GpuReadings:
    source: Source
    period_s: float  # 0 without two samples, and then nothing is covered
    time_s: Floats
    power_w: Floats
    held_s: Floats  # each sample stands for this much time before its stamp
    throttled: NDArray[np.bool_] | None
    throttle_reasons: NDArray[np.uint8] | None
    gaps_s: Floats  # (start, end) of all time without samples, before and after the log included
    lowest_w: float
    highest_w: float
    updates: Floats  # per counter update: time, counter, the samples' integral, power, the next second's joules

    @property
    def sensors(self) -> Sensors:
        return sensors_for(self.source, self.period_s)

    def covers(self, start_s: float, end_s: float) -> bool:
        return not np.any((self.gaps_s[:, 0] < end_s) & (self.gaps_s[:, 1] > start_s))

    def counter_scale(self, start_s: float, end_s: float) -> tuple[float, float]:
        """The counter's joules per joule of samples around this time, and the standard error of that ratio."""
        first, last = np.searchsorted(self.updates[:, 0], [start_s - _COUNTER_MARGIN_S, end_s + _COUNTER_MARGIN_S])
        if last - first < _FEWEST_UPDATES:
            return 1.0, _SCALE_SD
        centred = self.updates[first:last] - self.updates[first:last].mean(axis=0)
        # An update is seen up to 175 ms late, so a difference of two would be noisy: fit a line through them all.
        # The last two columns take up any delay between the counter and the samples.
        counter_j, design = centred[:, 1], centred[:, 2:]
        inverse = np.linalg.pinv(design.T @ design)
        slopes = inverse @ design.T @ counter_j
        # Neighbouring updates err alike, so the textbook variance is too small.
        variance = 4 * inverse[0, 0] * np.sum((counter_j - design @ slopes) ** 2) / (len(design) - 4)
        if not 0.5 < slopes[0] < 2:  # a stuck counter, or one in another unit
            return 1.0, _SCALE_SD
        expected = _SCALE_SD**2 + (slopes[0] - 1) ** 2
        trust = expected / (expected + variance)
        return float(1 + trust * (slopes[0] - 1)), max(float(np.sqrt(variance * trust)), _LEAST_SCALE_SD)


_prepared: dict[int, GpuReadings] = {}


def readings_of(gpu: GpuLog) -> GpuReadings:
    """Every cell of a sweep asks for the same log, so the result is kept for as long as the log lives."""
    if id(gpu) not in _prepared:
        _prepared[id(gpu)] = _prepare(gpu)
        weakref.finalize(gpu, _prepared.pop, id(gpu), None)
    return _prepared[id(gpu)]


def _prepare(gpu: GpuLog) -> GpuReadings:
    stamps = np.full(len(gpu.power_w), np.nan) if gpu.time_s is None else gpu.time_s
    usable = np.flatnonzero(np.isfinite(stamps) & np.isfinite(gpu.power_w) & (gpu.power_w >= 0))
    time_s, unique = np.unique(stamps[usable], return_index=True)
    usable = usable[unique]
    power_w, spacing_s = gpu.power_w[usable], np.diff(time_s, prepend=-np.inf)
    period_s = float(np.median(spacing_s[1:])) if len(time_s) > 1 else 0.0
    resumes = spacing_s > max(_GAP_PERIODS * period_s, _SHORTEST_GAP_S)
    held_s = np.where(resumes, period_s, spacing_s)
    silent_from = np.append(-np.inf, time_s + period_s)[np.append(resumes, True)]
    silent_until = np.append(time_s[resumes] - period_s, np.inf)
    counter_j = np.full(len(usable), np.nan) if gpu.counter_j is None else gpu.counter_j[usable]
    throttled, reasons = _held_down(gpu), gpu.throttle_reasons
    status = usable[np.searchsorted(time_s, time_s + _STATUS_LAG_S, "right") - 1]
    return GpuReadings(
        source=gpu.source,
        period_s=period_s,
        time_s=time_s,
        power_w=power_w,
        held_s=held_s,
        throttled=None if throttled is None else throttled[status],
        throttle_reasons=None if reasons is None or throttled is None else (reasons * throttled)[status],
        gaps_s=np.column_stack([silent_from, silent_until]),
        lowest_w=float(power_w.min(initial=np.inf)),
        highest_w=float(power_w.max(initial=0)),
        updates=_updates(time_s, power_w, np.cumsum(power_w * held_s), counter_j, np.cumsum(resumes)),
    )


def _held_down(gpu: GpuLog) -> NDArray[np.bool_] | None:
    """NVML's flag for the power cap stays up for half a second after a burst, with the clock all but back.

    So that flag counts only while the clock is low, if the log shows the usual one. The other reasons always count, as
    they can slow the GPU in ways that this clock does not show.
    """
    if gpu.throttled is None or gpu.throttle_reasons is None or gpu.gpu_clock_mhz is None:
        return gpu.throttled
    usual_mhz = np.fmax.reduce(gpu.gpu_clock_mhz[~gpu.throttled], initial=0)
    if usual_mhz < _HELD_DOWN * np.fmax.reduce(gpu.gpu_clock_mhz, initial=0):  # it was unflagged only when idle
        return gpu.throttled
    lingers: NDArray[np.bool_] = (gpu.throttle_reasons == POWER_CAP) & (gpu.gpu_clock_mhz >= _HELD_DOWN * usual_mhz)
    return gpu.throttled & ~lingers


def _updates(time_s: Floats, power_w: Floats, held_j: Floats, counter_j: Floats, stretch: NDArray[np.intp]) -> Floats:
    """The rows at which the counter moved. Across a reset or a gap it goes on by the samples' joules."""
    read = np.flatnonzero(np.isfinite(counter_j))
    rows = read[1:][np.diff(counter_j[read]) != 0]
    steps_j = np.diff(counter_j[rows], prepend=np.nan)
    unbroken = (steps_j > 0) & (np.diff(stretch[rows], prepend=-1) == 0)
    mended_j = np.cumsum(np.where(unbroken, steps_j, np.diff(held_j[rows], prepend=0)))
    next_j = np.interp(time_s[rows] + 1, time_s, held_j) - held_j[rows] if len(rows) else mended_j
    return np.column_stack([time_s[rows], mended_j, held_j[rows], power_w[rows], next_j])

"""Puts one GPU's rows in strict order of time, and refuses times that would give a wrong total."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from harness.analysis.base.errors import HarnessError
from harness.analysis.powerlog.foreign.times import TimeColumn
from harness.analysis.powerlog.model import Floats, Rows

_ENOUGH = 20  # of ticks, or of samples between whole ticks, for an estimate of the sampling rate
_MOST_GPUS = 16


@dataclass(frozen=True)
class OrderedRows:
    rows: Rows
    time_s: Floats | None  # None if the stamps are too coarse to use
    strays: Sequence[int] = ()  # rows whose time is far from both of its neighbours'
    tick_s: float | None = None  # if several samples shared each stamp and were spread out: the step of the stamps


def in_order(rows: Rows, times: TimeColumn, power_w: Floats) -> OrderedRows:
    if times.rounded:
        return OrderedRows(rows, None)
    steps = np.diff(times.seconds[rows])
    if (steps < 0).sum() > (steps > 0).sum():
        rows, steps = rows[::-1], -steps[::-1]
    strays = rows[:0]
    if 0 < (steps < 0).sum() <= 0.2 * len(steps):  # with more, the rows were sorted by something else
        stray = _strays(times.seconds[rows])
        rows, strays = rows[~stray], rows[stray]
        _refuse_restart(rows, times, power_w)
    rows = rows[np.argsort(times.seconds[rows], kind="stable")]
    stamps, first, counts = np.unique(times.seconds[rows], return_index=True, return_counts=True)
    repeats = (np.repeat(power_w[rows[first]], counts) == power_w[rows]).all() and len(stamps) > 2
    pasted_twice = repeats and np.diff(stamps).max() < 10 and (counts.max() == 2 or (stamps % 1).any())
    if len(stamps) >= 0.9 * len(rows) or pasted_twice:
        return OrderedRows(rows[first], stamps, strays.tolist())
    spread = _spread(stamps, first, counts)
    return OrderedRows(rows, spread, strays.tolist(), None if spread is None else _usual_step(stamps))


def gpus_per_reading(time_s: Floats, power_w: Floats) -> int:
    """How many GPUs take turns in a log that has no column to tell them apart."""
    steps = np.diff(time_s)
    if len(steps) < 3 or steps.max() <= 0 or (steps < 0).any():
        return 1
    for count in range(2, min(_MOST_GPUS, len(time_s) // 2) + 1):
        between = np.arange(len(steps)) % count == count - 1
        if np.median(steps[between]) <= 0 or np.mean(steps[~between] < 0.2 * np.median(steps[between])) < 0.98:
            continue
        if np.mean(steps[between] > 0.3 * np.median(steps[between])) < 0.98:
            continue
        # Rows that share a stamp may instead be one GPU's, under a coarse clock. Then neighbours are the most alike.
        change = [np.nansum(np.abs(power_w[lag:] - power_w[:-lag])) / (len(power_w) - lag) for lag in (1, count)]
        fine_clock = np.median(steps[~between]) > 0 or (np.round(time_s * 1000) % 100).any()
        if fine_clock or change[1] < change[0] / 2:
            return count
    return 1


def _usual_step(time_s: Floats) -> float:
    steps = np.abs(np.diff(time_s))
    return float(np.median(steps[steps > 0])) if steps.any() else 0.0


def _strays(time_s: Floats) -> NDArray[np.bool_]:
    reach = 10 * _usual_step(time_s)
    before, here, after = time_s[:-2], time_s[1:-1], time_s[2:]
    stray = (np.abs(after - before) <= reach) & (np.abs(here - before) > reach) & (np.abs(here - after) > reach)
    return np.concatenate([[time_s[0] - time_s[1] > reach], stray, [time_s[-2] - time_s[-1] > reach]])


def _refuse_restart(rows: Rows, times: TimeColumn, power_w: Floats) -> None:
    """Sorting would fold two stretches of a log into one."""
    time_s = times.seconds[rows]
    if times.clock == "unix" or len(np.unique(time_s + 1j * power_w[rows])) == len(np.unique(time_s)) < 0.9 * len(rows):
        return  # the order is certain, or some rows were merely pasted twice
    step_s = _usual_step(time_s)
    for at in np.flatnonzero(np.diff(time_s) < 0)[:100]:
        back_s, where = time_s[at] - time_s[at + 1], times.column.quote(int(rows[at + 1]))
        if times.clock == "local" and abs(back_s - 3600) <= 2 * step_s:
            raise HarnessError(f"time goes back an hour at {where}.", "If summer time ended, give --power-zone.")
        if times.clock == "relative" and back_s > 1.5 * step_s and abs(time_s[at + 1] - time_s[0]) <= step_s:
            raise HarnessError(
                f"time starts again at {where}.", "Split the file into one for each run, or add a column named gpu."
            )


def _spread(stamps: Floats, first: Rows, counts: Rows) -> Floats | None:
    """Times for samples that share their stamps, if the log shows how often they were taken."""
    if len(stamps) < 3:
        return None
    tick_s, inner = _usual_step(stamps), counts[1:-1]  # the first and last ticks are seldom full
    steady = np.ptp(inner) <= max(1, 0.1 * inner.mean()) and np.ptp(np.diff(stamps)) < tick_s / 2
    if len(stamps) < _ENOUGH and not (steady and (inner.sum() >= _ENOUGH or np.ptp(counts) == 0)):
        return None
    period_s = np.minimum(np.append(np.diff(stamps), tick_s), 1.5 * tick_s) / counts
    period_s[[0, -1]] = np.minimum(period_s[[0, -1]], tick_s / inner.mean())
    starts = np.concatenate([[min(stamps[1], stamps[0] + tick_s) - counts[0] * period_s[0]], stamps[1:]])
    within = np.arange(counts.sum()) - np.repeat(first, counts)
    return np.asarray(np.repeat(starts, counts) + within * np.repeat(period_s, counts), np.float64)

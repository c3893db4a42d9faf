"""Which account of a GPU's energy can be trusted: its rows' own joules, a counter, or the integral of its power."""

from dataclasses import replace

import numpy as np

from harness.analysis.base.errors import Notice
from harness.analysis.powerlog.model import MOST_GPU_W, Floats, GpuLog, RowNumbers

_UNNAMED_UNITS_J = (1.0, 1e-3, 3.6e3, 3.6e6)


def trapezoids_j(time_s: Floats, power_w: Floats) -> Floats:
    """The joules from each sample to the next, with absent readings bridged."""
    known = np.isfinite(power_w)
    bridged = np.interp(time_s, time_s[known], power_w[known], left=np.nan, right=np.nan)
    return np.asarray(np.nan_to_num(np.diff(time_s) * (bridged[1:] + bridged[:-1]) / 2), np.float64)


def with_row_energy(gpu: GpuLog, energy_j: Floats, interval_s: Floats, column: str) -> GpuLog:
    """In a log of ours, `energy_j` sums to the total, unless someone has removed or changed rows."""
    if gpu.time_s is None:
        return gpu
    steps_s = np.diff(gpu.time_s)
    paused_s = float(steps_s[(interval_s[1:] == 0) & (steps_s > 0.01)].sum())
    logged_s, drawn_j = float(steps_s.sum()) - paused_s, float(np.nansum(gpu.power_w * interval_s))
    if not (logged_s > 0 and abs(interval_s[1:].sum() - logged_s) <= 0.02 * logged_s and (energy_j >= 0).all()):
        return gpu
    cumulative = len(energy_j) > 2 and (np.diff(energy_j) > 0).all()
    if cumulative or not drawn_j / 2 < energy_j.sum() < drawn_j * 2:
        return gpu
    return replace(gpu, energy_j=energy_j, paused_s=paused_s, energy_column=column)


def as_counter(
    values: Floats, unit_j: float | None, *, certain: bool, time_s: Floats | None, power_w: Floats, label: str
) -> tuple[Floats | None, list[Notice]]:
    """The counter in joules at every row. Unless its name makes that `certain`, it must agree with the power."""
    known = np.flatnonzero(np.isfinite(values))
    if len(known) < 2:
        return None, []
    rises = np.diff(values[known])
    if time_s is None:
        if not certain or unit_j is None:
            return None, []
        if (rises < 0).any() or not rises.any():
            return None, [_notice(f"{label} falls or stands still, so it was not used.")]
        return _carried(values[known] * unit_j, known, len(values)), []
    if not certain and (rises < 0).any():
        return None, []  # each row's own energy, which tells no more than the power does
    expected_j = np.diff(np.concatenate([[0], np.cumsum(trapezoids_j(time_s, power_w))])[known])
    # A counter is up to a tenth of a second old, which is much in a short log.
    slack_j = 0.2 * float(np.nanmax(power_w))
    most_j = 10 * float(np.nanmax(power_w)) * (np.diff(time_s[known]) + np.median(np.diff(time_s[known])) + 1)
    for size_j in (unit_j,) if unit_j else _UNNAMED_UNITS_J:
        broken = (rises < 0) | (rises * size_j > most_j + 0.01 * expected_j.sum())
        counted_j, drawn_j = rises[~broken].sum() * size_j, expected_j[~broken].sum()
        factor = 10 if certain else 1.5 if unit_j else 1.25
        if (
            broken.sum() > max(2, 0.02 * len(rises))
            or not drawn_j / factor < counted_j < drawn_j * factor + slack_j * certain
        ):
            continue
        warnings = []
        if broken.any():
            warnings.append(_notice(f"{label} resets or jumps {broken.sum()} times; the power fills those steps."))
        if abs(counted_j - drawn_j) > 0.25 * counted_j + slack_j:
            warnings.append(_notice(f"{label} gives {counted_j:.4g} J, and the power readings {drawn_j:.4g} J."))
        summed_j = np.append(0, np.cumsum(np.where(broken, expected_j, rises * size_j)))
        return _carried(values[known[0]] * size_j + summed_j, known, len(values)), warnings
    if certain and expected_j.sum() > 5 * slack_j:
        return None, [_notice(f"{label} disagrees with the power readings, so it was not used.")]
    return None, []


def gap_notices(gpu: GpuLog) -> list[Notice]:
    """What makes the integral doubtful, where there is no better account."""
    if gpu.time_s is None or gpu.energy_j is not None or gpu.counter_j is not None:
        return []
    time_s, power_w = gpu.timed_readings()
    if len(time_s) < 2:
        message = f"GPU {gpu.gpu} has only one power reading, so its energy is unknown."
        return [Notice(code="power_too_short", message=message)]
    steps_s = np.diff(time_s)
    gaps = steps_s > max(2.0, 10 * float(np.quantile(steps_s, 0.5, method="lower")))
    bridged_j = trapezoids_j(time_s, power_w)[gaps].sum()
    message = (
        f"GPU {gpu.gpu} has no readings for {steps_s[gaps].sum():,.1f} s of the power log, so "
        f"{bridged_j:,.0f} J of its total is interpolated. If the file holds separate runs, split it."
    )
    return [Notice(code="power_gap", message=message)] if gaps.any() else []


def draw_notices(gpu: GpuLog) -> list[Notice]:
    """Whether the readings are more than one GPU can draw."""
    if not (count := np.count_nonzero(gpu.power_w > MOST_GPU_W)):
        return []
    message = (
        f"{count:,} of GPU {gpu.gpu}'s readings are over {MOST_GPU_W:,.0f} W, up to {np.nanmax(gpu.power_w):,.0f} W, "
        "which no one GPU draws. Unless they are several GPUs' sum, the total is too high; if they are milliwatts, "
        "give --power-unit mW."
    )
    return [Notice(code="power_implausible", message=message)]


def _carried(values: Floats, rows: RowNumbers, length: int) -> Floats:
    return values[np.maximum(np.searchsorted(rows, np.arange(length), side="right") - 1, 0)]


def _notice(message: str) -> Notice:
    return Notice(code="power_counter", message=message)

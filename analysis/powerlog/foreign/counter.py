"""Decides whether a column of energy is a counter, and makes it one that can be trusted."""

import numpy as np
from numpy.typing import NDArray

from harness.analysis.base.errors import Notice
from harness.analysis.powerlog.model import Floats

_UNNAMED_UNITS_J = (1.0, 1e-3, 3.6e3, 3.6e6)


def trapezoids_j(time_s: Floats, power_w: Floats) -> Floats:
    """The joules from each sample to the next, with absent readings bridged."""
    known = np.isfinite(power_w)
    bridged = np.interp(time_s, time_s[known], power_w[known], left=np.nan, right=np.nan)
    return np.asarray(np.nan_to_num(np.diff(time_s) * (bridged[1:] + bridged[:-1]) / 2), np.float64)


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
        steps_j = np.where(broken, expected_j, rises * size_j)
        return _carried(
            values[known[0]] * size_j + np.concatenate([[0], np.cumsum(steps_j)]), known, len(values)
        ), warnings
    if certain and expected_j.sum() > 5 * slack_j:
        return None, [_notice(f"{label} disagrees with the power readings, so it was not used.")]
    return None, []


def _carried(values: Floats, rows: NDArray[np.intp], length: int) -> Floats:
    return values[np.maximum(np.searchsorted(rows, np.arange(length), side="right") - 1, 0)]


def _notice(message: str) -> Notice:
    return Notice(code="power_counter", message=message)

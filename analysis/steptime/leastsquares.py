"""Least squares with no coefficient below 0, as every cost here is."""

import numpy as np
from numpy.typing import NDArray

from harness.analysis.powerlog.model import Floats

_ROUNDS = 3
_QUANTILES = 256
FAR = 3.0  # a sample that is this many times its fit is an accident of the machine's
RARE = 0.01  # of steps. More that are so slow are how the server runs, as on a crowded host, and all requests meet them


def nonnegative(design: Floats, target: Floats, penalty: Floats | None = None) -> Floats:
    """Lawson and Hanson's method. `penalty` has rows that should come to 0.

    Importing scipy's takes several times as long as all of a model's fits.
    """
    gram, moments = design.T @ design, design.T @ target
    if penalty is not None:
        gram = gram + penalty.T @ penalty
    size = np.sqrt(np.diag(gram))
    size[size == 0] = 1
    gram, moments = gram / np.outer(size, size) + 1e-10 * np.eye(len(size)), moments / size
    solution, free = np.zeros(len(size)), np.zeros(len(size), bool)
    for _ in range(5 * len(size)):
        gain = np.where(free, 0, moments - gram @ solution)
        if gain.max() <= 1e-9 * np.abs(moments).max():
            break
        free[gain.argmax()] = True
        while True:
            trial = np.zeros(len(size))
            trial[free] = np.linalg.solve(gram[np.ix_(free, free)], moments[free])
            if not len(below := np.flatnonzero(trial < 0)):
                break
            shares = solution[below] / (solution[below] - trial[below])
            solution += shares.min() * (trial - solution)
            free[below[shares.argmin()]] = False
        solution = trial
    return np.asarray(solution / size)


def is_usual(ratios: Floats, most_outliers: float) -> NDArray[np.bool_]:
    """Of times over their fits. At most that share of them are outliers."""
    return np.asarray(ratios <= max(FAR, float(np.quantile(ratios, 1 - most_outliers))))


def fit_times(design: Floats, time_s: Floats, most_outliers: float = 1.0) -> Floats:
    """For the mean time, with errors relative to it and without the far outliers. All 0 with no samples."""
    fit = np.zeros(design.shape[1])
    expected_s = np.maximum(time_s, 1e-6)  # at first, which gives an outlier little weight
    for _ in range(_ROUNDS if len(time_s) else 0):
        weights = is_usual(time_s / expected_s, most_outliers) / expected_s
        fit = nonnegative(design * weights[:, None], time_s * weights)
        expected_s = np.maximum(design @ fit, max(float(np.median(time_s)) / FAR, 1e-6))
    return fit


def columns(*values: object) -> Floats:
    """A design, from arrays and constants."""
    return np.column_stack(np.broadcast_arrays(*(np.asarray(value, float) for value in values)))


def scatter_of(time_s: Floats, mean_s: Floats) -> Floats:
    """Evenly spaced quantiles of these times over their fits, without the far outliers. Their mean is 1."""
    usual = (time_s < FAR * mean_s) & (time_s > 0)
    if not usual.any():
        return np.ones(1)
    ratios = np.quantile(time_s[usual] / mean_s[usual], (np.arange(_QUANTILES) + 0.5) / _QUANTILES)
    return np.asarray(ratios / ratios.mean())

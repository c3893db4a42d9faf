"""Confidence intervals for the change between two noisy figures (Welch's t)."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from harness.analysis.base.stats import student_95, student_p

_Z95 = 1.96
_MANY_DEGREES = 1e6


@dataclass(frozen=True)
class Noise:
    """One independent source of error."""

    standard_error: float
    degrees: float = math.inf


@dataclass(frozen=True)
class Interval:
    low: float
    high: float
    p_value: float


def of_mean(sd: float, n: int) -> Noise:
    return Noise(sd / math.sqrt(n), n - 1)


def of_repeats(values: Sequence[float]) -> Noise | None:
    """The relative error of their mean."""
    if len(values) < 2 or min(values) <= 0:
        return None
    return of_mean(statistics.stdev(values) / statistics.fmean(values), len(values))


def of_half_width(half_width: float) -> Noise:
    """An error that is known as the half-width of a 95% interval."""
    return Noise(half_width / _Z95)


def of_difference(difference: float, noises: Sequence[Noise]) -> Interval:
    variance = sum(noise.standard_error**2 for noise in noises)
    if not variance:
        return Interval(difference, difference, float(not difference))
    spread = sum((noise.standard_error**2 / variance) ** 2 / noise.degrees for noise in noises)
    degrees = 1 / max(spread, 1 / _MANY_DEGREES)
    half_width = student_95(degrees) * math.sqrt(variance)
    p_value = student_p(difference / math.sqrt(variance), degrees)
    return Interval(difference - half_width, difference + half_width, p_value)


def of_change(a: float, b: float, relative_noises: Sequence[Noise]) -> Interval:
    """The interval of b / a - 1. It is found on a log scale, so swapping a and b gives the reciprocal."""
    logs = of_difference(math.log(b / a), relative_noises)
    return Interval(math.expm1(logs.low), math.expm1(min(logs.high, 100)), logs.p_value)

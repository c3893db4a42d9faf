"""A figure in one run, with its noise."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from harness.analysis.base.stats import Stats
from harness.analysis.runfolder.records import Phase
from harness.analysis.schema.comparison import NoiseBasis
from harness.analysis.schema.energy import Energy
from harness.analysis.schema.summary import Cell

_Z95 = 1.96
_P90_ERROR = 1.71  # the standard error of a normal sample's 90th percentile, over that of its mean


@dataclass(frozen=True)
class Noise:
    """One independent source of error."""

    standard_error: float
    degrees: float = math.inf


@dataclass(frozen=True)
class Sampled:
    value: float | None = None
    n: int | None = None  # repeats or steps
    noise: Noise | None = None  # relative
    basis: NoiseBasis = "repeats"
    resolved: bool = True
    noise_above: Noise | None = None  # only of a load's figure, whose `noise` is that below it

    def per(self, divisor: float) -> "Sampled":
        return replace(self, value=self.value and self.value / divisor)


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


def mean(stats: Stats | None) -> Sampled | None:
    if not stats or stats["mean"] <= 0:
        return None
    return Sampled(stats["mean"], len(stats["per_repeat"]), of_repeats(stats["per_repeat"]))


def p90(stats: Stats | None) -> Sampled | None:
    """A summary that an earlier release saved has only each repeat's mean to show the noise."""
    if not stats or stats["p90"] <= 0:
        return None
    noise = of_repeats(stats.get("per_repeat_p90", stats["per_repeat"]))
    wider = noise and replace(noise, standard_error=_P90_ERROR * noise.standard_error)
    return Sampled(stats["p90"], len(stats["per_repeat"]), wider)


def size(peak_bytes: int | None, repeats: int) -> Sampled | None:
    """A peak is one value for all repeats, so the allowance for drift is all its noise."""
    return Sampled(peak_bytes, repeats, Noise(0), "assumed") if peak_bytes else None


def cell_energy(cell: Cell) -> Sampled | None:
    repeats = cell["repeat_j_per_output_token"]
    noise = of_repeats(repeats["per_repeat"]) if repeats else None
    return from_sensor(cell["j_per_output_token"], cell, cell["repeats"], noise)


def phase_energy(phase: Phase, energy: Energy, n: int) -> Sampled | None:
    per_token = {"prefill": energy["j_per_input_token"], "decode": energy["j_per_output_token"]}
    return from_sensor(per_token.get(phase), energy, n)


def from_sensor(value: float | None, energy: Energy, n: int, repeats: Noise | None = None) -> Sampled | None:
    """The sensor's interval already holds the noise between repeats, so the wider of the two counts."""
    joules, low, high = energy["energy_j"], energy["energy_low_j"], energy["energy_high_j"]
    if not value or value < 0 or not joules:
        return None
    if low is None or high is None:
        return Sampled(value, n, repeats, resolved=False)
    sensor = of_half_width((high - low) / 2 / joules)
    noise = repeats if repeats and repeats.standard_error > sensor.standard_error else sensor
    return Sampled(value, n, noise, "sensor" if noise is sensor else "repeats", energy["resolved"] is not False)

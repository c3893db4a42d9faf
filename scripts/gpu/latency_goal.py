"""The goal for a cell's latency: within 3% of the bare processes', or within their standard deviation."""

import itertools
import math
import statistics
from collections.abc import Callable, Sequence

from harness.analysis.compare import interval
from harness.analysis.runfolder.records import Generation

TOLERANCE = 0.03

Times = Sequence[float]
Centre = Callable[[Times], float]


def wall_ms(generation: Generation) -> float:
    return (generation.repeat.end_ns - generation.repeat.start_ns) / 1e6


def in_turn_order(processes: Sequence[Times]) -> list[float]:
    return [ms for turn in itertools.zip_longest(*processes) for ms in turn if ms is not None]


def allowed_ms(bare_ms: float, spread_ms: float) -> float:
    return max(TOLERANCE * bare_ms, spread_ms)


def margin_ms(ours: Times, theirs: Times, centre: Centre = statistics.fmean) -> float:
    """How far inside the goal the cell is; below 0 is a miss. Means are compared, since a report gives means."""
    return allowed_ms(centre(theirs), statistics.stdev(theirs)) - abs(centre(ours) - centre(theirs))


def is_met_without_drift(ours: Times, theirs: Times) -> bool:
    """The deviation is taken within pairs of successive turns, so a host that changes speed does not widen the goal."""
    pairs = zip(theirs[::2], theirs[1::2], strict=False)
    spread, mean = math.sqrt(statistics.fmean(map(statistics.variance, pairs))), statistics.fmean(theirs)
    return abs(statistics.fmean(ours) - mean) <= allowed_ms(mean, spread)


def doubt(ours: Times, theirs: Times) -> float:
    """The log of how near the verdict is to turning over, by the normal density. A hit and a miss count alike."""
    variance = sum(statistics.variance(times) / len(times) for times in (ours, theirs))
    return -(margin_ms(ours, theirs) ** 2) / (2 * variance) if variance else -math.inf


def change_over_cells(cells: Sequence[tuple[Times, Times]]) -> tuple[float, float]:
    """The geometric mean of the turns' ratios, less 1, and half its 95% interval. Each cell has the same weight."""
    logs = [[math.log(mine / bare) for mine, bare in zip(*cell, strict=True)] for cell in cells]
    noises = [interval.of_mean(statistics.stdev(turns) / len(logs), len(turns)) for turns in logs]
    return math.expm1(statistics.mean(map(statistics.mean, logs))), interval.of_difference(0, noises).high

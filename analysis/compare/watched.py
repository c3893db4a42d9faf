"""Changes between watched servers. Nobody chose their traffic, so they are judged only where it was alike."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from harness.analysis.base.stats import ratio
from harness.analysis.compare import notes
from harness.analysis.compare.change import FigureId, bare_change, change_with_noise
from harness.analysis.compare.samples import Noise, Sample, allowance
from harness.analysis.runfolder.cell import CellId
from harness.analysis.schema.comparison import Change, Metric
from harness.analysis.schema.serving import STRETCHES, Load
from harness.analysis.schema.summary import Summary
from harness.analysis.schema.watch import Period

_Row = Load | Period
_Weighted = tuple[float | None, float | None]  # a row's figure, and how much it counts
_FEWEST_PERIODS = 3


def _mean(key: Literal["ttft_ms", "tpot_ms", "e2e_ms"]) -> Callable[[_Row], _Weighted]:
    """A histogram's mean is exact, and its percentiles are not."""
    return lambda row: (stats["mean"], stats["n"]) if (stats := row[key]) else (None, None)


_READ: dict[Metric, Callable[[_Row], _Weighted]] = {
    "ttft_ms": _mean("ttft_ms"),
    "tpot_ms": _mean("tpot_ms"),
    "e2e_ms": _mean("e2e_ms"),
    "tokens_per_s": lambda row: (row["tokens_per_s"], row["duration_s"]),
    "j_per_token": lambda row: (row["j_per_output_token"], row["output_tokens"]),
}


def watched_changes(
    a: Load, b: Load, runs: tuple[Summary, Summary], note: str | None, drift: float
) -> Iterator[Change]:
    """Where either's figures are from metrics. Periods take the place of a load's stretches."""
    cell = CellId.of_load(a["name"])
    for metric, read in _READ.items():
        in_a, in_b = _sample(read, a, runs[0]["periods"]), _sample(read, b, runs[1]["periods"])
        figure = FigureId(cell, None, metric)
        if in_a.noise and in_b.noise:
            yield change_with_noise(figure, in_a, in_b, [in_a.noise, in_b.noise, allowance(drift)], "stretches", note)
        elif in_a.value is not None:
            yield bare_change(figure, in_a, in_b, note or notes.FEW_REQUESTS)
    # The share has a check of its own, a miss of the SLO; and the cost follows from the throughput.
    shown: tuple[Literal["slo_share", "cost_per_million_tokens"], ...] = ("slo_share", "cost_per_million_tokens")
    for key in shown:
        if a[key] is not None and b[key] is not None:
            samples = Sample(a[key], a["completed"]), Sample(b[key], b["completed"])
            yield bare_change(FigureId(cell, None, key), *samples, notes.ONLY_SHOWN)


def _sample(read: Callable[[_Row], _Weighted], load: Load, periods: Sequence[Period]) -> Sample:
    sample = Sample(read(load)[0], load["completed"], basis="stretches")
    known = np.array([pair for pair in map(read, periods) if pair[0] is not None and pair[1]], float)
    if not sample.value or len(known) < _FEWEST_PERIODS:
        return sample
    stretches = np.array_split(known, min(STRETCHES, len(known)))
    off = [np.dot(part[:, 0] - sample.value, part[:, 1]) for part in stretches]
    error = ratio(float(np.std(off, ddof=1)) * math.sqrt(len(off)), sample.value * float(known[:, 1].sum())) or 0
    return replace(sample, noise=Noise(error, len(off) - 1))

"""The joules of simulated steps: what their work costs above idle, held down by the GPU's power limit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from harness.analysis.base.stats import total
from harness.analysis.energy.costmodel import FEWEST_BINS
from harness.analysis.powerlog.model import Floats
from harness.analysis.predict.samples import LoadSamples, RunSamples
from harness.analysis.steptime.gputime import GpuTime
from harness.analysis.steptime.leastsquares import columns, nonnegative
from harness.analysis.steptime.shapes import StepShapes

_AT_THE_LIMIT = 0.95
_REQUESTS = 2  # their place among `_terms`


@dataclass(frozen=True)
class PowerDraw:
    """Of one replica's GPUs together."""

    idle_w: float
    limit_w: float
    each_j: Floats  # for each of `_terms`

    @classmethod
    def fit(cls, runs: Sequence[RunSamples], gpu: GpuTime) -> Self | None:
        """None with too little of a power log. The idle power and the limit are the first run's."""
        metered = [(run, load, load.bins_j) for run in runs for load in run.loads if load.bins_j is not None]
        if sum(len(bins_j) for _, _, bins_j in metered) < FEWEST_BINS:
            return None
        limit_w = total(one["power_limit_w"] for one in runs[0].run["gpus"]) or np.inf
        is_idle_known = all(run.idle_w is not None for run, _, _ in metered)
        design = np.vstack([_mean_terms(load, gpu) for _, load, _ in metered])
        power_w = np.concatenate([bins_j / np.diff(load.edges_s) for _, load, bins_j in metered])
        idle_w = np.concatenate(
            [np.full(len(bins_j), run.idle_w if is_idle_known else 0) for run, _, bins_j in metered]
        )
        design = np.hstack([design, np.full((len(design), 1), not is_idle_known)])
        # A bin at the limit shows only that its work would have drawn at least that.
        counts = np.ones(len(design), bool)
        for _ in range(3):
            fit = nonnegative(design[counts], (power_w - idle_w)[counts])
            counts = (power_w < _AT_THE_LIMIT * limit_w) | (design @ fit + idle_w < limit_w)
        return cls(float(idle_w[0] + fit[-1]), limit_w, fit[:-1])

    def with_requests_times(self, factor: float) -> Self:
        each_j = self.each_j.copy()
        each_j[_REQUESTS] *= factor
        return replace(self, each_j=each_j)

    def above_idle_j(self, work: StepShapes, gpu_s: Floats) -> Floats:
        """What each step would take with no limit."""
        return np.asarray(_terms(work, gpu_s) @ self.each_j)

    def power_w(self, above_idle_w: Floats) -> Floats:
        return np.asarray(np.minimum(self.idle_w + above_idle_w, self.limit_w))


def _terms(work: StepShapes, gpu_s: Floats) -> Floats:
    """The GPU's time stands for the weights that a step reads, which in an expert model grow with its tokens."""
    return columns(gpu_s, work.padded_tokens, work.requests, work.context_tokens, work.attention_pairs)


def _mean_terms(load: LoadSamples, gpu: GpuTime) -> Floats:
    """A second's worth, in each bin."""
    terms = _terms(load.work, gpu.of_steps(load.work))
    sums = columns(*(load.joined.running_sum(term).until(load.edges_s) for term in terms.T))
    return np.asarray(np.diff(sums, axis=0) / np.diff(load.edges_s)[:, None])

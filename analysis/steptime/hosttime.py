"""The host's time for a step, in each kind of graph, and the pace that it and the GPU keep together."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from harness.analysis.powerlog.model import Floats
from harness.analysis.steptime.leastsquares import FAR, RARE, columns, fit_times, scatter_of
from harness.analysis.steptime.shapes import GRAPH_KINDS, NO_GRAPH, MeasuredTimes, StepShapes

_LEAST_GAP_S = 1e-6  # simulated time must pass, whatever a log says
_FEWEST = 10
_JITTERS = np.linspace(0, 0.6, 25)


@dataclass(frozen=True)
class HostTime:
    gap_s: float  # between steps, to read one's output and schedule the next
    gap_request_s: float
    launch_s: tuple[float, ...]  # for each kind of graph. One that the run never showed has that of the slowest
    request_s: float
    prefill_token_s: float
    scatter: Floats  # evenly spaced quantiles of a prompt step's time over its mean
    jitter: float  # how much the two delay each other when they take about as long, as a share of the host's time

    @classmethod
    def fit(cls, work: StepShapes, times: MeasuredTimes, gpu_s: Floats, *, overlaps: bool = True) -> Self:
        decodes = np.isfinite(times.gap_s) & (work.prefill_tokens == 0)
        gap_design = columns(1, work.requests)
        # Without overlap nothing hides a long gap, while much of a launch runs beside the GPU's work.
        most_outliers = 1.0 if overlaps else RARE
        gap = np.maximum(fit_times(gap_design[decodes], times.gap_s[decodes], most_outliers), [_LEAST_GAP_S, 0])
        # What a step adds to the usual gap, as by admitting a request, delays it as its launch does.
        host_s = np.maximum(times.host_s + np.nan_to_num(times.gap_s - gap_design @ gap), 0)
        is_kind = work.kind[:, None] == np.arange(len(GRAPH_KINDS))
        design = np.hstack([is_kind, columns(work.requests, work.prefill_tokens)])
        own = ~_may_have_waited(work, times)
        fit = fit_times(design[own], host_s[own], RARE)
        launch_s = np.where(is_kind.any(axis=0), fit[:-2], fit[:-2].max())
        mean_s = design @ fit
        prompts = own & (work.prefill_tokens > 0)
        scatter = scatter_of(host_s[prompts], mean_s[prompts])
        steady = np.isfinite(times.period_s)
        jitter = _jitter(times.period_s[steady], gpu_s[steady], (mean_s + gap_design @ gap)[steady])
        (gap_s, gap_request_s), (request_s, prefill_token_s) = gap.tolist(), fit[-2:].tolist()
        return cls(gap_s, gap_request_s, tuple(launch_s.tolist()), request_s, prefill_token_s, scatter, jitter)


def overlapped_s(gpu_s: float, host_s: float, jitter: float) -> float:
    """The mean time of a step while the host launches the next: the slower one's, and more when the two are close."""
    return (gpu_s + host_s + math.hypot(gpu_s - host_s, jitter * host_s)) / 2


def _may_have_waited(work: StepShapes, times: MeasuredTimes) -> NDArray[np.bool_]:
    """CUDA queues only so many launches. So outside graphs, a host that is a whole step ahead may wait for the GPU."""
    outside = work.kind == NO_GRAPH
    if not outside.any():
        return np.zeros(len(outside), bool)
    is_ahead = outside & (times.lead_s > np.quantile(times.host_s[outside], 0.25))
    return np.asarray(is_ahead & (np.count_nonzero(outside & ~is_ahead) >= _FEWEST))


def _jitter(period_s: Floats, gpu_s: Floats, host_s: Floats) -> float:
    """The one that explains best how long runs of decode steps took, in groups of a like balance between the two."""
    usual = np.flatnonzero(period_s < FAR * np.maximum(gpu_s, host_s))
    if not len(usual):
        return 0.0
    balance = np.arctan2(host_s[usual], gpu_s[usual])  # ordered as their ratio, but the GPU's time may be 0
    groups = np.array_split(usual[np.argsort(balance)], min(len(usual), 20))
    means = [(float(gpu_s[at].mean()), float(host_s[at].mean()), float(period_s[at].mean())) for at in groups]

    def misfit(jitter: float) -> float:
        return sum((overlapped_s(gpu, host, jitter) / period - 1) ** 2 for gpu, host, period in means)

    return float(min(_JITTERS, key=misfit))

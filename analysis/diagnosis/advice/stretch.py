"""The parts of a long run that are fitted and simulated for its advice, so that the cost has a limit."""

from dataclasses import replace

import numpy as np

from harness.analysis.serving.replicas import join_replicas
from harness.analysis.serving.results import LoadAnalysis, ServingAnalysis

_MOST_REQUESTS = 2_000
_MOST_STEPS = 50_000  # of one load
_MOST_FITTED_STEPS = 200_000  # of all


def to_simulate(load: LoadAnalysis) -> LoadAnalysis:
    """Only its `requests` are cut."""
    return _stretch(load, _MOST_STEPS)


def for_fitting(serving: ServingAnalysis) -> ServingAnalysis:
    most_steps = min(_MOST_STEPS, _MOST_FITTED_STEPS // len(serving.loads))
    loads = []
    for load in serving.loads:
        if load.steps and (cut := _stretch(load, most_steps)) is not load:
            loads.append(replace(cut, steps=join_replicas(cut.requests, serving.step_logs)))
        else:
            loads.append(load)
    return replace(serving, loads=loads)


def _stretch(load: LoadAnalysis, most_steps: int) -> LoadAnalysis:
    """The slowest, where the limits bind. But a queue that keeps growing can only be simulated from its start."""
    timed, steps = load.requests, sum(len(one.joined.end_s) for one in load.steps.replicas) if load.steps else 0
    count = min(_MOST_REQUESTS, max(len(timed) * most_steps // max(steps, 1), 1))
    if count >= len(timed):
        return load
    first = 0
    if not load.row["queue_growing"]:
        summed_ms = np.append(0, np.cumsum(np.nan_to_num(timed.latencies.e2e_ms)))
        first = int(np.argmax(summed_ms[count:] - summed_ms[:-count]))
    return replace(load, requests=timed.part(slice(first, first + count)).from_first_arrival())

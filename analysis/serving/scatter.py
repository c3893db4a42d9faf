"""How much a load's throughput and shares would differ in another run. Requests in a queue are not independent."""

import math

import numpy as np
from numpy.typing import NDArray

from harness.analysis.schema.serving import STRETCHES
from harness.analysis.serving.requests import TimedRequests


def share_error(hits: NDArray[np.bool_]) -> float | None:
    """The standard error of their share. They are in order of arrival, and misses come in runs."""
    if len(hits) < STRETCHES:
        return None
    between = np.std([stretch.mean() for stretch in np.array_split(hits, STRETCHES)], ddof=1) / math.sqrt(STRETCHES)
    share = (hits.sum() + 2) / (len(hits) + 4)  # Agresti and Coull: no miss among a few does not prove a share of 1
    return max(float(between), math.sqrt(share * (1 - share) / len(hits)))


def throughput_error(timed: TimedRequests) -> float | None:
    """The standard error of output tokens a second, from the scatter between stretches of the load's time."""
    done = timed.completed
    if done.sum() < 2 or not timed.duration_s:
        return None
    tokens = timed.numbers("output_tokens")[done]
    first_s, last_s = timed.seconds("first")[done], timed.seconds("last")[done]
    stream_s = np.maximum(last_s - first_s, 1e-9)
    edges_s = np.linspace(0, timed.duration_s, STRETCHES + 1)[1:-1]
    so_far = [0, *(tokens @ np.clip((edge_s - first_s) / stream_s, 0, 1) for edge_s in edges_s), tokens.sum()]
    error = float(np.std(np.diff(so_far), ddof=1)) * math.sqrt(STRETCHES) / timed.duration_s
    if timed.entry["concurrency"]:
        return error
    # An open load sends a fixed count, so bunching evens out. The lengths and the time to drain remain.
    lengths = np.std(tokens, ddof=1) / math.sqrt(len(tokens))
    drain = tokens.mean() * np.nanstd(timed.latencies.e2e_ms) / 1e3 / timed.duration_s
    return min(error, math.hypot(lengths, drain) * len(tokens) / timed.duration_s)

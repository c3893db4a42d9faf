"""Joins the routing that our hook recorded to a trace's steps, and sums it for each row."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from harness.analysis.runfolder.routing import RoutingRow
from harness.analysis.trace.results import Attribution

_ENOUGH = 0.5  # of a row's steps
_AHEAD = 3  # steps that the host may have begun and the GPU has not


@dataclass(frozen=True)
class Routed:
    """Means over the layers and the steps."""

    touched: float
    for_padding: float
    imbalance: float


def routed_rows(attribution: Attribution) -> dict[int, Routed]:
    """By the index of a row of phases."""
    return {
        row: _mean(steps)
        for row, steps in _by_row(attribution).items()
        if len(steps) >= _ENOUGH * attribution.phases[row]["steps"]
    }


def _by_row(attribution: Attribution) -> dict[int, list[RoutingRow]]:
    """A step's record is the last of its size that the host began before the step's first work."""
    routing, steps = attribution.routing, attribution.steps
    if not routing:
        return {}
    epochs_ns = np.array([trace["epoch_ns"] or 0 for trace in attribution.traces], np.int64)
    began_ns = np.array([record.began_ns for record in routing], np.int64)
    begun = np.searchsorted(began_ns, steps.start_ns + epochs_ns[steps.trace], "right")
    tokens = steps.prefill_tokens + steps.decode_tokens
    by_row, taken = defaultdict(list), set[int]()
    for row, count, end in zip(steps.row.tolist(), tokens.tolist(), begun.tolist(), strict=True):
        latest_first = reversed(range(max(end - _AHEAD, 0), end))
        own = next((at for at in latest_first if at not in taken and _is_of(routing[at], count)), None)
        if own is not None:
            taken.add(own)
            by_row[row].append(routing[own])
    return by_row


def _is_of(record: RoutingRow, tokens: int) -> bool:
    return record.tokens == tokens and min(record.layers, record.chosen, record.choices) > 0


def _mean(steps: list[RoutingRow]) -> Routed:
    return Routed(
        touched=float(np.mean([step.touched / step.layers for step in steps])),
        for_padding=float(np.mean([(step.touched - step.chosen) / step.layers for step in steps])),
        imbalance=float(np.mean([step.busiest / step.layers / (step.choices / step.chosen) for step in steps])),
    )

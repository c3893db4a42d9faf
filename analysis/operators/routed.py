"""Joins the routing that our hook recorded to a trace's steps, and sums it for each row."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from harness.analysis.runfolder.routing import RoutingRow
from harness.analysis.trace.results import Attribution

_ENOUGH = 0.5  # of a row's steps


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
    """A step's record is the last that the host began before the step's first work. It serves no second step."""
    routing, steps = attribution.routing, attribution.steps
    if not routing:
        return {}
    epochs_ns = np.array([trace["epoch_ns"] or 0 for trace in attribution.traces], np.int64)
    began_ns = np.array([record.began_ns for record in routing], np.int64)
    latest = np.searchsorted(began_ns, steps.start_ns + epochs_ns[steps.trace], "right") - 1
    records, first_steps = np.unique(latest, return_index=True)
    by_row = defaultdict(list)
    for record, step in zip(records.tolist(), first_steps.tolist(), strict=True):
        if record >= 0 and _can_be_of(routing[record], int(steps.prefill_tokens[step])):
            by_row[int(steps.row[step])].append(routing[record])
    return by_row


def _can_be_of(record: RoutingRow, prefill_tokens: int) -> bool:
    return min(record.layers, record.chosen, record.choices) > 0 and record.tokens >= prefill_tokens


def _mean(steps: list[RoutingRow]) -> Routed:
    return Routed(
        touched=float(np.mean([step.touched / step.layers for step in steps])),
        for_padding=float(np.mean([(step.touched - step.chosen) / step.layers for step in steps])),
        imbalance=float(np.mean([step.busiest / step.layers / (step.choices / step.chosen) for step in steps])),
    )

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


def tokens_by_row(attribution: Attribution) -> dict[int, list[int]]:
    """Each step's tokens, for the rows whose ranges count them all."""
    steps, by_row = attribution.steps, defaultdict[int, list[int]](list)
    tokens = np.maximum(steps.prefill_tokens, 0) + np.maximum(steps.decode_tokens, 0)
    for row, count in zip(steps.row.tolist(), tokens.tolist(), strict=True):
        by_row[row].append(count)
    return {row: own for row, own in by_row.items() if all(own) and len(own) == attribution.phases[row]["steps"]}


def routing_fault(attribution: Attribution) -> str | None:
    """Why the records that there are cannot be believed."""
    if not all(map(_is_possible, attribution.routing)):
        return "has counts that no router can give"
    is_counted = any(record.choices for record in attribution.routing)
    if is_counted and len(attribution.steps.row) and not _by_row(attribution):
        return "has none of the traced steps"
    return None


def _is_possible(record: RoutingRow) -> bool:
    within_choices = max(record.chosen, record.busiest) <= record.choices
    none_or_all = not record.choices or min(record.layers, record.chosen, record.busiest) > 0
    return record.chosen <= record.touched and within_choices and none_or_all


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

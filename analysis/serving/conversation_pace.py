"""When a load of conversations runs at its rate: after the first have had all turns, and until none begins any more."""

from dataclasses import replace

import numpy as np

from harness.analysis.serving.requests import TimedRequests


def turns_each(timed: TimedRequests) -> float:
    """The mean that its conversations were to have; 1 for independent requests."""
    turns = timed.numbers("turns")[timed.numbers("turn") == 1]
    return float(turns.mean()) if len(turns) else 1.0


def last_turn_s(timed: TimedRequests) -> float:
    """From a conversation's start to its last turn, less any queue: with a short wait for each first token."""
    turns, done = timed.numbers("turn"), timed.completed
    if not (turns > 1).any() or not done.any():
        return 0.0
    order = np.lexsort((turns, timed.numbers("conversation")))
    planned_s, first_s, end_s = (timed.seconds(name) for name in ("planned", "first", "end"))
    think_s = (planned_s[order][1:] - end_s[order][:-1])[turns[order][1:] > 1]
    answer_s = np.quantile((first_s - planned_s)[done], 0.1) + np.mean((end_s - first_s)[done])
    return float((turns_each(timed) - 1) * (think_s.mean() + answer_s))


def beginning_s(timed: TimedRequests) -> float:
    """For how long conversations began. Each stands for the gap after it."""
    begun_s = timed.seconds("planned")[timed.numbers("turn") == 1]
    return float(begun_s.max() * len(begun_s) / (len(begun_s) - 1)) if len(begun_s) > 1 else 0.0


def steady_part(timed: TimedRequests) -> TimedRequests | None:
    """As a load of independent requests, at the rate that its conversations ask for. None if that is too short."""
    from_s, until_s = last_turn_s(timed), beginning_s(timed)
    planned_s = timed.seconds("planned")
    part = timed.part(slice(*np.searchsorted(planned_s, [from_s, until_s])))
    if until_s < 2 * from_s or len(part) < 2 or not part.completed.any():
        return None
    rate = turns_each(timed) * float((timed.numbers("turn") == 1).sum()) / until_s
    origin_ns = timed.origin_ns + round(from_s * 1e9)
    return replace(part, entry={**timed.entry, "rate": rate, "arrivals_end_ns": None}, origin_ns=origin_ns)

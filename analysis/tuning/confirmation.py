"""The winner's gain over the baseline, from fresh runs alone: the trials chose the winner, and so flatter it.

Each run is one observation, since a start of an engine differs from the next by more than its requests show. Both sides
have as many runs and are taken to be as noisy, which gives Student's t with 2n - 2 degrees of freedom.
"""

import math
import statistics
from collections.abc import Sequence
from typing import Literal

from harness.analysis.base.stats import known, ratio
from harness.analysis.compare.change import Interval, of_change, of_difference
from harness.analysis.compare.samples import Noise
from harness.analysis.schema.tuning import Best, Conclusion, Gain, Round, Trial, TuneGoal
from harness.analysis.tuning.goals import GOALS

FEWEST_ROUNDS = 2
Side = Literal["baseline", "winner"]


def turns(number: int) -> tuple[Side, Side]:
    """The order within a round, from 1. It alternates, so that a steady drift favours neither side."""
    return ("baseline", "winner") if number % 2 else ("winner", "baseline")


def judge(best: Trial, baseline: Trial, rounds: Sequence[Round], goal: TuneGoal, command: str) -> Best:
    usable = [one for one in rounds if _is_usable(one, best)]
    gain, interval = _gain(usable, goal)
    verdict = "baseline" if best["name"] == baseline["name"] else _verdict(rounds, interval, goal)
    others = {other: _gain(usable, other)[0] for other in GOALS if other != goal}
    return Best(
        name=best["name"],
        settings=best["settings"],
        **gain,
        confirmed=verdict == "confirmed",
        verdict=verdict,
        others={name: other for name, other in others.items() if other["winner"] is not None},
        greedy_agreement=best["greedy_agreement"],
        command=command,
        rounds=list(rounds),
    )


def _is_usable(one: Round, best: Trial) -> bool:
    return all(
        run["status"] == "done" and run["hardware"] == best["hardware"] for run in (one["baseline"], one["winner"])
    )


def _verdict(rounds: Sequence[Round], interval: Interval | None, goal: TuneGoal) -> Conclusion:
    if any(one["winner"]["meets_slo"] is False for one in rounds):
        return "missed_slo"
    if not interval or any(one["winner"]["status"] != "done" for one in rounds):
        return "unchecked"
    if interval.low <= 0 <= interval.high:
        return "within_noise"
    return "confirmed" if GOALS[goal].merit(interval.low) > 0 else "worse"


def _gain(rounds: Sequence[Round], goal: TuneGoal) -> tuple[Gain, Interval | None]:
    """Only the interval's side of 0 has a meaning for the caller."""
    before = known(one["baseline"]["figures"][goal] for one in rounds)
    after = known(one["winner"]["figures"][goal] for one in rounds)
    if not FEWEST_ROUNDS <= len(rounds) == len(before) == len(after):
        return Gain(baseline=None, winner=None, change=None, low=None, high=None), None
    if min(*before, *after) > 0:
        a, b = statistics.geometric_mean(before), statistics.geometric_mean(after)
        interval = of_change(a, b, [_noise(list(map(math.log, before)), list(map(math.log, after)))])
        return Gain(baseline=a, winner=b, change=b / a - 1, low=interval.low, high=interval.high), interval
    a, b = statistics.fmean(before), statistics.fmean(after)  # a goodput can be 0, which has no logarithm
    interval = of_difference(b - a, [_noise(before, after)])
    low, high = ratio(interval.low, a), ratio(interval.high, a)
    return Gain(baseline=a, winner=b, change=ratio(b - a, a), low=low, high=high), interval


def _noise(before: Sequence[float], after: Sequence[float]) -> Noise:
    variance = statistics.variance(before) + statistics.variance(after)
    return Noise(math.sqrt(variance / len(before)), 2 * len(before) - 2)

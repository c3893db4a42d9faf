"""Which load comes next in a search for the capacity.

Short probes double or halve the rate, then close in. Near the capacity a short load can go either way, so the last
steps take long ones. The search ends when a rate has held for long, and one just above it has missed beyond doubt.

A miss may be the arrivals' bad luck or the server's hiccup. A short load is tried again for longer, which outweighs
both. A long one is sent again as it was: only a hiccup then goes away, so luck gets no second chance.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from harness.analysis.runfolder.load import LoadEntry
from harness.analysis.schema.serving import Slo
from harness.analysis.serving import client, scatter
from harness.analysis.serving.capacity import RateOutcome, missed_rates
from harness.analysis.serving.conversation_pace import last_turn_s, turns_each
from harness.analysis.serving.pace import BATCH_LIVES, SETTLED_LIVES, pace_of, request_life_s
from harness.analysis.serving.percentiles import FEWEST_FOR_P99
from harness.analysis.serving.requests import TimedRequests
from harness.analysis.serving.slo import is_narrow
from harness.analysis.traffic.entries import add_load
from harness.analysis.traffic.settings import TrafficSettings

FIRST_RATE = 4.0
MOST_PROBES = 40
_LOWEST_RATE = 0.01
_NEAR, _CLOSE_ENOUGH = 1.2, 1.05  # the ratio of the rates on either side
_MOST_TRIES = 4  # of one rate
_MOST_UNSETTLED = 3
_ALONE = 0.1  # with so few requests under way on average, a lower rate cannot make them faster
_SHORT_S, _SHORT_REQUESTS = 10, 30
_LONG_S = 30
_LONG_REQUESTS = 2000  # of Poisson arrivals; burstier ones need more
_LONGEST_S = 600  # to get that many; the fewest that bound a p99 may take longer
_LONGEST_FOR_P99_S = 3600


class Probe(NamedTuple):
    rate: float
    duration_s: float | None  # None where the user has set the loads' length
    seed: int
    speed: float | None = None  # of a replay, which then has that rate

    def add_to(self, loads: list[LoadEntry]) -> LoadEntry:
        entry = add_load(loads, rate=self.rate, speed=self.speed)
        entry.update({"probe": True, "duration_s": self.duration_s, "seed": self.seed})
        return entry


@dataclass(frozen=True)
class Tried:
    """What the search knows of one load."""

    outcome: RateOutcome
    sent_as: Probe
    life_s: float  # of a request, or a conversation
    ended_early: bool
    narrow: bool  # another such load could well have gone the other way
    slow_alone: bool  # most requests missed the SLO though they had the server to themselves
    turns: float = 1.0  # the requests that one arrival brings

    @classmethod
    def of(cls, timed: TimedRequests, slo: Slo, run_seed: int) -> Self:
        entry, judged, sustained = timed.entry, client.judge(timed, slo), pace_of(timed).sustained
        rate, life_s = entry["rate"] or 0.0, request_life_s(timed)
        turns = turns_each(timed)
        client_limited = client.is_client_limited(timed, slo)
        within = judged.within[judged.counted]
        return cls(
            RateOutcome(rate, len(timed), entry["probe"], judged.meets_slo, sustained, client_limited),
            Probe(rate, entry["duration_s"], run_seed if entry["seed"] is None else entry["seed"], entry["speed"]),
            life_s + last_turn_s(timed),
            ended_early=entry["error"] is not None,
            narrow=sustained is not False and _may_be_chance(within, slo),
            slow_alone=bool(rate * turns * life_s < _ALONE and 2 * within.sum() <= timed.completed.sum()),
            turns=turns,
        )

    @property
    def duration_s(self) -> float:
        return self.sent_as.duration_s or self.outcome.sent / self.turns / self.outcome.rate


def _may_be_chance(within: NDArray[np.bool_], slo: Slo) -> bool:
    error = scatter.share_error(within)
    return error is None or is_narrow(float(within.mean()), error, slo.share)


class RateBracket(NamedTuple):
    low: float | None  # the highest rate that did not miss, below `high`
    high: float | None  # the lowest that missed, never settled, or was too much for the client

    def is_within(self, ratio: float) -> bool:
        return bool(self.low and self.high and self.high <= ratio * self.low)


def bracket(tried: Sequence[Tried]) -> RateBracket:
    outcomes = [each.outcome for each in tried]
    ceiling = min(missed_rates(outcomes) | _never_settled(outcomes), default=math.inf)
    low = max((each.rate for each in outcomes if each.rate < ceiling and each.meets_slo), default=None)
    high = min((each.rate for each in outcomes if each.rate > (low or 0)), default=None)
    return RateBracket(low, high)


def _never_settled(outcomes: Sequence[RateOutcome]) -> set[float]:
    """A server that is still filling after ever longer tries is at its very limit, or past it."""
    unsettled = Counter(each.rate for each in outcomes if each.sustained is None)
    settled = {each.rate for each in outcomes if each.held}
    return {rate for rate, tries in unsettled.items() if tries >= _MOST_UNSETTLED} - settled


@dataclass(frozen=True)
class CapacitySearch:
    tried: Sequence[Tried]  # in the order in which they ran
    settings: TrafficSettings
    replay_rate: float | None = None  # at a speed of 1. Each probe is then the whole replay, at another speed

    def next_probe(self) -> Probe | None:
        """None ends the search."""
        if self.tried and self.tried[-1].outcome.meets_slo is None and not self.tried[-1].outcome.missed:
            return None  # the streams hide what the SLO limits, and would at any rate
        ends = bracket(self.tried)
        closed = ends.is_within(_CLOSE_ENOUGH)
        if ends.low and self._was_too_short(ends.low):
            return self._longer(self._at(ends.low)[-1])
        if ends.high and (miss := self._doubtful_miss(ends.high, closed=closed)):
            return self._again(miss)
        if not closed:
            rate = self._between(ends)
            return self._new_probe(rate) if rate else None
        if ends.low and not self._is_confirmed(ends.low):
            return self._new_probe(ends.low)
        return None

    def _between(self, ends: RateBracket) -> float | None:
        """Double or halve until there is a rate on either side, then bisect."""
        if ends.high is None and self.replay_rate:
            return self._faster_replay(ends.low, self.replay_rate)
        if ends.high is None:
            return 2 * ends.low if ends.low else FIRST_RATE
        if ends.low:
            return float(f"{math.sqrt(ends.low * ends.high):.3g}")
        if ends.high / 2 < _LOWEST_RATE or self._at(ends.high)[-1].slow_alone:
            return None
        return ends.high / 2

    def _faster_replay(self, held: float | None, replay_rate: float) -> float | None:
        """Once all of it arrives within a request's time, more speed changes nothing."""
        if not held:
            return self.settings.speed * replay_rate
        last = self._at(held)[-1]
        return 2 * held if last.duration_s > BATCH_LIVES * last.life_s else None

    def _was_too_short(self, rate: float) -> bool:
        tries = self._at(rate)
        return not self._has_length and tries[-1].outcome.sustained is None

    def _doubtful_miss(self, rate: float, *, closed: bool) -> Tried | None:
        """The rate's last load, if it deserves another try. A clear miss does once all rates below it have held."""
        *earlier, last = self._at(rate)
        if not last.outcome.server_missed or len(earlier) + 1 >= _MOST_TRIES:
            return None
        if any(each.sent_as == last.sent_as for each in earlier):
            return None
        if self._is_long(last):
            is_doubtful = closed and (last.narrow or last.ended_early)
        else:
            is_doubtful = closed or (last.narrow and not any(each.outcome.server_missed for each in earlier))
        return last if is_doubtful else None

    def _again(self, miss: Tried) -> Probe:
        return miss.sent_as if self._is_long(miss) else self._longer(miss)

    def _longer(self, load: Tried) -> Probe:
        probe = self._new_probe(load.outcome.rate)
        return probe._replace(duration_s=max(probe.duration_s or 0, math.ceil(2 * load.duration_s)))

    def _is_confirmed(self, rate: float) -> bool:
        """By a long load that held clearly, or by two. Loads of the user's length may be short, so it takes two."""
        tries = self._at(rate)
        if self.replay_rate or len(tries) >= _MOST_TRIES:
            return True
        held = [each for each in tries if each.outcome.held and self._is_long(each)]
        if self.settings.has_length:
            return len(held) > 1
        return len(held) > 1 or any(not each.narrow for each in held)

    def _is_long(self, load: Tried) -> bool:
        """Half will do, since a request's time grows as the search goes on."""
        return self._has_length or load.duration_s >= self._long_s(load.outcome.rate) / 2

    def _new_probe(self, rate: float) -> Probe:
        """Each try of a rate has arrivals of its own."""
        seed = self.settings.seed + len(self._at(rate))
        if self.replay_rate:
            speed = float(f"{rate / self.replay_rate:.3g}")
            return Probe(float(f"{speed * self.replay_rate:.4g}"), None, self.settings.seed, speed)
        if self.settings.has_length:
            return Probe(rate, None, seed)
        is_near = bracket(self.tried).is_within(_NEAR)
        return Probe(rate, math.ceil(self._long_s(rate) if is_near else self._short_s(rate)), seed)

    def _short_s(self, rate: float) -> float:
        return max(_SHORT_S, SETTLED_LIVES * self._life_s, _SHORT_REQUESTS / self._requests_per_s(rate))

    def _long_s(self, rate: float) -> float:
        for_share_s = min(_LONG_REQUESTS / min(self.settings.burstiness, 1) / self._requests_per_s(rate), _LONGEST_S)
        for_p99_s = min(FEWEST_FOR_P99 / self._requests_per_s(rate), _LONGEST_FOR_P99_S)
        return max(_LONG_S, 2 * SETTLED_LIVES * self._life_s, for_share_s, for_p99_s)

    def _requests_per_s(self, rate: float) -> float:
        return rate * (self.tried[-1].turns if self.tried else 1)

    def _at(self, rate: float) -> list[Tried]:
        return [each for each in self.tried if each.outcome.rate == rate]

    @property
    def _has_length(self) -> bool:
        return self.settings.has_length or self.replay_rate is not None

    @property
    def _life_s(self) -> float:
        """An overload stretches it without end, so the loads that did not miss tell it best."""
        if lives_s := [each.life_s for each in self.tried if not each.outcome.missed]:
            return max(lives_s)
        return min((each.life_s for each in self.tried), default=0.0)

"""When a load's requests come: at planned times in an open loop, or as others end in a closed one."""

import math
import random
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Self

from harness.analysis.traffic.lengths import Mix, Shape

EVEN = 1e6  # from this burstiness on, all gaps are equal
MOST_REQUESTS = 20_000_000  # in one load
_MOST_NUMBERS = 2**31  # that a record can give its requests


@dataclass(frozen=True)
class Traffic:
    """An open loop has `times_s`. A closed loop has `concurrency`, and runs until its numbers or its time are up.

    Numbers, times and concurrency count conversations where shapes have later turns. Each runs to its end.
    """

    numbers: range
    shapes: Mix | Sequence[Shape]
    times_s: Sequence[float] = ()
    concurrency: int | None = None
    duration_s: float = math.inf
    ramp_s: float = 0.0  # over which a simulated closed loop's streams begin

    def shape(self, place: int) -> Shape:
        if isinstance(self.shapes, Mix):
            return self.shapes.shape(self.numbers[place])
        return self.shapes[place]

    @property
    def requests(self) -> int:
        """Of all of its conversations, each of which is drawn for that."""
        if isinstance(self.shapes, Mix) and self.shapes.most_turns == 1:
            return len(self.numbers)
        return sum(1 + len(self.shape(place).later) for place in range(len(self.numbers)))

    def first_requests(self) -> Sequence[int]:
        """Of a whole load: the number of each conversation's first request, which its other turns follow; then an end.

        Made-up conversations are not drawn beforehand, so each has room for the longest.
        """
        if isinstance(self.shapes, Mix):
            most_turns = self.shapes.most_turns
            return range(0, most_turns * (len(self.numbers) + 1), most_turns)
        if not any(shape.later for shape in self.shapes):
            return range(len(self.numbers) + 1)
        return array("q", accumulate((1 + len(shape.later) for shape in self.shapes), initial=0))

    def split(self, most: int) -> list[Self]:
        """Equal parts, one for each process."""
        parts = min(most, self.concurrency or most, len(self.numbers))
        return [self._part(part, parts) for part in range(parts)]

    def _part(self, part: int, parts: int) -> Self:
        shapes, concurrency = self.shapes, self.concurrency
        if not isinstance(shapes, Mix):
            shapes = shapes[part::parts]
        if concurrency:
            concurrency = len(range(part, concurrency, parts))
        numbers, times_s = self.numbers[part::parts], self.times_s[part::parts]
        return replace(self, numbers=numbers, shapes=shapes, times_s=times_s, concurrency=concurrency)


def open_loop(mix: Mix, rate: float, burstiness: float, duration_s: float | None, requests: int | None) -> Traffic:
    """Gamma-distributed gaps, which at a burstiness of 1 are Poisson's.

    They are scaled to fill the time exactly. Unscaled, 100 requests would miss their rate by 10% as often as not.
    """
    count = _count(mix, requests)
    if duration_s:
        count = min(count, max(1, round(rate * duration_s)))
    draw = random.Random(mix.seed).gammavariate
    gaps = (1.0 if burstiness >= EVEN else draw(burstiness, 1) + 1e-12 for _ in range(count))
    ends = array("d", accumulate(gaps, initial=0.0))
    scale = count / rate / ends.pop()
    return Traffic(range(count), mix, array("d", (end * scale for end in ends)), duration_s=count / rate)


def closed_loop(mix: Mix, concurrency: int, duration_s: float | None, requests: int | None) -> Traffic:
    return Traffic(range(_count(mix, requests)), mix, concurrency=concurrency, duration_s=duration_s or math.inf)


def _count(mix: Mix, asked: int | None) -> int:
    return min(asked or MOST_REQUESTS, _MOST_NUMBERS // mix.most_turns)


def with_requests(mix: Mix, requests: int) -> tuple[Mix, int]:
    """And the conversations that it takes to have that many. The last may be cut short."""
    if mix.turns.least == mix.turns.most and not mix.given_delays_s:
        whole, left = divmod(requests - 1, mix.turns.most)
        return replace(mix, cut=(whole, left + 1)), whole + 1
    number = 0
    while (turns := 1 + len(mix.shape(number).later)) < requests:
        number, requests = number + 1, requests - turns
    return replace(mix, cut=(number, requests)), number + 1

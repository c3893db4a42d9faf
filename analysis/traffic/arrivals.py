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
    count = requests or MOST_REQUESTS
    if duration_s:
        count = min(count, max(1, round(rate * duration_s)))
    draw = random.Random(mix.seed).gammavariate
    gaps = (1.0 if burstiness >= EVEN else draw(burstiness, 1) + 1e-12 for _ in range(count))
    ends = array("d", accumulate(gaps, initial=0.0))
    scale = count / rate / ends.pop()
    return Traffic(range(count), mix, array("d", (end * scale for end in ends)), duration_s=count / rate)


def closed_loop(mix: Mix, concurrency: int, duration_s: float | None, requests: int | None) -> Traffic:
    return Traffic(range(requests or MOST_REQUESTS), mix, concurrency=concurrency, duration_s=duration_s or math.inf)

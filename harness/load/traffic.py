"""Which requests a load sends, and when. The seed alone decides, so two servers can be given the same traffic."""

import math
import random
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple, Self

EVEN = 1e6  # from this burstiness on, all gaps are equal
MOST_REQUESTS = 20_000_000  # in one load
MOST_TOKENS = 10_000_000  # in one prompt or answer


class Lengths(NamedTuple):
    """Tokens, drawn evenly from this range."""

    least: int
    most: int

    def __str__(self) -> str:
        return str(self.least) if self.least == self.most else f"{self.least}-{self.most}"


class Shape(NamedTuple):
    """One request's size."""

    prompt_tokens: int | None  # None for a file's prompt
    output_tokens: int
    blocks: tuple[int, ...] = ()  # prompts that begin with the same ids begin with the same text


@dataclass(frozen=True)
class Mix:
    """The sizes of requests, where no replay gives them."""

    prompt_tokens: Lengths | None
    output_tokens: Lengths
    seed: int

    def shape(self, number: int) -> Shape:
        draw = random.Random(self.seed << 32 | number).randint
        return Shape(self.prompt_tokens and draw(*self.prompt_tokens), draw(*self.output_tokens))


@dataclass(frozen=True)
class Traffic:
    """An open loop has `times_s`. A closed loop has `concurrency`, and runs until its numbers or its time are up."""

    numbers: range
    shapes: Mix | Sequence[Shape]
    times_s: Sequence[float] = ()
    concurrency: int | None = None
    duration_s: float = math.inf

    def shape(self, place: int) -> Shape:
        if isinstance(self.shapes, Mix):
            return self.shapes.shape(self.numbers[place])
        return self.shapes[place]

    def split(self, most: int) -> list[Self]:
        """Equal parts, one for each process."""
        parts = min(most, self.concurrency or most, len(self.numbers))
        return [
            replace(
                self,
                numbers=self.numbers[part::parts],
                shapes=self.shapes if isinstance(self.shapes, Mix) else self.shapes[part::parts],
                times_s=self.times_s[part::parts],
                concurrency=self.concurrency and len(range(part, self.concurrency, parts)),
            )
            for part in range(parts)
        ]


def open_loop(mix: Mix, rate: float, burstiness: float, duration_s: float | None, requests: int | None) -> Traffic:
    """Gamma-distributed gaps, which at a burstiness of 1 are Poisson's.

    They are scaled to fill the time exactly. Unscaled, 100 requests would miss their rate by 10% as often as not.
    """
    count = min(requests or MOST_REQUESTS, max(1, round(rate * duration_s)) if duration_s else MOST_REQUESTS)
    draw = random.Random(mix.seed).gammavariate
    gaps = (1.0 if burstiness >= EVEN else draw(burstiness, 1) + 1e-12 for _ in range(count))
    ends = array("d", accumulate(gaps, initial=0.0))
    scale = count / rate / ends.pop()
    return Traffic(range(count), mix, array("d", (end * scale for end in ends)), duration_s=count / rate)


def closed_loop(mix: Mix, concurrency: int, duration_s: float | None, requests: int | None) -> Traffic:
    return Traffic(range(requests or MOST_REQUESTS), mix, concurrency=concurrency, duration_s=duration_s or math.inf)

"""The sizes of requests, and of the turns that follow them in a conversation."""

import math
import random
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Self, TypeVar

MOST_TOKENS = 10_000_000  # in one prompt or answer
LONGEST_S = 1e6  # of any time that is asked for
MOST_TURNS = 10_000  # that are made up for one conversation
_BLOCK_TOKENS = 512  # that one of a replay's ids stands for

_Listed = TypeVar("_Listed")


class Lengths(NamedTuple):
    """Tokens, drawn evenly from this range."""

    least: int
    most: int

    def __str__(self) -> str:
        return str(self.least) if self.least == self.most else f"{self.least}-{self.most}"

    @classmethod
    def read(cls, text: str) -> Self:
        """Of 512 or 100-2000. Raises ValueError."""
        if not (match := re.fullmatch(r"\s*(\d{1,12})\s*(?:(?:[-–:]|\.\.)\s*(\d{1,12})\s*)?", text)):
            raise ValueError(text)
        return cls(int(match[1]), int(match[2] or match[1]))

    @classmethod
    def spanning(cls, tokens: Iterable[int]) -> Self:
        ordered = sorted(tokens)
        return cls(ordered[0], ordered[-1])

    def scaled(self, factor: float) -> "Lengths":
        return Lengths(_scaled(self.least, factor), _scaled(self.most, factor))


ONE_TURN = Lengths(1, 1)


class Seconds(NamedTuple):
    """A time, drawn evenly from this range."""

    least: float
    most: float

    def __str__(self) -> str:
        return f"{self.least:g}" if self.least == self.most else f"{self.least:g}-{self.most:g}"

    @classmethod
    def read(cls, text: str) -> Self:
        """Of 2, 0.5-3 or 2s. Raises ValueError."""
        number = r"\s*(\d+(?:\.\d+)?(?:e-?\d+)?|\.\d+)\s*s?\s*"
        if not (match := re.fullmatch(rf"{number}(?:(?:[-–:]|\.\.){number})?", text)):
            raise ValueError(text)
        return cls(float(match[1]), float(match[2] or match[1]))


def _scaled(tokens: int, factor: float) -> int:
    return min(max(round(tokens * factor), 1), MOST_TOKENS)


def of_load(listed: Sequence[_Listed], load_number: int) -> _Listed:
    """Lengths are given once for all loads, or once for each."""
    return listed[load_number % len(listed)]


class Shape(NamedTuple):
    """One request's size. With `later` turns it opens a conversation."""

    prompt_tokens: int | None  # None for a file's prompt
    output_tokens: int
    blocks: tuple[int, ...] = ()  # prompts that begin with the same ids begin with the same text
    block_ends: tuple[int, ...] = ()  # in tokens; without them each has `block_tokens`. An id's text may be cut short
    later: "tuple[Turn, ...]" = ()

    @property
    def ends(self) -> Sequence[int]:
        """Of its blocks. The last may lie past the prompt's."""
        size = self.block_tokens
        return self.block_ends or range(size, size * len(self.blocks) + 1, size)

    @property
    def block_tokens(self) -> int:
        """Mooncake's size, or the largest half of it by which all of the ids begin inside the prompt."""
        size = _BLOCK_TOKENS
        while size > 1 and (len(self.blocks) - 1) * size >= (self.prompt_tokens or 0):
            size //= 2
        return size

    def scaled(self, of_prompt: float, of_output: float) -> "Shape":
        """What its prompt shares with others is stretched with it."""
        later = tuple(turn._replace(shape=turn.shape.scaled(of_prompt, of_output)) for turn in self.later)
        scaled = self._replace(output_tokens=_scaled(self.output_tokens, of_output), later=later)
        if of_prompt == 1 or not self.prompt_tokens:
            return scaled
        prompt_tokens, old_size = _scaled(self.prompt_tokens, of_prompt), self.block_tokens
        if self.block_ends:
            ends = tuple(_scaled(end, of_prompt) for end in self.block_ends)
            return scaled._replace(prompt_tokens=prompt_tokens, block_ends=ends)
        size = max(old_size >> max(math.ceil(-math.log2(of_prompt)), 0), 1)
        named_tokens = min(len(self.blocks) * old_size * of_prompt, prompt_tokens)
        texts = list(accumulate(self.blocks, lambda before, block: hash((before, block))))
        # A new block is the same in two prompts if all old ones up to its last token are.
        olds = (
            math.ceil(count * size / of_prompt / old_size) for count in range(1, math.ceil(named_tokens / size) + 1)
        )
        blocks = (hash((texts[min(old, len(texts)) - 1], place)) % 2**61 for place, old in enumerate(olds))
        return scaled._replace(prompt_tokens=prompt_tokens, blocks=tuple(blocks))

    def slowed(self, factor: float) -> "Shape":
        """With the waits between its turns this many times as long."""
        if not self.later:
            return self
        later = (turn._replace(think_s=turn.think_s * factor, due_s=turn.due_s * factor) for turn in self.later)
        return self._replace(later=tuple(later))


class Turn(NamedTuple):
    """A later request of a conversation. It leaves `think_s` after the answer before it, but not before `due_s`."""

    shape: Shape  # with a history, its prompt is only the new text
    think_s: float = 0.0
    due_s: float = 0.0  # from the start of its conversation
    has_history: bool = True  # its prompt begins with the prompt and the answer before it


@dataclass(frozen=True)
class Mix:
    """The sizes of requests, where no replay gives them."""

    prompt_tokens: Lengths | None
    output_tokens: Lengths
    seed: int
    turns: Lengths = ONE_TURN  # with a prompt file, the most that are sent of an entry's
    think_s: Seconds | None = None
    prefix_tokens: int = 0  # of a system prompt, which comes on top of a first turn's own
    prefixes: int = 1
    given_delays_s: Sequence[Sequence[float]] = ()  # for each entry of a prompt file, before each of its later turns
    cut: tuple[int, int] | None = None  # the conversation in which a load's requests are used up, and its turns

    @property
    def most_turns(self) -> int:
        if self.given_delays_s:
            return min(self.turns.most, 1 + max(map(len, self.given_delays_s)))
        return self.turns.most

    def shape(self, number: int) -> Shape:
        draw = random.Random(self.seed << 32 | number)
        shape = self._request(draw)
        if self.turns.most > 1:
            shape = shape._replace(later=self._later(number, draw))
        if self.prefix_tokens:  # each comes once before any comes by chance
            prefix = min(number, self.prefixes - 1)
            if 1 < self.prefixes <= number:
                prefix = random.Random(f"{self.seed} {number}").randrange(self.prefixes)
            prompt_tokens = shape.prompt_tokens and shape.prompt_tokens + self.prefix_tokens
            shape = shape._replace(prompt_tokens=prompt_tokens, blocks=(prefix,), block_ends=(self.prefix_tokens,))
        return shape

    def longest(self) -> Shape | None:
        if not self.prompt_tokens:
            return None
        new = Shape(self.prompt_tokens.most, self.output_tokens.most)
        later = (Turn(new),) * (self.turns.most - 1)
        return new._replace(prompt_tokens=self.prompt_tokens.most + self.prefix_tokens, later=later)

    def _request(self, draw: random.Random) -> Shape:
        prompt_tokens = draw.randint(*self.prompt_tokens) if self.prompt_tokens else None
        return Shape(prompt_tokens, draw.randint(*self.output_tokens))

    def _later(self, number: int, draw: random.Random) -> tuple[Turn, ...]:
        turns = draw.randint(*self.turns)
        if self.cut and number == self.cut[0]:
            turns = self.cut[1]
        delays_s: Sequence[float] = [0.0] * (turns - 1)
        if self.given_delays_s:
            delays_s = self.given_delays_s[number % len(self.given_delays_s)][: turns - 1]
        think_s = self.think_s
        return tuple(Turn(self._request(draw), draw.uniform(*(think_s or (delay_s, delay_s)))) for delay_s in delays_s)

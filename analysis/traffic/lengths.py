"""The sizes of requests, and of the turns that follow them in a conversation."""

import math
import random
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Self, TypeVar

MOST_TOKENS = 10_000_000  # in one prompt or answer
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

    def shape(self, number: int) -> Shape:
        draw = random.Random(self.seed << 32 | number).randint
        prompt_tokens = draw(*self.prompt_tokens) if self.prompt_tokens else None
        return Shape(prompt_tokens, draw(*self.output_tokens))

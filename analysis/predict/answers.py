"""How much of an answer the next turn finds in the cache.

An answer comes back as text. A chat template that drops its reasoning, or a tokenizer that cuts it in other places,
gives other tokens than the engine made, and the hit ends there.
"""

from typing import NamedTuple

import numpy as np

from harness.analysis.powerlog.model import Floats
from harness.analysis.serving.cache.requests import reused_places
from harness.analysis.serving.requests import TimedRequests

_FEWEST_TURNS = 10
_WHOLE = 0.95  # an eviction that has just reached an answer takes about as much


class ReusedAnswers(NamedTuple):
    """For each turn that found the whole prompt before it: the blocks of that prompt's answer, and those it hit."""

    blocks: Floats
    hit_blocks: Floats

    @classmethod
    def of(cls, timed: TimedRequests, cached_tokens: Floats, block_tokens: int) -> "ReusedAnswers":
        before = reused_places(timed)
        prompts, outputs = timed.numbers("prompt_tokens")[before], timed.numbers("output_tokens")[before]
        blocks = (prompts + outputs - 1) // block_tokens - prompts // block_tokens
        hit_blocks = cached_tokens // block_tokens - prompts // block_tokens
        follows = (before >= 0) & (timed.numbers("reusable_tokens") > prompts)
        tells = follows & (blocks > 0) & (hit_blocks >= 0) & (cached_tokens > 0)
        return cls(blocks[tells], np.minimum(hit_blocks, blocks)[tells])


def reused_share(loads: list[ReusedAnswers]) -> float:
    """1 where the loads do not tell."""
    blocks, hit_blocks = map(np.concatenate, zip(*loads, strict=True))
    if len(blocks) < _FEWEST_TURNS:
        return 1.0
    share = float(hit_blocks.sum() / blocks.sum())
    return 1.0 if share > _WHOLE else share

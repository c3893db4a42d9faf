"""Requests that take a server through the sizes of step that a load will, so that it compiles its kernels beforehand.

An engine compiles a kernel for each band of sizes that it meets, and Triton again for sizes that divide by 16.
"""

import math

from harness.analysis.traffic.arrivals import Traffic
from harness.analysis.traffic.conversations import planned_turns
from harness.analysis.traffic.lengths import Shape

_OUTPUT_TOKENS = 2
_ALIGNED = 16
_BAND = 1.5  # the ratio of one prompt to the next
_SAMPLE = 1000  # of the load's requests, whose lengths stand for all
_WIDTHS = (3, 8)  # of requests at once, whose prompts share steps
_TURNS = 3
_MOST_S = 5.0  # for each part, on a slow server


def covering(load: Traffic) -> list[Traffic]:
    """Its prompts' lengths one at a time, then several at once, all with the shortest answers."""
    count = min(len(load.numbers), _SAMPLE)
    sample = [turn.prompt_tokens or None for place in range(count) for turn in planned_turns(load.shape(place), place)]
    parts = [_in_turn(_ladder([tokens for tokens in sample if tokens]) or sample[: _WIDTHS[-1]], 1)]
    for width in _WIDTHS:
        if width <= min(load.concurrency or count, count):
            parts.append(_in_turn(sample[: _TURNS * width], width))
    return parts


def _ladder(prompt_tokens: list[int]) -> list[int | None]:
    """From the longest to the shortest: in each band an odd length, and one that is aligned."""
    if not prompt_tokens:
        return []
    least, most = min(prompt_tokens), max(prompt_tokens)
    bands = math.ceil(math.log(most / least, _BAND))
    lengths = {least, most}
    for band in range(bands + 1):
        tokens = max(round(most / _BAND**band), least)
        lengths |= {tokens - 1 + tokens % 2, tokens // _ALIGNED * _ALIGNED}
    return [*sorted(lengths - {0}, reverse=True)]


def _in_turn(prompt_tokens: list[int | None], width: int) -> Traffic:
    shapes = [Shape(tokens, _OUTPUT_TOKENS) for tokens in prompt_tokens]
    return Traffic(range(len(shapes)), shapes, concurrency=width, duration_s=_MOST_S)

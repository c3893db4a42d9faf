"""About a minute of traffic that shows a prediction every kind of step that an engine's limits allow.

Each load is a closed loop, which paces itself to any model. Every kind of step comes in at least two of them, so that
any one can be held out. The end of a load passes through every smaller batch.
"""

import math
import random
from dataclasses import dataclass
from typing import NamedTuple, Self

from harness.analysis.runfolder.manifest import Manifest, limits_of
from harness.analysis.traffic.arrivals import Traffic
from harness.analysis.traffic.lengths import Lengths, Shape

_LOAD_S = 6.0  # of arrivals
_REQUESTS = 4_000  # more than any server answers in that time
_LONGEST_PROMPT = 16_384
_MOST_STREAMS = 512
_MOST_CONTEXT_TOKENS = 131_072  # of all streams together. It must be computed before it can be read
_CACHE_SHARE = 0.8  # a preemption would show nothing new
_PREFIXES = 2
_USUAL_SLOTS, _USUAL_BUDGET, _USUAL_CONTEXT = 256, 8192, 4096


@dataclass(frozen=True)
class CalibrationLimits:
    slots: int
    budget_tokens: int
    max_model_len: int
    cache_tokens: int
    largest_graph_tokens: int  # 0 without graphs

    @classmethod
    def of_run(cls, run: Manifest | None) -> Self:
        """What the run does not tell, or not yet, is taken to be usual."""
        engine, server = (run["engine"], run["load"]["server"]) if run else (None, None)
        limits = limits_of(engine)
        context_tokens = server["max_context_tokens"] if server else None
        return cls(
            slots=limits.slots or _USUAL_SLOTS,
            budget_tokens=limits.token_budget or _USUAL_BUDGET,
            max_model_len=limits.longest_sequence or context_tokens or _USUAL_CONTEXT,
            cache_tokens=limits.cache_tokens or _MOST_CONTEXT_TOKENS,
            largest_graph_tokens=limits.prompt_graphs.largest or 0,
        )


class CalibrationLoad(NamedTuple):
    name: str
    traffic: Traffic


class _Plan(NamedTuple):
    name: str
    streams: int
    prompt_tokens: Lengths
    output_tokens: Lengths
    shared_share: float = 0.0  # of the longest prompt, with which each one begins


def calibration_loads(limits: CalibrationLimits, seed: int = 0) -> list[CalibrationLoad]:
    draw = random.Random(seed)
    return [CalibrationLoad(plan.name, _traffic(plan, limits, draw)) for plan in _plans(limits)]


def calibration_name(load_number: int) -> str:
    return _plans(CalibrationLimits.of_run(None))[load_number].name


def _plans(limits: CalibrationLimits) -> list[_Plan]:
    longest = min(limits.max_model_len, _LONGEST_PROMPT)
    in_graph = max(limits.largest_graph_tokens, 8)
    return [
        # The GPU's time for each size of step with nothing else in it, and the host's in each kind of graph.
        _Plan("one stream", 1, Lengths(2, longest), Lengths(4, 32)),
        _Plan("short prompts", 6, Lengths(2, 2 * in_graph), Lengths(16, 128)),
        # Steps with many tokens and little attention, then with few tokens and much: the two costs are told apart.
        _Plan("prompts in bunches", 48, Lengths(limits.budget_tokens // 32, limits.budget_tokens // 4), Lengths(2, 16)),
        _Plan("long prompts", 4, Lengths(longest // 8, longest), Lengths(16, 96)),
        _Plan("shared prefixes", 6, Lengths(2, min(longest // 4, 2 * in_graph)), Lengths(8, 64), shared_share=0.7),
        # The cost of reading the cache, and that of a request in the engine and in the front end.
        _Plan("long contexts", 32, Lengths(longest // 8, longest // 2), Lengths(96, 256)),
        _Plan("many streams", 64, Lengths(8, 1024), Lengths(48, 256)),
        _Plan("all slots", _MOST_STREAMS, Lengths(4, 128), Lengths(32, 192)),
    ]


def _traffic(plan: _Plan, limits: CalibrationLimits, draw: random.Random) -> Traffic:
    prefix_tokens = int(plan.shared_share * min(limits.max_model_len, _LONGEST_PROMPT))
    shapes = []
    for _ in range(_REQUESTS):
        output_tokens = min(draw.randint(*plan.output_tokens), max(limits.max_model_len // 4, 1))
        room_tokens = min(limits.max_model_len, int(_CACHE_SHARE * limits.cache_tokens)) - output_tokens - 1
        prompt_tokens = max(min(prefix_tokens + _log_even(plan.prompt_tokens, draw), room_tokens), 1)
        blocks = (draw.randrange(_PREFIXES),) * (prefix_tokens // Shape(prompt_tokens, output_tokens).block_tokens)
        shapes.append(Shape(prompt_tokens, output_tokens, blocks))
    mean_tokens = sum((shape.prompt_tokens or 0) + shape.output_tokens for shape in shapes) / _REQUESTS
    fitting = int(min(_CACHE_SHARE * limits.cache_tokens, _MOST_CONTEXT_TOKENS) / mean_tokens)
    streams = max(min(plan.streams, limits.slots, fitting), 1)
    return Traffic(range(_REQUESTS), shapes, concurrency=streams, duration_s=_LOAD_S)


def _log_even(lengths: Lengths, draw: random.Random) -> int:
    """Each doubling of the length is as likely as any other."""
    return round(math.exp(draw.uniform(*(math.log(max(tokens, 1)) for tokens in lengths))))

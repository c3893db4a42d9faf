"""Which of the scheduler's limits kept requests waiting in each step: as our hook recorded it, or else inferred."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.analysis.powerlog.model import Floats, RowNumbers
from harness.analysis.runfolder.limits import EngineLimits
from harness.analysis.runfolder.load import ServerMetrics
from harness.analysis.runfolder.manifest import EngineInfo, limits_of
from harness.analysis.runfolder.steplog import HeldBy
from harness.analysis.serving.steps import JoinedSteps, steps_within, sum_by_step

StepMask = NDArray[np.bool_]

_FULL_CACHE = 0.9  # blocks are whole, and some are reserved, so the cache seldom fills to its last token
_PLATEAU_STEPS, _PLATEAU_SHARE = 10, 0.8


@dataclass(frozen=True)
class Admission:
    """The steps that each limit held, of which no two share one. A limit that is unknown has None."""

    slots_full: StepMask | None
    token_budget_full: StepMask | None
    kv_cache_full: StepMask | None
    slots: int | None
    token_budget: int | None
    lora_slots_full: StepMask | None = None


class _Running(NamedTuple):
    """In each step, the requests that hold a slot and their blocks, also those that have no tokens in it."""

    requests: Floats
    leaving: Floats  # more that have had their last step, which the scheduler may not know yet
    tokens: Floats  # of both


def admission(joined: JoinedSteps, engine: EngineInfo | None, metrics: ServerMetrics | None) -> Admission:
    known = limits_of(engine)
    slots, budget = known.slots, known.token_budget
    held_by = joined.steps.held_by
    if (held_by != HeldBy.UNKNOWN).all():
        limits = (HeldBy.SLOTS, HeldBy.TOKEN_BUDGET, HeldBy.KV_CACHE)
        slots_full, budget_full, cache_full = (held_by == limit for limit in limits)
        return Admission(slots_full, budget_full, cache_full, slots, budget, held_by == HeldBy.LORA_SLOTS)
    if not engine:
        return Admission(None, None, None, None, None)
    return _inferred(joined, engine, metrics, slots, budget)


def _inferred(
    joined: JoinedSteps, engine: EngineInfo, metrics: ServerMetrics | None, slots: int | None, budget: int | None
) -> Admission:
    """A step that met several limits counts for the first of: slots, a cache that is surely full, the budget.

    If it met none and still left a request waiting, the cache held it, provided that it can have been too small.
    """
    steps, known = joined.steps, limits_of(engine)
    capacity_tokens = known.cache_tokens
    tokens = steps.positions
    running = _running(joined, _steps_to_free(known), known.block_tokens or 0)
    passed_over, next_prompt_tokens = _passed_over(joined, known.pipeline_stages)

    def all_taken(limit: int | None) -> StepMask:
        if not limit:
            return np.zeros(len(tokens), bool)
        return np.asarray((steps.requests >= limit) | (passed_over & (running.requests + running.leaving >= limit)))

    surely_full = may_be_full = np.zeros(len(tokens), bool)
    if capacity_tokens:
        surely_full = _surely_full(joined, capacity_tokens)
        used_tokens = np.minimum(running.tokens, _most_used_share(joined, metrics) * capacity_tokens)
        may_be_full = passed_over & (used_tokens + next_prompt_tokens >= _FULL_CACHE * capacity_tokens)

    # A stored run may lack the two settings that lower these limits. Its steps then stop short of them.
    unexplained = passed_over & ~all_taken(slots) & ~surely_full & (tokens < (budget or np.inf))
    if budget and known.budget_may_be_lower:
        budget = _plateau(tokens, unexplained & (steps.prefill_tokens > 0), _PLATEAU_SHARE / 2) or budget
    unexplained &= ~may_be_full & (tokens < (budget or np.inf))
    if slots and capacity_tokens and known.slots_may_be_fewer:
        slots = _plateau(running.requests, unexplained, _PLATEAU_SHARE, running.leaving) or slots

    slots_full = all_taken(slots)
    budget_full = (tokens >= (budget or np.inf)) & ~slots_full & ~surely_full
    cache_full = (surely_full | may_be_full) & ~slots_full & ~budget_full
    return Admission(
        slots_full=slots_full if slots else None,
        token_budget_full=budget_full if budget else None,
        kv_cache_full=cache_full if capacity_tokens else None,
        slots=slots,
        token_budget=budget,
    )


def _passed_over(joined: JoinedSteps, stages: int) -> tuple[StepMask, Floats]:
    """The steps that left one of the load's requests waiting, and the prompt of the next to be admitted after each.

    A step is scheduled up to `stages` steps before a worker begins it, so only a request that came by then counts.
    """
    spans, steps = joined.spans, np.arange(len(joined.end_s))
    first = np.flatnonzero(np.append(True, np.diff(spans.request) > 0) & (spans.request < len(joined.queued_s)))
    first = first[np.argsort(spans.first_step[first], kind="stable")]
    following = np.searchsorted(spans.first_step[first], steps, side="right")
    queued_s = np.append(joined.queued_s[spans.request[first]], np.inf)
    earliest_s = np.minimum.accumulate(queued_s[::-1])[::-1]
    began_s = (joined.steps.host_start_ns - joined.origin_ns) / 1e9
    scheduled_s = began_s[np.maximum(steps - stages, 0)]
    prompt_tokens = np.append(joined.prompt_tokens[spans.request[first]], 0)
    return earliest_s[following] < scheduled_s, prompt_tokens[following]


def _steps_to_free(limits: EngineLimits) -> int:
    """How many steps are scheduled before the scheduler hears that a request has ended."""
    return limits.pipeline_stages if limits.overlaps else limits.pipeline_stages - 1


def _running(joined: JoinedSteps, steps_to_free: int, block_tokens: int) -> _Running:
    """With pipeline stages a request decodes only in every few steps, so a step's own requests are not all."""
    spans, steps = joined.spans, len(joined.end_s)
    keeps_slot = (spans.request < len(joined.queued_s)) & ~spans.preempted
    goes_on = np.append(spans.request[1:] == spans.request[:-1], False)
    resting = np.flatnonzero(keeps_slot[:-1] & goes_on[:-1] & (spans.first_step[1:] > spans.end_step[:-1]))
    leaving = np.flatnonzero(keeps_slot & ~goes_on)

    def held(after: RowNumbers, until_step: NDArray[np.integer]) -> tuple[Floats, Floats]:
        """The requests that sit out from the end of these spans, and their tokens."""
        from_step, tokens = spans.end_step[after], spans.growth(after)
        length = spans.context_tokens[after] + (from_step - spans.first_step[after]) * tokens
        count = sum_by_step(from_step, until_step, np.ones(len(after)), steps)
        return count, sum_by_step(from_step, until_step, length, steps)

    rest, rest_tokens = held(resting, spans.first_step[resting + 1])
    leave, leave_tokens = held(leaving, np.minimum(spans.end_step[leaving] + steps_to_free, steps))
    requests = joined.steps.requests + rest
    tokens = joined.steps.context_tokens + rest_tokens + leave_tokens + block_tokens * (requests + leave)
    return _Running(requests, leave, tokens)


def _shares_prefixes(joined: JoinedSteps) -> bool:
    """Requests hold a shared prefix's blocks once, so their lengths then overstate the cache's use."""
    return bool(np.nansum(joined.cached_tokens))


def _most_used_share(joined: JoinedSteps, metrics: ServerMetrics | None) -> float:
    """Of the cache. The server's gauge is read too seldom to be trusted where the lengths can be."""
    gauge = metrics["kv_cache_usage_max"] if metrics else None
    return gauge if gauge and _shares_prefixes(joined) else 1


def _surely_full(joined: JoinedSteps, capacity_tokens: int) -> StepMask:
    """vLLM admits no new request while a preempted one waits."""
    spans = joined.spans
    at = np.flatnonzero(spans.preempted[:-1] & (spans.request[1:] == spans.request[:-1]))
    while_preempted = steps_within(spans.end_step[at], spans.first_step[at + 1], len(joined.end_s))
    if _shares_prefixes(joined):
        return while_preempted
    return while_preempted | (joined.steps.context_tokens >= _FULL_CACHE * capacity_tokens)


def _plateau(amounts: NDArray[np.number], held: StepMask, share: float, slack: Floats | int = 0) -> int | None:
    """The most that any step had, if this share of the `held` steps had just that, give or take their `slack`."""
    most = int(amounts.max())
    at_most = int((held & (amounts + slack >= most)).sum())
    return most if at_most >= max(_PLATEAU_STEPS, share * held.sum()) else None

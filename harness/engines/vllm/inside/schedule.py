"""Reads vLLM's `SchedulerOutput`, once per step: which tokens are prefill, and how many cache blocks are held.

This runs between the engine's steps with cold caches, and adds to a latency that waits for the host. So the common
step, which only decodes, returns early.
"""

from collections.abc import Mapping, Sequence, Set
from itertools import compress
from typing import Any

from harness.steplog.step import ScheduledTokens

_NONE: Set[str] = frozenset()


class TokenSplitter:
    """A token is prefill until its request's prompt is computed; so is all that a preempted request recomputes.

    Only requests that are part way through a prefill are remembered, so a server's memory does not grow.
    """

    def __init__(self) -> None:
        self.prefilling = _NONE  # the requests whose tokens in the latest step are prefill
        self._prefill_ends: dict[str, int] = {}

    def split(self, schedule: Any) -> ScheduledTokens:
        ends, scheduled, cached = self._prefill_ends, schedule.num_scheduled_tokens, schedule.scheduled_cached_reqs
        new = schedule.scheduled_new_reqs
        if len(new) + len(cached.req_ids) != len(scheduled):
            raise LookupError("a step's requests are not its new and cached ones")
        total, resumed = sum(scheduled.values()), getattr(cached, "resumed_req_ids", ())
        context = total + sum(cached.num_computed_tokens)
        self.prefilling = _NONE
        if not (new or ends or resumed):
            return ScheduledTokens(0, total, len(scheduled), context)

        for request_id in schedule.finished_req_ids:
            ends.pop(request_id, None)
        for request in new:
            ends[request.req_id] = _prefill_length(request)
            context += request.num_computed_tokens
        for request_id in resumed:  # only the V1 model runner resumes in this way
            ends[request_id] = len(cached.all_token_ids[request_id])
        prefill = self._advance_prefills(schedule) if ends else 0
        return ScheduledTokens(prefill, total - prefill, len(scheduled), context)

    def _advance_prefills(self, schedule: Any) -> int:
        cached, scheduled = schedule.scheduled_cached_reqs, schedule.num_scheduled_tokens
        computed = {request.req_id: request.num_computed_tokens for request in schedule.scheduled_new_reqs}
        if self._prefill_ends.keys() != computed.keys():  # a prefill goes on from an earlier step
            computed.update(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        prefilling = self.prefilling = set()
        for request_id in self._prefill_ends.keys() & scheduled.keys():
            left = self._prefill_ends[request_id] - computed[request_id]
            if left > 0:
                prefilling.add(request_id)
            if left <= scheduled[request_id]:
                del self._prefill_ends[request_id]
        # A prompt with one token left may be padded with drafts, so that its step fits a graph.
        drafts = _drafts(schedule)
        return sum(scheduled[request_id] - len(drafts.get(request_id, ())) for request_id in prefilling)


def drafted_positions(schedule: Any) -> int:
    """Of a step's decode tokens, those that are drafts."""
    drafts = _drafts(schedule)
    return sum(map(len, drafts.values())) if drafts else 0


def _drafts(schedule: Any) -> Mapping[str, Sequence[int]]:
    return getattr(schedule, "scheduled_spec_decode_tokens", None) or {}


def _prefill_length(request: Any) -> int:
    """With the V2 model runner a resumed request arrives as new, with its prompt and output in `prefill_token_ids`."""
    return len(getattr(request, "prefill_token_ids", None) or request.prompt_token_ids or request.prompt_embeds)


class BlockCounter:
    """The most blocks held at once, where each block belongs to one request until that request ends.

    vLLM's own gauge is read after finished requests are freed, so it shows 0 for a generation of one step.
    """

    def __init__(self) -> None:
        self.peak = 0
        self._held: dict[str, int] = {}

    def update(self, schedule: Any) -> None:
        held, cached, new = self._held, schedule.scheduled_cached_reqs, schedule.scheduled_new_reqs
        grown = cached.new_block_ids
        if len(grown) != len(cached.req_ids):
            raise ValueError("a step's new blocks are not one entry for each cached request")
        for request_id in (*schedule.finished_req_ids, *(schedule.preempted_req_ids or ())):
            held.pop(request_id, None)
        if not (new or any(grown)):
            return
        for request in new:
            held[request.req_id] = sum(map(len, request.block_ids))
        for request_id, groups in compress(zip(cached.req_ids, grown, strict=True), grown):
            held[request_id] = held.get(request_id, 0) + sum(map(len, groups))
        self.peak = max(self.peak, sum(held.values()))

"""What an engine's adapter says of a step. Requests go by the engine's own ids."""

from collections.abc import Iterable, Mapping, Sequence, Set
from types import MappingProxyType
from typing import NamedTuple


class ScheduledTokens(NamedTuple):
    prefill: int
    decode: int  # as scheduled, so with any drafts
    requests: int
    context: int  # the sequence lengths after the step, summed


class AdmittedRequest(NamedTuple):
    """A request in its first step. One that resumes, or goes on with its prompt, may be given in this form again."""

    engine_id: str
    client_id: str  # as the client named it, or else the engine's id
    prompt_tokens: int
    context_tokens: int  # its sequence's length before the step; at first, what was cached or transferred
    received_ns: int = 0  # the server's front end began to prepare it; 0 is unknown
    queued_ns: int = 0  # it reached the engine
    transferred_tokens: int = 0  # of its first `context_tokens`, those that came from elsewhere
    transfer_start_ns: int = 0  # these two where it waited for them outside every step
    transfer_end_ns: int = 0


class ScheduledBatch(NamedTuple):
    """One decision of the scheduler. With no tokens it only frees requests, and is no step.

    Every request with tokens is `admitted` or `continuing`. Nothing here is changed, so it may be the engine's own.
    """

    tokens: Mapping[str, int]  # of each request in the step
    prefilling: Set[str]  # the requests whose tokens are prefill; the others decode
    admitted: Sequence[AdmittedRequest] = ()
    continuing: Sequence[str] = ()
    continuing_context_tokens: Iterable[int] = ()  # their lengths before the step, in the same order
    preempted: Set[str] = frozenset()  # they have lost their KV cache since the decision before
    finished: Iterable[str] = ()  # they will never be scheduled again
    drafted: Mapping[str, int] = MappingProxyType({})  # of each request's tokens, those that are drafts
    number: int | None = None  # that its `StepOutcome` will have; None if none will come
    decoded: Mapping[str, int] | None = None  # the log's own: what each request's decode steps have produced


class StepOutcome(NamedTuple):
    """What came of a step on a server that speculates. The three counts are the engine's own."""

    decision: int  # its batch's number
    produced: Mapping[str, int]  # the tokens that each request's answer got
    drafts: int
    drafted_tokens: int
    accepted_tokens: int

"""What our hook records inside a server: its steps, and which tokens of which request each one served.

Each replica has three files. They only grow, so whatever was written before a kill still reads. Times are Unix
nanoseconds, and 0 stands for an unknown one. `harness.steplog` imports this module inside the engine, so the reader is
apart, in `steplog_reader`.
"""

from enum import IntEnum
from typing import NamedTuple

UNKNOWN = -1  # of a count
ID_BYTES = 48  # a longer request id is cut
WRITE_EVERY_S = 0.1  # a kill loses the steps of this last stretch
SHORTEST_STALL_S = 0.1  # a busy host alone can add tens of milliseconds to a step


class HeldBy(IntEnum):
    """Why the scheduler admitted no more requests to a step."""

    UNKNOWN = 0
    NOTHING = 1  # nobody was left waiting
    SLOTS = 2
    TOKEN_BUDGET = 3
    KV_CACHE = 4
    OTHER = 5  # such as a grammar that is not ready
    LORA_SLOTS = 6  # the batch had as many adapters as it may, and a request needed another


class StepRow(NamedTuple):
    """A row of `server_steps.csv`. Steps are numbered by their order, from 0."""

    host_start_ns: int  # the worker was given the step
    host_end_ns: int  # it had launched all of it
    start_ns: int  # on the device: the later of host_start_ns and the end of the step before
    end_ns: int  # on the device; host_end_ns where there is no GPU
    prefill_tokens: int
    decode_tokens: int  # that it produced; where `decode_positions` is unknown, that it computed
    requests: int
    context_tokens: int  # the sequence lengths after the step, summed
    held_by: int = HeldBy.UNKNOWN.value
    # These five are of speculation. The three counts are the engine's own, which leave out requests that had ended.
    decode_positions: int = UNKNOWN  # that it computed: one for each request that decodes, and their drafts
    drafts: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    draft_start_ns: int = 0  # on the device: from here to end_ns it drafted for the next step
    # Without speculation: positions beyond its decode tokens, of requests that the step before had ended or preempted.
    discarded_tokens: int = 0


class CompileRow(NamedTuple):
    """A row of `server_compiles.csv`, which all replicas share: a step in which a worker compiled a kernel."""

    start_ns: int  # on the host
    end_ns: int


class RequestRow(NamedTuple):
    """A row of `server_requests.csv`. Requests are numbered by their order, from 0: that of their first steps."""

    request_id: str  # the client's X-Request-Id, or else an id that the server made
    received_ns: int  # the server's front end began to prepare it
    queued_ns: int  # it reached the engine
    prompt_tokens: int
    cached_tokens: int  # of the prompt, found in the prefix cache
    transferred_tokens: int = 0  # more of it, whose KV cache a connector brought from elsewhere
    transfer_start_ns: int = 0  # these two where it waited for that outside every step
    transfer_end_ns: int = 0


class ChangeRow(NamedTuple):
    """A row of `server_batches.csv`: from this step until its next row, a request gets these tokens in every step.

    With no tokens it has left the batch. So a request takes about three rows, however long its answer is.
    """

    step: int
    request: int
    prefill_tokens: int  # all that a preempted request recomputes is prefill
    decode_tokens: int  # 1 or 0. Older files count its drafts here too
    context_tokens: int  # its sequence's length before this step
    preempted: int  # 1 if it left because the engine took its KV cache away
    drafted_tokens: int = 0  # positions that each step computes beyond those
    decoded_tokens: int = UNKNOWN  # on a server that speculates: what its decode steps had produced before this one

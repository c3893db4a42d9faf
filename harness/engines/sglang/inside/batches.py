"""Reads SGLang's `ScheduleBatch`, once per step. The common step decodes what the one before did, and returns early."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from harness.steplog.clock import ClockMark
from harness.steplog.step import ScheduledTokens


@dataclass(slots=True)
class LaunchedBatch:
    """A step, from its launch until SGLang has read its result. With overlap, the next is launched meanwhile."""

    requests: list[Any]  # SGLang's; those that prefill come first
    tokens: ScheduledTokens
    chunks: Sequence[int] = ()  # the tokens of each that prefills
    prefixes: Sequence[int] = ()  # and its length before them
    repeats: bool = False  # it decodes for just the requests of the step before
    is_repeated: bool = False  # the next does so, and was launched before this one's result was read
    number: int = 0  # SGLang's own
    began_ns: int = 0
    launched_ns: int = 0
    mark: ClockMark = None
    held_by: int = 0

    @property
    def decoding(self) -> list[Any]:
        return self.requests[len(self.chunks) :]

    @property
    def drafted(self) -> int:
        return self.tokens.decode - (len(self.requests) - len(self.chunks))


class BatchReader:
    def __init__(self, decode_positions: int) -> None:
        """A request has that many in a step that only decodes: its last token, and its drafts."""
        self._positions = decode_positions
        self._last_decode: LaunchedBatch | None = None

    def read(self, batch: Any) -> LaunchedBatch | None:
        """None for what computes no request's tokens: a rank that only keeps pace, or a cache that was sent to it."""
        mode, last, self._last_decode = batch.forward_mode, self._last_decode, None
        if mode.is_decode():
            self._last_decode = self._decode(batch, last)
            return self._last_decode
        if mode.is_idle() or mode.is_prebuilt():
            return None
        if mode.name not in ("EXTEND", "MIXED"):
            raise ValueError(f"it runs steps of the kind {mode.name}")
        requests = batch.reqs[:]
        decoding = len(batch.decoding_reqs or ())
        prompts = len(requests) - decoding
        chunks, prefixes = batch.extend_lens[:prompts], batch.prefix_lens[:prompts]
        tokens = ScheduledTokens(sum(chunks), decoding, len(requests), sum(batch.seq_lens_cpu.tolist()))
        return LaunchedBatch(requests, tokens, chunks, prefixes)

    def _decode(self, batch: Any, last: LaunchedBatch | None) -> LaunchedBatch:
        count = len(batch.reqs)
        if self._positions > 1:  # with overlap, the lengths lack what the step under way will accept
            positions = count * self._positions
            context = sum(map(cached_length, batch.reqs)) + positions
            return LaunchedBatch(batch.reqs[:], ScheduledTokens(0, positions, count, context))
        if last and batch.reqs == last.requests:
            last.is_repeated = True
            tokens = ScheduledTokens(0, count, count, last.tokens.context + count)
            return LaunchedBatch(last.requests, tokens, (), (), True)
        return LaunchedBatch(batch.reqs[:], ScheduledTokens(0, count, count, sum(batch.seq_lens_cpu.tolist())))


def cached_length(request: Any) -> int:
    """Of a request that decodes, by the results that SGLang has read. Its newest token is yet to be computed."""
    return len(request.origin_input_ids) + len(request.output_ids) - 1


def answer_length(request: Any) -> int:
    """Drafts may be accepted past an answer's end, and are not sent."""
    return request.finished_len or len(request.output_ids)


def is_served(request: Any) -> bool:
    """Ask just before a step's result is read. SGLang drops the token of one that has ended or lost its cache."""
    return request.finished_reason is None and not request.is_retracted

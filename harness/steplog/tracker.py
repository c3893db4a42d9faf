"""Follows which requests a server's steps serve, as changes from one step to the next."""

import re
from collections.abc import Mapping, Set

from harness.analysis.runfolder.steplog import ID_BYTES, UNKNOWN, ChangeRow, RequestRow
from harness.steplog.step import AdmittedRequest, ScheduledBatch

_UNSAFE = re.compile(r"^-|[^\w.:-]", re.ASCII)  # any client chooses its id, and it becomes a cell of a CSV file


class BatchTracker:
    """Remembers a request only until it finishes. `requests` and `changes` grow until they are taken."""

    def __init__(self) -> None:
        self.requests: list[RequestRow] = []
        self.changes: list[ChangeRow] = []
        self._numbers: dict[str, int] = {}  # by the engine's id
        self._seen = 0
        self._tokens: dict[str, int] = {}  # of the batch before
        self._prefilling: Set[str] = frozenset()

    def decoded_the_same(self, tokens: Mapping[str, int]) -> bool:
        """Whether the batch before only decoded, and just these tokens."""
        return not self._prefilling and tokens == self._tokens

    def unfinished(self) -> list[int]:
        """The numbers of the requests that may yet be in a batch. Another thread may ask."""
        return list(self._numbers.values())

    def update(self, step: int, batch: ScheduledBatch) -> None:
        """`step` is the number of the batch's step, or of the next if the batch is empty."""
        self._note_leavers(step, batch)
        for request in batch.admitted:
            if request.engine_id not in self._numbers:  # else it resumes
                self._numbers[request.engine_id] = self._seen
                self._seen += 1
                self.requests.append(_request_row(request))
        self._note_new_tokens(step, batch)
        self._tokens, self._prefilling = dict(batch.tokens), frozenset(batch.prefilling)
        for engine_id in batch.finished:
            if engine_id not in batch.tokens:  # else a new request has taken its id
                self._numbers.pop(engine_id, None)

    def _note_leavers(self, step: int, batch: ScheduledBatch) -> None:
        leavers = self._tokens.keys() - batch.tokens.keys()
        if batch.preempted:  # such a request may have left the batch some steps before
            leavers |= self._numbers.keys() & batch.preempted
        for engine_id in leavers:
            preempted, decoded = int(engine_id in batch.preempted), _decoded(batch, engine_id)
            self.changes.append(ChangeRow(step, self._numbers[engine_id], 0, 0, 0, preempted, 0, decoded))

    def _note_new_tokens(self, step: int, batch: ScheduledBatch) -> None:
        tokens, prefilling, before = batch.tokens, batch.prefilling, self._tokens
        contexts = {request.engine_id: request.context_tokens for request in batch.admitted}
        changed = {engine_id for engine_id, _ in tokens.items() - before.items()}
        changed.update(contexts, (prefilling ^ self._prefilling) & tokens.keys())
        if len(changed) > len(contexts):
            contexts.update(zip(batch.continuing, batch.continuing_context_tokens, strict=True))
        for engine_id in changed:
            drafted = batch.drafted.get(engine_id, 0)
            own = tokens[engine_id] - drafted
            prefill, decode = (own, 0) if engine_id in prefilling else (0, own)
            number, decoded = self._numbers[engine_id], _decoded(batch, engine_id)
            self.changes.append(ChangeRow(step, number, prefill, decode, contexts[engine_id], 0, drafted, decoded))


def _decoded(batch: ScheduledBatch, engine_id: str) -> int:
    return UNKNOWN if batch.decoded is None else batch.decoded.get(engine_id, 0)


def _request_row(request: AdmittedRequest) -> RequestRow:
    safe_id = _UNSAFE.sub("_", request.client_id[:ID_BYTES])
    return RequestRow(
        request_id=safe_id,
        received_ns=request.received_ns,
        queued_ns=request.queued_ns,
        prompt_tokens=request.prompt_tokens,
        cached_tokens=request.context_tokens - request.transferred_tokens,
        transferred_tokens=request.transferred_tokens,
        transfer_start_ns=request.transfer_start_ns,
        transfer_end_ns=request.transfer_end_ns,
    )

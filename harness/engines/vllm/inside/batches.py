"""Follows which requests a server's steps serve, as changes from one step to the next."""

import re
from collections.abc import Set
from typing import Any

from harness.analysis.runfolder.steplog import ID_BYTES, ChangeRow, RequestRow

ARRIVAL = "_harness_arrival"  # on a request: when the front end had it, and when the engine did
# vLLM puts a prefix and 8 random digits around the client's X-Request-Id, and numbers a completion's prompts.
_ENGINE_ID = re.compile(r"(?:cmpl-(.+?)-0|chatcmpl-(.+?))(?:-[0-9a-f]{8})?")
_UNSAFE = re.compile(r"^-|[^\w.:-]", re.ASCII)  # any client chooses its id, and it becomes a cell of a CSV file


class BatchTracker:
    """Remembers a request only until it finishes. `requests` and `changes` grow until they are taken."""

    def __init__(self) -> None:
        self.requests: list[RequestRow] = []
        self.changes: list[ChangeRow] = []
        self._numbers: dict[str, int] = {}
        self._seen = self._step = 0
        self._tokens: dict[str, int] = {}  # of the step before
        self._prefilling: Set[str] = frozenset()

    def update(self, schedule: Any, prefilling: Set[str]) -> None:
        """Call with every `SchedulerOutput`, and the requests whose tokens in it are prefill."""
        tokens = schedule.num_scheduled_tokens
        if tokens != self._tokens or prefilling or self._prefilling or schedule.preempted_req_ids:
            self._note_changes(schedule, prefilling)
            self._tokens, self._prefilling = dict(tokens), prefilling
        for request_id in schedule.finished_req_ids:
            if request_id not in tokens:  # else a new request has taken its id
                self._numbers.pop(request_id, None)
        self._step += bool(tokens)

    def _note_changes(self, schedule: Any, prefilling: Set[str]) -> None:
        tokens, before, numbers, step = schedule.num_scheduled_tokens, self._tokens, self._numbers, self._step
        preempted = schedule.preempted_req_ids or set()
        for request_id in (before.keys() - tokens.keys()) | (preempted & numbers.keys()):
            self.changes.append(ChangeRow(step, numbers[request_id], 0, 0, 0, int(request_id in preempted)))
        computed = {}
        for request in schedule.scheduled_new_reqs:
            computed[request.req_id] = request.num_computed_tokens
            if request.req_id not in numbers:  # else it resumes
                numbers[request.req_id], self._seen = self._seen, self._seen + 1
                self.requests.append(_request_row(request))
        changed = {request_id for request_id, _ in tokens.items() - before.items()}
        changed.update(computed, (prefilling ^ self._prefilling) & tokens.keys())
        cached = schedule.scheduled_cached_reqs
        if len(changed) > len(computed):
            computed.update(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        for request_id in changed:
            prefill = tokens[request_id] if request_id in prefilling else 0
            decode = tokens[request_id] - prefill
            self.changes.append(ChangeRow(step, numbers[request_id], prefill, decode, computed[request_id], 0))


def _request_row(request: Any) -> RequestRow:
    match = _ENGINE_ID.fullmatch(request.req_id)
    request_id = (match[1] or match[2]) if match else request.req_id
    received_ns, queued_ns = getattr(request, ARRIVAL, (0, 0))
    prompt_tokens = len(request.prompt_token_ids or request.prompt_embeds)
    safe_id = _UNSAFE.sub("_", request_id[:ID_BYTES])
    return RequestRow(safe_id, received_ns, queued_ns, prompt_tokens, request.num_computed_tokens)

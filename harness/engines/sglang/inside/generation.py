"""Keeps one generation's steps and answers in a scheduler's process."""

from typing import Any, NamedTuple

from harness.engines.sglang.inside.arrivals import unix_ns
from harness.engines.sglang.inside.batches import LaunchedBatch, is_served
from harness.steplog.generation import GenerationRecorder, WorkerStep


class ServedRequest(NamedTuple):
    """The times are those at which the scheduler had a token."""

    first_ns: int
    last_ns: int
    retractions: int
    drafts: int
    accepted_tokens: int


class GenerationListener:
    """Listens to the hook.

    With overlap, SGLang launches one more decode before it sees that the answers are whole. That step is left out.
    """

    def __init__(self, recorder: GenerationRecorder) -> None:
        self._recorder = recorder
        self._requests: dict[str, Any] = {}
        self._served: list[int] = []  # for each step whose result has come, the requests that got a decode's token
        self._whole_length = 0  # of the latest step's requests with all of their answers, summed

    def step_began(self, step: LaunchedBatch) -> None:
        if not step.repeats:
            self._requests.update((request.rid, request) for request in step.requests)
            self._whole_length = sum(map(_whole_length, step.requests))
        self._recorder.drafted = step.drafted
        is_spare = not step.drafted and step.tokens.context >= self._whole_length
        self._recorder.step_began(step.tokens, step.began_ns, is_spare=is_spare)

    def step_ended(self, step: LaunchedBatch) -> None:
        self._recorder.step_ended()

    def result_came(self, step: LaunchedBatch) -> None:
        self._served.append(len(step.requests) if step.is_repeated else sum(map(is_served, step.decoding)))

    def result_read(self, step: LaunchedBatch, result: Any, is_last: bool) -> None:
        """The requests keep their own account."""

    def steps(self) -> list[WorkerStep]:
        """Waits for the device. A step whose result is yet to come has served nobody, since all answers are whole."""
        return [
            step if step.drafted_tokens else step._replace(decode_tokens=served)
            for step, served in zip(self._recorder.finish(), self._served, strict=False)
            if served or step.prefill_tokens
        ]

    def requests(self) -> dict[str, ServedRequest]:
        return {
            rid: ServedRequest(
                first_ns=unix_ns(request.time_stats.prefill_finished_time),
                last_ns=unix_ns(request.time_stats.completion_time),
                retractions=request.retraction_count,
                drafts=request.spec_verify_ct,
                accepted_tokens=request.spec_num_correct_drafts,
            )
            for rid, request in self._requests.items()
        }


def _whole_length(request: Any) -> int:
    return int(len(request.origin_input_ids) + request.sampling_params.max_new_tokens)

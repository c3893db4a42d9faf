"""Tells a step log of vLLM's steps, in the log's own terms."""

from collections.abc import Set
from typing import Any

from harness.engines.vllm.inside.admission import held_by
from harness.engines.vllm.inside.arrivals import arrival_of
from harness.engines.vllm.inside.ids import client_id
from harness.engines.vllm.inside.outcomes import carried_by
from harness.steplog.speculating import SpeculatingLogWriter
from harness.steplog.step import AdmittedRequest, ScheduledBatch
from harness.steplog.writer import StepLogWriter

_NOBODY: Set[str] = frozenset()


class StepLogAdapter:
    """Listens to the hook."""

    def __init__(self, writer: StepLogWriter) -> None:
        self._writer = writer
        self.step_began, self.step_ended = writer.step_began, writer.step_ended

    def scheduled(self, schedule: Any, prefilling: Set[str]) -> None:
        writer = self._writer
        if writer.stopped:
            return
        writer.held_by = held_by(schedule)
        try:
            self._tell(schedule, prefilling)
        except Exception as error:  # the steps' ranges need none of this
            writer.stop(repr(error))

    def _tell(self, schedule: Any, prefilling: Set[str]) -> None:
        only_decodes = not (prefilling or schedule.preempted_req_ids or schedule.finished_req_ids)
        if not (only_decodes and self._writer.decoded_the_same(schedule.num_scheduled_tokens)):
            self._writer.scheduled(_batch(schedule, prefilling))


class SpeculatingLogAdapter(StepLogAdapter):
    """Listens to the hook on a server that speculates."""

    _writer: SpeculatingLogWriter

    def _tell(self, schedule: Any, prefilling: Set[str]) -> None:
        carried = carried_by(schedule)
        if carried:
            self._writer.settle(carried.outcomes)
        batch = _batch(schedule, prefilling)._replace(
            tokens=dict(schedule.num_scheduled_tokens),  # the batch is kept, and a runner may trim its drafts
            drafted={name: len(draft) for name, draft in schedule.scheduled_spec_decode_tokens.items()},
            number=carried.decision if carried else None,
        )
        self._writer.scheduled(batch)


def _batch(schedule: Any, prefilling: Set[str]) -> ScheduledBatch:
    cached = schedule.scheduled_cached_reqs
    return ScheduledBatch(
        tokens=schedule.num_scheduled_tokens,
        prefilling=prefilling,
        admitted=list(map(_admitted, schedule.scheduled_new_reqs)),
        continuing=cached.req_ids,
        continuing_context_tokens=cached.num_computed_tokens,
        preempted=schedule.preempted_req_ids or _NOBODY,
        finished=schedule.finished_req_ids,
    )


def _admitted(request: Any) -> AdmittedRequest:
    arrival = arrival_of(request)
    return AdmittedRequest(
        engine_id=request.req_id,
        client_id=client_id(request),
        prompt_tokens=len(request.prompt_token_ids or request.prompt_embeds),
        context_tokens=request.num_computed_tokens,
        received_ns=arrival.received_ns,
        queued_ns=arrival.queued_ns,
        transferred_tokens=arrival.transferred_tokens,
        transfer_start_ns=arrival.transfer_start_ns,
        transfer_end_ns=arrival.transfer_end_ns,
    )

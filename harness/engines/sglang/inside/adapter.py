"""Tells a step log of SGLang's steps, in the log's own terms.

With overlap, a step may hold a request that the step before has ended, and SGLang then drops that token. So a step is
told only once its result has come.
"""

import itertools
import time
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.engines.sglang.inside.admission import AdmissionWatch
from harness.engines.sglang.inside.arrivals import arrival_of, transfer_of
from harness.engines.sglang.inside.batches import LaunchedBatch, answer_length, cached_length, is_served
from harness.engines.sglang.inside.settings import device_of, resolved_settings, steps_stream
from harness.steplog.clock import DeviceClock, clock_of
from harness.steplog.step import AdmittedRequest, ScheduledBatch, ScheduledTokens
from harness.steplog.writer import StepDrafts, StepLogWriter

_NAME = "_harness_name"  # on a request. Its `rid` will not do: a client may use one again


@dataclass(slots=True)
class _Known:
    request: "weakref.ref[Any]"  # one that is aborted as it waits is let go without a word
    retractions: int = 0


class BatchLogAdapter:
    """Listens to the hook."""

    _clock: DeviceClock
    _writer: StepLogWriter

    def __init__(self, scheduler: Any, folder: Path, replica: int) -> None:
        self._scheduler, self._folder, self._replica = scheduler, folder, replica
        self._overlaps = not resolved_settings(scheduler)["disable_overlap_schedule"]
        self._admission = AdmissionWatch(scheduler)
        self._is_started = False
        self._known: dict[str, _Known] = {}
        self._names = map(str, itertools.count())
        self._decoded: dict[str, int] | None = None if scheduler.spec_algorithm.is_none() else {}
        self._answers_before: list[int] = []
        self._verified: list[bool] = []

    def step_began(self, step: LaunchedBatch) -> None:
        if not self._is_started:  # only now is the steps' stream known
            with steps_stream(self._scheduler):
                self._clock = clock_of(device_of(self._scheduler))
            self._writer = StepLogWriter(self._folder, self._replica, self._clock)
            self._writer.start()
            self._is_started = True
        step.held_by = self._admission.held_by()

    def step_ended(self, step: LaunchedBatch) -> None:
        if not self._writer.stopped:
            step.launched_ns = time.time_ns()
            step.mark = self._clock.mark(step.launched_ns)

    def result_came(self, step: LaunchedBatch) -> None:
        if self._decoded is not None:
            decoding = step.decoding
            self._answers_before, self._verified = list(map(answer_length, decoding)), list(map(is_served, decoding))
            self._tell(step, decoding)
        elif step.repeats and (step.is_repeated or not self._overlaps):
            self._add(step, step.tokens)
        else:
            served = list(filter(is_served, step.decoding))
            self._tell(step, served)
            self._add(step, step.tokens._replace(decode=len(served)), None, step.tokens.decode - len(served))

    def result_read(self, step: LaunchedBatch, result: Any, is_last: bool) -> None:
        if self._decoded is not None:
            self._add_speculated(step, result, self._decoded)
        if is_last and all(request.finished_reason for request in step.requests):  # it may now be idle for long
            self._tell(LaunchedBatch([], ScheduledTokens(0, 0, 0, 0)), [])

    def _add(
        self, step: LaunchedBatch, tokens: ScheduledTokens, drafts: StepDrafts | None = None, discarded: int = 0
    ) -> None:
        self._writer.add_step((tokens, step.held_by, step.began_ns, step.launched_ns, step.mark, drafts, discarded))

    def _add_speculated(self, step: LaunchedBatch, result: Any, decoded: dict[str, int]) -> None:
        """A request that had ended stays in the step, as having produced nothing."""
        produced, context = 0, sum(step.prefixes) + sum(step.chunks)
        for request, before in zip(step.decoding, self._answers_before, strict=True):
            new = max(answer_length(request) - before, 0)
            decoded[getattr(request, _NAME)] += new
            produced += new
            context += len(request.origin_input_ids) + before - 1 + max(new, 1)
        drafts = drafted = accepted = 0
        if step.drafted:
            drafts = sum(self._verified)
            drafted = drafts * step.drafted // len(step.requests)
            accepted = sum(itertools.compress(result.num_correct_drafts_per_req_cpu, self._verified))
        tokens = step.tokens._replace(decode=produced, context=context)
        self._add(step, tokens, StepDrafts(step.tokens.decode, drafts, drafted, accepted, None))

    def _tell(self, step: LaunchedBatch, decoding: list[Any]) -> None:
        """Whom the step serves, and who has ended or lost its cache since the step before."""
        requests = step.requests[: len(step.chunks)] + decoding
        contexts = [*step.prefixes, *map(cached_length, decoding)]
        admitted = [self._admit(*pair) for pair in zip(requests, contexts, strict=True) if not hasattr(pair[0], _NAME)]
        names = [getattr(request, _NAME) for request in requests]
        drafts = step.drafted // len(decoding) if decoding else 0
        tokens = dict(zip(names, [*step.chunks, *[1 + drafts] * len(decoding)], strict=True))
        preempted, finished = self._leavers(tokens)
        batch = ScheduledBatch(
            tokens=tokens,
            prefilling=frozenset(names[: len(step.chunks)]),
            admitted=admitted,
            continuing=names,
            continuing_context_tokens=contexts,
            preempted=preempted,
            finished=finished,
            drafted=dict.fromkeys(names, drafts) if drafts else {},
            decoded=self._decoded,
        )
        self._writer.scheduled(batch)
        for name in finished:
            del self._known[name]
            if self._decoded:
                del self._decoded[name]

    def _admit(self, request: Any, context_tokens: int) -> AdmittedRequest:
        name = next(self._names)
        setattr(request, _NAME, name)
        self._known[name] = _Known(weakref.ref(request))
        if self._decoded is not None:
            self._decoded[name] = 0
        prompt_tokens = len(request.origin_input_ids)
        admitted = AdmittedRequest(name, request.rid, prompt_tokens, context_tokens, *arrival_of(request))
        if context_tokens < prompt_tokens:
            return admitted
        start_ns, end_ns = transfer_of(request)  # it begins by decoding, so a prefill server has sent its cache
        return admitted._replace(transferred_tokens=context_tokens, transfer_start_ns=start_ns, transfer_end_ns=end_ns)

    def _leavers(self, served: dict[str, int]) -> tuple[set[str], list[str]]:
        preempted, finished = set(), []
        for name in self._known.keys() - served.keys():
            known = self._known[name]
            request = known.request()
            if request is None or request.finished_reason:
                finished.append(name)
            elif request.retraction_count > known.retractions:
                known.retractions = request.retraction_count
                preempted.add(name)
        return preempted, finished

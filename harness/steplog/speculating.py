"""The step log of a server that speculates, where what a step produced is known only some steps later.

Beyond what `writer` asks, an adapter calls `draft_began` within a step, and `settle` with each step's outcome, before
the decision that brought it. It tells every decision, with its `number` and its `drafted` tokens.
"""

import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from harness.steplog.clock import ClockMark, DeviceClock
from harness.steplog.step import ScheduledBatch, ScheduledTokens, StepOutcome
from harness.steplog.writer import LaunchedStep, StepDrafts, StepLogWriter

_MOST_UNSETTLED = 1000  # decisions; an engine has about one under way for each pipeline stage


@dataclass
class _Unsettled:
    batch: ScheduledBatch
    launched: LaunchedStep | None = None
    draft_mark: ClockMark = None
    outcome: StepOutcome | None = None


class SpeculatingLogWriter(StepLogWriter):
    """Holds each decision back until its outcome is known.

    The scheduler's lengths take every draft under way for accepted, so it keeps the true ones itself.
    """

    def __init__(self, folder: Path, replica: int, clock: DeviceClock) -> None:
        super().__init__(folder, replica, clock)
        self._unsettled: deque[_Unsettled] = deque()
        self._lengths: dict[str, int] = {}
        self._decoded: dict[str, int] = {}

    def scheduled(self, batch: ScheduledBatch) -> None:
        if batch.number is None:  # no outcomes come, or no more
            self._give_up_waiting()
            super().scheduled(batch)
            return
        self._unsettled.append(_Unsettled(batch))
        self._pass_on_settled()
        if len(self._unsettled) > _MOST_UNSETTLED:
            self.stop("the outcomes of its steps do not come")

    def settle(self, outcomes: Iterable[StepOutcome]) -> None:
        for outcome in outcomes:
            for waiting in self._unsettled:
                if waiting.batch.number == outcome.decision:
                    waiting.outcome = outcome

    def draft_began(self) -> None:
        if self.stopped or not self._unsettled:
            return
        step = self._unsettled[-1]
        if step.batch.tokens and not step.launched and step.draft_mark is None:  # else it is a dummy run
            try:
                step.draft_mark = self._clock.mark(time.time_ns())
            except RuntimeError as error:
                self.stop(error)

    def _note_launched(self, step: LaunchedStep) -> None:
        if self._unsettled:
            self._unsettled[-1].launched = step
        else:
            super()._note_launched(step)

    def _pass_on_settled(self) -> None:
        while self._unsettled:
            first = self._unsettled[0]
            if first.batch.tokens and not first.outcome and not self._all_have_ended(first.batch):
                return
            self._pass_on(self._unsettled.popleft())

    def _all_have_ended(self, batch: ScheduledBatch) -> bool:
        """Such a step produced nothing, and an idle scheduler would not say so until its next request."""
        ended = set().union(*(later.batch.finished for later in islice(self._unsettled, 1, None)))
        return batch.tokens.keys() <= ended

    def _pass_on(self, step: _Unsettled) -> None:
        batch = step.batch
        before = dict(zip(batch.continuing, batch.continuing_context_tokens, strict=True))
        before |= {name: self._lengths[name] for name in before.keys() - batch.prefilling if name in self._lengths}
        super().scheduled(batch._replace(continuing_context_tokens=before.values(), decoded=self._decoded))
        for name in batch.finished:
            self._lengths.pop(name, None)
            self._decoded.pop(name, None)
        if not step.launched:
            return
        before |= {request.engine_id: request.context_tokens for request in batch.admitted}
        outcome = step.outcome or StepOutcome(0, {}, 0, 0, 0)
        scheduled, held_by, began_ns, launched_ns, mark, *_ = step.launched
        tokens = self._advance(batch, before, outcome)
        counts = outcome.drafts, outcome.drafted_tokens, outcome.accepted_tokens
        drafts = StepDrafts(scheduled.decode, *counts, step.draft_mark)
        super()._note_launched((tokens, held_by, began_ns, launched_ns, mark, drafts, 0))

    def _advance(self, batch: ScheduledBatch, before: dict[str, int], outcome: StepOutcome) -> ScheduledTokens:
        """Lengthen each of the step's requests. The token that ends a prompt is no decode token."""
        prefill = decode = context = 0
        for name, positions in batch.tokens.items():
            if name in batch.prefilling:
                grown = positions - batch.drafted.get(name, 0)
                prefill += grown
            else:
                produced = outcome.produced.get(name, 0)
                self._decoded[name] = self._decoded.get(name, 0) + produced
                decode += produced
                grown = max(produced, 1)  # a step that came too late still held its last token
            self._lengths[name] = before[name] + grown
            context += self._lengths[name]
        return ScheduledTokens(prefill, decode, len(batch.tokens), context)

    def _give_up_waiting(self) -> None:
        """The steps are written as they were scheduled, and analysis estimates what they produced."""
        while self._unsettled:
            step = self._unsettled.popleft()
            super().scheduled(step.batch)
            if step.launched:
                super()._note_launched(step.launched)

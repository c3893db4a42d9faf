"""One NVTX range per step, in the scheduler's process, which launches the kernels.

A step is `run_batch`, which samples too. Only with overlap and a grammar does sampling come later, and the step then
lasts until it. What came of a step is known at `process_batch_result`.
"""

import time
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

from harness import ranges
from harness.analysis.base.errors import HarnessError
from harness.analysis.runfolder.range_names import step_name
from harness.analysis.runfolder.records import phase_of
from harness.engines.layout import report
from harness.engines.sglang.inside.batches import BatchReader, LaunchedBatch
from harness.engines.sglang.inside.settings import resolved_settings
from harness.engines.sglang.layout import SGLANG

_MOST_UNDER_WAY = 1000  # steps; a scheduler has about one for each pipeline stage


class BatchListener(Protocol):
    def step_began(self, step: LaunchedBatch) -> None: ...

    def step_ended(self, step: LaunchedBatch) -> None:
        """All of its work has been launched."""

    def result_came(self, step: LaunchedBatch) -> None:
        """SGLang is about to read it, and has read those of all steps before."""

    def result_read(self, step: LaunchedBatch, result: Any, is_last: bool) -> None:
        """`is_last`: no later step is under way."""


class SchedulerHook:
    """A fault of its own or of its listener ends both, and the scheduler runs on."""

    def __init__(self, scheduler: Any, *, named: bool) -> None:
        SGLANG.require(scheduler, "run_batch", "process_batch_result", "forward_stream")
        self._listener: BatchListener | None = None
        self.named = named  # off where no profiler would see the ranges, as naming a step takes time
        self.error: HarnessError | None = None
        self._speculates = not scheduler.spec_algorithm.is_none()
        positions = resolved_settings(scheduler)["speculative_num_draft_tokens"] if self._speculates else 1
        self._reader = BatchReader(positions)
        self._open: LaunchedBatch | None = None
        self._under_way: deque[LaunchedBatch] = deque()
        self._run_batch, self._process_batch_result = scheduler.run_batch, scheduler.process_batch_result
        scheduler.run_batch, scheduler.process_batch_result = self._run, self._process

    def listen(self, listener: BatchListener | None) -> None:
        """It hears nothing of the steps that are under way."""
        self._listener = listener
        self._under_way.clear()

    def _run(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        self._begin_step(batch)
        try:
            result = self._run_batch(batch, *args, **kwargs)
        except BaseException:
            self._end_step(batch)
            raise
        if sample := getattr(result, "delay_sample_func", None):
            result.delay_sample_func = lambda: self._sample(sample, batch)
        else:
            self._end_step(batch)
        return result

    def _sample(self, sample: Callable[[], Any], batch: Any) -> Any:
        try:
            return sample()
        finally:
            self._end_step(batch)

    def _begin_step(self, batch: Any) -> None:
        if self.error:
            return
        began_ns = time.time_ns()
        try:
            if not (step := self._reader.read(batch)):
                return
            step.began_ns = began_ns
            if self._listener:
                self._listener.step_began(step)
            if self.named:
                prefill, decode, requests, context = step.tokens
                phase, drafted = phase_of(prefill, decode), step.drafted if self._speculates else None
                ranges.push(step_name(phase, prefill, decode, context, requests, drafted), phase)
            self._open = step
        except Exception as error:
            self._fail(error)

    def _end_step(self, batch: Any) -> None:
        step, self._open = self._open, None
        if not step:
            return
        if self.named:
            ranges.pop()
        if not self._listener:
            return
        try:
            self._listener.step_ended(step)
            step.number = batch.forward_iter
            self._under_way.append(step)
            if len(self._under_way) > _MOST_UNDER_WAY:
                raise LookupError("its steps' results do not pass through process_batch_result")
        except Exception as error:
            self._fail(error)

    def _process(self, batch: Any, result: Any, *args: Any, **kwargs: Any) -> Any:
        step = self._result_came(batch)
        outcome = self._process_batch_result(batch, result, *args, **kwargs)
        if step and self._listener:
            try:
                self._listener.result_read(step, result, not (self._under_way or self._open))
            except Exception as error:
                self._fail(error)
        return outcome

    def _result_came(self, batch: Any) -> LaunchedBatch | None:
        """Results are read in order. A batch that was no step has one too."""
        try:
            if self._listener and self._under_way and self._under_way[0].number == batch.forward_iter:
                step = self._under_way.popleft()
                self._listener.result_came(step)
                return step
        except Exception as error:
            self._fail(error)
        return None

    def _fail(self, error: Exception) -> None:
        self.error = SGLANG.unknown(repr(error))
        self.listen(None)
        report(self.error)

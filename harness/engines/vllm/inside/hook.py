"""One NVTX range per engine step, in the process that launches its kernels.

A step is `execute_model` and, when that returns None, the `sample_tokens` call that follows. The LM head is launched
in the second, so the range covers both. vLLM lets no extension override a method, so they are wrapped on the instance.
"""

import time
from collections.abc import Set
from typing import Any, Protocol

from harness import ranges
from harness.analysis.base.errors import HarnessError
from harness.analysis.runfolder.range_names import step_name
from harness.analysis.runfolder.records import phase_of
from harness.engines.layout import report
from harness.engines.vllm.inside.schedule import TokenSplitter, drafted_positions
from harness.engines.vllm.layout import first_argument, require, unknown_layout
from harness.steplog.compiles import CompileLog
from harness.steplog.step import ScheduledTokens

_ATTRIBUTE = "_harness_step_hook"


class StepListener(Protocol):
    def scheduled(self, schedule: Any, prefilling: Set[str]) -> None:
        """Called with every `SchedulerOutput`, also one that only frees requests, and the requests that it prefills."""

    def step_began(self, tokens: ScheduledTokens, began_ns: int) -> None: ...

    def step_ended(self) -> None: ...


class StepHook:
    def __init__(self, worker: Any) -> None:
        require(worker, "execute_model", "sample_tokens")
        self.listener: StepListener | None = None
        self.compiles: CompileLog | None = None
        self.named = True  # off where no profiler would see the ranges, as naming a step takes time
        self.error: HarnessError | None = None
        self._splitter = TokenSplitter()
        self._speculates = bool(getattr(getattr(worker, "vllm_config", None), "speculative_config", None))
        self._in_step = False
        self._began_ns = 0
        self._execute_model, self._sample_tokens = worker.execute_model, worker.sample_tokens
        worker.execute_model, worker.sample_tokens = self._execute, self._sample

    def _execute(self, *args: Any, **kwargs: Any) -> Any:
        self._end_step()  # of a step that was never sampled
        self._begin_step(args[0] if args else first_argument(args, kwargs))
        try:
            output = self._execute_model(*args, **kwargs)
        except BaseException:
            self._end_step()
            raise
        if output is not None:
            self._end_step()
        return output

    def _sample(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._sample_tokens(*args, **kwargs)
        finally:
            self._end_step()

    def _begin_step(self, schedule: Any) -> None:
        if self.error:
            return
        began_ns = self._began_ns = time.time_ns()
        try:
            tokens = self._splitter.split(schedule)
            drafted = drafted_positions(schedule) if self._speculates and self.named else None
            if self.listener:
                self.listener.scheduled(schedule, self._splitter.prefilling)
        except Exception as error:
            self.error = unknown_layout(error)
            report(self.error)
            return
        if not tokens.requests:
            return
        if self.listener:
            self.listener.step_began(tokens, began_ns)
        if self.named:
            phase = phase_of(tokens.prefill, tokens.decode)
            name = step_name(phase, tokens.prefill, tokens.decode, tokens.context, tokens.requests, drafted)
            ranges.push(name, phase)
        self._in_step = True

    def _end_step(self) -> None:
        if self._in_step:
            self._in_step = False
            if self.named:
                ranges.pop()
            if self.listener:
                self.listener.step_ended()
            if self.compiles and self.compiles.pending:
                self.compiles.step_ended(self._began_ns)


def is_attached(worker: Any) -> bool:
    return hasattr(worker, _ATTRIBUTE)


def attach(worker: Any) -> StepHook:
    """The worker's one hook, whether the plugin or our engine asks first."""
    hook: StepHook | None = getattr(worker, _ATTRIBUTE, None)
    if hook is None:
        hook = StepHook(worker)
        setattr(worker, _ATTRIBUTE, hook)
    return hook

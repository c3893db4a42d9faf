"""One NVTX range per engine step, in the process that launches its kernels.

A step is `execute_model` and, when that returns None, the `sample_tokens` call that follows. The LM head is launched
in the second, so the range covers both. vLLM lets no extension override a method, so they are wrapped on the instance.
"""

import inspect
import sys
from collections.abc import Callable, Generator
from typing import Any, Protocol

from harness import ranges
from harness.analysis.base.errors import HarnessError
from harness.analysis.runfolder.records import phase_of
from harness.engines.vllm.inside.schedule import StepTokens, TokenSplitter
from harness.engines.vllm.layout import require, unknown_layout

_ATTRIBUTE = "_harness_step_hook"


class Listener(Protocol):
    def scheduled(self, schedule: Any) -> None:
        """Called with every `SchedulerOutput`, also one that only frees requests."""

    def step_began(self, tokens: StepTokens) -> None: ...

    def step_ended(self) -> None: ...


class StepHook:
    def __init__(self, worker: Any) -> None:
        require(worker, "execute_model", "sample_tokens")
        self.listener: Listener | None = None
        self.named = True  # off where no profiler would see the ranges, as naming a step takes time
        self.error: HarnessError | None = None
        self._splitter = TokenSplitter()
        self._in_step = False
        self._worker, self._execute_model, self._sample_tokens = worker, worker.execute_model, worker.sample_tokens
        worker.sample_tokens = self._sample
        self._wrap_execute()

    def _wrap_execute(self) -> None:
        """A generator's frame is not on Python's stack, so the forward pass runs at its usual depth (see stack.py)."""
        parameters = inspect.signature(self._execute_model).parameters.values()
        takes_one = [parameter.kind for parameter in parameters] == [inspect.Parameter.POSITIONAL_OR_KEYWORD]
        self._worker.execute_model = self._sender(self._execute_model) if takes_one else self._execute

    def _execute(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        return self._sender(lambda schedule: self._execute_model(schedule, *args, **kwargs))(scheduler_output)

    def _sender(self, execute: Callable[[Any], Any]) -> Callable[[Any], Any]:
        steps = self._steps(execute)
        next(steps)
        return steps.send

    def _steps(self, execute: Callable[[Any], Any]) -> Generator[Any, Any, None]:
        output = None
        while True:
            schedule = yield output
            output = None  # it may hold the device's memory
            try:
                if self._in_step:
                    self._end_step()
                self._begin_step(schedule)
                if (output := execute(schedule)) is not None:
                    self._end_step()
            except BaseException:
                self._wrap_execute()  # an error ends this generator
                self._end_step()
                raise

    def _sample(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._sample_tokens(*args, **kwargs)
        finally:
            self._end_step()

    def _begin_step(self, schedule: Any) -> None:
        if self.error:
            return
        try:
            tokens = self._splitter.split(schedule)
            if self.listener:
                self.listener.scheduled(schedule)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            self.error = unknown_layout(error)
            report(self.error)
            return
        if not tokens.requests:
            return
        if self.listener:
            self.listener.step_began(tokens)
        if self.named:
            phase = phase_of(tokens.prefill, tokens.decode)
            ranges.push(ranges.step_name(phase, tokens.prefill, tokens.decode), phase)
        self._in_step = True

    def _end_step(self) -> None:
        if self._in_step:
            self._in_step = False
            if self.named:
                ranges.pop()
            if self.listener:
                self.listener.step_ended()


def attach(worker: Any) -> StepHook:
    """The worker's one hook, whether the plugin or our engine asks first."""
    hook: StepHook | None = getattr(worker, _ATTRIBUTE, None)
    if hook is None:
        hook = StepHook(worker)
        setattr(worker, _ATTRIBUTE, hook)
    return hook


def report(error: HarnessError) -> None:
    """Raising in a worker would take the user's server down, so it runs on without phases."""
    print(f"harness: error: {error.cause} Its steps get no phases. {error.remedy}", file=sys.stderr, flush=True)

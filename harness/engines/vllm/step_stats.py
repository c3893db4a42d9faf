"""Keeps vLLM's request metrics whole while its scheduler makes statistics for few steps.

Token times need vLLM's statistics on. The scheduler then also builds and sends its gauges in every step, which a plain
`LLM` does not, and on one GPU it does so in the process that launches the kernels.
"""

import functools
import inspect
from typing import Any

from harness.engines.vllm.metrics import OutputsReady


def set_scheduler_stats(*, every_step: bool) -> None:
    """For a scheduler in this process. Its counters add up until they are read, and a request's end reads them."""
    from vllm.v1.core.sched.scheduler import Scheduler

    make_stats = inspect.unwrap(Scheduler.make_stats)

    @functools.wraps(make_stats)
    def when_needed(scheduler: Any, *extras: Any, **named: Any) -> Any:
        # A step passes the statistics of optional features, mostly None. Other callers, as a crash report, pass none.
        if not extras or getattr(scheduler, "finished_req_ids", True) or any(extras) or any(named.values()):
            return make_stats(scheduler, *extras, **named)
        return None

    Scheduler.make_stats = make_stats if every_step else when_needed


class EveryStepLogged:
    """In the calling process, vLLM skips its loggers for a step without the scheduler's statistics. This calls them."""

    def __init__(self, engine: Any, ready: OutputsReady) -> None:
        self._loggers, self._ready = engine.logger_manager, ready
        self._iteration_stats: Any = None
        self._step, self._process_outputs = engine.step, engine.output_processor.process_outputs
        engine.step, engine.output_processor.process_outputs = self._logged_step, self._noting_stats

    def _logged_step(self) -> Any:
        self._ready.unix_ns = self._iteration_stats = None
        outputs = self._step()
        if self._ready.unix_ns is None and self._iteration_stats is not None:
            self._loggers.record(scheduler_stats=None, iteration_stats=self._iteration_stats)
        return outputs

    def _noting_stats(self, outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if outputs:
            self._iteration_stats = kwargs.get("iteration_stats")
        return self._process_outputs(outputs, *args, **kwargs)

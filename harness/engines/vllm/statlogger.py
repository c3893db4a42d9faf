"""Our stat logger, which vLLM calls in this process with each step's outputs."""

import time
from typing import Any

from vllm.v1.metrics.loggers import AggregateStatLoggerBase


class StatLogger(AggregateStatLoggerBase):  # type: ignore[misc]
    """It goes first among the loggers: a plain `LLM` has none, and the others take time for each finished request."""

    def __init__(self) -> None:
        self.outputs_ready_ns: int | None = None  # Unix time, of the last step
        self.peak_cache_share = 0.0  # vLLM's own gauge is back at 0 once a generation has ended

    def record(self, scheduler_stats: Any, *args: Any, **kwargs: Any) -> None:
        self.outputs_ready_ns = time.time_ns()
        if scheduler_stats is not None:
            self.peak_cache_share = max(self.peak_cache_share, scheduler_stats.kv_cache_usage)

    def log_engine_initialized(self) -> None:
        """vLLM requires this method, and has called it on its loggers before ours joins them."""

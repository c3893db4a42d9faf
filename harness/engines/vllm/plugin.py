"""vLLM calls `register` in each of its processes wherever harness is installed. Outside our runs it does nothing."""

import os
from typing import Any

from harness.environment import RAY_REPORTS, TRACE_STEPS


def register() -> None:
    if os.environ.get(TRACE_STEPS) == "1":
        _mark_steps()
    if prefix := os.environ.get(RAY_REPORTS):
        from harness.engines.vllm.ray_nsight import extend_nsight_option

        extend_nsight_option(prefix)


def _mark_steps() -> None:
    import vllm

    from harness.analysis.base.errors import HarnessError
    from harness.engines.vllm import layout
    from harness.engines.vllm.inside import hook

    try:
        layout.check_version(vllm.__version__)
        from vllm.v1.worker.worker_base import WorkerBase, WorkerWrapperBase

        layout.require(WorkerBase, "execute_model", "sample_tokens")
        layout.require(WorkerWrapperBase, "execute_model")
    except (HarnessError, ImportError) as error:
        hook.report(error if isinstance(error, HarnessError) else layout.unknown_layout(error))
        return
    execute_model = WorkerWrapperBase.execute_model

    # Only the scheduler's steps come through the wrapper. The dummy runs of start-up call the worker itself, earlier.
    def execute_hooked(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        hook.attach(wrapper.worker)
        return execute_model(wrapper, *args, **kwargs)

    WorkerWrapperBase.execute_model = execute_hooked

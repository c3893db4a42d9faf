"""Gives vLLM's traced processes the time to end by themselves.

nsys saves a process's last events as it exits. vLLM kills one that has not ended 5 s after it was asked to, which a
busy machine easily outlasts. The trace then lacks the last step, or every kernel that was still in a buffer.
"""

import inspect
import os
from typing import Any

from harness.engines.vllm.layout import require, unknown_layout

ENGINE_SHUTDOWN_S = 60
_WORKER_SHUTDOWN_S = ENGINE_SHUTDOWN_S // 2  # an engine waits for its workers


def wait_longer_for_workers() -> None:
    """Call before the engine starts."""
    os.environ.setdefault("VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS", str(_WORKER_SHUTDOWN_S))


def wait_longer_for_engines() -> None:
    """The same, for a program that is not ours. At a script's end, no setting reaches this limit."""
    from vllm.v1.engine import utils

    require(utils, "shutdown")
    shutdown = utils.shutdown
    if (parameters := list(inspect.signature(shutdown).parameters)) != ["procs", "timeout"]:
        raise unknown_layout(f"shutdown takes {', '.join(parameters)}")

    def shutdown_patiently(procs: Any, timeout: float | None = None) -> None:
        shutdown(procs, timeout=max(timeout or 0, ENGINE_SHUTDOWN_S))

    utils.shutdown = shutdown_patiently

"""How each engine's plugin begins. It runs in all of an engine's processes, so unless asked it imports nothing."""

import os

from harness.environment import RECORD_STEPS, STEP_LOG, TRACE_STEPS


def take_orders() -> tuple[bool, bool]:
    """Adopt the user's step log, if there is one. Returns whether steps are to be named, and whether recorded."""
    if STEP_LOG in os.environ:
        from harness.steplog.rolling import adopt_step_log

        adopt_step_log()
    return os.environ.get(TRACE_STEPS) == "1", os.environ.get(RECORD_STEPS) == "1"

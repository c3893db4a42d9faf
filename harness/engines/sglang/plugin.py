"""SGLang calls `register` in each of its processes wherever harness is installed. Unless asked, it does nothing."""

import os

from harness.environment import RECORD_STEPS, STEP_LOG, TRACE_STEPS


def register() -> None:
    if STEP_LOG in os.environ:
        from harness.steplog.rolling import adopt_step_log

        adopt_step_log()
    named, recorded = (os.environ.get(name) == "1" for name in (TRACE_STEPS, RECORD_STEPS))
    if named or recorded:
        from harness.engines.sglang.install import install

        install(named=named, recorded=recorded)

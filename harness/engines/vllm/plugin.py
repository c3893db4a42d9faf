"""vLLM calls `register` in each of its processes wherever harness is installed. Outside our runs it does nothing."""

import os

from harness.environment import RAY_REPORTS, RECORD_STEPS, TRACE_STEPS, TRACE_TO_EXIT


def register() -> None:
    named, recorded = (os.environ.get(name) == "1" for name in (TRACE_STEPS, RECORD_STEPS))
    if named or recorded:
        from harness.engines.vllm.install import install

        install(named=named, recorded=recorded)
    if os.environ.get(TRACE_TO_EXIT) == "1":
        from harness.engines.vllm import shutdown
        from harness.steplog.faults import or_go_on

        with or_go_on("vLLM may end its processes before they have saved their last events"):
            shutdown.wait_longer_for_workers()
            shutdown.wait_longer_for_engines()
    if prefix := os.environ.get(RAY_REPORTS):
        from harness.engines.vllm.ray_nsight import extend_nsight_option

        extend_nsight_option(prefix)

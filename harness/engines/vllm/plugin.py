"""vLLM calls `register` in each of its processes wherever harness is installed. Unless asked, it does nothing."""

import os

from harness.engines.plugins import take_orders
from harness.environment import RAY_REPORTS, RUN_DIR, TRACE_TO_EXIT


def register() -> None:
    named, recorded = take_orders()
    if named or recorded:
        _install(named=named, recorded=recorded)
    if folder := os.environ.get(RUN_DIR):
        _record_routing(folder, named=named)
    if os.environ.get(TRACE_TO_EXIT) == "1":
        from harness.engines.vllm import shutdown
        from harness.steplog.faults import or_go_on

        with or_go_on("vLLM may end its processes before they have saved their last events"):
            shutdown.wait_longer_for_workers()
            shutdown.wait_longer_for_engines()
    if prefix := os.environ.get(RAY_REPORTS):
        from harness.engines.vllm.ray_nsight import extend_nsight_option

        extend_nsight_option(prefix)


def _install(*, named: bool, recorded: bool) -> None:
    """vLLM would not start if its plugin raised."""
    from harness.steplog.faults import or_go_on

    with or_go_on("The server's steps are not recorded"):
        from harness.engines.vllm.install import install

        install(named=named, recorded=recorded)


def _record_routing(folder: str, *, named: bool) -> None:
    """Only under nsys."""
    from pathlib import Path

    from harness import ranges
    from harness.steplog.faults import or_go_on

    if named or ranges.have_listener():
        with or_go_on("The experts' routing is not recorded"):
            from harness.engines.vllm.inside.routers import watch_routers

            watch_routers(Path(folder))

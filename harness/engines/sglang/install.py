"""Puts the hook into an SGLang that the user's own script or server starts. Nothing here may take it down."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import sglang

from harness.analysis.base.errors import HarnessError
from harness.engines.layout import report
from harness.engines.loaded import tell_launcher
from harness.engines.sglang.describe import describe, place_of
from harness.engines.sglang.inside.adapter import StepLogAdapter
from harness.engines.sglang.inside.arrivals import carry_arrivals
from harness.engines.sglang.inside.hook import StepHook
from harness.engines.sglang.layout import SGLANG
from harness.environment import RUN_DIR
from harness.steplog.faults import or_go_on
from harness.steplog.writer import claim_replica


def install(*, named: bool, recorded: bool) -> None:
    """Steps are `named` by ranges, and `recorded` in the run folder."""
    on_scheduler(lambda scheduler: _attach(scheduler, named=named, recorded=recorded))
    if recorded:
        with or_go_on("When the server receives requests is not recorded"):
            carry_arrivals()


def on_scheduler(attach: Callable[[Any], None]) -> None:
    """`attach` gets each scheduler once its model, cache and graphs are made, before it serves."""

    def after_start(_: None, scheduler: Any, *args: Any, **kwargs: Any) -> None:
        try:
            attach(scheduler)
        except Exception as error:
            _report(error)

    try:
        SGLANG.check_version(sglang.__version__)
        from sglang.srt.managers.scheduler import Scheduler
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType

        HookRegistry.register(f"{Scheduler.__module__}.Scheduler.__init__", after_start, HookType.AFTER)
    except Exception as error:
        _report(error)


def _report(error: Exception) -> None:
    report(error if isinstance(error, HarnessError) else SGLANG.unknown(error))


def _attach(scheduler: Any, *, named: bool, recorded: bool) -> None:
    """Every rank has a scheduler, and all of a replica's decide alike. The first keeps the log."""
    hook = StepHook(scheduler, named=named)
    if RUN_DIR not in os.environ or not (folder := Path(os.environ[RUN_DIR])).is_dir():  # as on another machine
        return
    place, replica = place_of(scheduler), None
    if recorded and place.rank == 0:
        with or_go_on("The server's steps are not recorded"):
            replica = claim_replica(folder)
            hook.listener = StepLogAdapter(scheduler, folder, replica)
    with or_go_on("The model is not recorded"):
        tell_launcher(folder, describe(scheduler), **place._asdict(), replica=replica)

"""What our engine asks of each scheduler's process. SGLang's calls return nothing, so a reply is a file."""

import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from harness import ranges
from harness.analysis.base.errors import HarnessError
from harness.analysis.runfolder.manifest import EngineInfo
from harness.engines.loaded import set_capture
from harness.engines.sglang.inside.describe import describe, place_of
from harness.engines.sglang.inside.generation import GenerationListener, ServedRequest
from harness.engines.sglang.inside.hook import SchedulerHook
from harness.engines.sglang.inside.settings import device_of, steps_stream
from harness.engines.sglang.layout import SGLANG
from harness.steplog.clock import clock_of
from harness.steplog.generation import GenerationRecorder, WorkerOrders, WorkerStep

FAULT = "fault.txt"  # the first error that ended a scheduler


class RankFacts(NamedTuple):
    pid: int
    engine: EngineInfo  # as if this were its only rank


class RankResult(NamedTuple):
    steps: list[WorkerStep]
    requests: dict[str, ServedRequest]
    peak_allocated_bytes: int | None
    peak_reserved_bytes: int | None


def run_scheduler(replies: Path, *args: Any, **kwargs: Any) -> None:
    """Takes the place of SGLang's own function, as the target of a scheduler's process."""
    from sglang.srt.managers.io_struct import RpcReqOutput
    from sglang.srt.managers.scheduler import Scheduler, run_scheduler_process
    from sglang.srt.runtime_context import get_parallel

    def take_order(scheduler: Any, call: Any) -> Any:
        """Only our engine makes calls here. SGLang's own handler allows just a few of its methods, from 1.0."""
        try:
            if not hasattr(scheduler, "harness_orders"):
                scheduler.harness_orders = _Orders(scheduler)
            reply = getattr(scheduler.harness_orders, call.method)(*call.parameters["arguments"])
        except Exception as error:
            reply = error if isinstance(error, HarnessError) else SGLANG.unknown(repr(error))
        (replies / f"{place_of(scheduler).rank}.reply").write_bytes(pickle.dumps(reply))
        torch.distributed.barrier(get_parallel().tp_group.cpu_group)  # only the first rank answers
        return RpcReqOutput(success=True, message="")

    Scheduler.handle_rpc_request = take_order
    for name in ("__init__", "run_event_loop"):
        setattr(Scheduler, name, _telling_faults(getattr(Scheduler, name), replies / FAULT))
    run_scheduler_process(*args, **kwargs)


def _telling_faults(method: Callable[..., None], path: Path) -> Callable[..., None]:
    """SGLang only logs such an error, and signals its parent."""

    def telling(*args: Any, **kwargs: Any) -> None:
        try:
            method(*args, **kwargs)
        except Exception as error:
            if not path.exists():
                path.write_text(f"{type(error).__name__}: {error}", encoding="utf-8")
            raise

    return telling


class _Orders:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler, self._device = scheduler, device_of(scheduler)
        self._hook = SchedulerHook(scheduler, named=False)
        self._clock = clock_of(self._device)

    def describe(self) -> RankFacts:
        return RankFacts(os.getpid(), describe(self._scheduler))

    def begin(self, orders: WorkerOrders) -> None:
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)
        with steps_stream(self._scheduler):
            self._listener = GenerationListener(GenerationRecorder(self._clock, orders))
        self._hook.named = ranges.have_listener()
        self._hook.listen(self._listener)

    def finish(self) -> RankResult:
        self._hook.listen(None)
        if self._hook.error:
            raise self._hook.error
        cuda = self._device.type == "cuda"
        return RankResult(
            steps=self._listener.steps(),
            requests=self._listener.requests(),
            peak_allocated_bytes=torch.cuda.max_memory_allocated(self._device) if cuda else None,
            peak_reserved_bytes=torch.cuda.max_memory_reserved(self._device) if cuda else None,
        )

    def capture(self, on: bool) -> None:
        set_capture(self._device, on)

    def leave(self) -> None:
        """SGLang's own shutdown kills a scheduler, which would lose its trace's last events."""
        self._scheduler.gracefully_exit = True

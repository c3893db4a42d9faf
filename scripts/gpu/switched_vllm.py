"""`vllm`, with a worker extension that takes all of our hook out of the engine's process and puts it back.

Each process that vLLM spawns imports this file first, and so notes vLLM's own methods before our plugin replaces any.
"""

import inspect
import sys
import time
from collections.abc import Iterator
from typing import Any

import vllm.v1.core.sched.async_scheduler
import vllm.v1.worker.worker_base
from vllm.entrypoints.cli.main import main
from vllm.v1.engine.core import EngineCoreProc

_ABSENT = object()


def _classes() -> Iterator[type]:
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm."):
            yield from (
                kind for kind in vars(module).values() if type(kind) in _METACLASSES and kind.__module__ == name
            )


def _is_ours(value: object) -> bool:
    function = getattr(value, "__func__", value)
    return inspect.isfunction(function) and function.__globals__["__name__"].startswith("harness.")


_METACLASSES = type, type(vllm.v1.core.sched.async_scheduler.AsyncScheduler)
ORIGINALS = {kind: dict(vars(kind)) for kind in _classes()}


class HookSwitch:
    """With one GPU, the worker shares the scheduler's process."""

    model_runner: Any
    step_ends_ns: list[int]

    def switch_hook(self, state: str) -> int:
        """Returns the number of methods that it switched."""
        if not hasattr(self, "_switched"):
            owners: list[Any] = [*_classes(), self, self.model_runner]
            self._switched = [(one, name, ours) for one in owners for name, ours in vars(one).items() if _is_ours(ours)]
        originals = sys.modules["__mp_main__"].ORIGINALS
        for owner, name, ours in self._switched:
            theirs = originals[owner].get(name, _ABSENT) if isinstance(owner, type) else _ABSENT
            setattr(owner, name, ours)
            if state == "off" and theirs is _ABSENT:
                delattr(owner, name)
            elif state == "off":
                setattr(owner, name, theirs)
        return len(self._switched)

    def alternate(self, blocks: str, steps: str) -> None:
        """For the engine's next steps, in blocks that go on, off, off, on. No request may come or go meanwhile."""
        take_step, self.step_ends_ns = EngineCoreProc._process_engine_step, []

        def step_and_switch(engine: Any) -> Any:
            stepped = take_step(engine)
            self.step_ends_ns.append(time.perf_counter_ns())
            block, within = divmod(len(self.step_ends_ns), int(steps))
            if block == int(blocks):
                EngineCoreProc._process_engine_step = take_step
            if not within:
                self.switch_hook("off" if block % 4 in (1, 2) else "on")
            return stepped

        EngineCoreProc._process_engine_step = step_and_switch

    def alternated(self) -> list[int]:
        return self.step_ends_ns


if __name__ == "__main__":
    main()

"""Reaches the class of vLLM's scheduler, whichever one its settings choose."""

import functools
from collections.abc import Callable
from typing import Any

from harness.steplog.faults import or_go_on


def on_scheduler_class(change: Callable[[Any], None], loss: str) -> None:
    """A class is changed once, when an engine asks for it: importing it sooner would slow vLLM's other processes."""
    from vllm.config import SchedulerConfig

    get_class, changed = SchedulerConfig.get_scheduler_cls, set()

    def changed_class(config: Any, *args: Any, **kwargs: Any) -> Any:
        kind = get_class(config, *args, **kwargs)
        if kind not in changed:
            changed.add(kind)
            with or_go_on(loss):
                change(kind)
        return kind

    SchedulerConfig.get_scheduler_cls = changed_class


def on_each_scheduler(change: Callable[[Any], None], loss: str) -> None:
    """To wrap methods on an instance, so that a server which has no need of that pays nothing."""

    def after_init(kind: Any) -> None:
        initialize = kind.__init__

        @functools.wraps(initialize)
        def watched(scheduler: Any, *args: Any, **kwargs: Any) -> None:
            initialize(scheduler, *args, **kwargs)
            if type(scheduler) is kind:  # and not a base of its class
                with or_go_on(loss):
                    change(scheduler)

        kind.__init__ = watched

    on_scheduler_class(after_init, loss)

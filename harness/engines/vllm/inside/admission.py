"""Notes why vLLM's scheduler left requests waiting, and carries that to the worker, which may be another process."""

import functools
from collections.abc import Callable
from typing import Any

from harness.analysis.runfolder.steplog import HeldBy
from harness.engines.vllm.inside.schedulers import on_scheduler_class
from harness.steplog.faults import complain

_ATTRIBUTE = "_harness_held_by"  # a plain number, since a worker on another machine may have no harness
_UNKNOWN, _NOTHING = int(HeldBy.UNKNOWN), int(HeldBy.NOTHING)


def held_by(schedule: Any) -> int:
    """A `HeldBy`, for this `SchedulerOutput`."""
    return getattr(schedule, _ATTRIBUTE, _UNKNOWN)


class _Allocations:
    """Stands in for a cache manager's `allocate_slots`, which gives None for a request whose blocks do not fit."""

    def __init__(self, manager: Any) -> None:
        self.refused = False
        self._manager, self._allocate = manager, manager.allocate_slots
        manager.allocate_slots = self._allocate_slots

    def _allocate_slots(self, *args: Any, **kwargs: Any) -> Any:
        blocks = self._allocate(*args, **kwargs)
        if blocks is None:
            self.refused = True
        return blocks

    def restore(self) -> None:
        self._manager.allocate_slots = self._allocate


class _AdmissionWatch:
    """A fault of its own ends the record, and the scheduler runs on."""

    def __init__(self, schedule: Callable[..., Any]) -> None:
        self._schedule = schedule
        self._stopped = False

    def schedule(self, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        allocations = self._before(scheduler)
        try:
            output = self._schedule(scheduler, *args, **kwargs)
        finally:
            if allocations:
                allocations.restore()
        if not self._stopped:
            try:
                setattr(output, _ATTRIBUTE, _limit_met(scheduler, output, allocations))
            except Exception as error:
                self._stop(error)
        return output

    def _before(self, scheduler: Any) -> _Allocations | None:
        """Watching costs a call for each running request, so a step before which nobody waits goes without."""
        try:
            if not self._stopped and scheduler.get_request_counts()[1]:
                return _Allocations(scheduler.kv_cache_manager)
        except Exception as error:
            self._stop(error)
        return None

    def _stop(self, error: Exception) -> None:
        self._stopped = True
        complain(f"Why requests wait is no longer recorded, and will be inferred: {error!r}.")


def watch_admission() -> None:
    on_scheduler_class(_watch, "Why requests wait is not recorded")


def _watch(kind: Any) -> None:
    if hasattr(kind.schedule, _ATTRIBUTE):
        return
    watch = _AdmissionWatch(kind.schedule)

    @functools.wraps(kind.schedule)
    def schedule(scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        return watch.schedule(scheduler, *args, **kwargs)

    setattr(schedule, _ATTRIBUTE, True)
    kind.schedule = schedule


def _limit_met(scheduler: Any, output: Any, allocations: _Allocations | None) -> int:
    if output.preempted_req_ids:
        return int(HeldBy.KV_CACHE)
    if allocations is None:
        return _NOTHING
    running, waiting = scheduler.get_request_counts()
    if not waiting:
        return _NOTHING
    if allocations.refused:
        return int(HeldBy.KV_CACHE)
    slots = getattr(scheduler, "max_num_active_reqs", scheduler.max_num_running_reqs)  # 0.26 has only the second
    if running + scheduler.num_waiting_for_streaming_input >= slots:
        return int(HeldBy.SLOTS)
    if _budget_spent(scheduler, output):
        return int(HeldBy.TOKEN_BUDGET)
    if scheduler.lora_config and _lacks_a_lora_slot(scheduler):
        return int(HeldBy.LORA_SLOTS)
    return int(HeldBy.OTHER)


def _lacks_a_lora_slot(scheduler: Any) -> bool:
    taken = {request.lora_request.lora_int_id for request in scheduler.running if request.lora_request}
    if len(taken) < scheduler.lora_config.max_loras:
        return False
    with_adapters = (one for one in scheduler.requests.values() if one.lora_request and not one.is_finished())
    return any(request.lora_request.lora_int_id not in taken for request in with_adapters)


def _budget_spent(scheduler: Any, output: Any) -> bool:
    config, tokens = scheduler.scheduler_config, output.total_num_scheduled_tokens
    if tokens >= scheduler.max_num_scheduled_tokens:
        return True
    if not config.enable_chunked_prefill:  # a prompt then waits until all of it fits
        return True
    with_drafts = tokens + draft_slots(scheduler.vllm_config) * (len(output.num_scheduled_tokens) + 1)
    return bool(with_drafts >= config.max_num_batched_tokens)


def draft_slots(config: Any) -> int:
    """The tokens of a step's budget that the drafter takes for each request. `config` is the VllmConfig."""
    return getattr(config.speculative_config, "max_num_new_slots_for_drafting", 0)

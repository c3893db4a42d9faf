"""Carries a request's times from the front end to the scheduler, which looks for requests only between its steps."""

import time
from typing import Any

_RECEIVED, _SENT_ON = "created_time", "api_server_dispatch_time"


def carry_arrivals() -> None:
    from sglang.srt.entrypoints import engine

    _send_stamps()
    engine.run_data_parallel_controller_process = _run_controller


def _run_controller(*args: Any, **kwargs: Any) -> None:
    """The process that hands requests to the replicas loads no plugins."""
    from sglang.srt.managers.data_parallel_controller import run_data_parallel_controller_process

    _send_stamps()
    run_data_parallel_controller_process(*args, **kwargs)


def _send_stamps() -> None:
    """SGLang's record of a request has both fields in every process, but leaves them out when it is sent."""
    from sglang.srt.observability.req_time_stats import ReqTimeStatsBase

    get_state = ReqTimeStatsBase.__getstate__

    def with_arrival(stats: Any) -> Any:
        times = {name: seconds for name in (_RECEIVED, _SENT_ON) if (seconds := getattr(stats, name, 0))}
        return get_state(stats) | times

    ReqTimeStatsBase.__getstate__ = with_arrival


def arrival_of(request: Any) -> tuple[int, int]:
    """When the front end received it, and when it reached the engine; 0 is unknown."""
    stats = request.time_stats
    queued_s = getattr(stats, _SENT_ON, 0) or getattr(stats, "scheduler_recv_time", 0)
    return unix_ns(getattr(stats, _RECEIVED, 0)), unix_ns(queued_s)


def transfer_of(request: Any) -> tuple[int, int]:
    """When a decode server began to wait for its cache, and when that had come."""
    stats = request.time_stats
    return unix_ns(stats.decode_transfer_queue_entry_time), unix_ns(stats.wait_queue_entry_time)


def unix_ns(stamp_s: float) -> int:
    """Of one of SGLang's stamps. 0 stays unknown."""
    return round(stamp_s * 1e9) + time.time_ns() - time.perf_counter_ns() if stamp_s else 0

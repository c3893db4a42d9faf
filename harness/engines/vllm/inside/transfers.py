"""Notes what a KV connector brought for a request, and how long the request waited for that outside every step."""

import time
from typing import Any

from harness.engines.vllm.inside.schedulers import on_each_scheduler
from harness.engines.vllm.layout import first_argument
from harness.steplog.faults import complain

_ATTRIBUTE = "_harness_transfer"  # on a request: when its transfer began, and when it ended
_NOT_RECORDED = "Transfers of the KV cache are not recorded, and count as waiting"


def transfer_of(request: Any) -> tuple[int, int, int]:
    """The tokens, start and end, for the scheduler's `Request` as it is first given a step."""
    counted = getattr(request, "prefill_stats", None)
    start_ns, end_ns = getattr(request, _ATTRIBUTE, (0, 0))
    if not (counted and counted.num_external_cached_tokens):
        return 0, 0, 0
    arrived_tokens = max(request.num_computed_tokens - counted.num_local_cached_tokens, 0)  # fewer, if a load failed
    return arrived_tokens, start_ns, end_ns


def watch_transfers() -> None:
    on_each_scheduler(_watch_one_with_a_connector, _NOT_RECORDED)


def _watch_one_with_a_connector(scheduler: Any) -> None:
    if scheduler.connector is not None:
        _TransferWatch(scheduler)


class _TransferWatch:
    def __init__(self, scheduler: Any) -> None:
        self._requests, self._stopped = scheduler.requests, False
        self._match, self._finish = (
            scheduler.connector.get_num_new_matched_tokens,
            scheduler._update_from_kv_xfer_finished,
        )
        scheduler.connector.get_num_new_matched_tokens = self._matched
        scheduler._update_from_kv_xfer_finished = self._finished

    def _matched(self, *args: Any, **kwargs: Any) -> Any:
        """The scheduler asks anew until the request's blocks fit, so its last question starts the transfer."""
        answer = self._match(*args, **kwargs)
        try:
            _, loads_between_steps = answer
            if loads_between_steps:
                setattr(first_argument(args, kwargs), _ATTRIBUTE, (time.time_ns(), 0))
        except Exception as error:
            self._stop(error)
        return answer

    def _finished(self, *args: Any, **kwargs: Any) -> Any:
        try:
            for request_id in first_argument(args, kwargs).finished_recving or ():
                if began := getattr(self._requests.get(request_id), _ATTRIBUTE, None):
                    setattr(self._requests[request_id], _ATTRIBUTE, (began[0], time.time_ns()))
        except Exception as error:
            self._stop(error)
        return self._finish(*args, **kwargs)

    def _stop(self, error: Exception) -> None:
        if not self._stopped:
            self._stopped = True
            complain(f"{_NOT_RECORDED}: {error!r}.")

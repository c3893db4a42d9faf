"""Carries a request's times of arrival to the worker, which may be another process than the scheduler."""

import time
from typing import Any, NamedTuple

_ATTRIBUTE = "_harness_arrival"  # a plain tuple, since a worker on another machine may have no harness to unpickle ours
_UNKNOWN = (0, 0)


class RequestArrival(NamedTuple):
    received_ns: int  # by the front end
    queued_ns: int  # in the engine


def arrival_of(request: Any) -> RequestArrival:
    return RequestArrival(*getattr(request, _ATTRIBUTE, _UNKNOWN))


def stamp_arrivals() -> None:
    """The engine makes its `Request` in its input thread, as soon as one comes. Workers get `NewRequestData`."""
    from vllm.v1.core.sched.output import NewRequestData
    from vllm.v1.request import Request

    make_request, make_data = Request.from_engine_core_request, NewRequestData.from_request

    def stamped_request(*args: Any, **kwargs: Any) -> Any:
        queued_ns = time.time_ns()
        request = make_request(*args, **kwargs)
        received_ns = round(getattr(request, "arrival_time", 0) * 1e9)
        setattr(request, _ATTRIBUTE, (received_ns, queued_ns))
        return request

    def stamped_data(request: Any, *args: Any, **kwargs: Any) -> Any:
        data = make_data(request, *args, **kwargs)
        setattr(data, _ATTRIBUTE, getattr(request, _ATTRIBUTE, _UNKNOWN))
        return data

    if all("__slots__" not in vars(kind) for kind in (Request, NewRequestData)):
        Request.from_engine_core_request = staticmethod(stamped_request)
        NewRequestData.from_request = staticmethod(stamped_data)

"""How much more traffic a watched server would take within its SLO, as the JSON has it. All of it is predicted."""

from typing import TypedDict


class MoreRoom(TypedDict):
    """The setting that is predicted to add most."""

    code: str  # of its advice
    change: str  # as it is typed in the server's command
    times: float | None  # None where it needs steps that were not seen


class Headroom(TypedDict):
    """The summary's `headroom`. A figure is a multiple of the watched traffic: the same requests, that much faster."""

    predicted: bool  # always
    times: float | None  # below 1 where the server has too much already
    times_low: float | None  # these two with the model's error; None where that leaves an end open
    times_high: float | None
    at_least: bool  # more would take steps too unlike those that were seen
    why_unknown: str | None
    requests_per_s: float | None  # of the watched traffic
    capacity_per_s: float | None
    requests: int | None  # that stand for it: all, or those of its busiest time
    start_ns: int | None  # of that time; None if it is the whole watch
    end_ns: int | None
    beyond_measured: list[str]
    more: MoreRoom | None

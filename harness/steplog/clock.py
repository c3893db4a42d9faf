"""When steps ran on the device, in Unix time, found without waiting for it while they run."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

ClockMark = Any  # a point in the device's work; only the clock that made it can read it, and only once


class DeviceClock(Protocol):
    """A server's marks are read one by one as they pass. A generation's are read together, once it is over."""

    def mark(self, now_ns: int) -> ClockMark:
        """The end of the work that has been launched until now. It never waits."""

    def read_ns(self, mark: ClockMark) -> int | None:
        """None while the device has not reached it. One thread calls this, which need not be the one that marks."""

    def begin_generation(self) -> None:
        """Waits for the device."""

    def read_generation_ns(self, marks: Sequence[ClockMark]) -> list[int]:
        """Waits for the device. The marks are those since `begin_generation`, in order."""


class HostClock:
    """On a CPU, work is over once the call that launched it returns."""

    def mark(self, now_ns: int) -> int:
        return now_ns

    def read_ns(self, mark: int) -> int:
        return mark

    def begin_generation(self) -> None:
        """There is nothing to wait for."""

    def read_generation_ns(self, marks: Sequence[int]) -> list[int]:
        return list(marks)


def clock_of(device: Any) -> DeviceClock:
    """`device` is torch's. Call it in the thread that launches the steps, with their stream as its current one."""
    if device.type != "cuda":
        return HostClock()
    from harness.steplog.eventclock import EventClock

    return EventClock(device)


class DeviceSpan(NamedTuple):
    start_ns: int
    end_ns: int


def device_span(began_ns: int, marked_ns: int, free_ns: int) -> DeviceSpan:
    """A step starts when the host began it, or when the step before it left the device free if that is later.

    A second mark would say the same, and cost the step more. The step ends at its mark, but never before its start:
    the two clocks agree only so closely, and the host's can be set.
    """
    start_ns = max(began_ns, free_ns)
    return DeviceSpan(start_ns, max(start_ns, marked_ns))

"""Turns one GPU's readings into rows of the power log."""

import statistics
import time
from collections import deque
from dataclasses import dataclass, replace
from itertools import pairwise

from harness.analysis.powerlog.model import Source
from harness.power.nvml import Device, GpuStatus

GAP_US = 1_000_000  # a longer silence of the buffer is a gap, which no sample can be held across
_PROBE_S = 0.25
_SLOWEST_BUFFER_US = 60_000  # a slower buffer is no better than polling


@dataclass(frozen=True)
class PowerRow:
    time_us: int
    power_w: float
    interval_s: float
    energy_j: float
    status: GpuStatus


def now_us() -> int:
    return time.time_ns() // 1000


def best_source(device: Device) -> Source | None:
    """The finest reading that the card really gives. One failed call does not rule a source out."""
    if _buffer_works(device):
        return "buffered"
    if any(device.instant_w() for _ in range(3)):
        return "instant"
    return "average" if any(device.average_w() for _ in range(3)) else None


def steadiest_source(device: Device) -> Source | None:
    """For readings that are seconds apart, where the buffer would overflow and an instant says little."""
    if any(device.average_w() for _ in range(3)):
        return "average"
    return "instant" if any(device.instant_w() for _ in range(3)) else None


def _buffer_works(device: Device) -> bool:
    deadline, failures = time.monotonic() + _PROBE_S, 0
    while not (samples := device.buffered_w(0)):
        failures += samples is None
        if failures == 3 or time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    stamps = [stamp for stamp, _ in samples]
    steps = [later - earlier for earlier, later in pairwise(stamps)]
    on_our_clock = -GAP_US // 10 < now_us() - stamps[-1] < GAP_US
    return on_our_clock and statistics.median(steps or [0]) <= _SLOWEST_BUFFER_US


class GpuReader:
    """Collects rows until they are taken. The caller holds a lock around every call."""

    def __init__(self, device: Device, source: Source) -> None:
        self.device = device
        self.source = source
        self.last: PowerRow | None = None
        self.longest_gap_s = 0.0
        self.covered_s = 0.0
        self.integral_j = 0.0
        self._rows: list[PowerRow] = []
        self._status = device.status()
        self._counter_is_fresh = self._last_counter_was_fresh = self._status.counter_j is not None
        self._waiting: deque[tuple[int, GpuStatus]] = deque()  # read later than the newest row
        self._start_us = now_us()

    def begin(self, start_us: int) -> None:
        self._start_us = start_us

    def poll(self) -> None:
        status = self.device.status()
        self._waiting.append((now_us(), status))
        if self.source != "buffered":
            power_w = self.device.instant_w() if self.source == "instant" else self.device.average_w()
            if power_w is not None:
                self._add(now_us(), power_w)

    def drain(self, until_us: int | None = None) -> None:
        """Take the buffer's new samples. One that reaches past `until_us` is cut there."""
        if self.source != "buffered":
            return
        for stamp_us, power_w in self.device.buffered_w(self.last.time_us if self.last else self._start_us) or ():
            # A sample describes the time before its stamp, so the first one also gives the power at the start.
            if self.last is None and stamp_us - self._start_us < GAP_US:
                self._add(self._start_us, power_w)
            self._add(min(stamp_us, until_us or stamp_us), power_w)

    def covers(self, time_us: int) -> bool:
        return self.source != "buffered" or (self.last is not None and self.last.time_us >= time_us)

    def hold_until(self, time_us: int) -> None:
        """Stand in for a buffer that is a little late. After a long silence the log just ends."""
        if self.last and time_us - self.last.time_us < GAP_US:
            self._add(time_us, self.last.power_w)

    def silent_s(self, time_us: int) -> float:
        return (time_us - (self.last.time_us if self.last else self._start_us)) / 1e6

    def take(self) -> list[PowerRow]:
        rows, self._rows = self._rows, []
        return rows

    def _add(self, time_us: int, power_w: float) -> None:
        if self.last and time_us <= self.last.time_us:
            return
        self._advance_status(time_us)
        interval_s = (time_us - self.last.time_us) / 1e6 if self.last else 0.0
        counted_j = self._counted_j() if self.source != "buffered" or interval_s > GAP_US / 1e6 else None
        energy_j = power_w * interval_s if counted_j is None else counted_j
        self.last = PowerRow(time_us, power_w, interval_s, energy_j, self._status)
        self._rows.append(self.last)
        self._last_counter_was_fresh = self._counter_is_fresh
        self.longest_gap_s = max(self.longest_gap_s, interval_s)
        self.covered_s += interval_s
        self.integral_j += power_w * interval_s

    def _advance_status(self, time_us: int) -> None:
        """A reading belongs to the rows from the time at which it was read, and stands until the next one."""
        while self._waiting and self._waiting[0][0] <= time_us:
            _, status = self._waiting.popleft()
            self._counter_is_fresh = status.counter_j is not None
            self._status = replace(self._status, **{k: v for k, v in vars(status).items() if v is not None})

    def _counted_j(self) -> float | None:
        """The counter's rise since the last row. It holds the bursts that a polled reading misses."""
        before, after = self.last.status.counter_j if self.last else None, self._status.counter_j
        if before is None or after is None or not (self._counter_is_fresh and self._last_counter_was_fresh):
            return None
        return after - before if after >= before else None

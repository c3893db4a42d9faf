"""A GPU's `DeviceClock`. A mark is a CUDA event, since the host's clock is wrong for work that is only queued.

CUDA gives only the time between two events. So a mark is measured from an anchor: an event whose time on the host's
clock is known, because the host watched it pass.
"""

import itertools
import time
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

_DRIFT = 1e-4  # how fast the GPU's clock and the host's may part
_ANCHOR_EVERY_NS = 10**9
_ANCHOR_TRIES = 4
_NS_PER_MS = 1e6
_EXACT_MS = 4096  # CUDA gives a float32 of milliseconds, whose step is under 0.25 µs up to here, and 8 µs after 66 s


class _Anchor(NamedTuple):
    event: Any
    steady_ns: int  # on the host's monotonic clock, which runs at the pace of Unix time but is never set
    error_ns: int
    to_unix_ns: int  # what had to be added to that clock for Unix time


class _Scale:
    """Turns events into times on the host's monotonic clock, by the latest anchor and the one before it."""

    def __init__(self, latest: _Anchor, earlier: _Anchor | None = None) -> None:
        self.latest, self._earlier = latest, earlier
        self._apart_ms, self._ns_per_ms = 0.0, _NS_PER_MS
        if earlier:
            self._apart_ms = earlier.event.elapsed_time(latest.event)
            self._ns_per_ms = (latest.steady_ns - earlier.steady_ns) / self._apart_ms  # the two clocks drift apart

    def steady_ns(self, event: Any) -> int:
        """An event that is far from the latest anchor is measured from the nearer one."""
        after_ms: float = self.latest.event.elapsed_time(event)
        if after_ms >= 0 or not self._earlier:
            return self.latest.steady_ns + round(after_ms * _NS_PER_MS)
        if -after_ms < max(_EXACT_MS, self._apart_ms / 2):
            return self.latest.steady_ns + round(after_ms * self._ns_per_ms)
        after_earlier_ms: float = self._earlier.event.elapsed_time(event)
        return self._earlier.steady_ns + round(after_earlier_ms * self._ns_per_ms)


class EventClock:
    """Marks go on the device's stream that is current when the clock is made, or when a generation begins."""

    def __init__(self, device: Any) -> None:
        self._stream = torch.cuda.current_stream(device)  # looking it up costs more than recording on it
        self._free: deque[Any] = deque()  # making an event costs more than recording it
        self._scale: _Scale | None = None
        self._idle_stream: Any = None
        self._tried_ns = 0

    def mark(self, now_ns: int) -> Any:
        event = self._free.pop() if self._free else torch.cuda.Event(enable_timing=True)
        event.record(self._stream)
        return event

    def read_ns(self, mark: Any) -> int | None:
        """It follows a host's clock that is set, as the clients' times and the power log do."""
        if self._idle_stream is None:
            torch.cuda.set_device(self._stream.device)  # else this thread would start a context on the first GPU
            self._idle_stream = torch.cuda.Stream(self._stream.device)  # an event there passes however busy the GPU is
        if not mark.query():
            return None
        scale = self._fresh_scale()
        unix_ns = scale.steady_ns(mark) + scale.latest.to_unix_ns
        self._free.append(mark)
        return unix_ns

    def begin_generation(self) -> None:
        self._stream = torch.cuda.current_stream(self._stream.device)
        self._scale = _Scale(self._anchor_once_idle())

    def read_generation_ns(self, marks: Sequence[Any]) -> list[int]:
        """The times count from the generation's beginning, so a host's clock that is set changes no step's length."""
        assert self._scale, "the generation has not begun"
        first = self._scale.latest
        scale = _Scale(self._anchor_once_idle(), first)
        times_ns = [scale.steady_ns(mark) + first.to_unix_ns for mark in marks]
        self._free.extend(marks)
        return list(itertools.accumulate(times_ns, max))  # neighbours that are measured from two anchors round apart

    def _anchor_once_idle(self) -> _Anchor:
        """It needs no second stream, so a trace of a generation shows none."""
        torch.cuda.synchronize(self._stream.device)
        return _best_anchor(self._stream)

    def _fresh_scale(self) -> _Scale:
        """A new anchor is taken on once the host's clock brackets it better than the old one can have drifted."""
        if self._scale and time.monotonic_ns() - self._tried_ns < _ANCHOR_EVERY_NS:
            return self._scale
        new = _best_anchor(self._idle_stream)
        self._tried_ns = new.steady_ns
        if self._scale is None:
            self._scale = _Scale(new)
            return self._scale
        old = self._scale.latest
        drifted_ns = _DRIFT * (new.steady_ns - old.steady_ns)
        if new.error_ns <= old.error_ns + drifted_ns:
            self._scale = _Scale(new, old)
        return self._scale


def _best_anchor(idle_stream: Any) -> _Anchor:
    """Of a few tries, the one that the host's clock brackets best."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_ANCHOR_TRIES)]
    for event in events:
        event.record(idle_stream)  # the first record creates the event, which is slow
    events[-1].synchronize()
    tries = [_try_anchor(event, idle_stream) for event in events]
    return min(tries, key=lambda anchor: anchor.error_ns)


def _try_anchor(event: Any, idle_stream: Any) -> _Anchor:
    before_ns = time.monotonic_ns()
    event.record(idle_stream)
    event.synchronize()
    unix_ns = time.time_ns()  # inside the bracket, so that a pause between the two clocks' readings spoils the try
    after_ns = time.monotonic_ns()
    return _Anchor(event, (before_ns + after_ns) // 2, (after_ns - before_ns) // 2, unix_ns - after_ns)

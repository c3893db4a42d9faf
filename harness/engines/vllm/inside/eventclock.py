"""When steps ended on the GPU, in Unix time, for a server whose steps never pause."""

import time
from collections import deque
from typing import Any, NamedTuple

import torch

_DRIFT = 1e-4  # how fast the GPU's clock and the host's may part
_ANCHOR_EVERY_NS = 10**9


class _Anchor(NamedTuple):
    event: Any
    unix_ns: int
    error_ns: int


class EventClock:
    """The thread that runs steps makes it and calls `mark`, which never waits. Another thread calls the rest."""

    def __init__(self, device: Any) -> None:
        self._stream = torch.cuda.current_stream(device)  # looking it up costs more than recording on it
        self._idle_stream = torch.cuda.Stream(device)  # an event there passes at once, however busy the GPU is
        self._free: deque[Any] = deque()  # making an event costs more than recording it
        self._anchor: _Anchor | None = None
        self._tried_ns = 0

    def mark(self) -> Any:
        event = self._free.pop() if self._free else torch.cuda.Event(enable_timing=True)
        event.record(self._stream)
        return event

    def read_ns(self, event: Any) -> int | None:
        """None while the GPU has not reached it. Once it has been read, the event is used again."""
        if not event.query():
            return None
        anchor = self._best_anchor()
        unix_ns: int = anchor.unix_ns + round(anchor.event.elapsed_time(event) * 1e6)
        self._free.append(event)
        return unix_ns

    def _best_anchor(self) -> _Anchor:
        """A new one replaces the old once the host's clock brackets it better than the old can have drifted."""
        old, now_ns = self._anchor, time.time_ns()
        if old is None:
            torch.cuda.set_device(self._stream.device)  # else this thread would start a context on the first GPU
        elif now_ns - self._tried_ns < _ANCHOR_EVERY_NS:
            return old
        new = min((self._try_anchor() for _ in range(3)), key=lambda anchor: anchor.error_ns)
        self._tried_ns = new.unix_ns
        if old and new.error_ns > old.error_ns + _DRIFT * (now_ns - old.unix_ns):
            return old
        self._anchor = new
        return new

    def _try_anchor(self) -> _Anchor:
        event = torch.cuda.Event(enable_timing=True)
        event.record(self._idle_stream)  # the first record creates the event, which is slow
        before_ns = time.time_ns()
        event.record(self._idle_stream)
        event.synchronize()
        after_ns = time.time_ns()
        return _Anchor(event, (before_ns + after_ns) // 2, (after_ns - before_ns) // 2)

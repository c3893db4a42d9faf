"""Takes readings until it is told to stop, and writes what they show."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness.analysis.runfolder.watched import MetricsSpan, append_span, summed
from harness.load.metrics_spans import PageReading, SpanMaker

EVERY_S = 1.0
_CPU_SHARE = 0.005  # of one core. Where a reading costs more, as with many engines or GPUs, they come less often
_LONGEST_PAUSE_S = 10.0
# A line of the record covers more time as the watch goes on, since its periods do.
_FEWEST_LINES, _LONGEST_LINE_S = 300, 10.0


class SpanWriter:
    def __init__(self, folder: Path, start_ns: int) -> None:
        self._folder, self._start_ns = folder, start_ns
        self._unwritten: list[MetricsSpan] = []

    def add(self, span: MetricsSpan) -> None:
        """One with an event gets its own line, so that analysis can tell when that was."""
        if span.events:
            self.flush()
        self._unwritten.append(span)
        line_s = min((span.end_ns - self._start_ns) / 1e9 / _FEWEST_LINES, _LONGEST_LINE_S)
        if span.events or (span.end_ns - self._unwritten[0].start_ns) / 1e9 >= line_s:
            self.flush()

    def flush(self) -> None:
        if self._unwritten:
            append_span(self._folder, summed(self._unwritten))
            self._unwritten.clear()


class WatchLoop:
    """`each_time` is called after every reading, with what it showed, or None if it was missed."""

    def __init__(
        self,
        folder: Path,
        first: PageReading,
        read: Callable[[], PageReading | None],
        each_time: Callable[[MetricsSpan | None], None],
    ) -> None:
        self._first, self._read, self._each_time = first, read, each_time
        self._spans, self._writer = SpanMaker(first), SpanWriter(folder, first.unix_ns)

    def run(self, duration_s: float | None, stop: threading.Event) -> None:
        """Ctrl-C is a way to stop. It reaches only this thread, so it never cuts a reading or a line in two."""
        with ThreadPoolExecutor(1, "harness-watch") as thread:
            reading = thread.submit(self._until, self._first.steady_s + (duration_s or math.inf), stop)
            try:
                reading.result()
            except KeyboardInterrupt:
                stop.set()
                reading.result()

    def take_reading(self) -> None:
        span = None
        if reading := self._read():
            span = self._spans.span_to(reading)
            self._writer.add(span)
        else:
            self._spans.miss()
        self._each_time(span)

    def finish(self, now_ns: int) -> None:
        if unread := self._spans.unread(now_ns):
            self._writer.add(unread)
        self._writer.flush()

    def _until(self, end_s: float, stop: threading.Event) -> None:
        pause_s, is_last = EVERY_S, False
        while not is_last:
            left_s = end_s - time.monotonic()
            is_near_end = left_s < 1.5 * pause_s
            is_last = stop.wait(left_s if is_near_end else pause_s) or is_near_end
            before_s = time.thread_time()
            self.take_reading()
            affordable_s = (time.thread_time() - before_s) / _CPU_SHARE
            pause_s = min(max(0.8 * pause_s + 0.2 * affordable_s, EVERY_S), _LONGEST_PAUSE_S)
        self.finish(time.time_ns())

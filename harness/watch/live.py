"""Shows the last few seconds on stderr: redrawn in a terminal, and as a plain line now and then in a log."""

import sys
import time
from collections import deque
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.text import Text

from harness.analysis.base import numbers
from harness.analysis.base.bounds import in_bucket, share_between
from harness.analysis.base.text import printable
from harness.analysis.runfolder.watched import MetricsSpan, summed
from harness.analysis.schema.serving import Slo
from harness.analysis.serving.watched.causes import time_shares
from harness.analysis.serving.watched.figures import span_figures
from harness.analysis.serving.watched.periods import is_idle

_WINDOW_S = 10
_EVENTS = {
    "restart": "The server restarted.",
    "backwards": "The counters run backwards: a load balancer is in front. Watch each server at its own address.",
}


class LiveView:
    def __init__(self, url: str, slo: Slo | None, *, shown: bool) -> None:
        self._is_shown = shown
        self._title, self._slo = f"Watching {printable(url)}. Ctrl-C ends the watch and prints its findings.", slo
        self._recent: deque[MetricsSpan] = deque()
        self._trouble = ""
        self._is_balanced = False
        self._began_s = time.monotonic()
        self._next_line_s = self._began_s + _WINDOW_S / 5
        self._live = None
        if shown and sys.stderr.isatty():
            self._live = Live(console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False)

    def __enter__(self) -> Self:
        if self._is_shown:
            print(self._title, file=sys.stderr, flush=True)
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def show(self, span: MetricsSpan | None, power_w: float | None) -> None:
        """`span` is None for a reading that was missed."""
        trouble_before, now_s = self._trouble, time.monotonic()
        self._note(span)
        is_due = self._live or now_s >= self._next_line_s or self._trouble not in ("", trouble_before)
        if not (self._is_shown and is_due):
            return
        lines = [self._trouble] if self._trouble else _lines(summed(self._recent), self._slo, power_w)
        if self._live:
            heading = f"After {now_s - self._began_s:,.0f} s, over the last {_WINDOW_S} s:"
            self._live.update(Text("\n  ".join([heading, *lines])), refresh=True)
        else:
            print(f"{time.strftime('%H:%M:%S')}  {' | '.join(lines)}", file=sys.stderr, flush=True)
            self._next_line_s = now_s + _WINDOW_S

    def _note(self, span: MetricsSpan | None) -> None:
        self._is_balanced |= span is not None and "backwards" in span.events
        if self._is_balanced:
            self._trouble = _EVENTS["backwards"]
        elif not span:
            self._trouble = "The server does not give its metrics; still trying."
        else:
            self._trouble = _EVENTS["restart"] if "restart" in span.events else ""
            self._recent.append(span)
            while len(self._recent) > 1 and span.end_ns - self._recent[0].end_ns >= _WINDOW_S * 1e9:
                self._recent.popleft()


def _lines(span: MetricsSpan, slo: Slo | None, power_w: float | None) -> list[str]:
    power = {"{} W": numbers.plain(power_w)}
    if is_idle(span):
        return ["idle", *filter(None, [_known(power)])]
    figures, shares = span_figures(span, slo), time_shares(span)
    rates = {
        "{} requests/s": numbers.plain(figures["requests_per_s"]),
        "{} output tokens/s": numbers.plain(figures["tokens_per_s"]),
        "{} cache hits": numbers.share(figures["cached_share"]),
    }
    wanted_share = slo.share if slo else None
    latencies = {
        "median TTFT {}": in_bucket(figures["ttft_ms"], "median", "ms"),
        "p99 {}": in_bucket(figures["ttft_ms"], "p99", "ms"),
        "median TPOT {}": in_bucket(figures["tpot_ms"], "median", "ms"),
        "{} within the SLO": share_between(figures["slo_share_low"], figures["slo_share_high"], wanted_share),
    }
    occupancy = {
        "{} running": numbers.count(span.gauge_mean("running")),
        "{} waiting": numbers.count(span.gauge_mean("waiting")),
        "KV cache up to {}": numbers.share(span.gauge_most("kv_cache_usage")),
        "{} preemptions": numbers.count(span.counts.get("preemptions") or None),
    }
    time_goes = "queue {queue:.0%}, prefill {prefill:.0%}, decode {decode:.0%}".format(**shares) if shares else ""
    return list(filter(None, [_known(rates | power), _known(latencies), _known(occupancy), time_goes]))


def _known(figures: dict[str, numbers.Number]) -> str:
    return ", ".join(form.format(figure.text) for form, figure in figures.items() if figure.value is not None)

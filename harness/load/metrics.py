"""Reads a server's Prometheus page: once, or all through a load."""

import contextlib
import threading
import time
from typing import Self

import httpx

from harness.analysis.runfolder.load import ServerMetrics
from harness.analysis.runfolder.watch_record import CacheFacts
from harness.analysis.runfolder.watched import MetricsSpan, server_metrics
from harness.load.address import ServerAddress
from harness.load.metrics_page import MetricsPage, read_page
from harness.load.metrics_spans import PageReading, SpanMaker

_EVERY_S = 0.5
_MOST_BYTES = 2**25
_LONGEST_S = 10


def plain_client(address: ServerAddress, timeout_s: float) -> httpx.Client:
    """It follows no redirect and uses no proxy."""
    verify = httpx.create_ssl_context() if address.api.startswith("https") else False  # loading certificates is slow
    return httpx.Client(headers=address.headers, timeout=timeout_s, trust_env=False, verify=verify)


def get_text(client: httpx.Client, url: str) -> tuple[str, httpx.Headers]:
    """Raises httpx.HTTPError for any status but success, and for an answer that does not end."""
    deadline_s, body = time.monotonic() + _LONGEST_S, bytearray()
    with client.stream("GET", url) as response:
        for piece in response.raise_for_status().iter_bytes():
            body += piece
            if len(body) > _MOST_BYTES or time.monotonic() > deadline_s:
                raise httpx.ReadError(f"its answer is over {_MOST_BYTES >> 20} MiB, or took over {_LONGEST_S} s")
    return body.decode("utf-8-sig", "replace"), response.headers


def get_page(client: httpx.Client, url: str, model: str | None = None) -> MetricsPage:
    text, headers = get_text(client, url)
    page = read_page(text, model)
    page.started = page.started or headers.get("Process-Start-Time-Unix")  # llama.cpp's
    return page


def try_reading(client: httpx.Client, url: str, model: str | None = None) -> PageReading | None:
    """None if the server gives no figures now."""
    with contextlib.suppress(httpx.HTTPError):
        if (page := get_page(client, url, model)).engines:
            return PageReading(page)
    return None


class Scraper:
    """Reads the page before the block, through it from a thread, and after it."""

    def __init__(self, address: ServerAddress) -> None:
        self._url, self._client = f"{address.root}/metrics", plain_client(address, 2)
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._whole = MetricsSpan(0, 0)
        self._first: PageReading | None = None
        self._has_end = False

    def __enter__(self) -> Self:
        self._first = self._read()
        if self._first:
            self._spans = SpanMaker(self._first)
            self._thread.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._done.set()
        if self._first:
            self._thread.join()
            if not kind and (last := self._read()):
                span = self._spans.span_to(last)
                span.gauges = {}  # the load is over
                self._whole.add(span)
                self._has_end = True
        self._client.close()

    def result(self) -> ServerMetrics | None:
        if not self._first:
            return None
        if not self._has_end or self._whole.events.keys() - {"missed"}:  # some counts are lost
            self._whole.counts = {}
        return server_metrics(self._whole, cache_facts(self._first.page))

    def _watch(self) -> None:
        while not self._done.wait(_EVERY_S):
            if reading := self._read():
                self._whole.add(self._spans.span_to(reading))
            else:
                self._spans.miss()

    def _read(self) -> PageReading | None:
        return try_reading(self._client, self._url)


def cache_facts(page: MetricsPage) -> CacheFacts:
    """Of one engine."""
    gauges, settings = page.gauges(), page.cache_settings
    sizes = {name: int(text) for name, text in settings.items() if text.isdecimal() and len(text) < 10}
    block_tokens = sizes.get("block_size") or int(gauges.get("cache_block_tokens", 0))
    in_blocks = sizes.get("num_gpu_blocks", 0) * block_tokens
    tokens = sizes.get("kv_cache_size_tokens") or in_blocks or int(gauges.get("cache_tokens", 0))
    return CacheFacts(
        cache_tokens=tokens or None,
        cache_block_tokens=block_tokens or None,
        prefix_caching={"True": True, "False": False}.get(settings.get("enable_prefix_caching", "")),
    )


def parse_metrics(text: str) -> dict[str, float]:
    """A page's counters and gauges by our names, for all of its engines together."""
    page = read_page(text)
    return page.counts() | page.gauges()

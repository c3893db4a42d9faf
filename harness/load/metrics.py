"""Reads a server's Prometheus page during a load."""

import contextlib
import math
import threading
from collections import defaultdict
from functools import cached_property
from itertools import count, pairwise, takewhile
from statistics import fmean
from typing import Self

import httpx
from prometheus_client.parser import text_string_to_metric_families

from harness.analysis.runfolder.load import ServerMetrics
from harness.load.address import ServerAddress

# Each figure's names in vLLM, SGLang and llama.cpp, without a counter's _total.
_NAMES = {
    "prefix_cache_queries": ("vllm:prefix_cache_queries", "vllm:gpu_prefix_cache_queries", "sglang:prompt_tokens"),
    "prefix_cache_hits": ("vllm:prefix_cache_hits", "vllm:gpu_prefix_cache_hits", "sglang:cached_tokens"),
    "preemptions": ("vllm:num_preemptions", "sglang:num_retracted_requests"),
    "prompt_tokens": ("vllm:prompt_tokens", "sglang:prompt_tokens", "llamacpp:prompt_tokens"),
    "output_tokens": ("vllm:generation_tokens", "sglang:generation_tokens", "llamacpp:tokens_predicted"),
    "waiting": ("vllm:num_requests_waiting", "sglang:num_queue_reqs", "llamacpp:requests_deferred"),
    "running": ("vllm:num_requests_running", "sglang:num_running_reqs", "llamacpp:requests_processing"),
    "kv_cache_usage": ("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc", "sglang:token_usage"),
    "drafts": ("vllm:spec_decode_num_drafts", "sglang:spec_verify_calls", "llamacpp:spec_decode_num_drafts"),
    "drafted_tokens": ("vllm:spec_decode_num_draft_tokens", "llamacpp:spec_decode_num_draft_tokens"),
    "accepted_tokens": ("vllm:spec_decode_num_accepted_tokens", "llamacpp:spec_decode_num_accepted_tokens"),
    "tokens_per_draft": ("sglang:spec_accept_length",),
}
_BY_POSITION = ("vllm:spec_decode_num_accepted_tokens_per_pos", "llamacpp:spec_decode_num_accepted_tokens_per_pos")
_LEVELS = ("kv_cache_usage", "tokens_per_draft")  # which do not add up over engines
_GAUGES = ("waiting", "running", *_LEVELS)
_WANTED = (*(name for names in _NAMES.values() for name in names), *_BY_POSITION)
_EVERY_S = 0.5


def plain_client(address: ServerAddress, timeout_s: float) -> httpx.Client:
    """It follows no redirect and uses no proxy."""
    verify = httpx.create_ssl_context() if address.api.startswith("https") else False  # loading certificates is slow
    return httpx.Client(headers=address.headers, timeout=timeout_s, trust_env=False, verify=verify)


class Scraper:
    """Reads the page before the block, through it from a thread, and after it."""

    def __init__(self, address: ServerAddress) -> None:
        self._url, self._client = f"{address.root}/metrics", plain_client(address, 2)
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._during: list[dict[str, float]] = []
        self._before: dict[str, float] = {}
        self._after: dict[str, float] = {}

    def __enter__(self) -> Self:
        self._before = self._read()
        if self._before:
            self._thread.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._done.set()
        if self._before:
            self._thread.join()
            self._after = {} if kind else self._read()
        self._client.close()

    def result(self) -> ServerMetrics | None:
        if not self._before:
            return None
        waiting, running, usage = (
            [page[name] for page in self._during if name in page] for name in ("waiting", "running", "kv_cache_usage")
        )
        # An idle server's gauge is that of its last requests.
        lengths = [
            page["tokens_per_draft"] for page in self._during if page.get("running") and page.get("tokens_per_draft")
        ]
        return ServerMetrics(
            prefix_cache_queries=self._rise("prefix_cache_queries"),
            prefix_cache_hits=self._rise("prefix_cache_hits"),
            preemptions=self._rise("preemptions"),
            prompt_tokens=self._rise("prompt_tokens"),
            output_tokens=self._rise("output_tokens"),
            waiting_mean=fmean(waiting) if waiting else None,
            waiting_max=max(waiting, default=None),
            running_mean=fmean(running) if running else None,
            running_max=max(running, default=None),
            kv_cache_usage_max=max(usage, default=None),
            drafts=self._rise("drafts"),
            drafted_tokens=self._rise("drafted_tokens"),
            accepted_tokens=self._rise("accepted_tokens"),
            accepted_by_position=self._rise_by_position(),
            tokens_per_draft_mean=fmean(lengths) if lengths else None,
        )

    def _rise_by_position(self) -> list[float] | None:
        names = takewhile(self._after.__contains__, map(_accepted_at, count()))
        rises = [self._rise(name) for name in names]
        return [rise or 0.0 for rise in rises] if rises and None not in rises else None

    def _rise(self, name: str) -> float | None:
        """A counter may first appear when it first counts."""
        if self._was_reset:
            return None
        rise = self._after.get(name, math.nan) - self._before.get(name, 0)
        return rise if rise >= 0 else None

    @cached_property
    def _was_reset(self) -> bool:
        """A counter that fell has lost counts, even if it has since passed where it began. So have the others."""
        pages = [page for page in (self._before, *self._during, self._after) if page]
        return any(
            later[name] < earlier[name]
            for earlier, later in pairwise(pages)
            for name in earlier.keys() & later.keys()
            if name not in _GAUGES
        )

    def _watch(self) -> None:
        while not self._done.wait(_EVERY_S):
            self._during.append(self._read())

    def _read(self) -> dict[str, float]:
        with contextlib.suppress(httpx.HTTPError, ValueError, IndexError):
            return parse_metrics(self._client.get(self._url).raise_for_status().text)
        return {}


def parse_metrics(page: str) -> dict[str, float]:
    """Our figures by our names. Engines' counts add up, and the fullest cache stands for all."""
    lines = "\n".join(line for line in page.splitlines() if line.startswith(_WANTED))  # most of a page is histograms
    values = defaultdict(list)
    by_position: defaultdict[str, float] = defaultdict(float)
    for family in text_string_to_metric_families(lines):
        for sample in family.samples:
            if not 0 <= sample.value < 2**53:
                continue
            name = sample.name.removesuffix("_total")
            values[name].append(float(sample.value))
            if name in _BY_POSITION:
                by_position[_accepted_at(sample.labels.get("position"))] += sample.value
    found = {figure: next((values[name] for name in names if name in values), []) for figure, names in _NAMES.items()}
    return {
        figure: max(each) if figure in _LEVELS else sum(each) for figure, each in found.items() if each
    } | by_position


def _accepted_at(position: object) -> str:
    return f"accepted at {position}"

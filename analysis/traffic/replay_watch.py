"""A watch's requests as traffic: exactly from its steps, or else drawn from its metrics' counts and histograms."""

import random
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from harness.analysis.base.errors import UsageError
from harness.analysis.runfolder.courses import courses_of
from harness.analysis.runfolder.watched import Histogram, MetricsSpan, read_spans, summed
from harness.analysis.runfolder.watched_steps import KeptSteps, TimeWindow
from harness.analysis.traffic.conversations import Opening
from harness.analysis.traffic.lengths import Shape

_TAKES_STEPS = "Watch a vLLM or SGLang server while it is in use; with --steps, its requests are exact."


class WatchedRequests(NamedTuple):
    openings: Iterator[Opening]  # about in order of time
    is_drawn: bool


def shape_with_hit(prompt_tokens: int, output_tokens: int, cached_tokens: int) -> Shape:
    """Nothing tells which prompts began alike, so each begins with one common text, for as long as its hit."""
    if not cached_tokens:
        return Shape(prompt_tokens, output_tokens)
    return Shape(prompt_tokens, output_tokens, (0,), (cached_tokens,))


def watched_requests(folder: Path) -> WatchedRequests:
    whole = summed(read_spans(folder))
    logged = _of_steps(folder, TimeWindow(whole.start_ns, whole.end_ns))
    if first := list(islice(logged, 1)):
        return WatchedRequests(chain(first, logged), is_drawn=False)
    if "backwards" in whole.events:
        raise UsageError(f"{folder} watched a load balancer, so its traffic is unknown.", "Watch one server.")
    if not whole.counts.get("requests"):
        raise UsageError(f"The metrics in {folder} count no request, so there is nothing to replay.", _TAKES_STEPS)
    return WatchedRequests(_of_metrics(folder, whole), is_drawn=True)


def _of_steps(folder: Path, whole: TimeWindow) -> Iterator[Opening]:
    kept = KeptSteps.of(folder)
    for stretch in kept.stretches(whole):
        openings: list[Opening] = []
        for log, ended, _ in kept.during(stretch).values():
            courses, requests = courses_of(log), log.requests
            columns = requests.prompt_tokens, courses.output_tokens, requests.cached_tokens
            at = np.flatnonzero(ended & (courses.output_tokens > 0))
            times_s = ((courses.arrived_ns[at] - whole.start_ns) / 1e9).tolist()
            openings += map(Opening, times_s, map(shape_with_hit, *(column[at].tolist() for column in columns)))
        yield from sorted(openings, key=lambda opening: opening.time_s)


def _of_metrics(folder: Path, whole: MetricsSpan) -> Iterator[Opening]:
    """The requests that ended between two readings come at random times between them."""
    chance = random.Random(0)
    hit_share = _hit_share(whole)
    for span in read_spans(folder):
        if not (count := round(span.counts.get("requests", 0))):
            continue
        start_s, end_s = ((time_ns - whole.start_ns) / 1e9 for time_ns in (span.start_ns, span.end_ns))
        times_s = sorted(chance.uniform(start_s, end_s) for _ in range(count))
        prompts, outputs = (_lengths(span, whole, side, count, chance) for side in ("prompt", "output"))
        for time_s, prompt, output in zip(times_s, prompts, outputs, strict=True):
            yield Opening(time_s, shape_with_hit(prompt, output, min(round(hit_share * prompt), prompt - 1)))


def _hit_share(whole: MetricsSpan) -> float:
    counts = whole.counts
    return counts.get("prefix_cache_hits", 0) / (counts.get("prefix_cache_queries") or float("inf"))


def _lengths(span: MetricsSpan, whole: MetricsSpan, side: str, count: int, chance: random.Random) -> list[int]:
    histogram = span.histograms.get(f"{side}_length")
    if not (histogram and histogram.n):
        return [max(round(whole.counts.get(f"{side}_tokens", 0) / whole.counts["requests"]), 1)] * count
    lengths = _in_buckets(histogram, chance)
    chance.shuffle(lengths)
    return [lengths[at % len(lengths)] for at in range(count)]


def _in_buckets(histogram: Histogram, chance: random.Random) -> list[int]:
    """Each lies in its bucket, and they add up to the histogram's total as nearly as that allows."""
    ends = [(low + 1, high or histogram.total) for low, high, n in histogram.buckets for _ in range(max(round(n), 1))]
    least, most = np.array(ends, float).T
    drawn = least + np.array([chance.random() for _ in ends]) * np.maximum(most - least, 0)
    lacking = histogram.total - drawn.sum()
    room = np.maximum(most - drawn, 0) if lacking > 0 else drawn - least
    moved = drawn + room * np.clip(lacking / (room.sum() or 1), -1, 1)
    lengths: list[int] = np.rint(moved).astype(int).tolist()
    return lengths

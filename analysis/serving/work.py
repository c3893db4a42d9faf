"""The work of a load, in the columns of the cost model: by bin of time, and by request."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from harness.analysis.base.stats import ratio
from harness.analysis.energy.costmodel import CONTEXT_TOKENS, DECODE_TOKENS, PREFILL_TOKENS, SECONDS, STEPS, TERMS
from harness.analysis.powerlog.model import Floats
from harness.analysis.schema.serving import Speculation
from harness.analysis.serving.replicas import ServedSteps
from harness.analysis.serving.requests import TimedRequests
from harness.analysis.serving.steps import JoinedSteps, sum_by_step

_SHORTEST_S = 1e-4  # tokens that all came in one chunk still took some time
_BRIEF_WAIT_S = 0.25  # half a bin: where a prefill lies within a wait as short as this hardly matters


@dataclass(frozen=True)
class LoadWork:
    bins: Floats
    requests: Floats  # a step counts in equal shares for its requests. The last row is of all that were not the load's
    decode_tokens: float  # that it produced, where the column of that name has the positions that it computed
    request_steps: float  # each of which reads one sequence's context
    replicas: Mapping[int, Floats] = field(default_factory=dict)  # the sum of each one's bins, where steps are recorded


class DecodeWork(NamedTuple):
    """What a produced token takes, on average."""

    steps: float = 1.0
    positions: float = 1.0

    @classmethod
    def of(cls, speculation: Speculation | None) -> Self:
        """Where the drafts' length is unknown, a step counts as one position."""
        if not speculation or not speculation["tokens_per_step"]:
            return cls()
        steps = 1 / speculation["tokens_per_step"]
        drafted_a_step = ratio(speculation["drafted_tokens"], speculation["request_steps"]) or 0
        return cls(steps, steps * (1 + drafted_a_step))


_UNSPECULATED = DecodeWork()


def recorded_work(served: ServedSteps, edges_s: Floats) -> LoadWork:
    parts = [_replica_work(one.joined, edges_s) for one in served.replicas]
    bins = np.sum([part.bins for part in parts], axis=0)
    bins[:, SECONDS] = np.diff(edges_s)
    return LoadWork(
        bins=bins,
        requests=served.by_request(part.requests for part in parts),
        decode_tokens=sum(part.decode_tokens for part in parts),
        request_steps=sum(part.request_steps for part in parts),
        replicas={one.replica: part.bins.sum(axis=0) for one, part in zip(served.replicas, parts, strict=True)},
    )


def _replica_work(joined: JoinedSteps, edges_s: Floats) -> LoadWork:
    steps, spans = joined.steps, joined.spans
    bins, requests = _blank(edges_s, len(joined.queued_s))
    shares = joined.running_sum(1 / np.maximum(steps.requests, 1)).sums
    length = (spans.end_step - spans.first_step).astype(float)
    mean_context = np.where(spans.decode_tokens > 0, spans.context_tokens + spans.growth() * (length + 1) / 2, 0)
    context = sum_by_step(spans.first_step, spans.end_step, mean_context, len(joined.end_s))

    def add(column: int, of_steps: NDArray[np.number], of_spans: Floats) -> None:
        bins[:, column] = np.diff(joined.running_sum(of_steps).until(edges_s))
        requests[:, column] = np.bincount(spans.request, of_spans, len(requests))

    add(STEPS, np.ones(len(joined.end_s)), shares[spans.end_step] - shares[spans.first_step])
    add(PREFILL_TOKENS, steps.prefill_tokens, length * spans.prefill_tokens)
    add(DECODE_TOKENS, steps.decode_positions, length * spans.decode_positions)
    add(CONTEXT_TOKENS, context, length * mean_context)
    request_steps: NDArray[np.number] = steps.decode_tokens
    if steps.drafting:
        request_steps = sum_by_step(spans.first_step, spans.end_step, spans.decode_tokens, len(joined.end_s))
    within = (joined.running_sum(one).total(edges_s[:1], edges_s[-1:]) for one in (steps.decode_tokens, request_steps))
    return LoadWork(bins, requests, next(within), next(within))


def estimated_work(timed: TimedRequests, edges_s: Floats, per_token: DecodeWork = _UNSPECULATED) -> LoadWork:
    """From the client's times: a prompt just before its first token, and steps at the mean pace of the open streams."""
    bins, requests = _blank(edges_s, len(timed))
    at = np.flatnonzero(np.isfinite(timed.seconds("first")))
    if not len(at):
        return LoadWork(bins, requests, 0, 0)
    sent_s, first_s, last_s = (timed.seconds(name)[at] for name in ("sent", "first", "last"))
    prompts = timed.numbers("prompt_tokens")[at]
    prompts = np.where(np.isnan(prompts), timed.numbers("asked_prompt_tokens")[at], prompts)
    prefill = np.maximum(np.nan_to_num(prompts) - np.nan_to_num(timed.numbers("cached_tokens")[at]), 0)
    decode = np.maximum(timed.numbers("output_tokens")[at] - 1, 0)

    began_s = first_s - _prefill_s(first_s - sent_s, prefill)
    times_s, rate, _ = _under_way(began_s, first_s, prefill)
    bins[:, PREFILL_TOKENS] = np.diff(_summed(times_s, rate, edges_s))
    last_s = np.fmax(last_s, first_s + _SHORTEST_S)
    context = decode * (np.nan_to_num(prompts) + (decode + 1) / 2)
    times_s, rate, _ = _under_way(first_s, last_s, context)
    bins[:, CONTEXT_TOKENS] = np.diff(_summed(times_s, rate, edges_s))
    times_s, rate, streams = _under_way(first_s, last_s, decode)
    bins[:, DECODE_TOKENS] = np.diff(_summed(times_s, rate, edges_s))
    bins[:, STEPS] = np.diff(_summed(times_s, rate / streams, edges_s))
    share = rate / streams**2
    requests[at, STEPS] = _summed(times_s, share, last_s) - _summed(times_s, share, first_s)
    requests[at, PREFILL_TOKENS], requests[at, DECODE_TOKENS], requests[at, CONTEXT_TOKENS] = prefill, decode, context
    decode_tokens = float(bins[:, DECODE_TOKENS].sum())
    for work in (bins, requests):
        work[:, [STEPS, CONTEXT_TOKENS]] *= per_token.steps
        work[:, DECODE_TOKENS] *= per_token.positions
    return LoadWork(bins, requests, decode_tokens, decode_tokens * per_token.steps)


def _prefill_s(wait_s: Floats, tokens: Floats) -> Floats:
    """How much of each wait for a first token was its prefill. The rest is taken to be spent in a queue.

    The server prefills at least as fast as its quickest request shows, whatever its model.
    """
    prompted = tokens > 0
    s_per_token = (wait_s[prompted] / tokens[prompted]).min() if prompted.any() else 0
    return np.asarray(np.clip(wait_s, _SHORTEST_S, np.maximum(tokens * s_per_token, _BRIEF_WAIT_S)))


def _blank(edges_s: Floats, requests: int) -> tuple[Floats, Floats]:
    bins = np.zeros((len(edges_s) - 1, len(TERMS)))
    bins[:, SECONDS] = np.diff(edges_s)
    return bins, np.zeros((requests + 1, len(TERMS)))


def _under_way(start_s: Floats, end_s: Floats, tokens: Floats) -> tuple[Floats, Floats, Floats]:
    """All starts and ends in order, and between each two the tokens a second and the requests (1 at least)."""
    times_s, rate = np.append(start_s, end_s), tokens / (end_s - start_s)
    order = np.argsort(times_s, kind="stable")
    count = np.cumsum(np.where(order < len(start_s), 1.0, -1.0))[:-1]
    rates = np.cumsum(np.append(rate, -rate)[order])[:-1]
    return times_s[order], np.where(count > 0, np.maximum(rates, 0), 0), np.maximum(count, 1)


def _summed(times_s: Floats, rate: Floats, until_s: Floats) -> Floats:
    return np.asarray(np.interp(until_s, times_s, np.append(0, np.cumsum(rate * np.diff(times_s)))))

"""A load's requests as its prefix cache saw them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from harness.analysis.powerlog.model import Floats
from harness.analysis.serving.cache.overtaking import Reusable, Service, as_served
from harness.analysis.serving.cache.tree import NOBODY
from harness.analysis.serving.replicas import ServedSteps
from harness.analysis.serving.requests import TimedRequests
from harness.analysis.trace.arrays import Bools, Ints, min_by


@dataclass(frozen=True)
class PrefixUse:
    """What each of a load's requests hit and could have, for the cache's figures and the turns' alike."""

    timed: TimedRequests
    served: ServedSteps | None

    @cached_property
    def hits(self) -> Ints | None:
        """None unless the server told each request's. vLLM leaves the count out where it is 0."""
        cached = self.served.cached_tokens if self.served else self.timed.numbers("cached_tokens")
        if not np.isfinite(cached).any():
            return None
        return np.asarray(np.clip(np.nan_to_num(cached).astype(np.int32), 0, prompt_lengths(self.timed)))

    @cached_property
    def sharing(self) -> Reusable:
        return sharing_of(self.timed, self.hits)


@dataclass(frozen=True)
class CacheRequests:
    """In order of arrival. Times are NaN for one that never got a token."""

    completed: Bools
    prompt_tokens: Ints
    computed_tokens: Ints  # the answer too, but for its last token, which no step takes in
    reusable_tokens: Ints
    reuses: Ints  # a place among these, or NOBODY
    replica: Ints  # that computed its prompt
    asked_s: Floats  # the soonest that the cache can have been asked for its prompt
    start_s: Floats  # from here to `end_s` it held its blocks
    first_s: Floats
    end_s: Floats

    @classmethod
    def of(cls, use: PrefixUse) -> Self:
        timed, served, sharing = use.timed, use.served, use.sharing
        prompt_tokens = prompt_lengths(timed)
        first_s, began_s = timed.seconds("first"), _first_steps_s(timed, served)
        start_s = np.where(np.isnan(first_s), np.nan, np.fmin(began_s, first_s))
        is_handed_over = served.replica != served.prefill_replica if served else False
        return cls(
            completed=timed.completed,
            prompt_tokens=prompt_tokens,
            computed_tokens=prompt_tokens + np.maximum(_counts(timed, "output_tokens") - 1, 0),
            reusable_tokens=sharing.reusable_tokens,
            reuses=sharing.reuses,
            replica=_replicas(timed, served),
            asked_s=np.fmax(began_s, timed.seconds("sent")),
            start_s=start_s,
            first_s=first_s,
            end_s=np.where(is_handed_over, first_s, np.fmax(timed.seconds("last"), start_s)),
        )


def prompt_lengths(timed: TimedRequests) -> Ints:
    counted = _counts(timed, "prompt_tokens")
    return np.where(counted > 0, counted, _counts(timed, "asked_prompt_tokens"))


def sharing_of(timed: TimedRequests, hits: Ints | None) -> Reusable:
    """What the load planned, in the order that the server took it. Without a record of that, nothing is reusable."""
    prompt_tokens = prompt_lengths(timed)
    sent = Reusable(
        reusable_tokens=np.clip(_counts(timed, "reusable_tokens"), 0, prompt_tokens),
        reuses=reused_places(timed),
    )
    hit_tokens = np.zeros_like(prompt_tokens) if hits is None else hits
    first_s = np.nan_to_num(timed.seconds("first"), nan=np.inf)
    served = as_served(sent, Service(timed.seconds("sent"), first_s, hit_tokens))
    return replace(served, reusable_tokens=np.minimum(served.reusable_tokens, prompt_tokens))


def reused_places(timed: TimedRequests) -> Ints:
    """For each request, the place of the one that it was planned to reuse, or NOBODY."""
    numbers, wanted = timed.numbers("request"), timed.numbers("reuses")
    order = np.argsort(numbers)
    nearest = order[np.minimum(np.searchsorted(numbers, wanted, sorter=order), len(order) - 1)]
    return np.where(numbers[nearest] == wanted, nearest, NOBODY).astype(np.int32)


def _counts(timed: TimedRequests, name: str) -> Ints:
    return np.nan_to_num(timed.numbers(name)).astype(np.int32)


def _replicas(timed: TimedRequests, served: ServedSteps | None) -> Ints:
    """Several that were simulated keep no steps, and their table says where each request went."""
    if served:
        return served.prefill_replica
    return _counts(timed, "routed_to") if "routed_to" in timed.table else np.zeros(len(timed), np.int32)


def _first_steps_s(timed: TimedRequests, served: ServedSteps | None) -> Floats:
    """When the host began each one's first step; NaN where that is unknown."""
    began_s = np.full(len(timed), np.nan)
    for replica in served.replicas if served else ():
        spans, steps, count = replica.joined.spans, replica.joined.steps, len(replica.places)
        first_step = min_by(spans.request, spans.first_step, count + 1)[:count]
        is_served = first_step < len(steps.host_start_ns)
        own_s = (steps.host_start_ns[first_step[is_served]] - timed.origin_ns) / 1e9
        np.fmin.at(began_s, replica.places[is_served], own_s)
    return began_s

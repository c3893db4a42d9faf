"""The rules that divide what was measured only as a whole: a mixed step, a batch and a server's load."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from harness.analysis.base.stats import ratio, total
from harness.analysis.energy.costmodel import SECONDS, STEPS, Costs
from harness.analysis.powerlog.model import Floats
from harness.analysis.runfolder.records import Phase, Request

Split = tuple[float, float]  # a cost of the mixed steps: for prefill, and for decode


class TokenCounts(NamedTuple):
    prefill: float | None = None
    decode: float | None = None  # the positions computed, which a cost follows
    produced: float | None = None  # fewer, where drafts were rejected


def split_mixed(costs: Mapping[Phase, float | None], tokens: Mapping[Phase, TokenCounts]) -> Split | None:
    """Divide the mixed steps' joules or kernel time.

    Each kind of token weighs what it costs in the cell's pure steps, and all weigh the same if it lacks either kind.
    """
    cost, mixed = costs.get("mixed"), tokens.get("mixed", TokenCounts())
    if not (cost and mixed.prefill and mixed.decode):
        return None
    per_input = ratio(costs.get("prefill"), tokens.get("prefill", TokenCounts()).prefill)
    per_output = ratio(costs.get("decode"), tokens.get("decode", TokenCounts()).decode)
    weight = per_output / per_input if per_input and per_output else 1
    prefill = cost * mixed.prefill / (mixed.prefill + weight * mixed.decode)
    return prefill, cost - prefill


def split_batch(joules: float | None, requests: Sequence[Request], batch_size: int | None) -> list[float | None]:
    """Each request's joules: the batch's, by output tokens. Unknown unless all of the batch's counts are known."""
    if joules is None or len(requests) != batch_size:
        return [None] * len(requests)
    if batch_size == 1:
        return [joules]
    tokens = total(request.output_tokens for request in requests)
    return [ratio(joules * (request.output_tokens or 0), tokens) for request in requests]


def split_load(joules: float, seconds: float, work: Floats, costs: Costs) -> tuple[Floats, Floats]:
    """A load's joules above idle, divided by the fitted cost of each row of `work`; and each part's standard deviation.

    A row holds a request's tokens and its share of each of its steps. Where the fit gives all work no cost,
    every token weighs the same.
    """
    fits_j, work = np.vstack([costs.each_j, costs.draws_j]), work[:, STEPS:]
    above_idle_j = np.maximum(joules - fits_j[:, SECONDS] * seconds, 0)
    weights = np.where((fits_j[:, STEPS:] @ work.sum(axis=0) > 0)[:, None], fits_j[:, STEPS:], [0, 1, 1, 0])
    unit_j = weights * (above_idle_j / (weights @ work.sum(axis=0)))[:, None]
    variance = np.einsum("ri,ij,rj->r", work, np.cov(unit_j[1:].T), work)
    return work @ unit_j[0], np.sqrt(np.maximum(variance, 0))

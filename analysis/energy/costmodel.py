"""Fits what a second, a step and a token cost, from a server's joules and work in short bins of time."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from harness.analysis.powerlog.model import Floats, RowNumbers

# The columns of all work, and of all costs. A decode token reads its sequence's KV cache: those are its context tokens.
SECONDS, STEPS, PREFILL_TOKENS, DECODE_TOKENS, CONTEXT_TOKENS = TERMS = range(5)
FEWEST_BINS = 8
DRAWS = 200

_BLOCKS = 24  # neighbouring bins err alike, so they are resampled together
_TIE = 1e-9  # rivals that differ only by rounding are equal, and the first is taken


@dataclass(frozen=True)
class Costs:
    each_j: Floats  # for a unit of each column; that of a second is the idle power
    draws_j: Floats  # the same, fitted to resampled bins: one row a draw
    misfit: float  # the scatter of a bin's joules about the fit, over its mean joules above idle
    rival: int  # which count of the work was taken


def fit_costs(works: Sequence[Floats], bins_j: Floats, idle_w: float | None, draws: int = DRAWS) -> Costs | None:
    """Least squares with no cost below 0, of one row a bin. A known idle power is kept. None with too few bins.

    `works` are rival counts of the same work. The fit, and each of its draws, takes the one that explains most.
    """
    if len(bins_j) < FEWEST_BINS:
        return None
    blocks = np.array_split(np.arange(len(bins_j)), min(_BLOCKS, len(bins_j)))
    drawn = np.random.default_rng(0).multinomial(len(blocks), np.full(len(blocks), 1 / len(blocks)), draws)
    weights = np.vstack([np.ones(len(blocks)), drawn])
    rivals_j, explained = zip(*(_fits(work, bins_j, idle_w, blocks, weights) for work in works), strict=True)
    is_best = np.array(explained) >= np.max(explained, axis=0) * (1 - _TIE)
    chosen = is_best.argmax(axis=0)
    fits_j, work = np.array(rivals_j)[chosen, np.arange(len(weights))], works[chosen[0]]
    above_idle_j = float(np.mean(work[:, STEPS:] @ fits_j[0, STEPS:]))
    scatter_j = float(np.sqrt(np.mean((bins_j - work @ fits_j[0]) ** 2)))
    return Costs(fits_j[0], fits_j[1:], min(scatter_j / above_idle_j, 1) if above_idle_j else 1, int(chosen[0]))


def _fits(
    work: Floats, bins_j: Floats, idle_w: float | None, blocks: Sequence[RowNumbers], weights: Floats
) -> tuple[Floats, Floats]:
    """For each row of weights of the blocks: the costs, and the sum of squares that they explain."""
    # A decode token goes through every layer that a prefill token does, so it is fitted as one of those and a surplus.
    # Without that floor, loads of one length cannot tell its own cost from its context's, and noise decides.
    parts = np.eye(len(TERMS))
    parts[DECODE_TOKENS, PREFILL_TOKENS] = work[:, [PREFILL_TOKENS, DECODE_TOKENS]].any(axis=0).all()
    size = np.linalg.norm(work @ parts, axis=0)
    size[size == 0] = 1
    design, target_j = work @ parts / size, bins_j - (idle_w or 0) * work[:, SECONDS]
    if idle_w is not None:
        design[:, SECONDS] = 0
    grams = np.tensordot(weights, [design[rows].T @ design[rows] for rows in blocks], 1)
    solutions, explained = _nonnegative(grams, weights @ [target_j[rows] @ design[rows] for rows in blocks])
    fits_j = solutions / size @ parts.T
    fits_j[:, SECONDS] += idle_w or 0
    return fits_j, explained


def _nonnegative(grams: Floats, moments: Floats) -> tuple[Floats, Floats]:
    """Solves many normal equations at once. With five unknowns, trying every subset beats importing scipy."""
    problems, unknowns = moments.shape
    best, explained = np.zeros_like(moments), np.zeros(problems)
    for count in range(1, unknowns + 1):
        for free in map(list, combinations(range(unknowns), count)):
            trial = np.zeros_like(moments)
            inverse = np.linalg.pinv(grams[:, free][:, :, free], 1e-10, hermitian=True)
            trial[:, free] = np.einsum("pij,pj->pi", inverse, moments[:, free])
            gain = (trial * moments).sum(axis=1)
            better = (trial >= 0).all(axis=1) & (gain > explained * (1 + 1e-12))
            best[better], explained[better] = trial[better], gain[better]
    return best, explained

"""The GPU's own time for a step. Only steps that the GPU bounds show it; the others show that it was no longer."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from harness.analysis.powerlog.model import Floats
from harness.analysis.steptime.leastsquares import RARE, columns, is_usual, nonnegative
from harness.analysis.steptime.shapes import FULL_GRAPH, GRAPH_KINDS, NO_GRAPH, MeasuredTimes, StepShapes

# The time of the products is linear between these tokens, and never falls. That fits a dense model, which is flat
# until it is bound by compute, and an expert model, which rises steeply until it reads every expert.
_KNOTS = np.array([1, 2, 4, 8, 16, 32, 64, 128, 192, 256, 384, 512, 1024, 2048, 4096])
_NEAR = 1.5  # a knot is used only with steps this near it, so that a gap between steps' sizes is crossed in a line
_STIFFNESS = 0.5  # a bend counts as much as this many steps' errors, so that a stretch with no steps runs straight
_LARGE_TOKENS, _LARGE_STIFFNESS = 1024, 20  # products this large are near their peak, and a bend is then attention's
_GAP_COST = 100  # per second of the gaps between kernels. It decides only where no step shows them
_ALIGNMENT = 4  # quantized products fall back on slower kernels for rows that are no multiple of this
_UNALIGNED_STIFFNESS = 2
_BOUND_TAIL_S = 5e-4  # the GPU bounds a step that it went on with for this long after the last launch
_BOUND_TAIL_SHARE = 0.1  # and for this share of the launches' time: the last kernels outlast them even in an idle GPU
_FIRST_LAUNCH = (0.7, 0.15, 0.07)  # as a share of the host's time in each kind of graph, where the run cannot tell
_LARGEST_PART = 0.8
_FEWEST = 10
_ROUNDS = 5


@dataclass(frozen=True)
class GpuTime:
    knots: NDArray[np.integer]
    size_s: Floats  # for each of `_size_terms`
    request_s: float  # its row of the LM head, and its sampling
    context_token_s: float  # to read a token's keys and values
    mixed_context_token_s: float  # more for that in a step with a prompt, whose attention kernel is tiled for prompts
    attention_pair_s: float
    first_launch: tuple[float, ...]  # for each kind of graph, the share of the host's time before the GPU can begin

    @classmethod
    def fit(cls, work: StepShapes, times: MeasuredTimes) -> Self:
        knots = _knots(work.padded_tokens)
        design = np.hstack([_size_terms(work.padded_tokens, work.kind, knots), _batch_terms(work)])
        penalty = _penalty(knots, work, times, design.shape[1])
        is_bound = is_gpu_bound(times)
        first_launch = np.array(_FIRST_LAUNCH)
        expected_s, counts = np.maximum(times.device_s, 1e-6), is_bound | ~is_bound.any()
        for _ in range(_ROUNDS):
            waited_s = np.maximum(first_launch[work.kind] * times.host_s - times.lead_s, 0)
            shown_s = np.maximum(times.device_s - waited_s, 0)
            weights = np.zeros(len(counts))
            weights[counts] = is_usual((shown_s / expected_s)[counts], RARE) / expected_s[counts]
            fit = nonnegative(design * weights[:, None], shown_s * weights, penalty)
            expected_s = np.maximum(design @ fit, np.median(shown_s[counts]) / 100 + 1e-6)
            if (telling := is_bound | (expected_s > shown_s)).any():  # else it is below every step already
                counts = telling
            first_launch = _first_launch(work, times, is_bound, expected_s)
        request_s, context_token_s, mixed_s, pair_s = fit[-4:].tolist()
        return cls(knots, fit[:-4], request_s, context_token_s, mixed_s, pair_s, tuple(first_launch.tolist()))

    def of_size(self, padded_tokens: NDArray[np.integer], kinds: NDArray[np.intp]) -> Floats:
        """The part that depends only on a step's tokens and its graph."""
        sizes, place = np.unique(padded_tokens * len(GRAPH_KINDS) + kinds, return_inverse=True)
        return np.asarray((_size_terms(*np.divmod(sizes, len(GRAPH_KINDS)), self.knots) @ self.size_s)[place])

    def less(self, step_s: float, token_s: float, request_s: float, context_token_s: float) -> Self:
        """Without a part of every step that takes these times. It never takes most of the smallest step."""
        size_s, constant = self.size_s.copy(), len(self.knots) + 2
        smallest_s = size_s[constant] + self.request_s
        size_s[: len(self.knots)] -= token_s
        size_s[len(self.knots) - 1] = max(size_s[len(self.knots) - 1], 0)  # the last slope has no end
        size_s[constant] -= min(step_s + token_s, _LARGEST_PART * smallest_s)
        context_s = max(self.context_token_s - context_token_s, 0)
        return replace(self, size_s=size_s, request_s=self.request_s - request_s, context_token_s=context_s)

    def of_steps(self, work: StepShapes) -> Floats:
        of_batch = [self.request_s, self.context_token_s, self.mixed_context_token_s, self.attention_pair_s]
        return np.asarray(self.of_size(work.padded_tokens, work.kind) + _batch_terms(work) @ of_batch)


def is_gpu_bound(times: MeasuredTimes) -> NDArray[np.bool_]:
    outlasts_launches = times.tail_s > np.maximum(_BOUND_TAIL_S, _BOUND_TAIL_SHARE * times.host_s)
    return np.asarray(outlasts_launches | (times.host_s == 0))


def _knots(padded_tokens: NDArray[np.integer]) -> NDArray[np.integer]:
    """The last leaves enough of a stretch above it to give the slope by which larger steps are predicted."""
    sizes = np.unique(padded_tokens)
    is_near = np.abs(np.log(_KNOTS[:, None] / sizes)).min(axis=1) < np.log(_NEAR)
    return np.asarray(_KNOTS[(is_near & (sizes[-1] >= _NEAR * _KNOTS)) | (_KNOTS == 1)])


def _size_terms(padded_tokens: NDArray[np.integer], kinds: NDArray[np.intp], knots: NDArray[np.integer]) -> Floats:
    """The tokens within each stretch between knots come first. Kernels outside a graph leave gaps between them."""
    stretches = np.clip(padded_tokens[:, None] - knots, 0, np.diff(knots, append=np.inf))
    unaligned = padded_tokens * (padded_tokens % _ALIGNMENT > 0)
    return np.hstack([stretches, columns(kinds != FULL_GRAPH, kinds == NO_GRAPH, 1, unaligned)])


def _batch_terms(work: StepShapes) -> Floats:
    mixed_context = work.context_tokens * (work.prefill_tokens > 0)
    return columns(work.requests, work.context_tokens, mixed_context, work.attention_pairs)


def _penalty(knots: NDArray[np.integer], work: StepShapes, times: MeasuredTimes, terms: int) -> Floats:
    """A row for each bend, as the relative error that it would make at twice its tokens; and one for each gap.

    The last is for unaligned rows, which among a few small steps could else stand in for the cost of any row.
    """
    rows = np.zeros((len(knots) + 2, terms))
    for at, knot in enumerate(knots[1:]):
        stiffness = _LARGE_STIFFNESS if knot >= _LARGE_TOKENS else _STIFFNESS
        step_s = np.quantile(times.device_s[work.padded_tokens >= knot], 0.05) + 1e-6
        rows[at, at : at + 2] = np.sqrt(stiffness) * knot / step_s * np.array([1, -1])
    rows[-3:-1, len(knots) : len(knots) + 2] = _GAP_COST * np.eye(2)
    rows[-1, len(knots) + 3] = _UNALIGNED_STIFFNESS**0.5 * np.median(work.padded_tokens / (times.device_s + 1e-6))
    return rows


def _first_launch(work: StepShapes, times: MeasuredTimes, is_bound: NDArray[np.bool_], gpu_s: Floats) -> Floats:
    """From the steps that found the GPU idle, and so took longer than its own time."""
    shares = np.array(_FIRST_LAUNCH)
    found_idle = is_bound & (times.lead_s < shares[work.kind] * times.host_s / 2)
    for kind in range(len(GRAPH_KINDS)):
        if len(at := np.flatnonzero(found_idle & (work.kind == kind))) >= _FEWEST:
            shares[kind] = np.median((times.lead_s + times.device_s - gpu_s)[at] / times.host_s[at])
    return np.asarray(np.clip(shares, 0, 1))

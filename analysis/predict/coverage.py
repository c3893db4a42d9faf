"""The range of some steps, and where a simulation's lie beyond those that its model was fitted to."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from harness.analysis.powerlog.model import Floats
from harness.analysis.predict.settings import EngineSettings
from harness.analysis.steptime.shapes import FULL_GRAPH, GRAPH_KINDS, NO_GRAPH, PIECEWISE_GRAPHS, GraphKind, StepShapes

_FEWEST_SEEN = 3  # steps of a kind
_NEEDED_SHARE = 0.01  # of a simulation's steps with a prompt, or of those without: fewer cannot move its figures much
# The same for piecewise graphs, if the run showed both other kinds. Such a step's time lies between theirs, and it is
# given the slower. A full cache brings a few to any traffic: a request that resumes has only its end to compute.
_NEEDED_BETWEEN = 0.1
_MARGIN = 1.25  # so little beyond the largest measured is within any run's own scatter
_GPU_REACH = 2.0  # the GPU's time is known only below this many times the tokens at which it was last seen or bounded

# `gpu_bound_prompt` is a prompt step that the GPU bounds. Only such a one shows the GPU's time for a prompt.
UnseenKind = GraphKind | Literal["gpu_bound_prompt"]
Quantity = Literal["step_tokens", "gpu_bound_tokens", "requests", "context_tokens", "attention_pairs"]
# `uncompiled`: enforce-eager also turns off torch.compile, and no run had it as it is asked for.
# `cache_layout`: the cache fills, and its layers keep windows or states, whose blocks are only estimated.
# `fewer_drafts`: its steps' times are the measured ones less the cost of drafts.
Assumption = GraphKind | Literal["uncompiled", "cache_layout", "fewer_drafts"]


@dataclass(frozen=True)
class StepRange:
    steps: Floats  # a row for those without a prompt and one for those with, and a column for each kind of graph
    most_tokens: Floats  # likewise, padded
    most_requests: int
    most_context_tokens: int
    most_attention_pairs: int

    @classmethod
    def of(cls, work: StepShapes, repeats: ArrayLike = 1) -> Self:
        steps, most_tokens = np.zeros((2, 2, len(GRAPH_KINDS)))
        cell = (work.prefill_tokens > 0).astype(np.intp), work.kind
        np.add.at(steps, cell, np.asarray(repeats, float))
        np.maximum.at(most_tokens, cell, work.padded_tokens.astype(float))
        mosts = (int(values.max(initial=0)) for values in (work.requests, work.context_tokens, work.attention_pairs))
        return cls(steps, most_tokens, *mosts)

    def with_those_of(self, other: Self) -> Self:
        return type(self)(
            self.steps + other.steps,
            np.maximum(self.most_tokens, other.most_tokens),
            max(self.most_requests, other.most_requests),
            max(self.most_context_tokens, other.most_context_tokens),
            max(self.most_attention_pairs, other.most_attention_pairs),
        )


@dataclass(frozen=True)
class BeyondMeasured:
    quantity: Quantity  # of one step
    measured: int  # the most
    simulated: int


@dataclass(frozen=True)
class ModelCoverage:
    unseen: tuple[
        UnseenKind, ...
    ]  # kinds of step that the simulation needs and no run showed. With any, give no figure
    beyond: tuple[BeyondMeasured, ...]
    assumed: tuple[Assumption, ...]  # a kind of graph here is unseen too, but has too few steps to matter
    errs_slow: bool = False  # all that is unseen lies between two kinds that were seen, and has the slower one's time


def model_coverage(
    simulated: StepRange, settings: EngineSettings, seen: StepRange, on_gpu: StepRange, seen_eager: frozenset[bool]
) -> ModelCoverage:
    is_seen = seen.steps.sum(axis=0) >= _FEWEST_SEEN
    is_new = ~is_seen & simulated.steps.any(axis=0)
    needed_shares = np.full(len(GRAPH_KINDS), _NEEDED_SHARE)
    if is_between := bool(is_seen[FULL_GRAPH] and is_seen[NO_GRAPH]):
        needed_shares[PIECEWISE_GRAPHS] = _NEEDED_BETWEEN
    is_needed = (simulated.steps > needed_shares * simulated.steps.sum(axis=1, keepdims=True)).any(axis=0)
    unseen: list[UnseenKind] = [GRAPH_KINDS[kind] for kind in np.flatnonzero(is_new & is_needed)]
    assumed: list[Assumption] = [GRAPH_KINDS[kind] for kind in np.flatnonzero(is_new & ~is_needed)]
    if settings.enforce_eager not in seen_eager:
        assumed.append("uncompiled")
    if not settings.plain_cache and _MARGIN * simulated.most_context_tokens > settings.cache_tokens:
        assumed.append("cache_layout")

    # A step that the host bounds shows that the GPU is no slower, which is enough wherever the host is as slow again.
    bounded_tokens = np.maximum(np.maximum.accumulate(seen.most_tokens.max(axis=0)), on_gpu.most_tokens.max())
    simulated_tokens = simulated.most_tokens.max(axis=0)
    if on_gpu.steps[1].sum() < _FEWEST_SEEN and (simulated.most_tokens[1] > _GPU_REACH * bounded_tokens).any():
        unseen.append("gpu_bound_prompt")
    unbounded_tokens = simulated_tokens[simulated_tokens > _MARGIN * bounded_tokens].max(initial=0)

    extents = [
        BeyondMeasured("step_tokens", int(seen.most_tokens.max()), int(simulated_tokens.max())),
        BeyondMeasured("requests", seen.most_requests, simulated.most_requests),
        BeyondMeasured("context_tokens", seen.most_context_tokens, simulated.most_context_tokens),
        BeyondMeasured("attention_pairs", seen.most_attention_pairs, simulated.most_attention_pairs),
    ]
    if on_gpu.most_tokens.max() < seen.most_tokens.max():
        extents.append(BeyondMeasured("gpu_bound_tokens", int(on_gpu.most_tokens.max()), int(unbounded_tokens)))
    beyond = [extent for extent in extents if extent.simulated > _MARGIN * extent.measured]
    return ModelCoverage(tuple(unseen), tuple(beyond), tuple(assumed), is_between and unseen == ["piecewise_graphs"])

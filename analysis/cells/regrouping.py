"""Carries the cost of prefill and mixed steps over to a pass that grouped the same requests into other steps.

Scaling by tokens fails there: a step of one token still reads all the weights.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from harness.analysis.runfolder.records import Generation, Phase

PREFILLING: tuple[Phase, ...] = ("prefill", "mixed")

_Floats = NDArray[np.float64]
_ALIKE = 0.05
_REACH = 1.25  # a step up to this factor beyond the traced sizes still counts as seen


def is_regrouped(timed: Sequence[Generation], traced: Sequence[Generation]) -> bool:
    """Whether the passes differ in their number of prefill or mixed steps, or in the requests that those served."""
    one, other = _grouping(timed), _grouping(traced)
    return one is not None and other is not None and not np.allclose(one, other, rtol=_ALIKE)


def cost_by_size(wanted_tokens: _Floats, tokens: _Floats, costs: _Floats, decode_costs: _Floats) -> _Floats:
    """The cost of each wanted step, interpolated between the traced steps that had `tokens` and `costs`.

    Outside their sizes, it follows a line from the cost of an empty step to the nearest of them.
    """
    sizes, group = np.unique(tokens, return_inverse=True)
    means = np.bincount(group, costs) / np.bincount(group)
    empty = _empty_step(sizes, means, decode_costs)
    above = np.maximum(wanted_tokens - sizes[-1], 0) * (means[-1] - empty) / sizes[-1]
    return np.asarray(np.interp(wanted_tokens, [0, *sizes], [empty, *means]) + above, dtype=np.float64)


def is_unseen(wanted_tokens: _Floats, tokens: _Floats) -> NDArray[np.bool_]:
    """Which wanted steps are well outside the sizes of the traced ones."""
    return np.asarray((wanted_tokens * _REACH < tokens.min()) | (wanted_tokens > tokens.max() * _REACH))


def _empty_step(sizes: _Floats, means: _Floats, decode_costs: _Floats) -> float:
    """The cheapest decode step is the nearest thing to one. Without any, the line through the sizes has to tell."""
    if len(decode_costs):
        cost = decode_costs.min()
    elif sizes[-1] > _REACH * sizes[0]:
        cost = means[0] - sizes[0] * (means[-1] - means[0]) / (sizes[-1] - sizes[0])
    else:
        cost = 0
    return float(np.clip(cost, 0, means.min()))


def _grouping(generations: Sequence[Generation]) -> _Floats | None:
    """The steps and the requests served, for each prefilling phase, in the mean generation with a real prefill."""
    rows = []
    for generation in generations:
        steps = [step for step in generation.steps if step.phase in PREFILLING and not (step.setup or step.inferred)]
        if steps:
            served = [[step.requests for step in steps if step.phase == phase] for phase in PREFILLING]
            rows.append([(len(requests), sum(requests)) for requests in served])
    return np.array(rows, dtype=np.float64).mean(axis=0) if rows else None

"""A pass's steps as arrays, and what their cost says of the cost of another pass's steps."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from harness.analysis.powerlog.model import Floats
from harness.analysis.runfolder.records import PHASES, Generation, Phase, Step

PREFILLING: tuple[Phase, ...] = ("prefill", "mixed")

_REACH = 2.0  # a trend is followed no further than this many times the range in which it was seen
_SIZE_REACH = 1.25  # a step up to this factor beyond the traced sizes still counts as seen
_ALIKE = 0.05
_FEWEST_TO_FIT = 4
_HUBER = 1.345 / 0.6745  # the usual cut-off, in median absolute residuals
_ROUNDS = 50
_SETTLED = 1e-4


@dataclass(frozen=True)
class PhaseSteps:
    """One phase's steps over all generations of a pass, set-up steps left out. Each array has an entry per row."""

    generations: int
    inferred: bool
    count: Floats
    prefill_tokens: Floats
    decode_tokens: Floats
    context_tokens: Floats
    requests: Floats
    time_ns: Floats  # since the end of the step before; a generation's first step counts from its own start

    @property
    def tokens(self) -> float:
        return float(self.step_tokens.sum())

    @property
    def step_tokens(self) -> Floats:
        return self.prefill_tokens + self.decode_tokens

    def per_generation(self, values: Floats) -> float:
        return float(values.sum()) / self.generations

    def per_step(self, values: Floats) -> float:
        return float(np.average(values, weights=self.count))


def by_phase(generations: Sequence[Generation]) -> dict[Phase, PhaseSteps]:
    found: dict[Phase, list[tuple[Step, int]]] = {phase: [] for phase in PHASES}
    for generation in generations:
        for step, since_ns in generation.step_periods():
            if not step.setup:
                found[step.phase].append((step, step.end_ns - since_ns))
    measured = sum(bool(generation.steps) for generation in generations)
    return {phase: _as_arrays(rows, measured) for phase, rows in found.items() if rows}


def carry_over(costs: Floats, seen: PhaseSteps, wanted: PhaseSteps) -> float:
    """What a generation's `wanted` steps cost, given the cost of each of the `seen` steps."""
    if seen.prefill_tokens.any() or seen.inferred:  # in proportion to tokens, as a prefill's work is
        return float(costs.sum()) * wanted.tokens / max(seen.tokens, 1) / wanted.generations
    # A decode step reads the weights, works on each request, and reads each request's context.
    features = np.column_stack([seen.decode_tokens, seen.context_tokens])
    target = np.array([wanted.decode_tokens.mean(), wanted.context_tokens.mean()])
    return _cost_at(target, features, costs) * wanted.per_generation(wanted.count)


def _as_arrays(rows: Sequence[tuple[Step, int]], generations: int) -> PhaseSteps:
    table = [(s.count, s.prefill_tokens, s.decode_tokens, s.context_tokens, s.requests, ns) for s, ns in rows]
    return PhaseSteps(generations, any(step.inferred for step, _ in rows), *np.array(table, dtype=np.float64).T)


def _cost_at(target: Floats, features: Floats, costs: Floats) -> float:
    """A line through the costs, on the features that vary enough and that raise the cost."""
    if len(costs) < _FEWEST_TO_FIT:
        return float(costs.mean())
    centre, reach = features.mean(axis=0), np.ptp(features, axis=0)
    used = np.flatnonzero((reach > 0) & (np.abs(target - centre) <= _REACH * reach))
    while True:
        level, *slopes = _huber((features - centre)[:, used] / reach[used], costs)
        if min(slopes, default=0) >= 0:
            estimate = float(level + np.dot(slopes, (target - centre)[used] / reach[used]))
            return estimate if estimate > 0 else float(costs.mean())
        used = np.delete(used, np.argmin(slopes))


def _huber(features: Floats, costs: Floats) -> Floats:
    """Intercept and slopes. One stalled step in a window of eight must not be scaled up to hundreds."""
    design = np.column_stack([np.ones(len(costs)), features])
    weights, before = np.ones(len(costs)), np.full(design.shape[1], np.inf)
    for _ in range(_ROUNDS):
        line = np.linalg.lstsq(design * weights[:, None], costs * weights, rcond=None)[0]
        residuals = np.abs(costs - design @ line)
        limit = _HUBER * np.median(residuals)
        if limit == 0 or np.abs(line - before).max() <= _SETTLED * abs(line[0]):
            break
        weights, before = np.sqrt(limit / np.maximum(residuals, limit)), line
    return np.asarray(line, dtype=np.float64)


def is_regrouped(timed: Sequence[Generation], traced: Sequence[Generation]) -> bool:
    """Whether the passes differ in their number of prefill or mixed steps, or in the requests that those served."""
    one, other = _grouping(timed), _grouping(traced)
    return one is not None and other is not None and not np.allclose(one, other, rtol=_ALIKE)


def cost_by_size(wanted_tokens: Floats, tokens: Floats, costs: Floats, decode_costs: Floats) -> Floats:
    """The cost of each wanted step, interpolated between the traced steps that had `tokens` and `costs`.

    Outside their sizes, it follows a line from the cost of an empty step to the nearest of them. Scaling by tokens
    fails where the passes grouped the same requests into other steps: a step of one token still reads all the weights.
    """
    sizes, group = np.unique(tokens, return_inverse=True)
    means = np.bincount(group, costs) / np.bincount(group)
    empty = _empty_step(sizes, means, decode_costs)
    above = np.maximum(wanted_tokens - sizes[-1], 0) * (means[-1] - empty) / sizes[-1]
    return np.asarray(np.interp(wanted_tokens, [0, *sizes], [empty, *means]) + above, dtype=np.float64)


def is_unseen(wanted_tokens: Floats, tokens: Floats) -> NDArray[np.bool_]:
    """Which wanted steps are well outside the sizes of the traced ones."""
    return np.asarray((wanted_tokens * _SIZE_REACH < tokens.min()) | (wanted_tokens > tokens.max() * _SIZE_REACH))


def _empty_step(sizes: Floats, means: Floats, decode_costs: Floats) -> float:
    """The cheapest decode step is the nearest thing to one. Without any, the line through the sizes has to tell."""
    if len(decode_costs):
        cost = decode_costs.min()
    elif sizes[-1] > _SIZE_REACH * sizes[0]:
        cost = means[0] - sizes[0] * (means[-1] - means[0]) / (sizes[-1] - sizes[0])
    else:
        cost = 0
    return float(np.clip(cost, 0, means.min()))


def _grouping(generations: Sequence[Generation]) -> Floats | None:
    """The steps and the requests served, for each prefilling phase, in the mean generation with a real prefill."""
    rows = []
    for generation in generations:
        steps = [step for step in generation.steps if step.phase in PREFILLING and not (step.setup or step.inferred)]
        if steps:
            served = [[step.requests for step in steps if step.phase == phase] for phase in PREFILLING]
            rows.append([(len(requests), sum(requests)) for requests in served])
    return np.array(rows, dtype=np.float64).mean(axis=0) if rows else None

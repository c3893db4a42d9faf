"""A pass's steps as arrays, and whether two passes grouped their requests alike."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from harness.analysis.powerlog.model import Floats
from harness.analysis.runfolder.records import PHASES, Generation, Phase, Step

PREFILLING: tuple[Phase, ...] = ("prefill", "mixed")

_ALIKE = 0.05


@dataclass(frozen=True)
class PhaseSteps:
    """One phase's steps over all generations of a pass, set-up steps left out. Each array has an entry per row."""

    generations: int
    inferred: bool
    count: Floats
    prefill_tokens: Floats
    decode_tokens: Floats
    decode_positions: Floats
    drafted_tokens: Floats
    context_tokens: Floats
    requests: Floats
    time_ns: Floats  # since the end of the step before; a generation's first step counts from its own start

    @property
    def tokens(self) -> float:
        return float(self.step_tokens.sum())

    @property
    def step_tokens(self) -> Floats:
        return self.prefill_tokens + self.decode_positions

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


def _as_arrays(rows: Sequence[tuple[Step, int]], generations: int) -> PhaseSteps:
    table = [(s.count, s.prefill_tokens, *_decodes(s), s.context_tokens, s.requests, ns) for s, ns in rows]
    return PhaseSteps(generations, any(step.inferred for step, _ in rows), *np.array(table, dtype=np.float64).T)


def _decodes(step: Step) -> tuple[int, int, int]:
    return step.decode_tokens, step.decodes_computed, step.drafted_tokens


def is_regrouped(timed: Sequence[Generation], traced: Sequence[Generation]) -> bool:
    """Whether the passes differ in their number of prefill or mixed steps, or in the requests that those served."""
    one, other = _grouping(timed), _grouping(traced)
    return one is not None and other is not None and not np.allclose(one, other, rtol=_ALIKE)


def _grouping(generations: Sequence[Generation]) -> Floats | None:
    """The steps and the requests served, for each prefilling phase, in the mean generation with a real prefill."""
    rows = []
    for generation in generations:
        steps = [step for step in generation.steps if step.phase in PREFILLING and not (step.setup or step.inferred)]
        if steps:
            served = [[step.requests for step in steps if step.phase == phase] for phase in PREFILLING]
            rows.append([(len(requests), sum(requests)) for requests in served])
    return np.array(rows, dtype=np.float64).mean(axis=0) if rows else None

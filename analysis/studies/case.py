"""What the studies share: a cell with its plan and its raw measurements."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from harness.analysis.base.stats import known
from harness.analysis.runfolder.records import Generation, Phase, Request
from harness.analysis.schema.summary import Cell, CellPhase

Plan = Mapping[str, Any]  # a scenario of the resolved profile


@dataclass(frozen=True)
class Case:
    plan: Plan
    cell: Cell
    generations: Sequence[Generation]  # of the timed pass

    @property
    def uses_cache(self) -> bool:
        return bool(self.plan.get("use_cache", True))

    @property
    def requests(self) -> list[Request]:
        return [request for generation in self.generations for request in generation.requests]

    def phase(self, phase: Phase) -> CellPhase | None:
        return next((row for row in self.cell["phases"] if row["phase"] == phase), None)


def phase_times_ms(request: Request) -> tuple[float | None, float | None]:
    """Prefill and decode by the engine's own account, or else as the client saw them around the first token."""
    if request.prefill_ms is not None or request.total_ms is not None:
        return request.prefill_ms, request.decode_ms
    if request.ttft_ms is None or request.tpot_ms is None:
        return request.ttft_ms, None
    return request.ttft_ms, request.e2e_ms - request.ttft_ms


def per_second(count: float | None, time_ms: float | None) -> float | None:
    return count * 1e3 / time_ms if count and time_ms else None


def median(values: Iterable[float | None]) -> float | None:
    """The median of the known values."""
    found = known(values)
    return statistics.median(found) if found else None

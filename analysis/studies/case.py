"""What the studies share: a cell with its plan and its raw measurements."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from harness.analysis.energy.cells import CellEnergy
from harness.analysis.runfolder.manifest import EngineInfo
from harness.analysis.runfolder.records import Generation, Request
from harness.analysis.schema.summary import Cell, PhaseRow

if TYPE_CHECKING:
    from harness.analysis.runfolder.profile import Scenario


@dataclass(frozen=True)
class StudyCase:
    plan: "Scenario"
    cell: Cell
    generations: Sequence[Generation]  # of the timed pass
    energy: CellEnergy | None


@dataclass(frozen=True)
class StudyInput:
    engine: EngineInfo
    plans: Sequence["Scenario"]  # all of the profile's, also those that were not measured
    cases: Sequence[StudyCase]
    phases: Sequence[PhaseRow]  # of the trace


def phase_times_ms(request: Request) -> tuple[float | None, float | None]:
    """Prefill and decode by the engine's own account, or else as the client saw them around the first token."""
    if request.prefill_ms is not None or request.total_ms is not None:
        return request.prefill_ms, request.decode_ms
    if request.ttft_ms is None or request.tpot_ms is None:
        return request.ttft_ms, None
    return request.ttft_ms, request.e2e_ms - request.ttft_ms


def per_second(count: float | None, time_ms: float | None) -> float | None:
    return count * 1e3 / time_ms if count and time_ms else None

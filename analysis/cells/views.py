"""One view of a cell and its phases, whether a run measured it or only a trace shows it."""

from collections.abc import Sequence
from dataclasses import dataclass

from harness.analysis.schema.summary import Cell, CellPhase, PhaseRow, Summary

NO_SCENARIO = "(no scenario)"


@dataclass(frozen=True)
class Subject:
    """One scenario at one batch size with its phases: a run's cell, or else the rows of a trace."""

    scenario: str | None
    batch_size: int | None
    phases: Sequence[CellPhase] | Sequence[PhaseRow]
    cell: Cell | None = None

    @property
    def label(self) -> str:
        return label(self.scenario, self.batch_size)


def label(scenario: str | None, batch_size: int | None) -> str:
    name = NO_SCENARIO if scenario is None else scenario
    return name if batch_size is None else f"{name} bs={batch_size}"


def done_cells(summary: Summary) -> list[Cell]:
    return [cell for cell in summary["cells"] if cell["status"] == "done"]


def has_kernels(summary: Summary) -> bool:
    """A trace without a single kernel recorded nothing of the GPU: its kernel time is unknown, not 0."""
    return bool(summary["total"] and summary["total"]["kernels"])


def measured_rows(summary: Summary) -> list[PhaseRow]:
    return [row for row in summary["phases"] if not row["warmup"]]


def traced_subjects(summary: Summary) -> list[Subject]:
    groups: dict[tuple[str | None, int | None], list[PhaseRow]] = {}
    for row in measured_rows(summary):
        groups.setdefault((row["scenario"], row["batch_size"]), []).append(row)
    return [Subject(*key, rows) for key, rows in groups.items()]


def subjects(summary: Summary) -> list[Subject]:
    cells = [Subject(cell["scenario"], cell["batch_size"], cell["phases"], cell) for cell in done_cells(summary)]
    return cells or traced_subjects(summary)


def featured(candidates: Sequence[Subject]) -> Subject:
    """The one to show first: it has both phases and the longest prompt, at the smallest batch size."""

    def interest(subject: Subject) -> tuple[int, float, float, int]:
        both = len({"prefill", "decode"} & {row["phase"] for row in subject.phases})
        cell = subject.cell
        lengths = (cell["prompt_tokens"] or 0, cell["output_tokens"] or 0) if cell else (0, 0)
        return both, *lengths, -(subject.batch_size or 0)

    return max(candidates, key=interest)

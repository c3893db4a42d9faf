"""The table of studies, and the files that they add to a run folder. A new study is a module and a row here.

The names of its files go in `runfolder.files`, so that a new run removes them.
"""

import csv
import io
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from harness.analysis.base.text import guard_cell
from harness.analysis.cells.runs import CellRun
from harness.analysis.runfolder.files import STUDY_FILES
from harness.analysis.runfolder.manifest import EngineInfo
from harness.analysis.schema.summary import Cell, PhaseRow, Summary
from harness.analysis.studies.case import StudyCase, StudyInput
from harness.analysis.studies.kv import kv_cache
from harness.analysis.studies.scan import length_scan
from harness.analysis.studies.text import text_cases

if TYPE_CHECKING:
    from harness.analysis.runfolder.profile import Profile


@dataclass(frozen=True)
class Study:
    compute: Callable[[StudyInput], object]  # None if the run has no scenario for it
    files: Mapping[str, str | None]  # by a file's name, the key of its rows; None for the whole result as JSON


_KV_STEPS, _TEXT_CASES, _SCAN, _SCAN_MEDIANS = STUDY_FILES
STUDIES = {
    "kv_cache": Study(kv_cache, {_KV_STEPS: "steps"}),
    "text_cases": Study(text_cases, {_TEXT_CASES: None}),
    "length_scan": Study(length_scan, {_SCAN: "requests", _SCAN_MEDIANS: "medians"}),
}


def studies(
    engine: EngineInfo, profile: "Profile", runs: Sequence[CellRun], cells: Sequence[Cell], phases: Sequence[PhaseRow]
) -> dict[str, Any]:
    """The result of each study that the run allows. `cells` are the results of `runs`."""
    cases = [
        StudyCase(run.plan, cell, run.finished, run.energy)
        for run, cell in zip(runs, cells, strict=True)
        if run.plan and any(generation.requests for generation in run.finished)
    ]
    given = StudyInput(engine, profile.scenarios, cases, phases)
    return {name: result for name, study in STUDIES.items() if (result := study.compute(given))}


def study_files(summary: Summary) -> dict[str, str]:
    """The text of each file, by its name."""
    return {
        file: _as_csv(result[rows]) if rows else json.dumps(result, indent=2, ensure_ascii=False) + "\n"
        for name, result in summary["studies"].items()
        for file, rows in STUDIES[name].files.items()
    }


def _as_csv(rows: Sequence[Mapping[str, object]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerows(rows[:1])
    writer.writerows(map(_cell, row.values()) for row in rows)
    return text.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, str):
        return guard_cell(value)
    if isinstance(value, bool | float):
        return int(value) if value % 1 == 0 else round(value, 6)
    return value

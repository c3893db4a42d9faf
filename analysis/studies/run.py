"""The studies that a run's measurements support. They follow from its scenarios, whatever the profile is called."""

import csv
import io
import json
from collections.abc import Mapping, Sequence
from typing import Any

from harness.analysis.base.text import guard_cell
from harness.analysis.cells.build import cell_runs
from harness.analysis.powerlog.model import PowerLog
from harness.analysis.runfolder.manifest import Manifest
from harness.analysis.runfolder.records import Generation, Key
from harness.analysis.schema.summary import Cell, PhaseRow, Summary
from harness.analysis.studies.case import Case
from harness.analysis.studies.kv import kv_cache
from harness.analysis.studies.scan import length_scan
from harness.analysis.studies.text import text_cases

STUDY_FILES = ("kv_cache_steps.csv", "text_cases.json", "length_scan.csv", "length_scan_medians.csv")


def studies(
    manifest: Manifest,
    generations: Mapping[Key, Generation],
    cells: Sequence[Cell],
    phases: Sequence[PhaseRow],
    log: PowerLog | None,
) -> dict[str, Any]:
    """Any of `kv_cache`, `text_cases` and `length_scan`."""
    plans = {plan["name"]: plan for plan in (manifest["settings"] or {}).get("scenarios", [])}
    results = {(cell["scenario"], cell["batch_size"]): cell for cell in cells}
    cases = [
        Case(plans[cell["scenario"]], cell, run.timed)
        for run in cell_runs(manifest, generations)
        if (cell := results.get((run.entry["scenario"], run.entry["batch_size"])))
        and cell["scenario"] in plans
        and any(generation.requests for generation in run.timed)
    ]
    if not cases or not (engine := manifest["engine"]):
        return {}
    found = {
        "kv_cache": kv_cache(engine, cases, phases),
        "text_cases": text_cases(engine, cases),
        "length_scan": length_scan(list(plans.values()), cases, log),
    }
    return {name: study for name, study in found.items() if study}


def study_files(summary: Summary) -> dict[str, str]:
    """The text of each file that the studies add to a run folder, by its name."""
    kv, text, scan = (summary["studies"].get(name) for name in ("kv_cache", "text_cases", "length_scan"))
    texts = (
        kv and _as_csv(kv["steps"]),
        text and json.dumps(text, indent=2, ensure_ascii=False) + "\n",
        scan and _as_csv(scan["requests"]),
        scan and _as_csv(scan["medians"]),
    )
    return {name: content for name, content in zip(STUDY_FILES, texts, strict=True) if content}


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

"""Reads from a run's folder how it went."""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any, TypedDict

from harness.analysis.base.secrets import redact
from harness.analysis.base.text import abridged
from harness.analysis.runfolder.files import PAGE, SUMMARY, WORKLOAD_LOG
from harness.analysis.runfolder.folder import RunFolder
from harness.analysis.runfolder.manifest import Manifest, profile_of, run_kind
from harness.analysis.schema.diagnosis import Advice
from harness.analysis.schema.serving import Slo
from harness.analysis.schema.summary import Summary
from harness.analysis.schema.tuning import Measurement, TrialStatus
from harness.analysis.serving.slo import held
from harness.analysis.tuning.measure import Score, score_cells, score_loads, within_slo
from harness.engines.vllm.failures import is_out_of_memory

_LONGEST_ERROR = 400
_ERROR_LINE = re.compile(r"\w*(?:Error|Exception|error): \S.*")


class RunEnd(TypedDict):
    """All that the search needs of a finished run."""

    measurement: Measurement
    advice: list[Advice]
    digests: dict[str, str]  # of the greedy answers, by prompt
    client_limited: bool


def read_end(folder: Path, run: str, slo: Slo | None, status: TrialStatus, error: str | None) -> RunEnd:
    """`status` and `error` are what its launcher saw. The folder may tell more."""
    summary: Summary | None = json.loads((folder / SUMMARY).read_bytes()) if (folder / SUMMARY).exists() else None
    manifest, score, digests = summary and summary["run"], Score.of_all([]), {}
    if summary and manifest:
        if status == "done":
            status, error = _unfinished(summary)
        if run_kind(manifest) == "load":
            score = score_loads(summary)
        else:
            generations, profile = RunFolder(folder).read(manifest), profile_of(manifest)
            score = score_cells(summary, generations, slo)
            digests = {
                f"{key.scenario} {key.batch_size} {key.repeat} {at}": request.output_digest
                for key, generation in generations.items()
                for at, request in enumerate(generation.requests)
                if key.run_pass == "timed" and request.output_digest and profile and not profile.sampling.temperature
            }
    if status == "failed":
        status, error = _cause(folder, error or "")
    if status not in ("done", "dropped"):
        score = Score.of_all([])
    measurement = Measurement(
        run=run,
        status=status,
        error=error and abridged(" ".join(redact(error).split()), _LONGEST_ERROR),
        figures=score.figures,
        slo_share=score.slo_share,
        meets_slo=score.meets_slo,
        hardware=_hardware(manifest) if manifest else None,
        node=None,
        wall_s=0.0,
        has_report=(folder / PAGE).exists(),
    )
    return RunEnd(
        measurement=measurement,
        advice=summary["findings"]["advice"] if summary else [],
        digests=digests,
        client_limited=any(load["client_limited"] for load in summary["loads"]) if summary else False,
    )


def lost_cell(folder: RunFolder, slo: Slo | None) -> str | None:
    """Why a sweep that is under way can no longer win, if so."""
    manifest = folder.read_manifest()
    if not slo or all(cell["timed"] != "pending" for cell in manifest["cells"]):
        return None
    cells: dict[str, list[Any]] = defaultdict(list)
    for key, generation in folder.read(manifest).items():
        cells[key.cell.label].append(generation)
    missed = [label for label, generations in cells.items() if not held(slo, within_slo(generations, slo))]
    return f"It was ended early, as {missed[0]} had missed the SLO." if missed else None


def _unfinished(summary: Summary) -> tuple[TrialStatus, str | None]:
    """A run that ended well may still lack a load or a cell, and then its figures are not like the others'."""
    for cell in summary["cells"]:
        if cell["status"] != "done":
            return "out_of_memory" if cell["status"] == "out_of_memory" else "failed", cell["error"] or cell["status"]
    for load in (load for load in summary["loads"] if not load["probe"]):
        # Under an SLO, failures are misses. Without one, a server could win by refusing its work.
        if not load["completed"] or (load["failed"] > 0.01 * load["sent"] and not summary["slo"]):
            first = load["failures"][0] if load["failures"] else None
            why = f" ({first['cause']}: {first['example']})" if first else ""
            status: TrialStatus = "timed_out" if first and first["cause"] == "timeout" else "failed"
            return status, f"{load['failed']:,} of {load['sent']:,} requests failed at {load['name']}{why}."
        if load["error"]:
            return "dropped", load["error"]
    return "done", None


def _cause(folder: Path, error: str) -> tuple[TrialStatus, str]:
    """A server's last lines often only point to an error further up in its log."""
    if "did not answer at" in error:
        return "timed_out", error
    log = folder / WORKLOAD_LOG
    said = _ERROR_LINE.findall(log.read_text(encoding="utf-8", errors="replace")) if log.exists() else []
    if memory := next((line for line in said if is_out_of_memory(line) or "No available memory" in line), None):
        return "out_of_memory", memory
    if "Its last output" in error and (own := [line for line in said if not re.search("[Ss]ee .*(cause|above)", line)]):
        error = f"{error.partition(' Its last output')[0]} {own[-1]}"
    return "out_of_memory" if is_out_of_memory(error) else "failed", error


def _hardware(manifest: Manifest) -> str | None:
    return ", ".join(sorted({gpu["name"] or "GPU" for gpu in manifest["gpus"]})) or manifest["machine"]["cpu"]

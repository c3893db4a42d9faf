"""From sources to a summary: the order in which the parts of an analysis run."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from harness.analysis.cells.notices import across_cells, beside_cells, distinct
from harness.analysis.cells.phases import phase_rows
from harness.analysis.diagnosis import diagnose
from harness.analysis.energy import power_info, trace_energy
from harness.analysis.evidence.inputs import find_inputs
from harness.analysis.evidence.options import Options
from harness.analysis.evidence.reading import Evidence, Progress, energy_at_stake, read_evidence
from harness.analysis.runfolder.manifest import Manifest
from harness.analysis.schema.summary import SCHEMA, Summary

__all__ = ["Options", "summarize", "summary_of"]

_DEFAULTS = Options()


def summarize(sources: Sequence[Path], options: Options = _DEFAULTS, progress: Progress | None = None) -> Summary:
    """Analyze a run folder, or the traces of one run. Writes nothing."""
    return summary_of(read_evidence(find_inputs(sources, options), progress))


def summary_of(evidence: Evidence) -> Summary:
    inputs, manifest = evidence.inputs, evidence.inputs.manifest
    summary = Summary(
        schema=SCHEMA,
        label=inputs.label,
        total=None,
        phases=[],
        cells=[],
        findings={"headlines": [], "sweeps": [], "peaks": None, "assumptions": []},
        ranges=[],
        ranks=[],
        traces=[],
        power=None,
        studies={},
        run=manifest,
        warnings=list(evidence.warnings),
    )
    _add_trace(summary, evidence)
    _add_power(summary, evidence)
    if manifest:
        _add_run(summary, evidence, manifest)
    diagnose(summary, inputs.options.diagnosis)
    summary["warnings"] = distinct(summary["warnings"])
    return cast(Summary, _plain(summary))


def _add_trace(summary: Summary, evidence: Evidence) -> None:
    if not (attribution := evidence.attribution):
        return
    energy = None
    if evidence.log:
        named_for_the_trace = evidence.inputs.options.power is not None and not evidence.generations
        with energy_at_stake(summary["warnings"], required=named_for_the_trace):
            energy = trace_energy(attribution, evidence.log, idle_w=evidence.idle_w)
            summary["power"] = energy.info
            summary["warnings"] += beside_cells(energy.warnings) if evidence.generations else energy.warnings
    summary["total"] = attribution.total
    summary["phases"] = phase_rows(attribution, energy)
    summary["ranges"] = attribution.ranges
    summary["ranks"] = attribution.ranks
    summary["traces"] = [{**trace, "path": evidence.inputs.portable(trace["path"])} for trace in attribution.traces]


def _add_power(summary: Summary, evidence: Evidence) -> None:
    if evidence.log and not summary["power"]:
        summary["power"] = power_info(evidence.log, evidence.idle_w)
    if summary["power"]:
        summary["power"]["path"] = evidence.inputs.portable(summary["power"]["path"])


def _add_run(summary: Summary, evidence: Evidence, manifest: Manifest) -> None:
    # A bare trace does not pay for these imports.
    from harness.analysis.cells.build import build_cells
    from harness.analysis.cells.checks import run_warnings
    from harness.analysis.studies.run import studies

    cells = summary["cells"] = build_cells(manifest, evidence)
    summary["studies"] = studies(manifest, evidence.generations, cells, summary["phases"], evidence.log)
    summary["warnings"] = [*run_warnings(manifest), *across_cells(cells), *summary["warnings"]]
    if any(notice["code"] == "cpu_run" for notice in summary["warnings"]):  # that is why there are no kernels
        summary["warnings"] = [notice for notice in summary["warnings"] if notice["code"] != "no_kernels"]


def _plain(value: Any) -> Any:
    """As it would come back from JSON, which has no NaN, tuples or numpy scalars."""
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return _plain(value.item()) if isinstance(value, np.generic) else value

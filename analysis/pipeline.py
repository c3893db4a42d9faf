"""From sources to a summary: the order in which the parts of an analysis run."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from harness.analysis.base.errors import Notice, UsageError
from harness.analysis.cells.build import build_cell
from harness.analysis.cells.caveats import run_warnings
from harness.analysis.cells.limits import above_limit
from harness.analysis.cells.notices import across_cells, beside_cells, distinct
from harness.analysis.cells.phases import phase_rows
from harness.analysis.cells.runs import cell_runs
from harness.analysis.diagnosis import diagnose
from harness.analysis.diagnosis.operators import add_operators, settle_gains
from harness.analysis.energy.figures import power_info
from harness.analysis.energy.traces import TraceEnergy, trace_energy
from harness.analysis.evidence.inputs import find_inputs
from harness.analysis.evidence.options import Options
from harness.analysis.evidence.reading import Evidence, Progress, energy_at_stake, read_evidence
from harness.analysis.runfolder.manifest import profile_of
from harness.analysis.schema.serving import Serving
from harness.analysis.schema.summary import SCHEMA, Cell, Summary
from harness.analysis.studies.run import studies

_DEFAULTS = Options()


def summarize(sources: Sequence[Path], options: Options = _DEFAULTS, progress: Progress | None = None) -> Summary:
    """Analyze a run folder, or the traces of one run. Writes nothing."""
    return summary_of(read_evidence(find_inputs(sources, options), progress))


def summary_of(evidence: Evidence) -> Summary:
    """The trace's phases and their joules; a run's cells and studies, or its loads; then the diagnosis of them all."""
    inputs, manifest, attribution = evidence.inputs, evidence.inputs.manifest, evidence.attribution
    warnings = list(evidence.warnings)
    energy = _traced_energy(evidence, warnings)
    phases = phase_rows(attribution, energy) if attribution else []

    cells: list[Cell] = []
    studied = {}
    if manifest:
        profile = profile_of(manifest)
        runs = cell_runs(manifest, profile, evidence)
        cells = [build_cell(run, manifest, profile, attribution, inputs.options.prices) for run in runs]
        if profile and manifest["engine"]:
            studied = studies(manifest["engine"], profile, runs, cells, phases)
        warnings = [*run_warnings(manifest), *across_cells(cells), *above_limit(manifest, cells), *warnings]

    served = _loads(evidence, warnings)

    power = energy.info if energy else power_info(evidence.log, evidence.idle_w) if evidence.log else None
    summary = Summary(
        schema=SCHEMA,
        label=inputs.label,
        total=attribution.total if attribution else None,
        phases=phases,
        cells=cells,
        **served,
        findings={"headlines": [], "advice": [], "sweeps": [], "peaks": None, "assumptions": []},
        ranges=attribution.ranges if attribution else [],
        ranks=attribution.ranks if attribution else [],
        traces=[{**t, "path": inputs.portable(t["path"])} for t in attribution.traces] if attribution else [],
        power={**power, "path": inputs.portable(power["path"])} if power else None,
        studies=studied,
        run=manifest,
        warnings=warnings,
    )
    if attribution:
        add_operators(summary, attribution, inputs.options.diagnosis)
    diagnose(summary, inputs.options.diagnosis)
    settle_gains(summary)
    summary["warnings"] = distinct(summary["warnings"])
    return cast(Summary, _plain(summary))


def _loads(evidence: Evidence, warnings: list[Notice]) -> Serving:
    run, options = evidence.inputs.manifest, evidence.inputs.options
    if run and evidence.load_requests is not None:
        from harness.analysis.serving.run import analyze_loads  # no other analysis pays for pandas

        return analyze_loads(evidence, run, warnings)
    if options.slo or options.slo_share is not None:
        raise UsageError(
            "An SLO judges the requests of a `harness load` run.", "For a batch, use --max-ttft or --max-tpot."
        )
    return Serving(loads=[], slo=None, capacity=None, cost_model=None)


def _traced_energy(evidence: Evidence, warnings: list[Notice]) -> TraceEnergy | None:
    """Adds its warnings. A log that does not fit is an error only if it was named for a trace alone."""
    if evidence.attribution and evidence.log:
        with energy_at_stake(warnings, required=evidence.inputs.options.power is not None and not evidence.timed):
            energy = trace_energy(evidence.attribution, evidence.log, idle_w=evidence.idle_w)
            warnings += beside_cells(energy.warnings) if evidence.timed else energy.warnings
            return energy
    return None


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

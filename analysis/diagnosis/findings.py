"""Puts a verdict on each phase of a summary, and gathers the findings."""

from harness.analysis.base.errors import Notice
from harness.analysis.diagnosis.headlines import headlines
from harness.analysis.diagnosis.observed import Observed, observe_cell, observe_trace
from harness.analysis.diagnosis.setting import Setting, assumptions, read_setting
from harness.analysis.diagnosis.sweeps import advise_sweeps
from harness.analysis.diagnosis.verdict import diagnose_phase, over_peak
from harness.analysis.schema.diagnosis import Findings
from harness.analysis.schema.options import DiagnosisOptions
from harness.analysis.schema.summary import CellPhase, PhaseRow, Summary

_OUR_CODES = ("over_peak", "unknown_architecture")
_SHARED = "Several GPUs are taken to share each step evenly, as in tensor parallelism; the rates are those of one."


def diagnose(summary: Summary, options: DiagnosisOptions) -> None:
    setting = read_setting(summary, options)
    assumed, too_high = assumptions(setting), 0
    for seen, targets in _observations(summary, setting):
        diagnosis = diagnose_phase(seen, setting)
        for target in targets:
            target["bound"], target["diagnosis"] = diagnosis["bound"], diagnosis
        if diagnosis["roofline"]:
            assumed += [*seen.assumed, *[_SHARED] * (seen.gpus > 1)]
        too_high += over_peak(diagnosis["roofline"])
    sweeps = advise_sweeps(summary["cells"], options)
    summary["findings"] = Findings(
        headlines=headlines(summary, sweeps, setting),
        sweeps=sweeps,
        peaks=setting.peaks,
        assumptions=list(dict.fromkeys(assumed)),
    )
    kept = [notice for notice in summary["warnings"] if notice["code"] not in _OUR_CODES]
    summary["warnings"][:] = kept + _warnings(setting, options, too_high)


def _observations(summary: Summary, setting: Setting) -> list[tuple[Observed, list[CellPhase | PhaseRow]]]:
    """Each phase, with the rows that get its verdict. Warm-ups compile and tune, so they get none."""
    rows = {
        (row["scenario"], row["batch_size"], row["phase"]): row
        for row in summary["phases"]
        if row["phase"] != "other" and row["steps"] and row["kernels"] and not row["warmup"]
    }
    found: list[tuple[Observed, list[CellPhase | PhaseRow]]] = []
    for cell in summary["cells"]:
        for phase in cell["phases"]:
            if phase["phase"] != "other" and phase["steps"] and phase["time_ms"]:
                row = rows.pop((cell["scenario"], cell["batch_size"], phase["phase"]), None)
                found.append((observe_cell(cell, phase, row, setting), [phase, row] if row else [phase]))
    return found + [(observe_trace(row, setting), [row]) for row in rows.values()]


def _warnings(setting: Setting, options: DiagnosisOptions, too_high: int) -> list[Notice]:
    warnings = []
    if too_high:
        message = (
            f"The estimated FLOP/s or bytes/s is over 100% of the GPU's peak in {too_high} of the phases, so the "
            "model, its weight width, the token counts or the peaks are not as assumed. Check --model, --weight-bits, "
            "--peak-tflops and --peak-gb-per-s."
        )
        warnings.append(Notice(code="over_peak", message=message))
    if options.model is not None and setting.model is None:
        warnings.append(Notice(code="unknown_architecture", message=f"--model {options.model}: {setting.no_model}"))
    return warnings

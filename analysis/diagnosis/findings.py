"""Puts a verdict on each phase of a summary, and gathers the findings."""

from harness.analysis.base.errors import Notice
from harness.analysis.cells import views
from harness.analysis.diagnosis.context import RunContext, assumptions, read_context
from harness.analysis.diagnosis.headlines import headlines, window_verdicts
from harness.analysis.diagnosis.load_advice import advise_load, best_first, from_window, suspect_phases
from harness.analysis.diagnosis.load_headlines import load_headlines
from harness.analysis.diagnosis.observed import observe, with_work
from harness.analysis.diagnosis.run_advice import advise_run
from harness.analysis.diagnosis.study_headlines import study_headlines
from harness.analysis.diagnosis.sweeps import advise_sweeps
from harness.analysis.diagnosis.verdict import diagnose_phase, over_peak
from harness.analysis.roofline.assumptions import doubt
from harness.analysis.schema.diagnosis import Findings
from harness.analysis.schema.options import DiagnosisOptions
from harness.analysis.schema.summary import Summary
from harness.analysis.serving.featured import featured_load

_OUR_CODES = ("over_peak", "unknown_architecture", "unchecked_architecture")
_SHARED = "Several GPUs are taken to share each step evenly, as in tensor parallelism; the rates are those of one."


def diagnose(summary: Summary, options: DiagnosisOptions) -> None:
    """Changes the summary in place. A second call, with other options, replaces what the first one found."""
    context = read_context(summary, options)
    assumed, too_high = assumptions(context), 0
    for view in _to_judge(summary):
        seen = observe(view, context)
        diagnosis = diagnose_phase(seen, context)
        for row in filter(None, (view.timed, seen.row)):
            row["bound"], row["diagnosis"] = diagnosis["bound"], diagnosis
        if diagnosis["roofline"]:
            assumed += seen.assumed
            if seen.gpus > 1:
                assumed.append(_SHARED)
        too_high += over_peak(diagnosis["roofline"])
    summary["findings"] = gather_findings(summary, context, options, list(dict.fromkeys(assumed)))
    warnings = [notice for notice in summary["warnings"] if notice["code"] not in _OUR_CODES]
    if too_high:
        message = (
            f"The estimated FLOP/s or bytes/s is over 100% of the GPU's peak in {too_high} of the phases, so the "
            "model, its weight width, the token counts or the peaks are not as assumed. Check --model, --weight-bits, "
            "--peak-tflops and --peak-gb-per-s."
        )
        warnings.append(Notice(code="over_peak", message=message))
    if options.model is not None and context.model is None:
        warnings.append(Notice(code="unknown_architecture", message=f"--model {options.model}: {context.no_model}"))
    if context.model and (why := doubt(context.model)):
        warnings.append(Notice(code="unchecked_architecture", message=f"{context.model.name}: {why}"))
    summary["warnings"][:] = warnings


def gather_findings(summary: Summary, context: RunContext, options: DiagnosisOptions, assumed: list[str]) -> Findings:
    """From the verdicts that the summary already has."""
    sweeps = advise_sweeps(summary["cells"], options)
    advice = [] if summary["loads"] else advise_run(summary, context, sweeps)
    findings = Findings(
        headlines=[*study_headlines(summary), *headlines(summary, sweeps, advice)],
        advice=advice,
        sweeps=sweeps,
        peaks=context.peaks,
        assumptions=assumed,
    )
    if summary["run"] and (load := featured_load(summary["loads"])):
        advice = advise_load(load, summary["run"]["engine"])
        advice = best_first([*advice, *from_window(summary, load, advice)], load)
        traced = window_verdicts(summary, load["name"], suspect_phases(load), act=not advice)
        findings.update({"headlines": load_headlines(summary, load, advice, traced), "advice": advice})
    return findings


def _to_judge(summary: Summary) -> list[views.PhaseView]:
    """Each phase that has steps, once: as it was timed, or else as it was traced."""
    timed = [view for view in views.phases(views.timed_cells(summary)) if view.row["steps"] and view.time_ns]
    taken = {(view.cell, view.phase) for view in timed}
    traced = [view for view in views.phases(views.traced_cells(summary)) if (view.cell, view.phase) not in taken]
    return [view for view in timed + [view for view in traced if with_work(view.traced)] if view.phase != "other"]

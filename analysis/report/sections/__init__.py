"""The tables of a report. Each module makes those of one topic, and a table without data is left out."""

import importlib.util

from harness.analysis.report.sections import common, kernels, latency, memory, phases, setup, verdicts
from harness.analysis.report.table import Table
from harness.analysis.summary import Summary

_BRIEF_ROWS = 150


def tables(summary: Summary, *, brief: bool) -> list[Table]:
    """In reading order. Brief tables give every cell's main figures, and details of a few cells."""
    if not brief:
        return common.present(
            *phases.overview(summary),
            *phases.details(summary),
            *latency.details(summary),
            *verdicts.details(summary),
            verdicts.roofline(summary),
            *kernels.details(summary),
            kernels.ranges(summary, brief=False),
            kernels.ranks(summary),
            *memory.details(summary),
            *_study_tables(summary),
            phases.spans(summary),
            *setup.details(summary),
        )
    few, which = common.focus(summary)

    def of_few(*found: Table | None) -> list[Table]:
        return [table.noting(which) for table in common.present(*found)]

    found = common.present(
        *phases.overview(summary),
        latency.overview(summary),
        *of_few(phases.energy(few, brief=True), phases.activity(few), verdicts.reasons(few)),
        *of_few(kernels.classes(few, brief=True), kernels.top_kernels(few, each=3, brief=True)),
        kernels.ranges(summary, brief=True),
        kernels.ranks(summary),
        latency.engine_metrics(summary),
        *of_few(memory.peaks(few)),
        memory.loaded(summary),
        *_study_tables(summary),
        phases.warm_ups(summary, brief=True),
        phases.spans(summary),
    )
    return [table.first(_BRIEF_ROWS) for table in found]


def _study_tables(summary: Summary) -> list[Table]:
    if not summary["studies"] or not importlib.util.find_spec(f"{__name__}.studies"):
        return []
    return list(importlib.import_module(f"{__name__}.studies").tables(summary))

"""The tables of a report. Each module makes those of one topic, and a table without data is left out."""

from harness.analysis.report.sections import (
    common,
    energy,
    kernels,
    latency,
    memory,
    phases,
    setup,
    studies,
    traced,
    verdicts,
)
from harness.analysis.report.table import Table
from harness.analysis.schema.summary import Summary

_BRIEF_ROWS = 150


def tables(summary: Summary, *, brief: bool) -> list[Table]:
    """In reading order. Brief tables give every cell's main figures, and details of a few cells."""
    if not brief:
        return common.present(
            *phases.overview(summary, brief=False),
            *phases.details(summary),
            latency.overview(summary),
            latency.engine_metrics(summary),
            *latency.details(summary),
            verdicts.overview(summary),
            *verdicts.details(summary),
            verdicts.roofline(summary),
            *kernels.details(summary),
            kernels.ranges(summary, brief=False),
            kernels.ranks(summary),
            *memory.details(summary),
            *studies.tables(summary),
            traced.spans(summary),
            *setup.details(summary),
        )
    few, which = common.focus(summary)

    def of_few(*found: Table | None) -> list[Table]:
        return [table.noting(which) for table in common.present(*found)]

    found = common.present(
        *phases.overview(summary, brief=True),
        latency.overview(summary),
        *of_few(energy.power(few, brief=True), traced.activity(few)),
        *of_few(verdicts.overview(few), verdicts.reasons(few, brief=True)),
        *of_few(kernels.classes(few, brief=True), kernels.top_kernels(few, each=3, brief=True)),
        kernels.ranges(summary, brief=True),
        kernels.ranks(summary),
        latency.engine_metrics(summary),
        *of_few(memory.peaks(few)),
        memory.loaded(summary),
        *studies.tables(summary),
        traced.warm_ups(summary, brief=True),
        traced.spans(summary),
    )
    return [table.first(_BRIEF_ROWS) for table in found]

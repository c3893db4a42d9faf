"""`report.html`: findings first, then each topic's charts and tables."""

from collections.abc import Sequence

from harness.analysis.cells import caveats
from harness.analysis.report import glance
from harness.analysis.report.charts import phases as charts
from harness.analysis.report.charts import studies as study_charts
from harness.analysis.report.charts import sweeps as sweep_charts
from harness.analysis.report.charts.model import Chart, TimeChart
from harness.analysis.report.formats import document
from harness.analysis.report.formats.document import Section
from harness.analysis.report.sections import kernels, latency, memory, phases, setup, studies, traced, verdicts
from harness.analysis.schema.summary import Summary
from harness.analysis.schema.timeline import Timeline


def render(summary: Summary, timeline: Sequence[Timeline]) -> str:
    return document.build(
        summary["label"],
        summary["findings"]["headlines"],
        _sections(summary, timeline),
        facts=caveats.in_short(summary),
        marks=caveats.marks(summary),
        warnings=summary["warnings"],
        glances=glance.glances(summary),
    )


def all_charts(summary: Summary, timeline: Sequence[Timeline]) -> list[Chart | TimeChart]:
    """The charts that the page has."""
    blocks = [block for section in _sections(summary, timeline) for block in section.blocks]
    return [block for block in blocks if isinstance(block, Chart | TimeChart) and block.has_data()]


def _sections(summary: Summary, timeline: Sequence[Timeline]) -> list[Section]:
    by_name, set_up = kernels.details(summary), setup.details(summary)
    return [
        Section("Study", [*study_charts.charts(summary), *studies.tables(summary)]),
        Section(
            "Prefill and decode",
            [*charts.phase_shares(summary), *phases.overview(summary, brief=False)],
            folded=phases.details(summary),
        ),
        Section(
            "Latency and throughput",
            [*sweep_charts.latency(summary), latency.overview(summary), latency.engine_metrics(summary)],
            folded=latency.details(summary),
        ),
        Section("Kernels", [*charts.kernel_classes(summary), *by_name[:1]], folded=by_name[1:]),
        Section("Ranges and ranks", [kernels.ranges(summary, brief=False), kernels.ranks(summary)]),
        Section("Timeline", [*charts.timelines(timeline)], folded=[traced.spans(summary)]),
        Section("Diagnosis", [verdicts.overview(summary)], folded=verdicts.details(summary)),
        Section("Roofline", [charts.roofline(summary)], folded=[verdicts.roofline(summary)]),
        Section("Energy against latency", [sweep_charts.energy_against_latency(summary)]),
        Section("Memory", [*sweep_charts.memory(summary), *memory.details(summary)]),
        Section("Set-up", set_up[:1], folded=set_up[1:]),
        Section("Method", sentences=setup.method(summary)),
    ]

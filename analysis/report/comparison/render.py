"""A comparison in the terminal, as JSON, as Markdown and as one page."""

import json
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from harness.analysis.base.files import write_atomically
from harness.analysis.cells.caveats import Mark
from harness.analysis.report.charts.model import Chart
from harness.analysis.report.common import present
from harness.analysis.report.comparison import charts, tables
from harness.analysis.report.comparison.screen import first_screen
from harness.analysis.report.formats import markdown, page, terminal
from harness.analysis.report.formats.screen import print_screen
from harness.analysis.report.plot_options import PlotOptions
from harness.analysis.report.sections import Chapter
from harness.analysis.report.table import Table
from harness.analysis.runfolder.files import PLOTS
from harness.analysis.schema.comparison import Comparison, Pair

_MOST_FAILURES = 10
_METHOD = (
    "A is the baseline. Latency, throughput and energy come from the timed pass, and kernel time from the trace. "
    "Warm-ups are left out.",
    "Intervals are Welch's t at 95%: over repeats for latency and energy, and over steps for kernel time. Energy takes "
    "the sensor's interval if that is wider. Each adds an allowance for drift between runs, which repeats cannot show.",
    "For a load, the scatter between ten stretches of it takes the place of repeats, since requests in a queue are not "
    "independent.",
    "Of many plain intervals, one in twenty misses by chance, so these are widened to hold together (Bonferroni). The "
    "tables, the findings and --fail-over all call a change noise if its interval includes 0.",
)


def as_json(comparison: Comparison) -> str:
    return json.dumps(comparison, indent=2, allow_nan=False) + "\n"


def print_first_screen(comparison: Comparison, more: str) -> None:
    print_screen(first_screen(comparison, _title(comparison, *comparison["pairs"]), more))


def print_comparison(comparison: Comparison) -> None:
    terminal.print_tables([tables.runs(comparison)])
    for pair in comparison["pairs"]:
        terminal.print_headlines(pair["headlines"], _title(comparison, pair))
        terminal.print_tables(tables.brief(pair))
    terminal.print_headlines(_gate(comparison), "--fail-over")


def as_markdown(comparison: Comparison) -> str:
    blocks = [
        f"## {markdown.escape(_title(comparison, *comparison['pairs']))}\n",
        markdown.render_headlines(_gate(comparison), "Regression check"),
        markdown.render_tables([tables.runs(comparison)]),
    ]
    for pair in comparison["pairs"]:
        blocks.append(markdown.render_headlines(pair["headlines"], f"Findings for {pair['label']}"))
        blocks.append(markdown.render_tables(tables.brief(pair)))
    return "\n".join(filter(None, [*blocks, markdown.render_warnings(comparison["warnings"])]))


def as_page(comparison: Comparison) -> str:
    pairs = comparison["pairs"]

    def each(tables_of: Callable[[Pair], Iterable[Table | None]]) -> list[Table]:
        found = [(table, pair["label"]) for pair in pairs for table in present(*tables_of(pair))]
        return [replace(table, title=f"{table.title}: {label}") if pairs[1:] else table for table, label in found]

    timed: list[Chart | Table] = [*charts.overlays(comparison), *each(lambda p: [tables.by_cell(p)])]
    traced: list[Chart | Table] = [*charts.kernel_classes(comparison), *each(lambda p: [tables.kernel_time(p)])]
    sections = [
        Chapter("Regression check", sentences=_gate(comparison)),
        Chapter("Set-up", [tables.runs(comparison), *each(lambda p: [tables.setup(p)])]),
        Chapter("Latency, throughput and energy", timed, folded=each(lambda p: [tables.figures(p)])),
        Chapter("Operators", charts.operators(comparison)),
        Chapter("Kernels", traced, folded=each(lambda p: tables.explanations(tables.most_changed(p["phases"])))),
        Chapter("Method", sentences=_METHOD),
    ]
    lines = [f"{p['label']}: {line}" if pairs[1:] else line for p in pairs for line in p["headlines"]]
    return page.build(
        _title(comparison, *pairs),
        _gate(comparison)[:1] + lines,
        sections,
        marks=_marks(comparison),
        warnings=comparison["warnings"],
    )


AS_TEXT = {"html": as_page, "md": as_markdown, "json": as_json}


def write(comparison: Comparison, folder: Path) -> Path:
    """Save it in every format, and return the page's path."""
    folder.mkdir(parents=True, exist_ok=True)
    for suffix, as_text in AS_TEXT.items():
        write_atomically(folder / f"compare.{suffix}", as_text(comparison))
    return folder / "compare.html"


def save_plots(comparison: Comparison, folder: Path, options: PlotOptions) -> None:
    from harness.analysis.report.formats import plots  # matplotlib is slow to import

    drawn = [*charts.overlays(comparison), *charts.operators(comparison), *charts.kernel_classes(comparison)]
    source = [*(mark.name for mark in _marks(comparison)), _title(comparison, *comparison["pairs"])]
    plots.save(drawn, source, folder / PLOTS, options)


def _marks(comparison: Comparison) -> list[Mark]:
    caveats = dict.fromkeys(caveat for run in comparison["runs"] for caveat in run["caveats"])
    return [Mark(caveat.partition(":")[0], caveat) for caveat in caveats]


def _title(comparison: Comparison, *pairs: Pair) -> str:
    return f"{', '.join(pair['label'] for pair in pairs)} against {comparison['runs'][0]['label']}"


def _gate(comparison: Comparison) -> list[str]:
    if not (gate := comparison["gate"]):
        return []
    lines = [gate["message"]]
    for group in (gate["failures"], gate["unjudged"], gate["undecided"]):
        more = len(group) - _MOST_FAILURES
        lines += group[:_MOST_FAILURES] + ([f"{more} more are in the JSON."] if more > 0 else [])
    return lines

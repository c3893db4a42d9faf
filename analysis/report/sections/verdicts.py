"""What limits each phase, and the figures behind that verdict."""

from collections import defaultdict
from collections.abc import Iterable

from harness.analysis.base import numbers
from harness.analysis.base.stats import known
from harness.analysis.cells import views
from harness.analysis.report import common
from harness.analysis.report.common import about, about_row, estimate, tabulate
from harness.analysis.report.table import Table
from harness.analysis.runfolder.cell import CellId
from harness.analysis.schema.summary import Summary


def details(summary: Summary) -> list[Table]:
    return common.present(reasons(summary, brief=False), _gaps(summary), _batch_sizes(summary))


def _batch_sizes(summary: Summary) -> Table | None:
    """A scenario's advice is about all its cells."""
    cells_of = defaultdict(list)
    for cell in summary["cells"]:
        cells_of[cell["scenario"]].append(CellId.of(cell))
    rows = (
        common.about_several(sweep["scenario"], None, cells_of[sweep["scenario"]]) | {"Advice": sweep["message"]}
        for sweep in summary["findings"]["sweeps"]
    )
    return tabulate("Batch sizes", rows)


def overview(summary: Summary) -> Table | None:
    shown = views.phases(views.cells(summary))
    rows: Iterable[common.Entries] = (
        about(view.cell, view.phase)
        | {
            common.LIMIT: common.limit(view.row),
            "GPU idle": numbers.share(diagnosis["idle_share"]),
            "Launches per step": numbers.count(diagnosis["launches_per_step"]),
            "From graphs": numbers.share(diagnosis["graph_share"]),
            "Compute used": estimate(numbers.share(view.rates["compute_share"] if view.rates else None)),
            "Bandwidth used": estimate(numbers.share(view.rates["bandwidth_share"] if view.rates else None)),
        }
        for view in shown
        if (diagnosis := view.diagnosis)
    )
    has_shares = any(known((v.rates["compute_share"], v.rates["bandwidth_share"])) for v in shown if v.rates)
    return tabulate(
        "What limits each phase",
        rows,
        "GPU idle sets the traced busy time against the timed step time, so it leaves out what tracing adds."
        if views.done_cells(summary)
        else "As traced: GPU idle includes what tracing adds.",
        "~ An estimate, as a share of the GPU's peak." if has_shares else "",
    )


def reasons(summary: Summary, *, brief: bool) -> Table | None:
    """In brief, only the chief evidence, and each next step once."""
    said, rows = " ".join(summary["findings"]["headlines"]), []
    for view in views.phases(views.cells(summary)):
        if not (diagnosis := view.diagnosis):
            continue
        evidence, next_step = diagnosis["evidence"], diagnosis["next_step"] or ""
        entries = {"Evidence": " ".join(evidence), "Next step": next_step}
        if brief:
            fresh = [text for text in (*evidence[:1], next_step) if text not in said]
            entries, said = {"Evidence and next step": " ".join(fresh)}, f"{said} {next_step}"
        if any(entries.values()):
            rows.append(about(view.cell, view.phase) | entries)
    title = "Evidence beyond the findings" if brief else "Evidence and next steps"
    return tabulate(title, rows, optional=["Next step"])


def _gaps(summary: Summary) -> Table | None:
    return tabulate(
        "Gaps, synchronization and step times",
        (
            about_row(row)
            | {
                "Gaps": numbers.count(row["waits"]["gaps"]),
                "Longest gap": numbers.nanoseconds(row["waits"]["longest_gap_ns"]),
                "Between steps": numbers.nanoseconds(row["waits"]["between_steps_ns"]),
                "Sync calls": numbers.count(row["waits"]["sync_calls"]),
                "Sync time": numbers.nanoseconds(row["waits"]["sync_ns"]),
                "Median step": numbers.nanoseconds(steps["median"]),
                "p90 step": numbers.nanoseconds(steps["p90"]),
                "Longest step": numbers.nanoseconds(steps["max"]),
                "Step spread": numbers.nanoseconds(steps["sd"]),
            }
            for row in views.measured_rows(summary)
            if (steps := row["step_window_ns"]) and row["kernels"]
        ),
        "As traced. Spread is the standard deviation between steps.",
    )


def roofline(summary: Summary) -> Table | None:
    return tabulate(
        "Achieved rates",
        (
            about(view.cell, view.phase)
            | {
                "FLOP/byte": estimate(numbers.plain(rates["flops_per_byte"])),
                "Compute": estimate(numbers.prefixed(rates["flops_per_s"], "FLOP/s")),
                "Of peak compute": estimate(numbers.share(rates["compute_share"])),
                "Memory traffic": estimate(numbers.prefixed(rates["bytes_per_s"], "B/s")),
                "Of peak bandwidth": estimate(numbers.share(rates["bandwidth_share"])),
            }
            for view in views.phases(views.cells(summary))
            if (rates := view.rates)
        ),
        "~ " + common.roofline_note(summary),
    )

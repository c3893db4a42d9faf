"""Memory after loading and at each cell's peak."""

from harness.analysis.base import numbers
from harness.analysis.cells import views
from harness.analysis.report import common
from harness.analysis.report.common import about, tabulate
from harness.analysis.report.table import Table
from harness.analysis.runfolder.cell import CellId
from harness.analysis.schema.summary import Summary


def details(summary: Summary) -> list[Table]:
    return common.present(peaks(summary), loaded(summary))


def peaks(summary: Summary) -> Table | None:
    return tabulate(
        "Peak memory",
        (
            about(CellId.of(cell))
            | {
                "torch allocated": numbers.size(cell["memory"]["torch_peak_allocated_bytes"]),
                "torch reserved": numbers.size(cell["memory"]["torch_peak_reserved_bytes"]),
                "GPU used": numbers.size(cell["memory"]["gpu_used_bytes"]),
                "GPU free": numbers.size(cell["memory"]["gpu_free_bytes"]),
                "KV blocks": numbers.count(cell["memory"]["kv_peak_blocks"]),
                "Process RAM": numbers.size(cell["memory"]["process_rss_bytes"]),
                "Machine RAM": numbers.size(cell["memory"]["machine_used_bytes"]),
            }
            for cell in views.done_cells(summary)
        ),
        "From the timed pass.",
        optional=["KV blocks"],
    )


def loaded(summary: Summary) -> Table | None:
    run = summary["run"]
    if not run or not (engine := run["engine"]):
        return None
    cache = engine["cache"]
    totals = (cell["memory"]["gpu_total_bytes"] for cell in summary["cells"])
    row = {
        "Load time": numbers.plain(engine["load_s"], "s"),
        "Weights": numbers.size(engine["model"]["weight_bytes"]),
        "torch allocated": numbers.size(engine["allocated_bytes"]),
        "torch reserved": numbers.size(engine["reserved_bytes"]),
        "GPU total": numbers.size(next(filter(None, totals), None)),
        "KV blocks": numbers.count(cache.get("blocks")),
        "Tokens a block": numbers.count(cache.get("block_tokens")),
        "KV capacity, tokens": numbers.count(cache.get("capacity_tokens")),
    }
    return tabulate("After loading", [row], optional=list(row))

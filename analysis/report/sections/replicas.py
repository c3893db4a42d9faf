"""What each of a server's several replicas did in each load."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from harness.analysis.base import numbers
from harness.analysis.base.numbers import Number
from harness.analysis.report import common
from harness.analysis.report.charts.model import PHASE_COLOURS, Chart, ChartAxis, Series
from harness.analysis.report.common import Entries, estimate
from harness.analysis.report.sections.loads import known_columns
from harness.analysis.report.table import SignNote, Table
from harness.analysis.runfolder.cell import CellId
from harness.analysis.schema.replicas import ReplicaLoad, ReplicaPair
from harness.analysis.schema.serving import Load
from harness.analysis.schema.summary import Summary
from harness.analysis.serving.featured import featured_load

_SHARED = SignNote("~", "~ is estimated: it shares its GPUs, whose joules are divided by the cost of each one's work.")
_NOTE = "TTFT and TPOT are the medians of its requests, in ms. Busy is the share of the time in which it ran a step."


def _with_several(summary: Summary) -> list[Load]:
    return [load for load in summary["loads"] if len(load["replicas"] or ()) > 1]


def _entries(row: ReplicaLoad, *, transfers: bool) -> Entries:
    return {
        "Replica": Number(str(row["replica"]), row["replica"]),
        "Role": row["role"] or "",
        "GPUs": row["gpus"] or "",
        "Requests": numbers.count(row["requests"]),
        "Prefill tokens": numbers.count(row["prefill_tokens"]),
        "Decode tokens": numbers.count(row["decode_tokens"]),
        "Transferred": numbers.count(row["transferred_tokens"] if transfers else None),
        "Cache hits": numbers.share(row["cached_share"]),
        "Busy": numbers.share(row["busy_share"]),
        "TTFT": numbers.plain(row["median_ttft_ms"]),
        "TPOT": numbers.plain(row["median_tpot_ms"]),
        "Joules": estimate(numbers.plain(row["energy_j"]), row["energy_basis"] == "estimated"),
    }


def _table(rows: Sequence[tuple[Entries, ReplicaLoad]], keys: int) -> Table | None:
    is_estimated = any(row["energy_basis"] == "estimated" for _, row in rows)
    transfers = any(row["transferred_tokens"] for _, row in rows)
    records = ({**about, **_entries(row, transfers=transfers)} for about, row in rows)
    table = known_columns("Replicas", records, _NOTE, _SHARED if is_estimated else "")
    return table and replace(table, keys=keys)


def tables(summary: Summary) -> list[Table | None]:
    loads = _with_several(summary)
    rows = [(common.about_load(common.cell_of(load)), row) for load in loads for row in load["replicas"] or ()]
    return [_table(rows, keys=2), _imbalance(loads)]


def _imbalance(loads: Iterable[Load]) -> Table | None:
    return known_columns(
        "Imbalance",
        (
            {
                **common.about_load(common.cell_of(load)),
                "Busiest replica": Number(str(own["busiest"]), own["busiest"]),
                "Requests": numbers.share(own["requests"]),
                "Tokens": numbers.share(own["tokens"]),
                "Busy": numbers.share(own["busy_share"]),
            }
            for load in loads
            if (own := load["imbalance"])
        ),
        "How far the largest figure is above the mean of the replicas that do the same job.",
    )


def compared(pairs: Iterable[ReplicaPair]) -> Table | None:
    rows = [
        ({**common.about_load(CellId.of_load(pair["load"])), "Run": run}, row)
        for pair in pairs
        for run, replicas in (("baseline", pair["a"]), ("other", pair["b"]))
        for row in replicas or ()
    ]
    return _table(rows, keys=3)


def charts(summary: Summary) -> list[Chart]:
    if not (loads := _with_several(summary)):
        return []
    load = featured_load(loads)
    rows = (load and load["replicas"]) or []
    names = [f"replica {row['replica']}" for row in rows]
    series = [
        Series("Prefill", names, [row["prefill_tokens"] for row in rows], colour=PHASE_COLOURS["prefill"]),
        Series("Decode", names, [row["decode_tokens"] for row in rows], colour=PHASE_COLOURS["decode"]),
    ]
    title = f"Tokens that each replica computed at {load and load['name']}"
    return [Chart("replica_tokens", title, ChartAxis(""), ChartAxis("Tokens"), series, "stacked")]

"""The charts of the KV-cache study, the text cases and the length scan."""

from typing import Any

from harness.analysis.report.charts.model import Chart, ChartAxis, Series
from harness.analysis.report.common import mean_of
from harness.analysis.runfolder.cell import CellId
from harness.analysis.schema.studies import KvStep, KvStudy, LengthScan, TextCases
from harness.analysis.schema.summary import Summary

_MIB = 2**20
_TARGET_AXES = {"prompt_words": "Input words", "prompt_tokens": "Input tokens", "output_tokens": "Output limit, tokens"}
# The column of a scan's medians, and its name and unit.
_SCAN_FIGURES = (
    ("ttft_ms", "TTFT", "ms"),
    ("tpot_ms", "TPOT", "ms"),
    ("decode_tokens_per_s", "Decode throughput", "tokens/s"),
    ("energy_j", "Energy per request", "J"),
)


def charts(summary: Summary) -> list[Chart]:
    kv, text, scan = (summary["studies"].get(name) for name in ("kv_cache", "text_cases", "length_scan"))
    found = [
        *(_kv_charts(kv) if kv else ()),
        *([_text_chart(text)] if text else ()),
        *(_scan_charts(scan) if scan else ()),
    ]
    return [chart for chart in found if chart.has_data()]


def _kv_charts(study: KvStudy) -> list[Chart]:
    runs: dict[str, list[KvStep]] = {}
    for step in study["steps"]:
        runs.setdefault(CellId.of(step).label, []).append(step)
    times, sizes = [], []
    for slot, (name, steps) in enumerate(runs.items()):
        lengths, tokens = [s["sequence_tokens"] for s in steps], [s["token"] or "" for s in steps]
        times.append(Series(name, lengths[1:], [s["time_ms"] for s in steps[1:]], labels=tokens[1:], slot=slot))
        if steps[0]["cache_bytes"]:
            sizes.append(
                Series(name, lengths, [s["cache_bytes"] and s["cache_bytes"] / _MIB for s in steps], slot=slot)
            )
    length = ChartAxis("Sequence length, tokens")
    note, measured = "Medians over the repeats of the timed pass.", "Measured after each step."
    return [
        Chart("kv_step_time", "Decode step time against length", length, ChartAxis("Step time, ms"), times, note=note),
        Chart("kv_cache_growth", "KV-cache growth", length, ChartAxis("Cache size, MiB"), sizes, note=measured),
    ]


def _text_chart(study: TextCases) -> Chart:
    names = [CellId(case["name"], case["batch_size"]).label for case in study["cases"]]
    prefill = [mean_of(case["prefill_ms"]) for case in study["cases"]]
    decode = [mean_of(case["decode_ms"]) for case in study["cases"]]
    series = [Series("prefill", names, prefill, phase="prefill"), Series("decode", names, decode, phase="decode")]
    note = "Means over the requests of the timed pass."
    return Chart(
        "text_cases", "Time of each text case", ChartAxis("Case"), ChartAxis("Time, ms"), series, "stacked", note
    )


def _scan_charts(scan: LengthScan) -> list[Chart]:
    found = []
    for number, (experiment, key) in enumerate(scan["targets"].items(), 1):
        batches: dict[int, list[dict[str, Any]]] = {}
        for row in sorted(scan["medians"], key=lambda row: (row["batch_size"], row["target"])):
            if row["experiment"] == experiment:
                batches.setdefault(row["batch_size"], []).append(row)
        targets = sorted({row["target"] for rows in batches.values() for row in rows})
        for column, title, unit in _SCAN_FIGURES if len(targets) > 1 else ():
            series = [
                Series(f"batch {size}", [row["target"] for row in rows], [row[column] for row in rows])
                for size, rows in batches.items()
            ]
            axes = ChartAxis(_TARGET_AXES[key], ticks=targets), ChartAxis(f"{title}, {unit}")
            note = "Medians over the requests of the timed pass."
            found.append(Chart(f"scan{number}_{column}", f"{title}: {experiment}", *axes, series, note=note))
    return found

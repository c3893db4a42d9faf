"""A watched server: its periods, its engines, and what else only its metrics tell."""

from dataclasses import replace

from harness.analysis.base import numbers
from harness.analysis.base.numbers import Number
from harness.analysis.diagnosis.headlines.of_watch import clock_time
from harness.analysis.report import common
from harness.analysis.report.sections.loads import BUCKETS, known_columns, percentile, ranks
from harness.analysis.report.table import Table
from harness.analysis.schema.summary import Summary
from harness.analysis.schema.watch import Period
from harness.analysis.serving.required_slo import shown_share


def periods(summary: Summary) -> Table | None:
    rows = summary["periods"]
    return known_columns(
        "Periods",
        (
            {
                "From": Number(clock_time(summary, period["start_ns"]), period["start_ns"] / 1e9),
                "Requests/s": numbers.plain(period["requests_per_s"]),
                "Output tokens/s": numbers.plain(period["tokens_per_s"]),
                "TTFT median": percentile(period, "ttft_ms", "median"),
                "TTFT p99": percentile(period, "ttft_ms", "p99"),
                "TPOT median": percentile(period, "tpot_ms", "median"),
                "Within SLO": shown_share(period, summary["slo"]),
                "Running": numbers.count(period["running_mean"]),
                "Waiting": numbers.count(period["waiting_mean"]),
                "KV cache": numbers.share(period["kv_cache_usage_max"]),
                "W": numbers.plain(period["mean_w"]),
                common.CAVEAT: _marks(period),
            }
            for period in rows
        ),
        "Times are in ms. Running and waiting are means, and the cache is at its fullest.",
        BUCKETS if any(period["basis"] == "metrics" and period["ttft_ms"] for period in rows) else "",
    )


def _marks(period: Period) -> str:
    marks = {
        "worst": period["worst"],
        period["state"]: period["state"] != "busy",
        "restart": period["restarts"],
        "missed reading": period["missed_readings"],
    }
    return ", ".join(mark for mark, applies in marks.items() if applies)


def occupancy(summary: Summary) -> Table | None:
    facts = summary["watch"]
    if not (facts and summary["loads"] and (server := summary["loads"][0]["server"])):
        return None
    shares = facts["time_shares"]
    row = {
        "Running": numbers.count(server["running_mean"]),
        "Most running": numbers.count(server["running_max"]),
        "Waiting": numbers.count(server["waiting_mean"]),
        "Most waiting": numbers.count(server["waiting_max"]),
        "Fullest KV cache": numbers.share(server["kv_cache_usage_max"]),
        "Preemptions": numbers.count(server["preemptions"]),
        "Time in queue": numbers.share(shares and shares["queue"]),
        "In prefill": numbers.share(shares and shares["prefill"]),
        "In decode": numbers.share(shares and shares["decode"]),
        "A prefill token": numbers.milliseconds(facts["prefill_token_ms"]),
        "A decode token": numbers.milliseconds(facts["decode_token_ms"]),
    }
    table = known_columns("Inside the server", [row], "By its own metrics. A peak between two readings is not seen.")
    return table and replace(table, keys=0)


def lengths(summary: Summary) -> Table | None:
    facts = summary["watch"]
    sides = {"Prompt": facts["prompt_lengths"], "Output": facts["output_lengths"]} if facts else {}
    return known_columns(
        "Lengths, in tokens",
        (
            {
                "Of": side,
                "Mean": numbers.plain(stats["mean"]),
                **ranks(stats, None),
            }
            for side, stats in sides.items()
            if stats
        ),
        BUCKETS,
    )


def engines(summary: Summary) -> Table | None:
    return known_columns(
        "The server's engines",
        (
            {
                "Engine": engine["name"],
                "Requests": numbers.count(engine["completed"]),
                "Output tokens/s": numbers.plain(engine["tokens_per_s"]),
                "Running": numbers.count(engine["running_mean"]),
                "Waiting": numbers.count(engine["waiting_mean"]),
            }
            for engine in (summary["watch"]["engines"] if summary["watch"] else ())
        ),
    )


def tables(summary: Summary) -> list[Table | None]:
    return [occupancy(summary), lengths(summary), engines(summary)]

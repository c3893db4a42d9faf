#!/usr/bin/env python3
"""Prints a vLLM sweep's tables as docs/validation.md has them, and how many rows of each check met their goal.

Usage: vllm_tables.py RUN    after `gpu_vllm.py RUN`

It reads only RUN/summary.json and RUN/gpu_vllm.json, so it needs no GPU and no trace.
"""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from harness.analysis.base.numbers import digits
from harness.analysis.base.stats import Stats
from harness.analysis.schema.summary import Cell

Row = dict[str, Any]  # as gpu_vllm.py saves it
Columns = dict[str, str]  # one scenario's part of a line, by heading

UNKNOWN = "unknown"


def with_spread(value: float, spread: float) -> str:
    return f"{digits(value)} ± {digits(spread, like=value)}"


def mean(stats: Stats | None) -> str:
    return digits(stats["mean"]) if stats else UNKNOWN


def table(lines: Sequence[Sequence[str]]) -> str:
    heading, *body = (f"| {' | '.join(line)} |" for line in lines)
    return "\n".join([heading, "|---" * len(lines[0]) + "|", *body])


def side_by_side(parts: dict[str, dict[str, Columns]]) -> str:
    """A line for each batch size, with the scenarios' columns next to each other."""
    labels = dict.fromkeys(label for lines in parts.values() for label in lines)
    heading, body = ["Batch"], [[label] for label in sorted(labels, key=lambda label: label.rjust(12, "0"))]
    for scenario, lines in parts.items():
        for number, column in enumerate(dict.fromkeys(column for line in lines.values() for column in line)):
            heading.append(column if number else f"{scenario}: {column}")
            for line in body:
                line.append(lines.get(line[0], {}).get(column, UNKNOWN))
    return table([heading, *body])


def measured(cell: Cell) -> Columns:
    if cell["status"] != "done":
        return {}
    prefills, decodes = (cell["prompt_tokens"] or 0) > 1, (cell["output_tokens"] or 0) > 1
    columns = {}
    if prefills or not decodes:
        columns["TTFT ms"] = mean(cell["ttft_ms"])
    if decodes:
        columns["TPOT ms"] = mean(cell["tpot_ms"])
    if prefills and decodes:
        columns["Tokens/s"] = mean(cell["tokens_per_s"])
        columns["Prefill tokens"] = f"{sum(row['prefill_tokens'] or 0 for row in cell['phases']):,.0f}"
        columns["Decode tokens"] = f"{sum(row['decode_tokens'] or 0 for row in cell['phases']):,.0f}"
    return columns


def sweep_table(cells: Iterable[Cell]) -> str:
    parts: dict[str, dict[str, Columns]] = {}
    for cell in cells:
        parts.setdefault(cell["scenario"], {})[str(cell["batch_size"])] = measured(cell)
    return side_by_side(parts)


def latency_table(rows: Iterable[Row]) -> str:
    """A miss is in bold, and the number of turns is in brackets."""
    parts: dict[str, dict[str, Columns]] = {}
    for row in rows:
        if "Cell" in row:
            scenario, _, label = row["Cell"].rpartition(" bs=")
            centre, _, spread, turns = (row.get("Its mean, ms") or row["Its median, ms"]).split()
            ours, change = digits(row["Reported, ms"]), row["Difference"]
            bare = f"{with_spread(float(centre), float(spread))} {turns.replace('n=', '')}"
        elif "Scenario" in row:
            scenario, label, ours, bare = row["Scenario"], "All", "", ""
            change = row["Mean over all turns"].replace("% ±", " ±")
        else:  # an error, which `verdicts` shows
            continue
        change = change.replace("-", "−") if row["Met"] else f"**{change.replace('-', '−')}**"
        parts.setdefault(scenario, {})[label] = {"ours": ours, "Bare": bare, "Difference": change}
    return side_by_side(parts)


def verdicts(checks: dict[str, list[Row]]) -> Iterator[str]:
    """A check's rows are counted by their kind, which the first column names."""
    for check, rows in checks.items():
        if not rows:
            yield f"- {check}: nothing was checked"
        for kind in dict.fromkeys(next(iter(row)) for row in rows):
            alike = [row for row in rows if next(iter(row)) == kind]
            if kind == "Error":
                yield f"- {check} stopped early: {alike[0][kind]}"
                continue
            for goal in (column for column in alike[0] if column.startswith("Met")):
                missed = [str(row[kind]) for row in alike if not row[goal]]
                count = f"- {check}, by {kind.lower()}: {len(alike) - len(missed)} of {len(alike)} {goal.lower()}"
                yield f"{count}; missed: {', '.join(missed)}" if missed else count


def render(cells: Iterable[Cell], checks: dict[str, list[Row]]) -> str:
    """The verdicts come last, where a log's tail keeps them."""
    blocks = [sweep_table(cells)]
    for check in ("coverage", "clocks"):
        if rows := [row for row in checks.get(check, []) if "Error" not in row]:
            columns = [column for column in rows[0] if column != "Met"]
            blocks.append(table([columns, *([str(row[column]) for column in columns] for row in rows)]))
    if "latency" in checks:
        blocks.append(latency_table(checks["latency"]))
    return "\n\n".join([*blocks, "\n".join(verdicts(checks))])


def read(path: Path, remedy: str) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot read {path}: {error}. Run `{remedy}` to write it.")


def main() -> None:
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    run = Path(sys.argv[1])
    cells = read(run / "summary.json", f"harness analyze {run}")["cells"]
    print(render(cells, read(run / "gpu_vllm.json", f"gpu_vllm.py {run}")))


if __name__ == "__main__":
    main()

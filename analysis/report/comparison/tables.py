"""A comparison as tables, which the terminal, Markdown and the page all draw."""

import json
from collections import defaultdict
from collections.abc import Sequence

from harness.analysis.base import numbers
from harness.analysis.base.numbers import Number
from harness.analysis.base.text import shortened
from harness.analysis.compare.change import (
    figure_name,
    kernel_name,
    shown,
    shown_detectable,
    shown_interval,
    signed_time,
)
from harness.analysis.compare.figures import FIGURES
from harness.analysis.report.common import LIMIT, Entries, about, present, tabulate
from harness.analysis.report.table import Table
from harness.analysis.runfolder.cell import CellId
from harness.analysis.schema.comparison import Change, Comparison, Pair, Part, PhaseChange
from harness.analysis.schema.diagnosis import BOUND_WORDS

_FEW_CELLS = 4  # with more, a brief report has a row per cell, not per figure
_FEW_PHASES = 4
_FEW_KERNELS = 5
_MANY_KERNELS = 25
_VERDICTS = {"worse": "worse", "better": "better", "within_noise": "within noise", None: ""}
_BRIEF_VERDICTS = _VERDICTS | {"within_noise": "", None: "not judged"}
_INTERVALS = "Intervals are 95% jointly, with an allowance for drift between runs."
_DETECTS = "Detects is the smallest worsening that would stand out from the noise."
ASSUMED = "~ The run cannot show the noise, so the interval rests on an assumed one."


def runs(comparison: Comparison) -> Table:
    rows = [
        ["B" if number else "A", run["label"], " · ".join(run["facts"]), " ".join(run["caveats"])]
        for number, run in enumerate(comparison["runs"])
    ]
    table = Table("Runs", ["As", "Label", "Ran", "Caveats"], rows)
    return table.only([at for at in range(len(table.columns)) if any(row[at] for row in rows)])


def brief(pair: Pair) -> list[Table]:
    """What fits on a few screens, however large the sweep."""
    cells = {CellId.of(change) for change in pair["changes"]}
    focus = most_changed(pair["phases"])[:_FEW_PHASES]
    if len(cells) > _FEW_CELLS:
        focus = [phase for phase in focus if _moved(phase)]
    note = f"Shows the {len(focus)} most changed of {len(pair['phases'])} phases; the page and the JSON have all."
    explained = explanations(focus, _FEW_KERNELS, name_length=70)
    return [
        *present(setup(pair), by_cell(pair) if len(cells) > _FEW_CELLS else figures(pair), kernel_time(pair)),
        *(table.noting(note if len(focus) < len(pair["phases"]) else "") for table in explained),
    ]


def _moved(phase: PhaseChange) -> bool:
    swapped = any(kernel["status"] != "both" for kernel in phase["kernels"])
    return swapped or phase["kernel_time"]["verdict"] in ("worse", "better")


def most_changed(phases: Sequence[PhaseChange]) -> list[PhaseChange]:
    def interest(phase: PhaseChange) -> tuple[bool, float]:
        moved_ns = sum(abs(kernel["delta_ns"]) for kernel in phase["kernels"])
        return _moved(phase), moved_ns / (phase["kernel_time"]["a"] or 1)

    return sorted(phases, key=interest, reverse=True)


def setup(pair: Pair) -> Table:
    def text(value: object) -> str:
        return "(none)" if value is None else shortened(value if isinstance(value, str) else json.dumps(value), 300)

    rows = [[entry["key"], text(entry["a"]), text(entry["b"])] for entry in pair["setup"]]
    return Table("What differs in the set-up", ["Key", "A", "B"], rows)


def _of_loads(pair: Pair) -> bool:
    return any(
        change["basis"] == "stretches" or not FIGURES[change["metric"]].applies(to_loads=False)
        for change in pair["changes"]
    )


def place(pair: Pair, cell: CellId) -> Entries:
    return {"Load": cell.label} if _of_loads(pair) else about(cell)


def figures(pair: Pair) -> Table | None:
    return tabulate(
        "Latency, throughput and energy",
        (
            {**place(pair, CellId.of(change)), "Figure": figure_name(change), **change_entries(change)}
            for change in pair["changes"]
            if change["change"] is not None
        ),
        f"n counts {'requests' if _of_loads(pair) else 'repeats'}. {_INTERVALS}",
        "Energy's also cover the sensor's error.",
        _DETECTS,
        ASSUMED if any(change["basis"] == "assumed" for change in pair["changes"]) else "",
        optional=["Verdict", "Detects"],
    )


def by_cell(pair: Pair) -> Table | None:
    cells: dict[CellId, dict[str, Number]] = defaultdict(dict)
    for change in pair["changes"]:
        if change["change"] is not None and not change["phase"]:
            cells[CellId.of(change)][FIGURES[change["metric"]].name] = _compact(change)
    names = [figure.name for figure in FIGURES.values() if any(figure.name in found for found in cells.values())]
    return tabulate(
        "Change in latency, throughput and energy",
        ({**place(pair, key), **{name: found.get(name, "") for name in names}} for key, found in cells.items()),
        f"B against A. {_INTERVALS} A change with no word is within noise.",
        "The page and the JSON have the values.",
    )


def _compact(change: Change) -> Number:
    interval = "" if change["low"] is None else f" ({100 * change['low']:+.0f} to {100 * (change['high'] or 0):+.0f})"
    verdict = "undecided" if change["undecided"] else _BRIEF_VERDICTS[change["verdict"]]
    return numbers.marked(numbers.change(change["change"]), after=f"{interval} {verdict}".rstrip())


def kernel_time(pair: Pair) -> Table | None:
    return tabulate(
        "Kernel time",
        ({**_about(phase), **change_entries(phase["kernel_time"]), LIMIT: _bounds(phase)} for phase in pair["phases"]),
        f"From the traces, per GPU. n counts steps. {_INTERVALS} {_DETECTS}",
        ASSUMED if any(phase["kernel_time"]["basis"] == "assumed" for phase in pair["phases"]) else "",
        optional=["Verdict", "Detects", LIMIT],
    )


def explanations(phases: Sequence[PhaseChange], most: int = _MANY_KERNELS, name_length: int = 300) -> list[Table]:
    """The change in each phase by operator, by class, and by kernel."""
    classes = ({**_about(phase), "Class": part["name"], **_part(part)} for phase in phases for part in phase["classes"])
    kernels = tabulate(
        "Kernels that explain the change",
        (
            {
                **_about(phase),
                "Kernel": kernel_name(part, name_length),
                "Status": "" if part["status"] == "both" else part["status"],
                **_part(part),
            }
            for phase in phases
            for part in _explaining(phase["kernels"], most)
        ),
        "The largest differences, with the largest kernels that were added and removed.",
        optional=["Status"],
    )
    return present(_operators(phases, most), tabulate("Kernel classes", classes), kernels)


def _operators(phases: Sequence[PhaseChange], most: int) -> Table | None:
    return tabulate(
        "Operators that explain the change",
        (
            {
                **_about(phase),
                "Operator": one["operator"],
                "A": numbers.nanoseconds(one["a_ns"]),
                "B": numbers.nanoseconds(one["b_ns"]),
                "Difference": Number(signed_time(one["delta_ns"]), one["delta_ns"]),
                "A of peak": numbers.share(one["a_roofline_share"]),
                "B of peak": numbers.share(one["b_roofline_share"]),
            }
            for phase in phases
            for one in phase["operators"][:most]
        ),
        "The largest differences. Of peak is the operator's estimated floor on that GPU over its time.",
        optional=["A of peak", "B of peak"],
    )


def _explaining(parts: list[Part], most: int) -> list[Part]:
    names = {part["name"] for part in parts[:most] if part["delta_ns"]}
    for status in ("added", "removed"):
        names.update([part["name"] for part in parts if part["status"] == status][: most // 2])
    return [part for part in parts if part["name"] in names]


def _about(phase: PhaseChange) -> Entries:
    change = phase["kernel_time"]
    return {**about(CellId.of(change), change["phase"]), "Per": change["per"] or ""}


def _bounds(phase: PhaseChange) -> str:
    bounds = phase["a_bound"], phase["b_bound"]
    return " to ".join(dict.fromkeys(BOUND_WORDS[bound] if bound else "unknown" for bound in bounds))


def change_entries(change: Change) -> Entries:
    counts = dict.fromkeys(str(n) for n in (change["a_n"], change["b_n"]) if n)
    verdict = "undecided" if change["undecided"] else _VERDICTS[change["verdict"]]
    return {
        "A": shown(change["metric"], change["a"]),
        "B": shown(change["metric"], change["b"]),
        "Change": numbers.change(change["change"]),
        "Interval": numbers.marked(shown_interval(change), "~" if change["basis"] == "assumed" else ""),
        "Detects": shown_detectable(change),
        "n": Number(", ".join(counts), change["a_n"]) if counts else numbers.UNKNOWN,
        "Verdict": ": ".join(filter(None, (verdict, change["note"]))),
    }


def _part(part: Part) -> Entries:
    low, high = part["low_ns"], part["high_ns"]
    interval = numbers.UNKNOWN
    if low is not None and high is not None:
        interval = Number(f"±{numbers.nanoseconds((high - low) / 2).text}", high - low)
    return {
        "A": numbers.nanoseconds(part["a_ns"]),
        "B": numbers.nanoseconds(part["b_ns"]),
        "Difference": Number(signed_time(part["delta_ns"]), part["delta_ns"]),
        "Interval": interval,
    }

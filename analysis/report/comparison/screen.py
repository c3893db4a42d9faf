"""A comparison's first screen in the terminal."""

from collections.abc import Sequence
from itertools import chain, zip_longest

from harness.analysis.base.text import abridged, listed
from harness.analysis.compare.change import figure_name
from harness.analysis.compare.verdicts import all_changes
from harness.analysis.report.common import tabulate
from harness.analysis.report.comparison import tables
from harness.analysis.report.screen import Excerpt, Screen
from harness.analysis.runfolder.cell import CellId
from harness.analysis.schema.comparison import Change, Comparison, Pair

_LONGEST_LABEL = 30
_MOST_DIFFERENCES = 3


def first_screen(comparison: Comparison, title: str, more: str) -> Screen:
    runs, pairs = comparison["runs"], comparison["pairs"]
    ran: dict[str, list[str]] = {}
    for run in runs:
        ran.setdefault(" · ".join(run["facts"]), []).append(_short(run["label"]))
    facts = [f"{listed(labels, 3)}: {text}" if len(ran) > 1 else text for text, labels in ran.items() if text]
    each = [[f"{_short(p['label'])}: {line}" if pairs[1:] else line for line in p["headlines"]] for p in pairs]
    gate = _gate(comparison)
    lines = [line for line in chain.from_iterable(zip_longest(*each)) if line and line not in "".join(gate)]
    return Screen(
        title=title,
        facts=[*facts, *filter(None, [_differences(pairs)])],
        caveats=list(dict.fromkeys(caveat for run in runs for caveat in run["caveats"])),
        findings=[*gate, *lines],
        excerpt=_changes(pairs),
        more=more,
    )


def _short(label: str) -> str:
    return abridged(label, _LONGEST_LABEL)


def _differences(pairs: Sequence[Pair]) -> str:
    if pairs[1:]:
        named = list(dict.fromkeys(entry["key"] for pair in pairs for entry in pair["setup"]))
    else:
        named = [f"{key} ({_short(str(a))} to {_short(str(b))})" for key, a, b in tables.setup(pairs[0]).rows]
    return f"The set-up differs in {listed(named, _MOST_DIFFERENCES)}." if named else ""


def _gate(comparison: Comparison) -> list[str]:
    """With the first reason for it."""
    if not (gate := comparison["gate"]):
        return []
    reasons = [*gate["failures"], *gate["unjudged"], *gate["undecided"]]
    return [" ".join([gate["message"], *reasons[:1]])]


def _changes(pairs: Sequence[Pair]) -> Excerpt | None:
    found = [(pair, change) for pair in pairs for change in all_changes(pair) if change["change"] is not None]
    cells = {cell: at for at, cell in enumerate(dict.fromkeys((p["label"], CellId.of(c)) for p, c in found))}
    found.sort(key=lambda each: cells[each[0]["label"], CellId.of(each[1])])
    table = tabulate(
        "Changes",
        (
            {
                **tables.place(pairs[0], CellId.of(change)),
                "Figure": figure_name(change),
                **tables.change_entries(change),
            }
            for _, change in found
        ),
        "A is the baseline. Intervals are 95% jointly, with an allowance for drift between runs.",
        tables.ASSUMED,
        optional=["Verdict", "Detects", "n"],
    )
    if not table:
        return None
    table = table.only([at for at, name in enumerate(table.columns) if name not in ("Detects", "n")])
    if pairs[1:]:
        table = table.keyed("Run", [pair["label"] for pair, _ in found])
    order = sorted(range(len(found)), key=lambda at: _interest(found[at][1]), reverse=True)
    return Excerpt(table, [[at] for at in order], "figures", [["A", "B"], ["Interval"]])


def _interest(change: Change) -> tuple[bool, bool, bool, float]:
    """Clear changes, the worse ones first; then those in doubt; and among equals the largest."""
    moved = change["verdict"] in ("worse", "better")
    return moved, change["verdict"] == "worse", change["undecided"], abs(change["change"] or 0)

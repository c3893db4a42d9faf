"""Decides `--fail-over`."""

from typing import Literal

from harness.analysis.compare.change import described, figure_name
from harness.analysis.runfolder.cell import CellId
from harness.analysis.schema.comparison import Change, Gate, Pair

_FALSE_ALARMS = 0.05  # the chance, at most, that noise alone makes any one of a pair's figures significant
_NEEDED = (
    "Both need a cell of the same name and batch size, with at least two repeats or with traced prefill or decode "
    "steps."
)
_HOW_LOST = {"out_of_memory": "ran out of memory", "pending": "did not run"}


def all_changes(pair: Pair) -> list[Change]:
    return [*pair["changes"], *(phase["kernel_time"] for phase in pair["phases"])]


def significant(changes: list[Change]) -> list[Change]:
    """Those that stand out even among this many (Bonferroni). Of a hundred 95% intervals, five miss by chance."""
    tests = max(1, sum(change["judged"] for change in changes))
    moved = [change for change in changes if change["verdict"] in ("worse", "better")]
    return [change for change in moved if (change["p_value"] or 0) * tests < _FALSE_ALARMS]


def lost_sentences(pair: Pair) -> list[str]:
    sentences = []
    for cell in pair["lost_cells"]:
        status, _, where = cell["status"].partition(" ")
        name = CellId.of(cell).label
        sentences.append(f"{name} finished in the baseline, but {_HOW_LOST.get(status, status)} {where}".strip() + ".")
    return sentences


def decide(pairs: list[Pair], limit_pct: float) -> Gate:
    """A figure fails if its whole interval is above the limit and it is also significant among all the figures."""
    limit = limit_pct / 100
    failures, unjudged, judged, unsure = [], [], 0, 0
    for pair in pairs:
        changes = [change for change in all_changes(pair) if change["judged"]]
        worse = [change for change in significant(changes) if (change["low"] or 0) > limit]
        worse.sort(key=lambda change: -(change["change"] or 0))
        reasons = [*lost_sentences(pair), *(f"{figure_name(change)} rose {described(change)}." for change in worse)]
        failures += [f"{pair['label']}: {reason}" for reason in reasons]
        unjudged += [] if changes else [pair["label"]]
        judged += len(changes)
        unsure += sum((change["change"] or 0) > limit for change in changes) - len(worse)
    status: Literal["passed", "tripped", "undecided"]
    if failures:
        lost = sum(len(pair["lost_cells"]) for pair in pairs)
        causes = []
        if slower := len(failures) - lost:
            causes.append(f"{slower} of {judged} figures got worse by over {limit_pct:g}% beyond their noise")
        if lost:
            causes.append(f"{lost} of the baseline's cells did not finish")
        status, message = "tripped", f"Failed: {', and '.join(causes)}."
    elif unjudged:
        status = "undecided"
        message = f"Nothing in {' or '.join(unjudged)} can be judged against the baseline. {_NEEDED}"
    else:
        status = "passed"
        message = f"Passed: none of {judged} figures got worse by over {limit_pct:g}% beyond its noise."
        if unsure:
            message += f" {unsure} rose by more than that, but within noise; more repeats may settle it."
    return Gate(limit_pct=limit_pct, status=status, judged=judged, failures=failures, message=message)

"""Decides `--fail-over`."""

from typing import Literal

from harness.analysis.compare.change import described, detectable_range, figure_name, undecided_sentence
from harness.analysis.compare.verdicts import all_changes, is_over, worse_by
from harness.analysis.runfolder.cell import CellId
from harness.analysis.schema.comparison import Change, Gate, Metric, Pair

_EXIT_UNDECIDED, _EXIT_TRIPPED = 1, 3
_NEEDED = (
    "Both need a cell of the same name and batch size, with at least two repeats or with traced prefill or decode "
    "steps; or a load of the same rate, concurrency or replay, with the same lengths."
)
_HOW_LOST = {
    "out_of_memory": "ran out of memory",
    "pending": "did not run",
    "cut": "was cut short",
    "new_failures": "has new failures",
    "no_goodput": "now has no request within the SLO",
}


def lost_sentences(pair: Pair) -> list[str]:
    sentences = []
    for cell in pair["lost_cells"]:
        status, _, where = cell["status"].partition(" ")
        name = CellId.of(cell).label
        sentences.append(f"{name} finished in the baseline, but {_HOW_LOST.get(status, status)} {where}".strip() + ".")
    return sentences


def lost_as(pairs: list[Pair]) -> str:
    loads = any(cell["batch_size"] is None for pair in pairs for cell in pair["lost_cells"])
    return "loads did not hold up" if loads else "cells did not finish"


def decide(pairs: list[Pair], limit_pct: float, figures: list[Metric], *, strict: bool) -> Gate:
    """It passes only if every gated figure of the baseline was judged, and none measured over the limit."""
    limit = limit_pct / 100
    failures, undecided, unjudged, empty = [], [], [], []
    judged: list[Change] = []
    for pair in pairs:
        changes = [change for change in all_changes(pair) if change["judged"]]
        over = sorted((change for change in changes if worse_by(change) > limit), key=worse_by, reverse=True)
        reasons = [*lost_sentences(pair), *(_failure(change) for change in over if is_over(change, limit))]
        failures += [f"{pair['label']}: {reason}" for reason in reasons]
        undecided += [f"{pair['label']}: {_doubt(change, limit)}" for change in over if not is_over(change, limit)]
        unjudged += [f"{pair['label']}: {sentence}" for sentence in pair["unjudged"]]
        empty += [] if changes else [pair["label"]]
        judged += changes

    status: Literal["passed", "tripped", "undecided"]
    by, causes = f"by over {limit_pct:g}%", []
    if failures:
        lost = sum(len(pair["lost_cells"]) for pair in pairs)
        if slower := len(failures) - lost:
            causes.append(f"{slower} of {len(judged)} figures got worse {by} beyond their noise")
        if lost:
            causes.append(f"{lost} of the baseline's {lost_as(pairs)}")
        status, exit_status, message = "tripped", _EXIT_TRIPPED, f"Failed: {', and '.join(causes)}."
    elif empty:
        status, exit_status = "undecided", _EXIT_UNDECIDED
        message = f"Undecided: nothing in {' or '.join(empty)} can be judged against the baseline. {_NEEDED}"
    elif undecided or unjudged:
        if undecided:
            remedy = "run longer loads" if any(c["basis"] == "stretches" for c in judged) else "add repeats"
            causes.append(f"{len(undecided)} measured worse {by}, which noise may explain ({remedy})")
        if unjudged:
            causes.append("part of the baseline cannot be judged")
        status, exit_status = "undecided", _EXIT_UNDECIDED if strict else 0
        message = f"Undecided: none of {len(judged)} figures failed, but {', and '.join(causes)}. "
        message += detectable_range(judged) + ("" if strict else " --strict makes this an error.")
    else:
        status, exit_status = "passed", 0
        message = f"Passed: none of {len(judged)} figures got worse {by}. {detectable_range(judged)}"
    return Gate(
        limit_pct=limit_pct,
        figures=figures,
        strict=strict,
        status=status,
        exit_status=exit_status,
        judged=len(judged),
        failures=failures,
        undecided=undecided,
        unjudged=unjudged,
        message=message,
    )


def _failure(change: Change) -> str:
    return f"{figure_name(change)} {'rose' if (change['change'] or 0) > 0 else 'fell'} {described(change)}."


def _doubt(change: Change, limit: float) -> str:
    if change["undecided"]:
        return undecided_sentence(change)
    return f"{_failure(change)} It is worse, but perhaps by less than {100 * limit:g}%."

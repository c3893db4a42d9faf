"""The one meaning of noise: each change's interval and verdict, which the tables, the headlines and the gate read."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from harness.analysis.base.stats import student_p, student_t
from harness.analysis.base.text import listed
from harness.analysis.compare.change import COARSE_IN_BASELINE, NO_LOSS, SMALLER_STEPS, grown
from harness.analysis.compare.figures import FIGURES
from harness.analysis.runfolder.cell import CellId
from harness.analysis.schema.comparison import Change, Metric, Pair

_FALSE_ALARMS = 0.05


def all_changes(pair: Pair) -> list[Change]:
    return [*pair["changes"], *(phase["kernel_time"] for phase in pair["phases"])]


def judge(changes: Sequence[Change], gated: Collection[Metric], limit: float) -> None:
    """Of a hundred plain 95% intervals five miss by chance, so these are widened to hold together (Bonferroni)."""
    for change in changes:
        change["judged"] = change["metric"] in gated and change["p_value"] is not None and not change["note"]
    chance = _FALSE_ALARMS / max(1, sum(change["judged"] for change in changes))
    for change in changes:
        size, error, degrees = change["change"], change["standard_error"], change["degrees"]
        if size is None or error is None or degrees is None:
            continue
        centre, half_width = math.log1p(size), student_t(degrees, chance) * error
        change["low"], change["high"] = grown(centre - half_width), grown(centre + half_width)
        change["detectable"] = -grown(-half_width) if FIGURES[change["metric"]].higher_is_better else grown(half_width)
        if change["note"] in (None, SMALLER_STEPS):
            moved = abs(centre) > half_width
            change["verdict"] = "within_noise" if not moved else "worse" if worse_by(change) > 0 else "better"
            change["undecided"] = not moved and not change["note"] and worse_by(change) > limit


def worse_by(change: Change) -> float:
    return (change["change"] or 0) * (-1 if FIGURES[change["metric"]].higher_is_better else 1)


def is_over(change: Change, limit: float) -> bool:
    """Whether it is worse, and by more than the limit. That it is no chance is settled, so its size is tested alone."""
    if change["verdict"] != "worse" or worse_by(change) <= limit:
        return False
    allowed = -limit if FIGURES[change["metric"]].higher_is_better else limit
    excess, error = math.log1p(change["change"] or 0) - math.log1p(allowed), change["standard_error"]
    return not error or student_p(excess / error, change["degrees"] or 1) < _FALSE_ALARMS


def unjudged(changes: Sequence[Change], asked: Mapping[str, Sequence[Metric]]) -> list[str]:
    """A sentence for each reason why gated figures of the baseline have no verdict."""
    gated = {metric for metrics in asked.values() for metric in metrics}
    had = [change for change in changes if change["metric"] in gated and change["a"] is not None]
    reasons: dict[str, list[Change]] = defaultdict(list)
    for change in had:
        if change["b"] is None or not (change["judged"] or change["note"] in NO_LOSS):
            reasons["only the baseline has it" if change["b"] is None else change["note"] or "no interval"] += [change]
    sentences = []
    for reason, group in reasons.items():
        by_cells: dict[str, list[str]] = defaultdict(list)
        for metric in dict.fromkeys(change["metric"] for change in group):
            cells = dict.fromkeys(CellId.of(change).label for change in group if change["metric"] == metric)
            by_cells[listed(list(cells), 3, "more cells")].append(FIGURES[metric].name)
        sentences += [f"Not judged ({reason}): {', '.join(names)} in {cells}." for cells, names in by_cells.items()]
    usable = {change["metric"] for change in had if change["note"] != COARSE_IN_BASELINE}
    absent = [name for name, metrics in asked.items() if usable.isdisjoint(metrics)]
    return sentences + ([f"Not judged (the baseline has no usable figure): {', '.join(absent)}."] if absent else [])

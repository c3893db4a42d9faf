"""The one meaning of noise: each change's interval and verdict, which the tables, the headlines and the gate read."""

import math
from collections.abc import Collection, Sequence

from harness.analysis.base.stats import student_p, student_t
from harness.analysis.compare import notes
from harness.analysis.compare.change import change_of_log
from harness.analysis.compare.figures import FIGURES
from harness.analysis.schema.comparison import Change, Metric, Pair, PhaseChange

_FALSE_ALARMS = 0.05


def with_kernel_times(changes: Sequence[Change], phases: Sequence[PhaseChange]) -> list[Change]:
    return [*changes, *(phase["kernel_time"] for phase in phases)]


def all_changes(pair: Pair) -> list[Change]:
    return with_kernel_times(pair["changes"], pair["phases"])


def judge(changes: Sequence[Change], gated: Collection[Metric], limit: float) -> None:
    """Of a hundred plain 95% intervals five miss by chance, so these are widened to hold together (Bonferroni)."""
    for change in changes:
        testable = change["p_value"] is not None and not change["note"]
        change["judged"] = testable and change["metric"] in gated
    judged = sum(change["judged"] for change in changes)
    chance = _FALSE_ALARMS / max(1, judged)
    for change in changes:
        _judge_one(change, chance, limit)


def _judge_one(change: Change, chance: float, limit: float) -> None:
    size, error, degrees = change["change"], change["standard_error"], change["degrees"]
    if size is None or error is None or degrees is None:
        return
    centre = math.log1p(size)
    half_width = student_t(degrees, chance) * error
    change["low"] = change_of_log(centre - half_width)
    change["high"] = change_of_log(centre + half_width)
    worse = _worse_sign(change)
    change["detectable"] = worse * change_of_log(worse * half_width)

    if change["note"] not in (None, notes.SMALLER_STEPS):
        return
    if abs(centre) > half_width:
        change["verdict"] = "worse" if worse_by(change) > 0 else "better"
    else:
        change["verdict"] = "within_noise"
        change["undecided"] = not change["note"] and worse_by(change) > limit


def _worse_sign(change: Change) -> int:
    """That of a change for the worse."""
    return -1 if FIGURES[change["metric"]].higher_is_better else 1


def worse_by(change: Change) -> float:
    return (change["change"] or 0) * _worse_sign(change)


def stands_out(change: Change) -> bool:
    """From its noise, in either direction."""
    return change["verdict"] in ("worse", "better")


def is_over(change: Change, limit: float) -> bool:
    """Whether it is worse, and by more than the limit. That it is no chance is settled, so its size is tested alone."""
    if change["verdict"] != "worse" or worse_by(change) <= limit:
        return False
    if not change["standard_error"]:
        return True
    excess = math.log1p(change["change"] or 0) - math.log1p(_worse_sign(change) * limit)
    return student_p(excess / change["standard_error"], change["degrees"] or 1) < _FALSE_ALARMS

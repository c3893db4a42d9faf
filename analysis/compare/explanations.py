"""Sentences on what lies behind a change in kernel time: its operators, its kernels, and what limits the phase."""

from collections import Counter
from collections.abc import Sequence

from harness.analysis.base import numbers
from harness.analysis.compare.change import factor
from harness.analysis.compare.wording import capitalized, described, figure_name, kernel_name, place, signed_time
from harness.analysis.schema.comparison import Change, OperatorChange, PhaseChange
from harness.analysis.schema.diagnosis import BOUND_WORDS

_NOTABLE_FACTOR = 1.1  # the larger kernel time over the smaller
_NOTABLE_IDLE_SHARE = 0.1  # the difference of two
_MOST_OPERATORS = 3
_WORTH_NAMING = 0.1  # of the largest operator's difference
_LONGEST_NAME = 50
_MOST_NEW_BOUNDS = 2


def explanations(phases: Sequence[PhaseChange], moved: Sequence[PhaseChange]) -> list[str]:
    """Of the phase that changed most among those that `moved` beyond their noise: by operator, then by kernel."""
    candidates = moved
    if not moved:
        candidates = [phase for phase in phases if _differs_unjudged(phase["kernel_time"])]
    with_operators = [phase for phase in candidates if phase["operators"]]

    sentences = []
    if with_operators and (sentence := _by_operator(_most_changed(with_operators))):
        sentences.append(sentence)
    if moved:
        sentences.append(_by_kernel(_most_changed(moved)))
    return sentences


def like_kernels(phases: Sequence[PhaseChange]) -> list[str]:
    """Two engines' operators may differ where their sum does not."""
    alike = [phase for phase in phases if phase["operators"] and phase["kernel_time"]["verdict"] == "within_noise"]
    if not alike:
        return []
    phase = _most_changed(alike)
    total, most = phase["kernel_time"], phase["operators"][:_MOST_OPERATORS]
    parts = ", ".join(f"`{one['operator']}` {signed_time(one['delta_ns'])}" for one in most)
    return [
        f"{capitalized(figure_name(total))} is within noise {described(total)}. "
        f"The operators that differ most are {parts}."
    ]


def _differs_unjudged(total: Change) -> bool:
    """As between two batch sizes, where a difference is no regression and still wants its cause."""
    if not total["note"] or total["per"] == "trace":
        return False
    may_be_noise = (total["low"] or 0) < 0 < (total["high"] or 0)
    return factor(total) > _NOTABLE_FACTOR and not may_be_noise


def _most_changed(phases: Sequence[PhaseChange]) -> PhaseChange:
    return max(phases, key=lambda phase: factor(phase["kernel_time"]))


def _delta_ns(total: Change) -> float:
    return (total["b"] or 0) - (total["a"] or 0)


def _opening(total: Change) -> str:
    return f"Of the {signed_time(_delta_ns(total))} of {figure_name(total)}{place(total)}"


def _by_operator(phase: PhaseChange) -> str | None:
    """The operators that moved most in the direction of the whole."""
    total = phase["kernel_time"]
    along = [one for one in phase["operators"] if one["delta_ns"] * _delta_ns(total) > 0]
    if not along:
        return None
    first = along[0]
    sentence = f"{_opening(total)}, `{first['operator']}` accounts for {signed_time(first['delta_ns'])}"
    sentence += _shares_of_peak(first)
    for other in along[1:_MOST_OPERATORS]:
        if other["delta_ns"] / first["delta_ns"] >= _WORTH_NAMING:
            sentence += f", `{other['operator']}` for {signed_time(other['delta_ns'])}"
    return f"{sentence}."


def _shares_of_peak(operator: OperatorChange) -> str:
    before, after = operator["a_roofline_share"], operator["b_roofline_share"]
    if not before or not after:
        return ""
    return f" (from {numbers.share(before).text} to {numbers.share(after).text} of its peak)"


def _by_kernel(phase: PhaseChange) -> str:
    total = phase["kernel_time"]
    sign = 1 if _delta_ns(total) > 0 else -1
    kernel_class = max(phase["classes"], key=lambda part: sign * part["delta_ns"])
    # From that class: a larger kernel of another may just have been replaced by one that takes as long.
    of_class = [part for part in phase["kernels"] if part["kernel_class"] == kernel_class["name"]]
    kernel = max(of_class or phase["kernels"], key=lambda part: sign * part["delta_ns"])
    name = kernel_name(kernel, _LONGEST_NAME)
    if kernel["status"] != "both":
        name += f" ({kernel['status']})"
    return (
        f"{_opening(total)}, the class {kernel_class['name']} accounts for {signed_time(kernel_class['delta_ns'])}, "
        f"and the kernel {name} for {signed_time(kernel['delta_ns'])}."
    )


def new_bounds(phases: Sequence[PhaseChange]) -> list[str]:
    """The commonest changes in what limits a phase."""
    flips = []
    for phase in phases:
        before, after = phase["a_bound"], phase["b_bound"]
        if not before or not after or before == after:
            continue
        if _changed_clearly(phase):  # a verdict near its threshold flips by chance
            flips.append((phase["kernel_time"]["phase"], before, after))
    return [
        f"What limits {name} went from {BOUND_WORDS[before]} to {BOUND_WORDS[after]} in {count} of the cells."
        for (name, before, after), count in Counter(flips).most_common(_MOST_NEW_BOUNDS)
    ]


def _changed_clearly(phase: PhaseChange) -> bool:
    idle_difference = abs((phase["a_idle_share"] or 0) - (phase["b_idle_share"] or 0))
    return idle_difference > _NOTABLE_IDLE_SHARE or factor(phase["kernel_time"]) > _NOTABLE_FACTOR

"""The few sentences that say what changed between two runs."""

from collections import Counter, defaultdict

from harness.analysis.compare.change import (
    capitalized,
    described,
    detectable_range,
    figure_name,
    kernel_name,
    place,
    signed_time,
    undecided_sentence,
)
from harness.analysis.compare.gate import lost_as, lost_sentences
from harness.analysis.compare.operators import operator_explanation
from harness.analysis.compare.verdicts import all_changes, worse_by
from harness.analysis.schema.comparison import Change, Pair, PhaseChange
from harness.analysis.schema.diagnosis import BOUND_WORDS

_LONGEST_NAME = 50
_BEFORE_THE_CAUSE = 2  # figures, the worse ones first; a terminal shows only the first few sentences
_NOTABLE = 1.1  # the larger kernel time over the smaller


def headlines(pair: Pair) -> list[str]:
    changes = [change for change in all_changes(pair) if change["change"] is not None]
    moved = [change for change in changes if change["verdict"] in ("worse", "better") and not change["note"]]
    lost = lost_sentences(pair)
    lines = lost[:1] + ([f"{len(lost) - 1} more of the baseline's {lost_as([pair])}."] if lost[1:] else [])
    groups: dict[str, list[Change]] = defaultdict(list)
    for change in changes:
        groups[figure_name(change)].append(change)
    # End-to-end time and the phases' energy are news only if no other figure moved.
    whole = any(not change["phase"] for change in changes)
    moved = [change for change in moved if not _repeats_others(change, whole)] or moved
    figures = [
        (any(change["verdict"] == "worse" for change in own), _figure(name, group, own))
        for name, group in groups.items()
        if (own := [change for change in group if any(change is other for other in moved)])
    ]
    told = [line for _, line in sorted(figures, key=lambda figure: not figure[0])]
    explained = [phase for phase in pair["phases"] if any(phase["kernel_time"] is other for other in moved)]
    why = _by_operator(explained or [phase for phase in pair["phases"] if _differs_unjudged(phase["kernel_time"])])
    why += _explanation(explained)
    lines += [*told[:_BEFORE_THE_CAUSE], *why[:1], *told[_BEFORE_THE_CAUSE:], *why[1:]]
    lines += _new_bounds(pair["phases"])
    if undecided := [change for change in changes if change["undecided"]]:
        first = max(undecided, key=lambda change: (not _repeats_others(change, whole), worse_by(change)))
        lines.append(
            undecided_sentence(first) + (f" Undecided figures in all: {len(undecided)}." if undecided[1:] else "")
        )
    return lines + ([] if moved or undecided else [_no_change(changes)]) + pair["unjudged"]


def _repeats_others(change: Change, has_whole_cells: bool) -> bool:
    of_phase = change["metric"] == "j_per_token" and bool(change["phase"])
    return change["metric"] in ("e2e_ms", "e2e_median_ms", "itl_median_ms") or (of_phase and has_whole_cells)


def _no_change(changes: list[Change]) -> str:
    if not changes:
        return "The two have no cell, load or phase in common."
    if tested := [change for change in changes if change["verdict"]]:
        return f"No change stands out from the noise, among {len(tested)} figures. {detectable_range(tested)}"
    notes = ", ".join(dict.fromkeys(change["note"] for change in changes if change["note"]))
    return f"No change can be told from noise ({notes})."


def _size(change: Change) -> float:
    """A halving counts as much as a doubling."""
    factor = 1 + (change["change"] or 0)
    return max(factor, 1 / factor) if factor else float("inf")


def _figure(name: str, group: list[Change], moved: list[Change]) -> str:
    counts = Counter(change["verdict"] for change in moved)
    largest = described(max(moved, key=_size))
    name = capitalized(name)
    if len(group) == 1:
        return f"{name} got {moved[0]['verdict']} {largest}."
    tally = " and ".join(f"{verdict} in {count}" for verdict, count in counts.most_common())
    whole = "loads" if moved[0]["basis"] == "stretches" else "cells"
    return f"{name} got {tally} of {len(group)} {whole}{', most of all' if moved[1:] else ','} {largest}."


def _differs_unjudged(change: Change) -> bool:
    """As between two batch sizes, where a difference is no regression and still wants its cause."""
    return bool(change["note"]) and change["per"] != "trace" and _size(change) > _NOTABLE


def _by_operator(phases: list[PhaseChange]) -> list[str]:
    """The phase that changed most."""
    if not (known := [phase for phase in phases if phase["operators"]]):
        return []
    return list(filter(None, [operator_explanation(max(known, key=lambda phase: _size(phase["kernel_time"])))]))


def _explanation(moved: list[PhaseChange]) -> list[str]:
    if not moved:
        return []
    phase = max(moved, key=lambda phase: _size(phase["kernel_time"]))
    total = phase["kernel_time"]
    sign = 1 if (total["change"] or 0) > 0 else -1
    group = max(phase["classes"], key=lambda part: sign * part["delta_ns"])
    # From that class: a larger kernel of another may just have been replaced by one that takes as long.
    kernel = max(phase["kernels"], key=lambda part: (part["kernel_class"] == group["name"], sign * part["delta_ns"]))
    name = kernel_name(kernel, _LONGEST_NAME) + ("" if kernel["status"] == "both" else f" ({kernel['status']})")
    return [
        f"Of the {signed_time((total['b'] or 0) - (total['a'] or 0))} of {figure_name(total)}"
        f"{place(total)}, the class {group['name']} accounts for "
        f"{signed_time(group['delta_ns'])}, and the kernel {name} for {signed_time(kernel['delta_ns'])}."
    ]


def _new_bounds(phases: list[PhaseChange]) -> list[str]:
    """A verdict near its threshold flips by chance, so it is news only with a clear change in idle or kernel time."""
    flips = Counter(
        (phase["kernel_time"]["phase"] or "", phase["a_bound"], phase["b_bound"])
        for phase in phases
        if phase["a_bound"] and phase["b_bound"] and phase["a_bound"] != phase["b_bound"]
        if abs((phase["a_idle_share"] or 0) - (phase["b_idle_share"] or 0)) > 0.1 or _size(phase["kernel_time"]) > 1.1
    )
    return [
        f"What limits {name} went from {BOUND_WORDS[before]} to {BOUND_WORDS[after]} in {count} of the cells."
        for (name, before, after), count in flips.most_common(2)
    ]

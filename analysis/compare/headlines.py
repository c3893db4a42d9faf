"""The few sentences that say what changed between two runs."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from harness.analysis.compare.cache import hits_that_moved
from harness.analysis.compare.change import factor, size_of
from harness.analysis.compare.explanations import explanations, like_kernels, new_bounds
from harness.analysis.compare.losses import Loss, losses_in_words
from harness.analysis.compare.significance import stands_out, with_kernel_times, worse_by
from harness.analysis.compare.wording import capitalized, described, detectable_range, figure_name, undecided_sentence
from harness.analysis.schema.comparison import Change, PhaseChange

_BEFORE_THE_CAUSE = 2  # figures, the worse ones first; a terminal shows only the first few sentences


def headlines(
    timed: Sequence[Change], phases: Sequence[PhaseChange], losses: Sequence[Loss], *, of_loads: bool, two_engines: bool
) -> list[str]:
    changes = [change for change in with_kernel_times(timed, phases) if size_of(change) is not None]
    has_whole_cells = any(not change["phase"] for change in changes)
    moved = _foremost([change for change in changes if _moved(change)], has_whole_cells)
    undecided = [change for change in changes if change["undecided"]]

    lines = _lost(losses, of_loads=of_loads)
    causes = explanations(phases, [phase for phase in phases if _moved(phase["kernel_time"])])
    if two_engines and not causes:
        causes = like_kernels(phases)
    lines += _figures_and_causes(changes, moved, causes)
    lines += new_bounds(phases)
    if undecided:
        lines.append(_worst_undecided(undecided, has_whole_cells))
    elif not moved:
        lines.append(_no_change(changes))
    return lines


def _moved(change: Change) -> bool:
    return stands_out(change) and not change["note"]


def _foremost(changes: list[Change], has_whole_cells: bool) -> list[Change]:
    """Figures that only repeat others are news if there is no other."""
    telling = [change for change in changes if not _repeats_others(change, has_whole_cells)]
    return telling or changes


def _repeats_others(change: Change, has_whole_cells: bool) -> bool:
    if change["metric"] == "j_per_token" and change["phase"]:
        return has_whole_cells
    return change["metric"] in ("e2e_ms", "e2e_median_ms", "itl_median_ms")


def _lost(losses: Sequence[Loss], *, of_loads: bool) -> list[str]:
    if not losses:
        return []
    first, *rest = losses
    lines = [first.sentence]
    if rest:
        lines.append(f"{len(rest)} more of the baseline's {losses_in_words(of_loads=of_loads)}.")
    return lines


def _figures_and_causes(changes: list[Change], moved: list[Change], causes: list[str]) -> list[str]:
    figures = _figures(changes, moved)
    causes = hits_that_moved(changes) + causes
    return [*figures[:_BEFORE_THE_CAUSE], *causes[:1], *figures[_BEFORE_THE_CAUSE:], *causes[1:]]


def _figures(changes: list[Change], moved: list[Change]) -> list[str]:
    """A sentence for each figure that moved in any cell. Those that got worse somewhere come first."""
    moved_by_figure = _by_figure(moved)
    worse, better = [], []
    for name, compared in _by_figure(changes).items():
        if not (own := moved_by_figure.get(name)):
            continue
        sentence = _figure(capitalized(name), own, len(compared))
        if any(change["verdict"] == "worse" for change in own):
            worse.append(sentence)
        else:
            better.append(sentence)
    return worse + better


def _by_figure(changes: list[Change]) -> dict[str, list[Change]]:
    groups = defaultdict(list)
    for change in changes:
        groups[figure_name(change)].append(change)
    return groups


def _figure(name: str, moved: list[Change], compared: int) -> str:
    largest = max(moved, key=factor)
    if compared == 1:
        return f"{name} got {largest['verdict']} {described(largest)}."
    counts = Counter(change["verdict"] for change in moved)
    tally = " and ".join(f"{verdict} in {count}" for verdict, count in counts.most_common())
    unit = "loads" if moved[0]["basis"] == "stretches" else "cells"
    if moved[0]["bracket"]:
        unit = "workloads"
    which = "most of all " if len(moved) > 1 else ""
    return f"{name} got {tally} of {compared} {unit}, {which}{described(largest)}."


def _worst_undecided(undecided: list[Change], has_whole_cells: bool) -> str:
    sentence = undecided_sentence(max(_foremost(undecided, has_whole_cells), key=worse_by))
    if len(undecided) > 1:
        sentence += f" Undecided figures in all: {len(undecided)}."
    return sentence


def _no_change(changes: list[Change]) -> str:
    if not changes:
        return "The two have no cell, load or phase in common."
    if tested := [change for change in changes if change["verdict"]]:
        return f"No change stands out from the noise, among {len(tested)} figures. {detectable_range(tested)}"
    notes = dict.fromkeys(change["note"] for change in changes if change["note"])
    return f"No change can be told from noise ({', '.join(notes)})."

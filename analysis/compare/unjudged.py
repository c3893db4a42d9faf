"""Says which gated figures of the baseline got no verdict, and why."""

from collections import defaultdict
from collections.abc import Sequence

from harness.analysis.base.text import listed
from harness.analysis.compare import notes
from harness.analysis.compare.figures import FIGURES, GatedFigures
from harness.analysis.runfolder.cell import CellId
from harness.analysis.schema.comparison import Change, Metric


def not_judged(reason: str, what: str) -> str:
    return f"Not judged ({reason}): {what}."


def unjudged(changes: Sequence[Change], gated: GatedFigures) -> list[str]:
    """A sentence for each reason."""
    metrics = gated.metrics
    of_baseline = [change for change in changes if change["metric"] in metrics and change["a"] is not None]
    by_reason: dict[str, list[Change]] = defaultdict(list)
    for change in of_baseline:
        if reason := _reason(change):
            by_reason[reason].append(change)

    sentences = []
    for reason, group in by_reason.items():
        sentences += [not_judged(reason, what) for what in _figures_in_cells(group)]
    if lacking := _names_without_figure(of_baseline, gated):
        sentences.append(not_judged("the baseline has no usable figure", ", ".join(lacking)))
    return sentences


def _reason(change: Change) -> str | None:
    """None if it was judged, or if the gate loses nothing by it."""
    if change["note"] == notes.ONE_RUN_ONLY:
        return "only the baseline has it"
    if change["judged"] or change["note"] in notes.NO_LOSS:
        return None
    return change["note"] or "no interval"


def _figures_in_cells(changes: Sequence[Change]) -> list[str]:
    """As in "TTFT, TPOT in chat bs=1, chat bs=8". Figures that would list the same cells are named together."""
    labels: dict[Metric, list[str]] = defaultdict(list)
    for change in changes:
        labels[change["metric"]].append(CellId.of(change).label)
    names: dict[str, list[str]] = defaultdict(list)
    for metric, own in labels.items():
        cells = listed(list(dict.fromkeys(own)), 3, "more cells")
        names[cells].append(FIGURES[metric].name)
    return [f"{', '.join(figures)} in {cells}" for cells, figures in names.items()]


def _names_without_figure(of_baseline: Sequence[Change], gated: GatedFigures) -> list[str]:
    usable = {change["metric"] for change in of_baseline if change["note"] != notes.COARSE_IN_BASELINE}
    return [name for name, metrics in gated.by_name.items() if usable.isdisjoint(metrics)]

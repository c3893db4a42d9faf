"""Cells and loads that went well in the baseline, and so badly in the other run that no ratio could say it."""

from dataclasses import dataclass

from harness.analysis.compare.load_pairs import LoadPair, both_load_runs, paired_loads
from harness.analysis.compare.load_samples import slo_margin
from harness.analysis.compare.unjudged import not_judged
from harness.analysis.runfolder.cell import CellId
from harness.analysis.runfolder.manifest import CellEntry, CellStatus, Manifest
from harness.analysis.schema.comparison import LostCell
from harness.analysis.schema.serving import Load
from harness.analysis.schema.summary import Summary

_CAUSE_WORDS = {
    "failed": "failed",
    "out_of_memory": "ran out of memory",
    "pending": "did not run",
    "cut": "was cut short",
    "new_failures": "has new failures",
    "no_goodput": "now has no request within the SLO",
}
# If two runs fail alike, five failures all fall in the second once in 32 times.
_FEWEST_NEW_FAILURES, _NEW_FAILURE_SHARE = 5, 0.01


@dataclass(frozen=True)
class Loss:
    scenario: str  # or a load's name
    batch_size: int | None
    cause: str  # a key of _CAUSE_WORDS
    detail: str = ""

    @property
    def row(self) -> LostCell:
        return LostCell(scenario=self.scenario, batch_size=self.batch_size, status=self._with_detail(self.cause))

    @property
    def sentence(self) -> str:
        name = CellId(self.scenario, self.batch_size).label
        return f"{name} finished in the baseline, but {self._with_detail(_CAUSE_WORDS[self.cause])}."

    def _with_detail(self, text: str) -> str:
        return f"{text} {self.detail}" if self.detail else text


def losses_in_words(*, of_loads: bool) -> str:
    """What follows a count of them."""
    return "loads did not hold up" if of_loads else "cells did not finish"


def find_losses(a: Summary, b: Summary) -> list[Loss]:
    if not a["run"] or not b["run"]:
        return []
    if both_load_runs(a, b):
        return _lost_loads(paired_loads(a, b), b["run"])
    return _lost_cells(a["run"], b["run"])


def _lost_cells(a: Manifest, b: Manifest) -> list[Loss]:
    baseline = {CellId.of(cell): cell for cell in a["cells"]}
    losses = []
    for cell in b["cells"]:
        before = baseline.get(CellId.of(cell))
        if before and (loss := _lost_cell(before, cell)):
            losses.append(loss)
    return losses


def _lost_cell(a: CellEntry, b: CellEntry) -> Loss | None:
    if cause := _lost_pass(a["timed"], b["timed"]):
        return Loss(b["scenario"], b["batch_size"], cause)
    if cause := _lost_pass(a["traced"], b["traced"]):
        return Loss(b["scenario"], b["batch_size"], cause, "in the traced pass")
    return None


def _lost_pass(a: CellStatus | None, b: CellStatus | None) -> CellStatus | None:
    """How the pass ended in B, if that is a loss. A pass that B did not plan has no status, and is none."""
    if a == "done" and b != "done":
        return b
    return None


def _lost_loads(pairs: list[LoadPair], other_run: Manifest) -> list[Loss]:
    pending = {entry["name"] for entry in other_run["load"]["loads"] if entry["status"] == "pending"}
    losses = []
    for pair in pairs:
        went_well = pair.a["status"] == "done" and pair.a["completed"]
        if not went_well:
            continue
        if not pair.b and pair.name in pending:
            losses.append(Loss(pair.name, None, "pending"))
        elif pair.b and (loss := _lost_load(pair, pair.b)):
            losses.append(loss)
    return losses


def _lost_load(pair: LoadPair, b: Load) -> Loss | None:
    if b["status"] == "cut":
        return Loss(pair.name, None, "cut")
    if not _tells_of_server(pair, b):
        return None
    if not b["completed"] or _has_many_new_failures(pair.a, b):
        return Loss(pair.name, None, "new_failures", _failures(b))
    if pair.same_slo and _lost_all_goodput(pair.a, b):
        return Loss(pair.name, None, "no_goodput")
    return None


def _tells_of_server(pair: LoadPair, b: Load) -> bool:
    """Whether what went wrong in B can be blamed on neither the client nor the traffic."""
    return not b["client_limited"] and not pair.other_traffic


def _has_new_failures(a: Load, b: Load) -> bool:
    return b["failed"] > 0 and not a["failed"]


def _has_many_new_failures(a: Load, b: Load) -> bool:
    many = max(_FEWEST_NEW_FAILURES, _NEW_FAILURE_SHARE * b["sent"])
    return _has_new_failures(a, b) and b["failed"] >= many


def _lost_all_goodput(a: Load, b: Load) -> bool:
    surely_had_some = (a["slo_share"] or 0) > slo_margin(a)
    return surely_had_some and b["slo_share"] == 0


def _failures(load: Load) -> str:
    causes = ", ".join(failure["cause"] for failure in load["failures"])
    return f"({load['failed']:,} of {load['sent']:,}: {causes})"


def stray_failures(a: Summary, b: Summary) -> list[str]:
    """Sentences on new failures that are too few to lose a load."""
    sentences = []
    for pair in paired_loads(a, b):
        if not pair.b or not _has_new_failures(pair.a, pair.b):
            continue
        if _tells_of_server(pair, pair.b) and not _lost_load(pair, pair.b):
            what = f"new failures in {pair.name} {_failures(pair.b)}"
            sentences.append(not_judged("too few to rule out chance", what))
    return sentences

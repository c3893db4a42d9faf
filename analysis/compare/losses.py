"""Cells and loads that went well in the baseline, and so badly in the other run that no ratio could say it."""

from dataclasses import dataclass

from harness.analysis.base import numbers
from harness.analysis.compare import notes
from harness.analysis.compare.capacities import CAPACITY_NOISE, run_capacities
from harness.analysis.compare.load_losses import has_surely_more_failures, is_narrow_miss, lost_slo
from harness.analysis.compare.load_pairs import LoadPair, both_load_runs, paired_loads
from harness.analysis.compare.load_samples import slo_margin
from harness.analysis.compare.load_work import other_work
from harness.analysis.compare.unjudged import Unjudged
from harness.analysis.runfolder.cell import CellId
from harness.analysis.runfolder.load import RecordedSlo
from harness.analysis.runfolder.manifest import CellEntry, CellStatus, Manifest
from harness.analysis.schema.comparison import LostCell
from harness.analysis.schema.serving import Load
from harness.analysis.schema.summary import Summary
from harness.analysis.serving.capacity import has_missed, overruled_loads
from harness.analysis.serving.required_slo import how_it_missed
from harness.analysis.serving.workloads import arrival_name

_CAUSE_WORDS = {
    "failed": "failed",
    "out_of_memory": "ran out of memory",
    "pending": "did not run",
    "cut": "was cut short",
    "new_failures": "has new failures",
    "no_goodput": "now has no request within the SLO",
    "missed_slo": "now misses it",
    "no_capacity": "now no rate does",
}
_BASELINE_WORDS = {"missed_slo": "met the SLO", "no_capacity": "met the SLO"}  # for any other cause, it finished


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
        before = _BASELINE_WORDS.get(self.cause, "finished")
        return f"{name} {before} in the baseline, but {self._with_detail(_CAUSE_WORDS[self.cause])}."

    def _with_detail(self, text: str) -> str:
        return f"{text} {self.detail}" if self.detail else text


def losses_in_words(*, of_loads: bool) -> str:
    """What follows a count of them."""
    return "loads did not hold up" if of_loads else "cells did not finish"


def find_losses(a: Summary, b: Summary) -> list[Loss]:
    if not a["run"] or not b["run"]:
        return []
    if both_load_runs(a, b):
        return _lost_loads(a, b, b["run"]) + _lost_capacities(a, b)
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


def _lost_loads(a: Summary, b: Summary, other_run: Manifest) -> list[Loss]:
    pending = {entry["name"] for entry in other_run["load"]["loads"] if entry["status"] == "pending"}
    losses = []
    for pair in _pairs_that_went_well(a, b):
        if not pair.b and pair.name in pending:
            losses.append(Loss(pair.name, None, "pending"))
        elif pair.b and (loss := _lost_load(pair, pair.b, a["slo"])):
            losses.append(loss)
    return losses


def _pairs_that_went_well(a: Summary, b: Summary) -> list[LoadPair]:
    """In the baseline. A miss that B's search provoked, or then overruled, is left to the capacity."""
    overruled = overruled_loads(b["loads"])
    pairs = []
    for pair in paired_loads(a, b):
        excused = pair.b and has_missed(pair.b) and (pair.b["probe"] or pair.b["name"] in overruled)
        if pair.a["status"] == "done" and pair.a["completed"] and not excused:
            pairs.append(pair)
    return pairs


def _lost_load(pair: LoadPair, b: Load, slo: RecordedSlo | None) -> Loss | None:
    if b["status"] == "cut" and (b["completed"] or not b["failed"]):
        return Loss(pair.name, None, "cut")
    if not _tells_of_server(pair, b):
        return None
    if pair.by_metrics:  # a miss is then certain, and failures may be unknown
        return Loss(pair.name, None, "missed_slo", f"({how_it_missed(b, slo)})") if lost_slo(pair, b) else None
    if not b["completed"] or has_surely_more_failures(pair.a, b):
        return Loss(pair.name, None, "new_failures", _failures(pair.a, b))
    if pair.same_slo and _lost_all_goodput(pair.a, b):
        return Loss(pair.name, None, "no_goodput")
    if slo and lost_slo(pair, b) and not is_narrow_miss(pair, b, slo):
        return Loss(pair.name, None, "missed_slo", f"({how_it_missed(b, slo)})")
    return None


def _tells_of_server(pair: LoadPair, b: Load) -> bool:
    """Whether what went wrong in B can be blamed on neither the client nor the traffic."""
    return not b["client_limited"] and pair.other_work != notes.OTHER_TRAFFIC


def _lost_all_goodput(a: Load, b: Load) -> bool:
    surely_had_some = (a["slo_share"] or 0) > slo_margin(a)
    return surely_had_some and b["slo_share"] == 0


def _failures(a: Load, b: Load) -> str:
    causes = ", ".join(failure["cause"] for failure in b["failures"])
    before = f"; the baseline had {a['failed']:,}" if a["failed"] else ""
    return f"({b['failed']:,} of {b['sent']:,}: {causes}{before})"


def _lost_capacities(a: Summary, b: Summary) -> list[Loss]:
    """B's search found no rate that held, down to well below the baseline's capacity."""
    if a["slo"] != b["slo"]:
        return []
    in_a, losses = run_capacities(a), []
    for workload, after in run_capacities(b).items():
        before = in_a.get(workload)
        if not (before and before.rate and after.searched and after.next_rate) or after.rate:
            continue
        is_well_below = after.next_rate * (1 + 2 * CAPACITY_NOISE) < before.rate
        if is_well_below and other_work(before.example, after.example) != notes.OTHER_TRAFFIC:
            lowest = numbers.plain(after.next_rate, f"{arrival_name([after.example.row])}s/s").text
            losses.append(Loss(f"rate {before.rate:g}", None, "no_capacity", f"(down to {lowest})"))
    return losses


def doubtful_losses(a: Summary, b: Summary) -> list[Unjudged]:
    """A lost step log; and new failures, and misses of the SLO, that are too few to lose a load."""
    found = []
    for pair in _pairs_that_went_well(a, b):
        if not pair.b or not _tells_of_server(pair, pair.b) or _lost_load(pair, pair.b, a["slo"]):
            continue
        if pair.a["steps"] and not pair.b["steps"] and b["run"] and b["run"]["engine"]:
            found.append(Unjudged("B lost its step log", f"the causes of the times in {pair.name}"))
        if lost_slo(pair, pair.b):
            what = f"{pair.name} met the SLO in the baseline, but now misses it ({how_it_missed(pair.b, b['slo'])})"
            found.append(Unjudged(notes.NARROW_MISS, what))
        if pair.b["failed"] and not pair.a["failed"]:
            what = f"new failures in {pair.name} {_failures(pair.a, pair.b)}"
            found.append(Unjudged("too few to rule out chance", what, is_gap=False))
    return found

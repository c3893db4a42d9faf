"""Whether speculation pays at each load."""

from harness.analysis.base import numbers
from harness.analysis.base.numbers import Number
from harness.analysis.diagnosis.headlines.of_speculation import change_words, tokens_words
from harness.analysis.report import common
from harness.analysis.report.table import Table
from harness.analysis.runfolder.cell import CellId
from harness.analysis.schema.payoff import BreakEven, DraftBasis, Payoff, PayoffChange
from harness.analysis.schema.serving import Load
from harness.analysis.schema.summary import Summary

_BASES: dict[DraftBasis, str] = {
    "recorded": "The draft's cost is its recorded time on the GPU.",
    "traced": "The draft's cost is that of its traced kernels.",
    "counted": "The draft's cost is estimated from the bytes that it reads; `harness load --nsys` would measure it.",
    "assumed": "The draft's cost is unknown, so the intervals begin at none; `harness load --nsys` would measure it.",
    "no_model": "There is no draft model, so drafting costs the GPU only the verification.",
}


def tables(summary: Summary) -> list[Table]:
    weighed = [
        (load, payoff) for load in summary["loads"] if load["speculation"] and (payoff := load["speculation"]["payoff"])
    ]
    if not weighed:
        return []
    # A prediction marks every title itself.
    mark = "" if "prediction" in summary else " (predicted)"
    changes = common.tabulate(
        f"Speculation against none{mark}",
        (_changes(load, payoff) for load, payoff in weighed),
        "Changes in the means, with their intervals. Joules include idle power.",
        *dict.fromkeys(_BASES[payoff["draft_basis"]] for _, payoff in weighed if payoff["draft_basis"]),
        *dict.fromkeys(payoff["why_unknown"] for _, payoff in weighed if payoff["why_unknown"]),
    )
    break_evens = common.tabulate(
        f"Where speculation breaks even{mark}",
        (_break_evens(load, payoff) for load, payoff in weighed if payoff["time_break_even"]),
        "In tokens a step, and as the share of drafted tokens that are accepted.",
    )
    return common.present(changes, break_evens)


def _changes(load: Load, payoff: Payoff) -> common.Entries:
    return {
        **common.about_load(CellId.of_load(load["name"])),
        "In time": payoff["time"].replace("_", " "),
        "In joules": payoff["energy"].replace("_", " "),
        "TPOT": _change(payoff["tpot"]),
        "End to end": _change(payoff["e2e"]),
        "J per token": _change(payoff["j_per_token"]),
    }


def _break_evens(load: Load, payoff: Payoff) -> common.Entries:
    speculation, time, energy = load["speculation"], payoff["time_break_even"], payoff["energy_break_even"]
    assert speculation
    return {
        **common.about_load(CellId.of_load(load["name"])),
        "Tokens a step": numbers.plain(speculation["tokens_per_step"]),
        "Needed for time": _tokens(time),
        "Needed for joules": _tokens(energy),
        "Accepted": numbers.share(speculation["acceptance"]),
        "For time": _share(time),
        "For joules": _share(energy),
    }


def _change(change: PayoffChange | None) -> Number:
    return Number(change_words(change), change["change"]) if change else numbers.UNKNOWN


def _share(point: BreakEven | None) -> Number:
    if point and point["accepted_share"] is None:
        return Number("over 100%", None)
    return numbers.share(point and point["accepted_share"])


def _tokens(point: BreakEven | None) -> Number:
    return Number(tokens_words(point), point["tokens_per_step"]) if point else numbers.UNKNOWN

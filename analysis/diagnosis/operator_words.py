"""Sentences on a step's experts, its draft and its slow kernels, for the evidence and the headlines."""

from collections.abc import Sequence

from harness.analysis.base import numbers
from harness.analysis.runfolder.records import Phase
from harness.analysis.schema.diagnosis import SlowKernel
from harness.analysis.schema.experts import ExpertUse
from harness.analysis.schema.operators import OperatorRow

_NOTABLE_PADDING = 0.5  # experts


def experts_sentence(use: ExpertUse | None) -> str:
    if not use:
        return ""
    of = f"of a layer's {use['of']:,} experts"
    if use["touched"] is None:
        between = f"A step touches {use['low']:,.0f} to {use['high']:,.0f} {of}"
        if use["assumes"] == "fewest":
            return f"{between}: even routing would read more than their time allows, so the fewest are counted."
        return f"{between}, and {use['counted']:,.0f} if routing is even, which is assumed."
    touches = f"A step touches {numbers.count(round(use['touched'], 1)).text} {of}"
    if use["basis"] == "counters":
        return f"{touches}, by the GPU's counters."
    if use["imbalance"] is None:
        return f"{touches}."
    if (use["for_padding"] or 0) >= _NOTABLE_PADDING:
        touches += f", {use['for_padding']:.1f} of them only for padding"
    return f"{touches}, by the recorded routing. The busiest gets {use['imbalance']:.1f} times their mean of tokens."


def draft_sentence(rows: Sequence[OperatorRow]) -> str:
    row = next((row for row in rows if row["draft"]), None)
    if not (row and row["draft"]):
        return ""
    draft = row["draft"]
    takes = f"The draft takes {_time(row['step_ns'])}, {numbers.share(draft['share']).text} of a step's kernel time"
    if not draft["step_head_ns"]:
        return f"{takes}."
    return f"{takes}, and {_time(draft['step_head_ns'])} of that is its own LM head."


def draft_share_sentence(rows: Sequence[OperatorRow], phase: Phase) -> str:
    """For a phase without a verdict. It needs no model, and so no matched step."""
    draft_ns = sum(row["kernel_ns"] for row in rows if row["operator"] == "draft")
    if not draft_ns:
        return ""
    share = numbers.share(draft_ns / sum(row["kernel_ns"] for row in rows)).text
    return f"The draft takes {share} of the kernel time in {phase} steps."


def slow_sentences(slow: SlowKernel) -> str:
    low, high = (f"{100 * share:.0f}" for share in (slow["low_share"], slow["high_share"]))
    reach = f"{low}%" if low == high else f"{low} to {high}%"
    said = f"Products with {slow['time_share']:.0%} of the kernel time reach only {reach} of their roofline."
    if slow["backend"]:
        return f"{said} The engine chose the back end {slow['backend']} for them."
    if slow["kernel"]:
        return f"{said} The longest such kernel is `{slow['kernel']}`."
    return said


def _time(time_ns: float | None) -> str:
    return numbers.nanoseconds(time_ns).text

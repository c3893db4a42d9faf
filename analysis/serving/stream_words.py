"""The words for a load whose server did less than was asked, or whose streams hide its TPOT.

The findings and the warnings both use them.
"""

from collections.abc import Iterator, Sequence
from typing import cast

from harness.analysis.base.errors import Notice
from harness.analysis.base.text import listed
from harness.analysis.schema.serving import Load

_MOST_NAMED = 4
_NOTABLE_UNKNOWN = 0.01  # of the answers
# For each key of `tpot_unknown`: what those answers did, and the remedy.
_UNKNOWN_TPOT = {
    "held_back": (
        "came all at once or in a few big pieces, as when a starved server or a proxy holds a stream back",
        "Their TTFT includes that wait. Give the server free cores; if a proxy is in front, turn its buffering off.",
    ),
    "read_late": (
        "had ended before the busy client read them",
        "Give the client free cores, or run it on another machine.",
    ),
    "hidden_tokens": (
        "were counted with far more tokens than were streamed, as when reasoning is hidden",
        "Have the server stream its reasoning, or report reasoning_tokens in its usage.",
    ),
}


def less_work(load: Load) -> str:
    """A clause, or nothing if the server did what was asked."""
    parts, of_all, work = [], f"of {load['completed']:,}", load["work_done"]
    if load["cut_prompts"]:
        parts.append(
            f"{load['cut_prompts']:,} {of_all} prompts were cut short{_of_asked(work['prompt_share'], 'prompt')}"
        )
    if load["short_answers"]:
        mean = f"{'about ' if load['tokens_estimated'] else ''}{load['output_tokens'] / load['completed']:,.0f}"
        share = _of_asked(work["output_share"], "output")
        parts.append(f"{load['short_answers']:,} {of_all} answers ended early, for a mean of {mean} tokens{share}")
    return ", and ".join(parts)


def unknown_tpot(load: Load) -> str:
    """A clause with the commonest cause, or nothing if the few that lack a TPOT left the SLO decided."""
    if not (cause := _commonest_cause(load)):
        return ""
    return f"{_unknown_counts(load)[cause]:,} of {load['completed']:,} answers {_UNKNOWN_TPOT[cause][0]}"


def stream_notices(loads: Sequence[Load]) -> Iterator[Notice]:
    if short := [load for load in loads if less_work(load)]:
        remedies = []
        if any(load["cut_prompts"] for load in short):
            remedies.append("Raise the server's context length, or ask for shorter prompts.")
        if any(load["short_answers"] for load in short):
            remedies.append(
                "Use a server that honours ignore_eos and has room for the answers, or ask for shorter ones."
            )
        message = f"the server did less work than was asked, so the figures are of a lighter load. {_first(short)}"
        yield Notice(code="less_work", message=f"{_names(short)}: {message}{less_work(short[0])}. {' '.join(remedies)}")
    for cause, (_, remedy) in _UNKNOWN_TPOT.items():
        if unknown := [load for load in loads if _commonest_cause(load) == cause]:
            message = f"{unknown_tpot(unknown[0])}. Their TPOT and ITL are unknown, and cannot meet a limit. {remedy}"
            yield Notice(code="tpot_unknown", message=f"{_names(unknown)}: {_first(unknown).lower()}{message}")


def _unknown_counts(load: Load) -> dict[str, int]:
    return cast(dict[str, int], load["tpot_unknown"] or {})


def _commonest_cause(load: Load) -> str | None:
    counts = _unknown_counts(load)
    if not counts:
        return None
    is_too_few = sum(counts.values()) <= _NOTABLE_UNKNOWN * load["completed"]
    if is_too_few and load["meets_slo"] is not None:
        return None
    return max(counts, key=counts.__getitem__)


def _of_asked(share: float | None, kind: str) -> str:
    return "" if share is None else f" ({share:.0%} of the {kind} tokens asked for)"


def _names(loads: Sequence[Load]) -> str:
    return listed([load["name"] for load in loads], _MOST_NAMED)


def _first(loads: Sequence[Load]) -> str:
    return "In the first, " if len(loads) > 1 else ""

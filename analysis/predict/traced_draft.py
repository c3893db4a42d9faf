"""What a run's traced steps show of the cost of drafting."""

from collections.abc import Sequence
from typing import NamedTuple

from harness.analysis.schema.summary import PhaseRow

_DRAFTING = ("draft", "verification")
_MOST_UNKNOWN = 0.1  # of a row's kernel time. With more, a part of the draft may be in it


class TracedStep(NamedTuple):
    """The mean one, on one GPU."""

    positions: float
    draft_s: float  # with the verification


class TracedDraft(NamedTuple):
    decode: TracedStep
    prompt: TracedStep | None


def traced_draft(phases: Sequence[PhaseRow]) -> TracedDraft | None:
    """None unless the rows have their operators, and a draft among those of their decode steps."""
    rows = [row for row in phases if _tells(row)]
    decode = _mean_step([row for row in rows if row["phase"] == "decode"])
    prompt = _mean_step([row for row in rows if row["phase"] in ("prefill", "mixed")])
    return TracedDraft(decode, prompt) if decode else None


def _tells(row: PhaseRow) -> bool:
    step_ns = {each["operator"]: each["step_ns"] or 0 for each in row["operators"]}
    return bool(step_ns.get("draft")) and step_ns.get("unknown", 0) <= _MOST_UNKNOWN * sum(step_ns.values())


def _mean_step(rows: Sequence[PhaseRow]) -> TracedStep | None:
    steps, positions, draft_ns = 0, 0, 0.0
    for row in rows:
        steps += row["steps"] or 0
        positions += (row["prefill_tokens"] or 0) + (row["decode_positions"] or 0)
        step_ns = sum(each["step_ns"] or 0 for each in row["operators"] if each["operator"] in _DRAFTING)
        draft_ns += step_ns * (row["steps"] or 0)
    return TracedStep(positions / steps, draft_ns / steps / 1e9) if steps else None

"""Which trials can be ranked, which wins, and which lie on the front."""

import re
from collections.abc import Mapping, Sequence

from harness.analysis.schema.tuning import Trial, TuneGoal
from harness.analysis.tuning.goals import GOALS

# In the name or the value of a setting that may change what a model answers.
ALTERS_OUTPUTS = re.compile(r"quant|dtype|precision|fp[48]|int[48]|awq|gptq|gguf|cache.type|model(?!.len)", re.I)
_FRONT: tuple[TuneGoal, ...] = ("ttft", "tpot", "tokens_per_s", "j_per_token")
_NOISE, _CLEAR = 0.02, 0.1  # of a figure


def reference_hardware(trials: Sequence[Trial]) -> str | None:
    """The baseline's, or if that failed, the next trial's."""
    return next((trial["hardware"] for trial in trials if trial["status"] == "done"), None)


def mark(trials: Sequence[Trial]) -> None:
    """Fill in `ranked` and `pareto`."""
    hardware = reference_hardware(trials)
    for trial in trials:
        trial["ranked"] = trial["status"] == "done" and trial["hardware"] == hardware
    ranked = [trial for trial in trials if trial["ranked"]]
    goals = [goal for goal in _FRONT if all(trial["figures"][goal] is not None for trial in ranked)]
    merits = [[GOALS[goal].merit(trial["figures"][goal] or 0) for goal in goals] for trial in ranked]
    for trial, own in zip(ranked, merits, strict=True):
        trial["pareto"] = not any(_beats(other, own) for other in merits)


def _beats(one: Sequence[float], other: Sequence[float]) -> bool:
    """A figure that a setting leaves alone still differs by noise, which must not keep a far worse one on the front."""
    leads = [(a - b) / (max(abs(a), abs(b)) or 1) for a, b in zip(one, other, strict=True)]
    least, most = min(leads, default=0), max(leads, default=0)
    return (least >= 0 and most > 0) or (least > -_NOISE and most > _CLEAR)


def leader(trials: Sequence[Trial], goal: TuneGoal) -> Trial | None:
    """The best within the SLO, or if none is, the nearest to it. A tie goes to the earlier, and so to the baseline."""

    def standing(trial: Trial) -> tuple[float, float]:
        share = (trial["slo_share"] or 0) if trial["meets_slo"] is False else 2
        return share, GOALS[goal].merit(trial["value"] or 0)

    return max((t for t in trials if t["status"] == "done" and t["value"] is not None), key=standing, default=None)


def winner(trials: Sequence[Trial], goal: TuneGoal) -> Trial | None:
    first = leader([trial for trial in trials if trial["ranked"]], goal)
    return first if first and first["meets_slo"] is not False else None


def agreement(ours: Mapping[str, str], theirs: Mapping[str, str]) -> float | None:
    """Of the prompts that both answered, the share with the same answer."""
    shared = ours.keys() & theirs.keys()
    return sum(ours[prompt] == theirs[prompt] for prompt in shared) / len(shared) if shared else None

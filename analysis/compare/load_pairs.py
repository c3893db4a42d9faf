"""Pairs the loads of two runs. A load's name holds its rate, concurrency or replay speed, so they pair by name."""

from dataclasses import dataclass
from pathlib import PurePath

from harness.analysis.base.stats import ratio
from harness.analysis.compare.lengths import MeanLengths
from harness.analysis.runfolder.load import RecordedLoadSettings
from harness.analysis.runfolder.manifest import run_kind
from harness.analysis.schema.serving import Load
from harness.analysis.schema.summary import Summary


@dataclass(frozen=True)
class LoadPair:
    a: Load
    b: Load | None  # None if the other run lacks it
    other_traffic: bool  # B was sent other lengths or arrivals
    same_slo: bool

    @property
    def name(self) -> str:
        return self.a["name"]


def both_load_runs(a: Summary, b: Summary) -> bool:
    return run_kind(a["run"]) == "load" and run_kind(b["run"]) == "load"


def paired_loads(a: Summary, b: Summary) -> list[LoadPair]:
    """One for each of the baseline's loads that counts."""
    in_b = {load["name"]: load for load in b["loads"]}
    pairs = []
    for load in a["loads"]:
        other = in_b.get(load["name"])
        if not _counts(load, other):
            continue
        other_traffic = other is not None and _other_traffic(load, other, _settings(a), _settings(b))
        pairs.append(LoadPair(load, other, other_traffic, same_slo=a["slo"] == b["slo"]))
    return pairs


def _counts(a: Load, b: Load | None) -> bool:
    """A capacity search chooses its own probes, and stops one that has clearly missed. So both runs must finish it."""
    if not b:
        return not a["probe"]
    if a["probe"] or b["probe"]:
        return a["status"] == b["status"] == "done"
    return True


def _settings(summary: Summary) -> RecordedLoadSettings:
    assert summary["run"], "it has loads, but no run"
    return summary["run"]["load"]["settings"]


def _other_traffic(a: Load, b: Load, a_settings: RecordedLoadSettings, b_settings: RecordedLoadSettings) -> bool:
    is_replay = not a["rate"] and not a["concurrency"]
    if is_replay:
        return _other_replay(a, b)
    if a["rate"] and a_settings["burstiness"] != b_settings["burstiness"]:
        return True
    if _drawn_alike(a_settings, b_settings):  # their lengths then differ only by chance
        return False
    return _mean_lengths(a).differ_from(_mean_lengths(b))


def _other_replay(a: Load, b: Load) -> bool:
    if a["sent"] != b["sent"]:
        return True
    if a["failed"] or b["failed"]:  # the token totals are then of other requests
        return False
    return _mean_lengths(a).differ_from(_mean_lengths(b))


def _drawn_alike(a: RecordedLoadSettings, b: RecordedLoadSettings) -> bool:
    same_lengths = a["prompt_tokens"] == b["prompt_tokens"] and a["output_tokens"] == b["output_tokens"]
    return same_lengths and _prompt_file_name(a) == _prompt_file_name(b)


def _prompt_file_name(settings: RecordedLoadSettings) -> str:
    return PurePath(settings["prompt_file"] or "").name


def _mean_lengths(load: Load) -> MeanLengths:
    return MeanLengths(ratio(load["prompt_tokens"], load["completed"]), ratio(load["output_tokens"], load["completed"]))

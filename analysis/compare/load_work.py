"""Whether two loads did the same work, and whether they even sent the same requests."""

import math
from dataclasses import dataclass
from pathlib import PurePath
from typing import Literal

from harness.analysis.base.stats import ratio
from harness.analysis.compare import notes
from harness.analysis.compare.lengths import differs
from harness.analysis.runfolder.load import RecordedLoadSettings
from harness.analysis.schema.serving import Load
from harness.analysis.schema.summary import Summary
from harness.analysis.serving.workloads import asked_lengths, sharing, workload_name
from harness.analysis.traffic.lengths import Lengths

_Tokens = Literal["prompt_tokens", "output_tokens"]
_SIDES: tuple[_Tokens, ...] = ("prompt_tokens", "output_tokens")
_SAME_ARRIVAL_MS = 1.0
_CHANCE_ERRORS = 4  # mean lengths that lie more standard errors apart are of other work
_FILE_SPREAD = 1.0  # assumed of a file's lengths, where a summary does not say


@dataclass(frozen=True)
class SentLoad:
    """A load with what its run asked of it."""

    row: Load
    settings: RecordedLoadSettings
    number: int
    fixed_output: bool  # the server did not choose where answers end

    @property
    def workload(self) -> str:
        """Without its file's name, which says nothing of the contents."""
        unnamed = self.settings.copy()
        unnamed["prompt_file"] = unnamed["prompt_file"] and "a file"
        unnamed["replay"] = unnamed["replay"] and "a file"
        return workload_name(unnamed, self.number)

    @property
    def digest(self) -> str | None:
        return self.settings["replay_digest"] or self.settings["prompt_digest"]

    @property
    def file_name(self) -> str:
        return PurePath(self.settings["replay"] or self.settings["prompt_file"] or "").name

    def asked(self, side: _Tokens) -> Lengths | None:
        return asked_lengths(self.settings, side, self.number)

    def mean(self, side: _Tokens) -> float | None:
        return ratio(self.row[side], self.row["completed"])

    def spread(self, side: _Tokens) -> float:
        """The standard deviation of a request's tokens, over their mean."""
        if pairing := self.row["pairing"]:
            return pairing["prompt_spread"] if side == "prompt_tokens" else pairing["output_spread"]
        asked = self.asked(side)
        if not asked or (side == "output_tokens" and not self.fixed_output):
            return _FILE_SPREAD
        return (asked.most - asked.least) / (asked.most + asked.least) / math.sqrt(3)


def sent_loads(summary: Summary) -> list[SentLoad]:
    if not summary["loads"]:
        return []
    assert summary["run"], "it has loads, but no run"
    run = summary["run"]["load"]
    numbers = {entry["name"]: entry["load"] for entry in run["loads"]}
    fixed_output = not run["server"] or run["server"]["fixed_output"]
    return [SentLoad(row, run["settings"], numbers[row["name"]], fixed_output) for row in summary["loads"]]


def other_work(a: SentLoad, b: SentLoad) -> str | None:
    """A note on why their figures cannot be set against each other; None if they can."""
    if _other_arrivals(a, b) or _asked_for_other(a, b):
        return notes.OTHER_TRAFFIC
    if not _drawn_alike(a, b):
        return notes.OTHER_TRAFFIC if any(differs(a.mean(side), b.mean(side)) for side in _SIDES) else None
    if a.row["tokens_estimated"] != b.row["tokens_estimated"]:  # the client's count is not the server's
        return None
    if any(differs(b.mean(side), a.mean(side), _by_chance(a, b, side)) for side in _SIDES):
        return notes.OTHER_LENGTHS
    return None


def same_requests(a: Load, b: Load) -> bool:
    """Whether they asked for the same lengths in the same order and, in an open loop, at the same times."""
    one, other = a["pairing"], b["pairing"]
    if not one or not other or a["sent"] != b["sent"] or one["lengths_digest"] != other["lengths_digest"]:
        return False
    if len(one["arrivals_ms"]) != len(other["arrivals_ms"]):
        return False
    times_ms = zip(one["arrivals_ms"], other["arrivals_ms"], strict=True)
    return all(abs(a_ms - b_ms) <= _SAME_ARRIVAL_MS for a_ms, b_ms in times_ms)


def _other_arrivals(a: SentLoad, b: SentLoad) -> bool:
    if a.row["rate"]:
        return a.settings["burstiness"] != b.settings["burstiness"]
    if a.row["concurrency"]:
        return False
    return a.row["speed"] != b.row["speed"] or a.row["sent"] != b.row["sent"]


def _asked_for_other(a: SentLoad, b: SentLoad) -> bool:
    if sharing(a.settings) != sharing(b.settings) or (a.digest and b.digest and a.digest != b.digest):
        return True
    return any(a.asked(side) and b.asked(side) and a.asked(side) != b.asked(side) for side in _SIDES)


def _drawn_alike(a: SentLoad, b: SentLoad) -> bool:
    """An older run has no digest. Its file's name then allows for chance, and the lengths must bear it out."""
    if a.workload != b.workload:
        return False
    if a.digest and b.digest:
        return True
    return bool(a.settings["replay"]) or a.file_name == b.file_name


def _by_chance(a: SentLoad, b: SentLoad, side: _Tokens) -> float:
    """How far the mean lengths of one workload may differ, as a fraction."""
    server_chose = side == "output_tokens" and not (a.fixed_output and b.fixed_output)
    if _same_draws(a, b) and not server_chose:
        return 0
    variance = sum(load.spread(side) ** 2 / max(1, load.row["completed"]) for load in (a, b))
    return _CHANCE_ERRORS * math.sqrt(variance)


def _same_draws(a: SentLoad, b: SentLoad) -> bool:
    """Whether the same requests completed."""
    if a.row["failed"] or b.row["failed"] or a.row["sent"] != b.row["sent"]:
        return False
    if a.settings["replay"]:
        return True
    if a.row["pairing"] and b.row["pairing"]:
        return a.row["pairing"]["lengths_digest"] == b.row["pairing"]["lengths_digest"]
    return a.settings["seed"] == b.settings["seed"] and not (a.row["probe"] or b.row["probe"])

"""The result of `harness tune` as it appears in the JSON output, where unknown is None."""

from typing import Literal, TypedDict

from harness.analysis.base.errors import Notice
from harness.analysis.runfolder.load import RecordedSlo

TuneGoal = Literal["tokens_per_s", "goodput", "ttft", "tpot", "e2e", "j_per_token", "cost"]
TrialStatus = Literal["done", "dropped", "failed", "timed_out", "out_of_memory"]
Conclusion = Literal[
    "confirmed",
    "baseline",  # the baseline is the best, so there was nothing to confirm
    "within_noise",
    "worse",
    "missed_slo",  # in a fresh run
    "unchecked",  # there are too few fresh runs for an interval
]


class Measurement(TypedDict):
    """One run of one setting. With several loads or cells, a figure is their geometric mean."""

    run: str  # its folder, relative to the output folder
    status: TrialStatus
    error: str | None
    figures: dict[TuneGoal, float | None]  # latencies are medians in ms, and cost is of a million output tokens
    slo_share: float | None  # of its worst load or cell
    meets_slo: bool | None  # None without an SLO or a result
    hardware: str | None  # the kind of GPU, or with none the CPU
    node: str | None  # Ray's id of where it ran
    wall_s: float
    has_report: bool


class Trial(Measurement):
    name: str
    settings: dict[str, str]
    reason: str | None  # the diagnosis's, if it proposed this
    value: float | None  # of the goal
    ranked: bool  # it is done, and on the baseline's kind of hardware
    pareto: bool  # no other ranked trial is as good in latency, throughput and joules, and better in one
    greedy_agreement: float | None  # the share of greedy answers that equal the baseline's, token for token


class Round(TypedDict):
    """A fresh run of each side."""

    baseline: Measurement
    winner: Measurement


class Gain(TypedDict):
    """A figure in the fresh runs. `change` is winner / baseline - 1, so a faster latency's is negative."""

    baseline: float | None
    winner: float | None
    change: float | None
    low: float | None  # a 95% interval
    high: float | None


class Best(Gain):
    """Its figures are the goal's."""

    name: str
    settings: dict[str, str]
    confirmed: bool  # the whole interval is on the better side, and each fresh run met the SLO
    verdict: Conclusion
    others: dict[TuneGoal, Gain]
    greedy_agreement: float | None
    command: str  # runs this setting
    rounds: list[Round]


class Tuning(TypedDict):
    label: str
    goal: TuneGoal
    slo: RecordedSlo | None
    complete: bool  # False if it was interrupted or ran out of time
    headlines: list[str]
    trials: list[Trial]  # the baseline first
    untried: list[dict[str, str]]
    best: Best | None  # None if no trial ran within the SLO
    warnings: list[Notice]

"""A watched server as it appears in the JSON output, besides its row of `loads`. Unknown is None."""

from typing import Literal, TypedDict

from harness.analysis.schema.serving import Percentiles

# stalled: it held requests, and took no step. unread: its metrics do not cover the time.
PeriodState = Literal["busy", "idle", "stalled", "unread"]
LimitKind = Literal["slots", "token_budget", "kv_cache"]


class PeriodFigures(TypedDict):
    """As in a row of `loads`."""

    duration_s: float | None
    completed: int | None
    prompt_tokens: int | None
    output_tokens: int | None
    cached_share: float | None
    requests_per_s: float | None
    tokens_per_s: float | None
    input_tokens_per_s: float | None
    ttft_ms: Percentiles | None
    tpot_ms: Percentiles | None
    itl_ms: Percentiles | None
    e2e_ms: Percentiles | None
    slo_share: float | None  # from histograms, only where the next two agree
    slo_share_low: float | None
    slo_share_high: float | None
    meets_slo: bool | None
    energy_j: float | None
    mean_w: float | None
    j_per_output_token: float | None


class Period(PeriodFigures):
    """A row of `periods`."""

    start_ns: int  # Unix time
    end_ns: int
    basis: Literal["metrics", "steps"]  # of its requests and latencies
    state: PeriodState
    worst: bool
    waiting_mean: float | None
    running_mean: float | None
    kv_cache_usage_max: float | None
    preemptions: float | None
    restarts: int
    missed_readings: int


class TimeShares(TypedDict):
    """Of the time that requests spent in the engine."""

    queue: float
    prefill: float
    decode: float


class BindingLimit(TypedDict):
    """What most often kept waiting requests out."""

    kind: LimitKind
    time_share: float  # of the watched time, for the mean engine
    slots: int | None  # where they bind
    inferred: bool  # from how many requests were running, since the server does not tell this limit


class WatchedEngine(TypedDict):
    name: str
    completed: int | None
    tokens_per_s: float | None
    waiting_mean: float
    running_mean: float


class UndecidedLimit(TypedDict):
    """One of the SLO's that the metrics cannot tell exactly."""

    latency: str  # ttft, tpot or e2e
    measured: bool  # the server has a histogram of it, and the limit lies inside a bucket with these ends
    low_ms: float | None
    high_ms: float | None


class WatchFacts(TypedDict):
    """The summary's `watch`: what only a server's metrics tell."""

    restarts: int
    missed_readings: int
    unread_s: float  # of the watch, which its figures leave out
    balancer: bool  # then no figure of the server is known
    idle_share: float | None  # of the watched time
    time_shares: TimeShares | None
    limit: BindingLimit | None
    prompt_lengths: Percentiles | None  # in tokens
    output_lengths: Percentiles | None
    prefill_token_ms: float | None  # these two only where the server has its total times, and no histograms
    decode_token_ms: float | None
    undecided: list[UndecidedLimit]
    engines: list[WatchedEngine]  # empty for one

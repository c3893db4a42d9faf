"""Whether a load's speculation pays, against the same server without it. All of it is predicted. Unknown is None."""

from typing import Literal, TypedDict

# `pays` and `costs` hold over the whole interval.
PayoffVerdict = Literal["pays", "costs", "too_close", "unknown"]
DraftBasis = Literal["recorded", "traced", "counted", "assumed", "no_model"]


class PayoffChange(TypedDict):
    """With speculation, against none: -0.3 is 30% less."""

    change: float
    low: float
    high: float


class BreakEven(TypedDict):
    """The acceptance above which speculation pays. None where it would not even if every drafted token held."""

    tokens_per_step: float | None
    tokens_per_step_low: float | None
    tokens_per_step_high: float | None
    accepted_share: float | None  # of the drafted tokens


class Payoff(TypedDict):
    time: PayoffVerdict  # by `e2e`
    energy: PayoffVerdict  # by `j_per_token`
    why_unknown: str | None  # sentences, with what would answer it
    e2e: PayoffChange | None  # these three are of means
    tpot: PayoffChange | None
    ttft: PayoffChange | None
    j_per_token: PayoffChange | None  # with idle power
    j_above_idle: PayoffChange | None
    time_break_even: BreakEven | None
    energy_break_even: BreakEven | None
    draft_share: float | None  # of a decode step's time on the GPU, with the verification
    draft_basis: DraftBasis | None
    kept_graph_tokens: int | None  # the other server's largest graph, where it is not the one that vLLM would derive
    requests: int | None  # that were simulated; of a long load, a stretch

"""What it takes to prefill a part of a prompt, by the run's own steps and cost model."""

from collections.abc import Iterable

import numpy as np

from harness.analysis.powerlog.model import Floats
from harness.analysis.schema.cache import PrefillPrice
from harness.analysis.schema.serving import CostModel
from harness.analysis.serving.steps import JoinedSteps, step_work, sum_by_step
from harness.analysis.steptime.gputime import is_gpu_bound
from harness.analysis.steptime.leastsquares import columns, fit_times
from harness.analysis.steptime.shapes import MeasuredTimes
from harness.analysis.trace.arrays import Ints

_FEWEST_STEPS = 5
_MOST_STEPS = 20_000  # of one load and replica
_LEAST_EXPLAINED = 0.1  # of those steps' time. With less, their tokens hardly show in it
_WIDEST_INTERVAL = 0.7  # of a token's joules. Where every moment has a like mix of work, they cannot be told
_SPREAD = 2  # steps must differ this much in their tokens to tell a step's own time from its tokens'


def measured_price(loads: Iterable[JoinedSteps], cost_model: CostModel | None) -> PrefillPrice:
    token_s, pair_s = _times_s(loads) or (None, None)
    fit = cost_model["j_per_prefill_token"] if cost_model else None
    is_sure = fit is not None and fit["high"] - fit["low"] < _WIDEST_INTERVAL * fit["value"]
    return PrefillPrice(token_s=token_s, pair_s=pair_s, token_j=fit["value"] if fit and is_sure else None, pair_j=None)


def total(start: Ints, end: Ints, of_token: float | None, of_pair: float | None) -> float | None:
    """The price of these parts of prompts."""
    tokens = (end - start).astype(float)
    if not tokens.any():
        return 0.0
    return None if of_token is None else float(tokens @ (of_token + (of_pair or 0) * (start + tokens / 2)))


def _times_s(loads: Iterable[JoinedSteps]) -> tuple[float, float] | None:
    """Of a token and of a pair. None if too few steps show them: those that wait for the host hide their tokens."""
    samples = np.vstack([np.empty((0, 4)), *map(_prompt_steps, loads)])
    if len(samples) < _FEWEST_STEPS:
        return None
    tokens, pairs, added_s, whole_s = samples.T
    has_constant = tokens.max() >= _SPREAD * tokens.min()
    _, token_s, pair_s = fit_times(columns(has_constant, tokens, pairs), added_s).tolist()
    explained_s = token_s * tokens.sum() + pair_s * pairs.sum()
    return (token_s, pair_s) if explained_s > _LEAST_EXPLAINED * whole_s.sum() else None


def _prompt_steps(joined: JoinedSteps) -> Floats:
    """A row for each that the device bounds: its prefill tokens, their pairs, the time that they added, and its own."""
    steps, spans = joined.steps, joined.spans
    tail_s, host_s = (steps.end_ns - steps.host_end_ns) / 1e9, (steps.host_end_ns - steps.host_start_ns) / 1e9
    on_cpu = not tail_s.any()
    is_bound = on_cpu | is_gpu_bound(MeasuredTimes(host_s, host_s, host_s, host_s, tail_s, host_s))
    at = np.flatnonzero((steps.prefill_tokens > 0) & is_bound & (joined.stall_s == 0))
    at = at[:: 1 + len(at) // _MOST_STEPS]
    squares = sum_by_step(spans.first_step, spans.end_step, spans.prefill_tokens.astype(float) ** 2, len(tail_s))
    pairs = step_work(steps, spans)[2] - squares / 2
    return columns(steps.prefill_tokens[at], pairs[at], joined.prefill_s[at], joined.time_s[at])

"""What it takes to prefill a part of a prompt, by the run's own steps and cost model."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from harness.analysis.powerlog.model import Floats
from harness.analysis.serving.steps import JoinedSteps, step_work, sum_by_step
from harness.analysis.steptime.gputime import is_gpu_bound
from harness.analysis.steptime.leastsquares import columns, fit_times
from harness.analysis.steptime.shapes import MeasuredTimes
from harness.analysis.trace.arrays import Ints

_FEWEST_STEPS = 5
_MOST_STEPS = 20_000  # of one load and replica
_LEAST_EXPLAINED = 0.1  # of those steps' time. With less, their tokens hardly show in it
_SPREAD = 2  # steps must differ this much in their tokens to tell a step's own time from its tokens'


@dataclass(frozen=True)
class PrefillTime:
    token_s: float
    attention_pair_s: float

    @classmethod
    def fit(cls, loads: Iterable[JoinedSteps]) -> Self | None:
        """None if too few steps show it. Those that wait for the host take as long with fewer tokens."""
        samples = np.vstack([np.empty((0, 4)), *map(_prompt_steps, loads)])
        if len(samples) < _FEWEST_STEPS:
            return None
        tokens, pairs, added_s, whole_s = samples.T
        has_constant = tokens.max() >= _SPREAD * tokens.min()
        _, token_s, pair_s = fit_times(columns(has_constant, tokens, pairs), added_s).tolist()
        explained_s = token_s * tokens.sum() + pair_s * pairs.sum()
        return cls(token_s, pair_s) if explained_s > _LEAST_EXPLAINED * whole_s.sum() else None

    def total_ms(self, start: Ints, end: Ints) -> float:
        """Of these parts of prompts. A token attends to all before it."""
        tokens = (end - start).astype(float)
        return 1e3 * float(tokens @ (self.token_s + self.attention_pair_s * (start + tokens / 2)))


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

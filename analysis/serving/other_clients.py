"""The work that a server did for other clients during a load, which is in that load's latencies and joules."""

import numpy as np

from harness.analysis.schema.serving import OtherTraffic
from harness.analysis.serving.replicas import ServedSteps
from harness.analysis.serving.requests import TimedRequests

# Less is a health check, or the last of the warm-up.
_LEAST_SHARE, _LEAST_TOKENS = 0.01, 32


def other_traffic(timed: TimedRequests, served: ServedSteps | None) -> OtherTraffic | None:
    """None where none was seen. A watch has no requests of its own."""
    if not timed.from_client:
        return None
    found = _in_steps(served) if served else _in_counters(timed)
    if not found or found["share"] < _LEAST_SHARE or found["prompt_tokens"] + found["output_tokens"] < _LEAST_TOKENS:
        return None
    return found


def _in_steps(served: ServedSteps) -> OtherTraffic:
    prompt_tokens = output_tokens = all_tokens = 0
    for joined in (one.joined for one in served.replicas):
        spans = joined.spans
        theirs = np.flatnonzero(spans.request == len(joined.queued_s))
        steps = (spans.end_step - spans.first_step)[theirs].astype(np.int64)
        prompt_tokens += int(steps @ spans.prefill_tokens[theirs])
        output_tokens += round(float(steps @ (spans.growth(theirs) - spans.prefill_tokens[theirs])))
        all_tokens += int(joined.steps.prefill_tokens.sum() + joined.steps.decode_tokens.sum())
    share = (prompt_tokens + output_tokens) / max(all_tokens, 1)
    return OtherTraffic(basis="steps", prompt_tokens=prompt_tokens, output_tokens=output_tokens, share=share)


def _in_counters(timed: TimedRequests) -> OtherTraffic | None:
    """A request whose tokens the server did not tell is taken to have had all that it asked for."""
    metrics = timed.entry["metrics"]
    if not metrics or metrics["output_tokens"] is None:
        return None
    is_told = timed.completed & ~timed.column("estimated").to_numpy(bool)

    def beyond_ours(name: str, counted: float | None) -> int:
        told, asked = timed.numbers(name), timed.numbers(f"asked_{name}")
        ours = np.where(is_told, told, asked).sum()
        return max(round(counted - ours), 0) if counted and np.isfinite(ours) else 0

    output_tokens = beyond_ours("output_tokens", metrics["output_tokens"])
    if not output_tokens:  # a chat template's tokens alone can make the prompts longer than asked
        return None
    prompt_tokens = beyond_ours("prompt_tokens", metrics["prompt_tokens"])
    share = (prompt_tokens + output_tokens) / (metrics["output_tokens"] + (metrics["prompt_tokens"] or 0))
    return OtherTraffic(basis="metrics", prompt_tokens=prompt_tokens, output_tokens=output_tokens, share=share)

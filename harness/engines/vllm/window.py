"""How long a job's prompts and outputs are, given that vLLM spreads a batch's prefill over several steps."""

import math
from dataclasses import dataclass
from typing import Any

from harness.config.jobs import Job


@dataclass(frozen=True)
class JobWindow:
    prompts: list[list[int]]
    output_tokens: int
    decode_steps: int | None  # how many decode steps count; None is all of them


def plan_window(job: Job, prompts: list[list[int]], scheduler: Any, draft_tokens: int = 0) -> JobWindow:
    """`prompts` are already longer by `job.skip_tokens`; `scheduler` is vLLM's SchedulerConfig.

    The first requests decode while the last are still being prefilled. They need outputs long enough to last through
    that and the window, or the mixed and decode steps would be smaller than in a whole generation. In
    each of them a request may accept all of its `draft_tokens`.
    """
    whole = job.scenario.output_tokens
    if job.decode_steps is None:
        return JobWindow(prompts, whole - job.skip_tokens, None)
    steps = _most_prefill_steps([len(prompt) for prompt in prompts], scheduler) + job.decode_steps
    output_tokens = min(whole, steps * (1 + draft_tokens))
    if output_tokens == whole and not job.skip_tokens:
        return JobWindow(prompts, whole, None)
    # A late window starts earlier rather than outgrow the whole generation, which is known to fit the model.
    excess = max(0, job.skip_tokens + output_tokens - whole)
    return JobWindow([prompt[: len(prompt) - excess] for prompt in prompts], output_tokens, job.decode_steps)


def _most_prefill_steps(lengths: list[int], scheduler: Any) -> int:
    room: int = max(1, scheduler.max_num_batched_tokens - (len(lengths) - 1))  # the others may each be decoding
    longest_chunk: int = scheduler.long_prefill_token_threshold
    if 0 < longest_chunk < max(lengths):
        return math.ceil(sum(lengths) / room) + math.ceil(max(lengths) / longest_chunk)
    if scheduler.enable_chunked_prefill:
        return math.ceil(sum(lengths) / room)
    return math.ceil(len(lengths) / max(1, room // max(lengths)))

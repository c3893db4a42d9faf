"""One generation on an engine whose own scheduler forms the steps: what it is asked for, and the records of it."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from harness.analysis.runfolder.range_names import scenario_name
from harness.analysis.runfolder.records import Request, Step, phase_of
from harness.config import prompts
from harness.config.jobs import Job
from harness.steplog.generation import WorkerOrders, WorkerStep

OUT_OF_MEMORY = re.compile(r"out of memory|OutOfMemoryError|MemoryError|can't allocate memory|ALLOC_FAILED", re.I)


@dataclass(frozen=True)
class JobWindow:
    prompts: list[list[int]]
    output_tokens: int
    decode_steps: int | None  # how many decode steps count; None is all of them


def job_window(job: Job, prompts: list[list[int]], prefill_steps: int, draft_tokens: int = 0) -> JobWindow:
    """`prompts` are already longer by `job.skip_tokens`. A request gets tokens in at most `prefill_steps` with prompts.

    The first requests may decode while the last are still being prefilled. They need outputs long enough to last
    through that and the window, or the mixed and decode steps would be smaller than in a whole generation. In
    each of them a request may accept all of its `draft_tokens`.
    """
    whole = job.scenario.output_tokens
    if job.decode_steps is None:
        return JobWindow(prompts, whole - job.skip_tokens, None)
    output_tokens = min(whole, (prefill_steps + job.decode_steps) * (1 + draft_tokens))
    if output_tokens == whole and not job.skip_tokens:
        return JobWindow(prompts, whole, None)
    # A late window starts earlier rather than outgrow the whole generation, which is known to fit the model.
    excess = max(0, job.skip_tokens + output_tokens - whole)
    return JobWindow([prompt[: len(prompt) - excess] for prompt in prompts], output_tokens, job.decode_steps)


def worker_orders(job: Job, window: JobWindow) -> WorkerOrders:
    name, size = job.scenario.name, job.batch_size
    return WorkerOrders(
        scenario_range=scenario_name(name, size, warmup=job.warmup),
        setup_range=scenario_name(name, size, warmup=True),
        prefill_is_setup=job.skip_tokens > 0,
        decode_steps=window.decode_steps,
    )


def step_record(on_ranks: Sequence[WorkerStep]) -> Step:
    """It lasts from its start on the first rank to its end on the last."""
    first = on_ranks[0]
    return Step(
        phase=phase_of(first.prefill_tokens, first.decode_tokens),
        prefill_tokens=first.prefill_tokens,
        decode_tokens=first.decode_tokens,
        requests=first.requests,
        context_tokens=first.context_tokens,
        start_ns=min(step.start_ns for step in on_ranks),
        end_ns=max(step.end_ns for step in on_ranks),
        setup=first.setup,
        drafted_tokens=first.drafted_tokens,
    )


def with_texts(
    requests: Sequence[Request], answers: Sequence[Sequence[int]], job: Job, seed: int, tokenizer: Any
) -> tuple[Request, ...]:
    if not job.scenario.has_text:
        return tuple(requests)
    return tuple(
        replace(request, input_text=text, output_text=tokenizer.decode(list(answer), skip_special_tokens=True))
        for request, text, answer in zip(requests, prompts.texts(job, seed), answers, strict=True)
    )


def some_waited(steps: Sequence[Step]) -> bool:
    """Small steps alone are no sign: a short answer may end before the last prompt's turn in a chunked prefill."""
    after_a_decode = itertools.dropwhile(lambda step: step.prefill_tokens, steps)
    return any(step.prefill_tokens for step in after_a_decode)

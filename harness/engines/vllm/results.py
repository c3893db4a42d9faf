"""Turns vLLM's outputs and the workers' steps into a run's records, and checks them against the plan."""

from collections.abc import Iterator, Sequence
from typing import Any

from harness import prompts
from harness.analysis.errors import Notice
from harness.analysis.records import Generation, Request, Step, phase_of
from harness.engines import Job
from harness.engines.vllm.layout import require, unknown_layout
from harness.engines.vllm.window import Window


def request_record(output: Any, submitted_ns: int, received_ns: int) -> Request:
    """`output` is a finished RequestOutput. Its arrival is in Unix seconds; its tokens are on the engine's clock."""
    require(output.metrics, "arrival_time", "first_token_latency", "first_token_ts", "last_token_ts")
    times, answer = output.metrics, output.outputs[0]
    count = len(answer.token_ids)
    return Request(
        prompt_tokens=len(output.prompt_token_ids),
        output_tokens=count,
        ttft_ms=(times.arrival_time - submitted_ns / 1e9 + times.first_token_latency) * 1e3,
        tpot_ms=(times.last_token_ts - times.first_token_ts) * 1e3 / (count - 1) if count > 1 else None,
        e2e_ms=(received_ns - submitted_ns) / 1e6,
        done_reason=answer.finish_reason,
        cached_tokens=output.num_cached_tokens,
        output_digest=prompts.digest(answer.token_ids),
    )


def step_records(ranks: Sequence[Sequence[Sequence[int]]]) -> tuple[Step, ...]:
    """Ranks run the same steps. Each lasts from its start on the first of them to its end on the last."""
    if not ranks[0] or any(len(steps) != len(ranks[0]) for steps in ranks):
        raise unknown_layout("its steps do not all pass through each worker's execute_model")
    records = []
    for rows in zip(*ranks, strict=True):
        prefill, decode, requests, context, setup, _, _ = rows[0]
        start_ns, end_ns = min(row[-2] for row in rows), max(row[-1] for row in rows)
        phase = phase_of(prefill, decode)
        records.append(Step(phase, prefill, decode, requests, context, start_ns, end_ns, setup=bool(setup)))
    return tuple(records)


def departures(job: Job, window: Window, generation: Generation) -> Iterator[Notice]:
    """Where the generation was not what was planned."""
    cell = f"{job.scenario.name} bs={job.batch_size}"
    steps, requests = generation.steps, generation.requests
    full_length = all(request.done_reason != "stop" for request in requests)
    remedy = "Raise vllm.gpu_memory_utilization, or use a smaller batch."
    if generation.repeat.preemptions:
        message = f"{cell}: the KV cache was full, so vLLM preempted requests and prefilled them again. {remedy}"
        yield Notice(code="preempted", message=message)
    elif full_length and _ran_in_turns(job, steps):
        message = f"{cell}: no step served the whole batch, so its requests ran in turns. {remedy}"
        yield Notice(code="partial_batch", message=message)

    cached = sum(request.cached_tokens or 0 for request in requests)
    counts = [("prefill", sum(step.prefill_tokens for step in steps), sum(map(len, window.prompts)) - cached)]
    if full_length:  # after an end of text, a scheduler that runs ahead has already launched one more step
        outputs = job.batch_size * window.output_tokens
        counts.append(("decode", sum(step.decode_tokens for step in steps), outputs - job.batch_size))
        counts.append(("output", sum(request.output_tokens or 0 for request in requests), outputs))
    if differences := [f"{got:,} {kind} tokens, not {planned:,}" for kind, got, planned in counts if got != planned]:
        message = (
            f"{cell}: vLLM ran {'; '.join(differences)}. Preemption and speculative decoding change these counts; "
            "figures per token use what ran."
        )
        yield Notice(code="token_count", message=message)


def _ran_in_turns(job: Job, steps: Sequence[Step]) -> bool:
    """Prompts waited through a decode step. It is no sign that a short answer ended before the last prompt began."""
    decode = [number for number, step in enumerate(steps) if not step.prefill_tokens]
    waited = bool(decode) and any(step.prefill_tokens for step in steps[decode[0] :])
    return waited and max(step.requests for step in steps) < job.batch_size

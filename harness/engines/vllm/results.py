"""Turns vLLM's outputs and the workers' steps into a run's records."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from harness.analysis.base.errors import Notice
from harness.analysis.runfolder.records import Generation, Request, Step
from harness.config import prompts
from harness.config.jobs import Job
from harness.engines.scheduled import some_waited, step_record
from harness.engines.vllm.layout import require, unknown_layout
from harness.steplog.generation import WorkerStep

_STEPS_IN_FLIGHT = 2  # with async scheduling, this many may be scheduled before a request arrives and start after it
_ONE_MORE = 2  # one more request at most doubles the blocks in use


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


def queued_ns(output: Any) -> int:
    """When the scheduler got a request, at the latest. Its first token has a time on both clocks, which joins them."""
    require(output.metrics, "queued_ts")
    times = output.metrics
    return int((times.arrival_time + times.first_token_latency - (times.first_token_ts - times.queued_ts)) * 1e9)


def step_records(ranks: Sequence[Sequence[WorkerStep]]) -> tuple[Step, ...]:
    """Ranks run the same steps."""
    if not ranks[0] or any(len(steps) != len(ranks[0]) for steps in ranks):
        raise unknown_layout("its steps do not all pass through each worker's execute_model")
    return tuple(step_record(on_ranks) for on_ranks in zip(*ranks, strict=True))


class BatchLimits(NamedTuple):
    """What can keep a request of a batch waiting."""

    slots: int | None = None  # max_num_seqs
    blocks: int | None = None  # of the KV cache
    fixed_cache: bool = False  # its size is given in bytes, so vLLM ignores gpu_memory_utilization


def batch_warning(
    job: Job, generation: Generation, limits: BatchLimits, last_queued_ns: int | None = None
) -> Notice | None:
    """Whether vLLM could not keep the whole batch running. `last_queued_ns` is for a batch that was not held."""
    cell = job.cell.label
    room = "vllm.args.kv_cache_memory_bytes" if limits.fixed_cache else "vllm.gpu_memory_utilization"
    remedy = f"Use a smaller batch, or give the KV cache more room with {room}."
    if generation.repeat.preemptions:
        message = f"{cell}: the KV cache was full, so vLLM preempted requests and prefilled them again. {remedy}"
        return Notice(code="preempted", message=message)
    steps: Sequence[Step] = generation.steps
    if last_queued_ns is not None:  # a request that has not arrived is not waiting
        steps = [step for step in steps if step.start_ns > last_queued_ns][_STEPS_IN_FLIGHT:]
    if some_waited(steps):
        if limits.slots and limits.slots < job.batch_size:
            remedy = f"max_num_seqs is {limits.slots}: raise it to {job.batch_size}, or use a smaller batch."
        elif limits.blocks and _ONE_MORE * (generation.repeat.kv_peak_blocks or limits.blocks) < limits.blocks:
            remedy = "The KV cache had room, so see the scheduler's limits in vllm.args."
        message = f"{cell}: some requests waited while others were decoded, so its steps are smaller. {remedy}"
        return Notice(code="partial_batch", message=message)
    return None

#!/usr/bin/env python3
"""Times the server hook alone, and on a GPU checks its clock against the host's. Prints one JSON object.

The steps are made up, and serve 64 requests, of which every fourth step replaces one. A loop keeps the hook's code
warm, so between a real engine's steps it takes longer.
"""

import json
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

STEPS, BATCH, PROMPT_TOKENS = 4000, 64, 1000


def schedules() -> Iterator[SimpleNamespace]:
    computed: dict[str, int] = {}
    for step in range(STEPS):
        names = [f"cmpl-{step}-0-0123abcd"] if step % 4 == 0 else []
        finished = {next(iter(computed))} if names and len(computed) == BATCH else set()
        computed = {name: tokens for name, tokens in computed.items() if name not in finished}
        prompt = [0] * PROMPT_TOKENS
        yield SimpleNamespace(
            num_scheduled_tokens=dict.fromkeys(computed, 1) | dict.fromkeys(names, PROMPT_TOKENS),
            scheduled_new_reqs=[
                SimpleNamespace(req_id=n, prompt_token_ids=prompt, num_computed_tokens=0) for n in names
            ],
            scheduled_cached_reqs=SimpleNamespace(req_ids=list(computed), num_computed_tokens=list(computed.values())),
            finished_req_ids=finished,
            preempted_req_ids=None,
        )
        computed = {name: tokens + 1 for name, tokens in computed.items()} | dict.fromkeys(names, PROMPT_TOKENS)


def hook_cost() -> dict[str, float | None]:
    import torch

    from harness.engines.vllm.inside import hook
    from harness.engines.vllm.inside.adapter import StepLogAdapter
    from harness.steplog.clock import clock_of
    from harness.steplog.writer import StepLogWriter, claim_replica

    on_gpu = torch.cuda.is_available()
    clock = clock_of(torch.device("cuda:0" if on_gpu else "cpu"))
    worker = SimpleNamespace(execute_model=lambda _: None, sample_tokens=lambda: None)
    step_hook, engine_ns, writer_ns = hook.attach(worker), 0, 0
    with tempfile.TemporaryDirectory() as folder:
        writer = StepLogWriter(Path(folder), claim_replica(Path(folder)), clock)
        step_hook.listener = StepLogAdapter(writer)
        for step, schedule in enumerate(schedules()):
            began_ns = time.perf_counter_ns()
            worker.execute_model(schedule)
            worker.sample_tokens()
            launched_ns = time.perf_counter_ns()
            if step % 20 == 0:
                writer.write()
            engine_ns += launched_ns - began_ns
            writer_ns += time.perf_counter_ns() - launched_ns
    if step_hook.error:
        raise step_hook.error
    return {
        "engine_thread_us_per_step": engine_ns / STEPS / 1e3,
        "writer_thread_us_per_step": writer_ns / STEPS / 1e3,
        "clock_error_us": statistics.median(clock_error_ns(clock) for _ in range(20)) / 1e3 if on_gpu else None,
    }


def clock_error_ns(clock: Any) -> int:
    """The clock is read while later work keeps the GPU busy. The reference is when the host saw the event pass."""
    import torch

    matrix = torch.ones(8192, 8192, dtype=torch.bfloat16, device="cuda")
    matrix @ matrix
    event = clock.mark(time.time_ns())
    for _ in range(40):
        matrix @ matrix
    event.synchronize()
    seen_ns = time.time_ns()
    error_ns: int = abs(clock.read_ns(event) - seen_ns)
    torch.cuda.synchronize()
    return error_ns


if __name__ == "__main__":
    print(json.dumps(hook_cost()))

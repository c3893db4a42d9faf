#!/usr/bin/env python3
"""Shows what each part of harness's measurement adds to a vLLM generation, as a Markdown table.

Usage: gpu_vllm_overhead.py [SECONDS]    how long each cell runs; 20 by default

A host's speed drifts over seconds, so short generations take turns in a shuffled order. Our engine runs with none, some
and all of its instruments, and two processes with no harness in them run beside it. Each figure is the mean change from
that turn's generation without instruments, with its 95% interval.
"""

import contextlib
import functools
import math
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator

import psutil
from bare_generate import take_stdout
from bare_vllm import CACHE_BYTES, Bare, Timer, bare_processes, power_sampler
from latency_goal import change_over_cells

from harness.analysis.runfolder.profile import Profile, Scenario, Vllm
from harness.config.jobs import Job

CELLS = [(1, 1, 64), (16, 1, 64), (256, 1, 64), (1, 640, 1), (16, 640, 1)]  # batch size, tokens in, tokens out


def profile(*, on_gpu: bool) -> Profile:
    shared = Vllm(hold_batch=False, gpu_memory_utilization=0.25, args={"kv_cache_memory_bytes": CACHE_BYTES})
    settings = shared if on_gpu else Vllm(hold_batch=False, gpu_memory_utilization=0.1)
    return Profile(name="overhead", engine="vllm", scenarios=[scenario(640, 64)], batch_sizes=[256], vllm=settings)


def scenario(prompt: int, output: int) -> Scenario:
    return Scenario(name=f"prefill{prompt}_decode{output}", prompt_tokens=prompt, output_tokens=output)


@contextlib.contextmanager
def engines() -> Iterator[tuple[Bare, list[Timer]]]:
    from vllm.platforms import current_platform

    on_gpu = not current_platform.is_cpu()
    settings = profile(on_gpu=on_gpu)
    # A forked engine holds the bare processes' input open, so it must end before they can.
    with bare_processes(settings, on_gpu=on_gpu) as others, contextlib.closing(Bare(settings)) as bare:
        yield bare, others


def ways(
    bare: Bare, others: list[Timer], sampler: psutil.Process, size: int, prompt: int, output: int
) -> dict[str, Callable[[], float]]:
    """The first is the baseline. A prefill alone is run twice, and the second counts, as a repeat follows a warm-up."""
    calls = 2 if output == 1 else 1

    def with_statistics() -> float:
        return [bare.generate_ms(size, prompt, output, held=False) for _ in range(calls)][-1]

    def plain() -> float:
        with bare.without_statistics():
            return with_statistics()

    def with_hook() -> float:
        return bare.reported_ms([Job(scenario(prompt, output), size, random.randrange(10**6))] * calls)

    def with_sampler() -> float:
        sampler.resume()
        try:
            return with_hook()
        finally:
            sampler.suspend()

    def apart(times_ms: Timer) -> float:
        return times_ms(size, prompt, output, calls)[-1]

    ours = {"Plain": plain, "Statistics": with_statistics, "And hook": with_hook, "And sampler": with_sampler}
    return ours | {f"Bare process {n}": functools.partial(apart, other) for n, other in enumerate(others, 1)}


def take_turns(runs: dict[str, Callable[[], float]], seconds: float) -> dict[str, list[float]]:
    """The first turn is a warm-up."""
    times_ms: dict[str, list[float]] = {name: [] for name in runs}
    end = math.inf
    while time.monotonic() < end or len(times_ms["Plain"]) < 4:
        for name in random.sample(list(runs), len(runs)):
            times_ms[name].append(runs[name]())
        end = min(end, time.monotonic() + seconds)
    return {name: values[1:] for name, values in times_ms.items()}


def table(bare: Bare, others: list[Timer], sampler: psutil.Process, seconds: float) -> Iterator[str]:
    sampler.suspend()
    for number, (size, prompt, output) in enumerate(CELLS):
        times_ms = take_turns(ways(bare, others, sampler, size, prompt, output), seconds)
        plain = times_ms.pop("Plain")
        if not number:
            yield f"| Tokens in, out | Batch | Turns | Plain, ms | {' | '.join(times_ms)} |"
            yield "|---" * (4 + len(times_ms)) + "|"
        changes = " | ".join("{:+z.1%} ± {:.1%}".format(*change_over_cells([(ms, plain)])) for ms in times_ms.values())
        yield f"| {prompt}, {output} | {size} | {len(plain)} | {statistics.median(plain):.1f} | {changes} |"


def main() -> None:
    if len(sys.argv) > 2 or not all(map(str.isdecimal, sys.argv[1:])):
        sys.exit(__doc__)
    out = take_stdout()
    with engines() as (bare, others), power_sampler() as sampler:
        for line in table(bare, others, sampler, int(sys.argv[1]) if sys.argv[1:] else 20):
            print(line, file=out)


if __name__ == "__main__":
    main()

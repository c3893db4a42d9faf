"""The reference for check_vllm.py's energy: each phase looped alone in a plain vLLM, by the GPU's energy counter."""

import contextlib
import functools
import itertools
import math
import random
import statistics
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pynvml

from harness.analysis.runfolder.profile import Profile
from harness.config.models import resolve_model
from harness.engines.vllm.arguments import llm_arguments

Span = tuple[float, float]  # Unix seconds

LOOP_S = 5.0
COUNTER_PERIOD_S = 0.1


class Bare:
    """An `LLM` with a run's settings and without our hook."""

    def __init__(self, profile: Profile) -> None:
        import vllm

        source, cache_root = resolve_model(profile.model, on_gpu=True), Path(vllm.envs.VLLM_CACHE_ROOT)
        self.llm = vllm.LLM(**llm_arguments(profile, source, on_gpu=True, cache_root=cache_root))
        self._parameters = functools.partial(vllm.SamplingParams, temperature=0, ignore_eos=True, detokenize=False)

    def batch(self, size: int, tokens: int) -> list[dict[str, list[int]]]:
        vocabulary = range(self.llm.model_config.get_vocab_size())
        return [{"prompt_token_ids": random.choices(vocabulary, k=tokens)} for _ in range(size)]

    def generate(self, batch: Any, output_tokens: int, *, held: bool = False) -> tuple[Span, Any]:
        """`held` pauses the scheduler until the whole batch is queued, as harness does."""
        parameters = self._parameters(max_tokens=output_tokens)
        if held:
            self.llm.sleep(level=0)
            self.llm.enqueue(batch, parameters, use_tqdm=False)
            self.llm.collective_rpc("check_health")  # returns once the engine has taken every request
        start = time.time()
        if held:
            self.llm.wake_up(tags=["scheduling"])
            outputs = self.llm.wait_for_completion(use_tqdm=False)
        else:
            outputs = self.llm.generate(batch, parameters, use_tqdm=False)
        return (start, time.time()), outputs


@contextlib.contextmanager
def counter_ticks(uuids: list[str]) -> Iterator[list[list[tuple[float, float]]]]:
    """For each GPU, the time and joules at which its energy counter moved."""
    pynvml.nvmlInit()
    handles = [pynvml.nvmlDeviceGetHandleByUUID(uuid) for uuid in uuids]
    ticks: list[list[tuple[float, float]]] = [[] for _ in handles]
    done = threading.Event()

    def poll() -> None:
        while not done.wait(COUNTER_PERIOD_S / 10):
            for handle, seen in zip(handles, ticks, strict=True):
                joules = pynvml.nvmlDeviceGetTotalEnergyConsumption(handle) / 1e3
                if not seen or joules != seen[-1][1]:
                    seen.append((time.time(), joules))

    threading.Thread(target=poll, daemon=True).start()
    try:
        yield ticks
    finally:
        done.set()


def mean_w(ticks: list[tuple[float, float]], spans: list[Span]) -> float:
    """Over the counter's periods that lie wholly inside a span, allowing one period for its lag."""
    inside = [
        (t1 - t0, j1 - j0)
        for (t0, j0), (t1, j1) in itertools.pairwise(ticks)
        if any(start + COUNTER_PERIOD_S <= t0 and t1 <= end for start, end in spans)
    ]
    return sum(joules for _, joules in inside) / sum(seconds for seconds, _ in inside)


def looped_prefill(bare: Bare, uuids: list[str], prompt: int) -> tuple[float, float]:
    """The joules of one prompt's prefill, and the watts. All prompts are queued at once, so the GPU never waits."""
    trial = 64
    (start, end), _ = bare.generate(bare.batch(trial, prompt), 1)
    count = math.ceil(1.2 * trial * LOOP_S / (end - start))  # the trial also paid for starting and stopping
    with counter_ticks(uuids) as ticks:
        (start, end), _ = bare.generate(bare.batch(count, prompt), 1)
    watts = sum(mean_w(gpu, [(start, end)]) for gpu in ticks)
    return watts * (end - start) / count, watts


def looped_decode(bare: Bare, uuids: list[str], size: int, prompt: int, output: int) -> tuple[float, float]:
    """The joules and watts of one batch from its last first token on, where there are only decode steps."""
    spans: list[Span] = []
    with counter_ticks(uuids) as ticks:
        while sum(end - start for start, end in spans) < LOOP_S:
            (_, end), outputs = bare.generate(bare.batch(size, prompt), output, held=size > 1)
            spans.append((max(out.metrics.arrival_time + out.metrics.first_token_latency for out in outputs), end))
    watts = sum(mean_w(gpu, spans) for gpu in ticks)
    return watts * statistics.mean(end - start for start, end in spans), watts

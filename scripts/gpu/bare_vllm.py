"""The references of the vLLM checks: vLLM without our hook, and the joules of each phase looped alone."""

import contextlib
import functools
import itertools
import json
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil
import pynvml
from latency_goal import wall_ms

from harness.analysis.runfolder.profile import Profile
from harness.config.jobs import Job
from harness.config.models import resolve_model
from harness.engines.vllm.arguments import llm_arguments

Span = tuple[float, float]  # Unix seconds
Timer = Callable[[int, int, int, int], list[float]]  # batch size, tokens in, tokens out and calls, to milliseconds

REFERENCE_FILE = "bare_generate.json"  # in a run folder: by cell and bare process, the milliseconds of its turns
CACHE_BYTES = 12 * 2**30  # a KV cache of fixed size lets three engines start on one GPU at once
LOOP_S = 5.0
COUNTER_PERIOD_S = 0.1


def _bare_command(profile: Profile, *, on_gpu: bool) -> list[str]:
    """bare_generate.py gets the profile's settings and none of our own."""
    import vllm.envs

    source = resolve_model(profile.model, on_gpu=on_gpu)
    arguments = llm_arguments(profile, source, on_gpu=on_gpu, cache_root=Path(vllm.envs.VLLM_CACHE_ROOT))
    del arguments["disable_log_stats"]  # `LLM` keeps no statistics unless it is asked to
    return [sys.executable, str(Path(__file__).with_name("bare_generate.py")), json.dumps(arguments)]


def generate_apart(profile: Profile, cells: Sequence[Sequence[int]], *, on_gpu: bool) -> Iterator[list[float]]:
    """Each cell's milliseconds from a new bare process."""
    command = [*_bare_command(profile, on_gpu=on_gpu), *(",".join(map(str, cell)) for cell in cells)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        yield from map(json.loads, process.stdout)
    if process.returncode:
        raise ChildProcessError(f"bare_generate.py ended with status {process.returncode}")


@contextlib.contextmanager
def bare_processes(profile: Profile, *, on_gpu: bool) -> Iterator[list[Timer]]:
    """Two bare processes that generate on request, since one cannot show how processes differ by themselves.

    The first request to each waits for it to load. Each has its own compile cache, which vLLM does not lock.
    """
    command = _bare_command(profile, on_gpu=on_gpu)
    with contextlib.ExitStack() as stack:
        caches = [stack.enter_context(tempfile.TemporaryDirectory()) for _ in range(2)]
        yield [stack.enter_context(_on_request(command, cache)) for cache in caches]


@contextlib.contextmanager
def _on_request(command: list[str], cache_root: str) -> Iterator[Timer]:
    env = os.environ | {"VLLM_CACHE_ROOT": cache_root}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env) as process:

        def times_ms(size: int, prompt_tokens: int, output_tokens: int, calls: int) -> list[float]:
            assert process.stdout
            print(size, prompt_tokens, output_tokens, calls, sep=",", file=process.stdin, flush=True)
            if not (answer := process.stdout.readline()):
                raise ChildProcessError(f"bare_generate.py ended with status {process.wait()}")
            return list(json.loads(answer))

        yield times_ms


@contextlib.contextmanager
def power_sampler() -> Iterator[psutil.Process]:
    """In a process of its own, as in `harness profile`."""
    code = "from harness.power.sampler import Sampler; Sampler(None, None).start(); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-Pc", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout and process.stdout.readline()
        try:
            yield psutil.Process(process.pid)
        finally:
            process.kill()


class Bare:
    """Our engine with its hook taken off, so that one process can run both ways."""

    def __init__(self, profile: Profile) -> None:
        os.environ["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"  # lets us send a function to our own workers
        import vllm

        from harness.engines.vllm.engine import VllmEngine

        self._engine = VllmEngine(profile, traced=False)
        self.llm = self._engine._llm
        self._unhook()
        self._parameters = functools.partial(vllm.SamplingParams, temperature=0, ignore_eos=True, detokenize=False)

    def close(self) -> None:
        self._engine.close()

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

    def generate_ms(self, size: int, prompt_tokens: int, output_tokens: int, *, held: bool) -> float:
        (start, end), _ = self.generate(self.batch(size, prompt_tokens), output_tokens, held=held)
        return 1e3 * (end - start)

    def reported_ms(self, jobs: list[Job]) -> float:
        """The last job's time as harness measures it, which puts the hook on."""
        last = [self._engine.generate(job) for job in jobs][-1]
        self._unhook()
        return wall_ms(last)

    @contextlib.contextmanager
    def without_statistics(self) -> Iterator[None]:
        """As `LLM` runs by default. The scheduler's are reached only if it shares the worker's process: on one GPU."""
        self._keep_statistics(False)
        try:
            yield
        finally:
            self._keep_statistics(True)

    def _keep_statistics(self, on: bool) -> None:
        def switch(*owners: Any) -> None:
            for owner in owners:  # newer releases renamed the flag
                setattr(owner, "collect_stats" if hasattr(owner, "collect_stats") else "log_stats", on)

        def in_scheduler(_: Any) -> None:
            for frame, _line in traceback.walk_stack(None):
                if scheduler := getattr(frame.f_locals.get("self"), "scheduler", None):
                    switch(scheduler, scheduler.kv_cache_manager)

        engine = self.llm.llm_engine
        switch(engine, engine.output_processor, engine.output_processor.lora_states)
        self.llm.collective_rpc(in_scheduler)

    def _unhook(self) -> None:
        def unhook(wrapper: Any) -> None:  # a local function is sent whole, so the workers need not import this file
            del wrapper.worker.execute_model, wrapper.worker.sample_tokens, wrapper.worker._harness_step_hook

        self.llm.collective_rpc(unhook)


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

#!/usr/bin/env python3
"""Runs `harness profile batch-sweep --engine vllm --no-hold-batch` in turns with a bare `LLM.generate`.

Usage: gpu_vllm_turns.py RUN [--cell-seconds S] [OPTION...]    with more options for `harness profile`

After each timed repeat, a process with no harness in it does the same generation, so the host's drift falls on both.
Two such processes alternate. `gpu_vllm.py RUN latency` then compares the times. All three share the GPU, so do not
quote this run's joules or memory.

With --cell-seconds, a cell goes on past --repeats until it has run for S seconds or taken 32 turns. Short generations
are the noisiest and cost the least, so they get the most turns, and a slow host lengthens the sweep less.
"""

import argparse
import itertools
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from unittest import mock

from bare_vllm import CACHE_BYTES, REFERENCE_FILE, bare_processes

from harness import plan
from harness.analysis.records import Generation
from harness.analysis.runfolder import write_atomically
from harness.cli import main as harness
from harness.engines import Job
from harness.sweep import Sweep
from harness.workload import Workload

LEAD_IN = 3  # a process that has waited is slow at first, which shows in a short generation
SHORT_TOKENS = 25_000  # a prefill of more takes over 0.1 s
MOST_TURNS = 32


def further_turns(taken: int, processes: int, has_time: Callable[[], bool]) -> Iterator[int]:
    """Their numbers. The time is checked between rounds, so that no process gets more turns than another."""
    for number in range(taken, MOST_TURNS):
        if (number == taken or number % processes == 0) and not has_time():
            return
        yield number


class SweepInTurns(Sweep):
    cell_s = 0.0

    def _timed_pass(self) -> None:
        from vllm.platforms import current_platform

        self._theirs: dict[str, list[list[float]]] = {}
        with bare_processes(self._profile, on_gpu=not current_platform.is_cpu()) as self._others:
            super()._timed_pass()

    def _prime(self, worker: Workload, jobs: list[Job]) -> int:
        """The bare processes get the same short generations, and so have loaded before anything is timed."""
        for job in jobs:
            for times_ms in self._others:
                times_ms(job.batch_size, job.scenario.prompt_tokens or 0, min(job.scenario.output_tokens, 2), 1)
        return super()._prime(worker, jobs)

    def _time(self, worker: Workload, cell: plan.Cell, numbers: Iterable[int], repeats: list[Generation]) -> None:
        size, prompt, output = cell.batch_size, cell.scenario.prompt_tokens or 0, cell.scenario.output_tokens
        lead_in = LEAD_IN if output == 1 and size * prompt <= SHORT_TOKENS else 0
        deadline = time.monotonic() + (0 if repeats else self.cell_s)  # --target-interval comes back for more
        further = further_turns(self._profile.repeats, len(self._others), lambda: time.monotonic() < deadline)
        theirs = self._theirs.setdefault(str(cell), [[] for _ in self._others])
        for number in itertools.chain(numbers, further):
            super()._time(worker, cell, [-1] * lead_in + [number], repeats)
            if number < 0:
                for times_ms in self._others:
                    times_ms(size, prompt, output, lead_in + 1)
            else:
                turn = number % len(self._others)
                theirs[turn].append(self._others[turn](size, prompt, output, lead_in + 1)[-1])
        write_atomically(self._recorder.folder.path / REFERENCE_FILE, json.dumps(self._theirs) + "\n")


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    parser = argparse.ArgumentParser(usage=__doc__, add_help=False, allow_abbrev=False)
    parser.add_argument("--cell-seconds", type=float, default=0.0)
    own, options = parser.parse_known_args()
    if not own.cell_seconds >= 0:
        sys.exit(f"--cell-seconds is {own.cell_seconds:g}. Give 0 or more.")
    SweepInTurns.cell_s = own.cell_seconds
    shared = ["--gpu-memory-utilization", "0.25", "--set", f"vllm.args.kv_cache_memory_bytes={CACHE_BYTES}"]
    ours = ["batch-sweep", "--engine", "vllm", "--no-hold-batch", *shared]
    sys.argv = ["harness", "profile", *ours, "-o", *options]
    with mock.patch("harness.runs.Sweep", SweepInTurns):
        harness()


if __name__ == "__main__":
    main()

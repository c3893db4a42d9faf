#!/usr/bin/env python3
"""Runs `harness profile batch-sweep --engine vllm --no-hold-batch` in turns with a bare `LLM.generate`.

Usage: gpu_vllm_turns.py RUN [OPTION...]    with more options for `harness profile`

After each timed repeat, a process with no harness in it does the same generation, so the host's drift falls on both.
Two such processes alternate. `gpu_vllm.py RUN latency` then compares the times. All three share the GPU, so do not
quote this run's joules or memory.
"""

import json
import sys
from collections.abc import Iterable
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


class SweepInTurns(Sweep):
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
        theirs = self._theirs.setdefault(str(cell), [[] for _ in self._others])
        for number in numbers:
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
    shared = ["--gpu-memory-utilization", "0.25", "--set", f"vllm.args.kv_cache_memory_bytes={CACHE_BYTES}"]
    ours = ["batch-sweep", "--engine", "vllm", "--no-hold-batch", *shared]
    sys.argv = ["harness", "profile", *ours, "-o", *sys.argv[1:]]
    with mock.patch("harness.runs.Sweep", SweepInTurns):
        harness()


if __name__ == "__main__":
    main()

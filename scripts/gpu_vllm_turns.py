#!/usr/bin/env python3
"""Runs `harness profile batch-sweep --engine vllm --no-hold-batch` in turns with a bare `LLM.generate`.

Usage: gpu_vllm_turns.py RUN [OPTION...]    with more options for `harness profile`

After each timed repeat, a second process with no harness in it does the same generation, so the host's drift falls on
both. `gpu_vllm.py RUN latency` then compares them. The two share the GPU, so do not quote this run's joules or memory.
"""

import json
import sys
from collections.abc import Iterable
from unittest import mock

from bare_vllm import REFERENCE_FILE, bare_process

from harness import plan
from harness.analysis.records import Generation
from harness.analysis.runfolder import write_atomically
from harness.cli import main as harness
from harness.sweep import Sweep
from harness.workload import Workload

LEAD_IN = 3  # a process that has waited is slow at first, which shows in a generation of one step


class SweepInTurns(Sweep):
    def _timed_pass(self) -> None:
        from vllm.platforms import current_platform

        self._theirs: dict[str, list[float]] = {}
        with bare_process(self._profile, on_gpu=not current_platform.is_cpu()) as self._times_ms:
            self._times_ms(1, 1, 2, 8)  # it must have loaded before our engine measures the free memory
            super()._timed_pass()

    def _time(self, worker: Workload, cell: plan.Cell, numbers: Iterable[int], repeats: list[Generation]) -> None:
        prompt, output = cell.scenario.prompt_tokens or 0, cell.scenario.output_tokens
        lead_in = LEAD_IN if output == 1 else 0
        for number in numbers:
            super()._time(worker, cell, [-1] * lead_in + [number], repeats)
            theirs_ms = self._times_ms(cell.batch_size, prompt, output, lead_in + 1)[-1]
            if number >= 0:
                self._theirs.setdefault(str(cell), []).append(theirs_ms)
        write_atomically(self._recorder.folder.path / REFERENCE_FILE, json.dumps(self._theirs) + "\n")


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    ours = ["batch-sweep", "--engine", "vllm", "--no-hold-batch", "--gpu-memory-utilization", "0.4"]
    sys.argv = ["harness", "profile", *ours, "-o", *sys.argv[1:]]
    with mock.patch("harness.runs.Sweep", SweepInTurns):
        harness()


if __name__ == "__main__":
    main()

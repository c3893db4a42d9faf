#!/usr/bin/env python3
"""Runs `harness profile batch-sweep --engine vllm --no-hold-batch` in turns with a bare `LLM.generate`.

Usage: gpu_vllm_turns.py RUN [--cell-seconds S] [--timed-seconds S] [OPTION...]    with options for `harness profile`

After each timed repeat, a process with no harness in it does the same generation, so the host's drift falls on both.
Two such processes alternate. `gpu_vllm.py RUN latency` then compares the times. All three share the GPU, so do not
quote this run's joules or memory.

With --cell-seconds, a cell goes on past --repeats until it has run for S seconds or taken 32 turns. Short generations
are the noisiest and cost the least, so they get the most turns, and a slow host lengthens the sweep less.

With --timed-seconds, more turns follow the last cell, until S seconds after the engines began to load. They go to the
cells that are nearest to the latency goal's edge, on either side of it, for the time that those have had. No turn is
left out of a cell's figures. A cell's spread then includes minutes of the host's drift, which makes the goal easier to
meet, so `gpu_vllm.py` also gives a verdict without it.
"""

import argparse
import contextlib
import itertools
import json
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from unittest import mock

from bare_vllm import CACHE_BYTES, REFERENCE_FILE, bare_processes
from latency_goal import doubt, in_turn_order, wall_ms

from harness.analysis.base.files import write_atomically
from harness.analysis.runfolder.records import Generation
from harness.capture.sweep import Sweep
from harness.cli import main as harness
from harness.config import plan
from harness.config.jobs import Job
from harness.launch.workload import Workload

LEAD_IN = 3  # a process that has waited is slow at first, which shows in a short generation
SHORT_TOKENS = 25_000  # a prefill of more takes over 0.1 s
MOST_TURNS = 32
WARM_UP_TOKENS = 32  # of output, in all three processes: whole warm-ups would cost as much as a turn and a half


@dataclass
class Turns:
    """One cell's times, in milliseconds."""

    theirs: list[list[float]]  # by bare process
    ours: list[float] = field(default_factory=list)
    spent_s: float = 0.0


def most_in_doubt(cells: Mapping[str, Turns], left_s: float) -> str | None:
    """Of the cells for which one more round, a turn for each bare process, fits in the time left."""
    worth = {
        name: doubt(turns.ours, in_turn_order(turns.theirs)) - math.log(turns.spent_s) if turns.ours[1:] else math.inf
        for name, turns in cells.items()
        if turns.spent_s / len(turns.ours) * len(turns.theirs) <= left_s
    }
    return max(worth, key=worth.__getitem__, default=None)


def further_turns(taken: int, processes: int, has_time: Callable[[], bool]) -> Iterator[int]:
    """Their numbers. The time is checked between rounds, so that no process gets more turns than another."""
    for number in range(taken, MOST_TURNS):
        if (number == taken or number % processes == 0) and not has_time():
            return
        yield number


class SweepInTurns(Sweep):
    cell_s = 0.0
    timed_s = 0.0

    def _timed_pass(self) -> None:
        from vllm.platforms import current_platform

        self._turns: dict[str, Turns] = {}
        self._end_s = time.monotonic() + self.timed_s
        with bare_processes(self._profile, on_gpu=not current_platform.is_cpu()) as self._others:
            super()._timed_pass()

    @contextlib.contextmanager
    def _engine(self, nsys_command: Sequence[str]) -> Iterator[Workload]:
        with super()._engine(nsys_command) as worker:
            yield worker
            if not nsys_command:
                self._return_to_cells(worker)

    def _return_to_cells(self, worker: Workload) -> None:
        cells = {str(cell): cell for cell in self._cells if self._entry(cell)["timed"] == "done"}
        done = {name: turns for name, turns in self._turns.items() if name in cells}
        while name := most_in_doubt(done, self._end_s - time.monotonic()):
            cell, taken = cells[name], len(done[name].ours)
            self._progress.doing(f"Timing {cell} again")
            repeats = self._take_turns(worker, cell, range(taken, taken + len(self._others)))
            self._store(worker, cell, "timed", list(repeats), first=taken + 1)

    def _prime(self, worker: Workload, jobs: list[Job]) -> int:
        """The bare processes get the same short generations, and so have loaded before anything is timed."""
        for job in jobs:
            for times_ms in self._others:
                times_ms(job.batch_size, job.scenario.prompt_tokens or 0, min(job.scenario.output_tokens, 2), 1)
        return super()._prime(worker, jobs)

    def _time(self, worker: Workload, cell: plan.Cell, numbers: Iterable[int], repeats: list[Generation]) -> None:
        deadline = time.monotonic() + (0 if repeats else self.cell_s)  # --target-interval comes back for more
        further = further_turns(self._profile.repeats, len(self._others), lambda: time.monotonic() < deadline)
        repeats.extend(self._take_turns(worker, cell, itertools.chain(numbers, further)))

    def _take_turns(self, worker: Workload, cell: plan.Cell, numbers: Iterable[int]) -> Iterator[Generation]:
        size, prompt, output = cell.batch_size, cell.scenario.prompt_tokens or 0, cell.scenario.output_tokens
        lead_in = LEAD_IN if output == 1 and size * prompt <= SHORT_TOKENS else 0
        turns = self._turns.setdefault(str(cell), Turns([[] for _ in self._others]))
        for number in numbers:
            if number < 0:
                short = cell.scenario.model_copy(update={"output_tokens": min(output, WARM_UP_TOKENS)})
                super()._time(worker, replace(cell, scenario=short), [-1] * lead_in + [number], [])
                for times_ms in self._others:
                    times_ms(size, prompt, short.output_tokens, lead_in + 1)
                continue
            began_s, other = time.monotonic(), number % len(self._others)
            ours: list[Generation] = []
            super()._time(worker, cell, [-1] * lead_in + [number], ours)
            turns.theirs[other].append(self._others[other](size, prompt, output, lead_in + 1)[-1])
            turns.ours.append(wall_ms(ours[0]))
            turns.spent_s += time.monotonic() - began_s
            yield ours[0]
        theirs = {name: turns.theirs for name, turns in self._turns.items()}
        write_atomically(self._recorder.folder.path / REFERENCE_FILE, json.dumps(theirs) + "\n")


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    parser = argparse.ArgumentParser(usage=__doc__, add_help=False, allow_abbrev=False)
    parser.add_argument("--cell-seconds", type=float, default=0.0)
    parser.add_argument("--timed-seconds", type=float, default=0.0)
    own, options = parser.parse_known_args()
    if not own.cell_seconds >= 0:
        sys.exit(f"--cell-seconds is {own.cell_seconds:g}. Give 0 or more.")
    if not 0 <= own.timed_seconds < math.inf:
        sys.exit(f"--timed-seconds is {own.timed_seconds:g}. Give a finite time of 0 or more.")
    SweepInTurns.cell_s, SweepInTurns.timed_s = own.cell_seconds, own.timed_seconds
    shared = ["--gpu-memory-utilization", "0.25", "--set", f"vllm.args.kv_cache_memory_bytes={CACHE_BYTES}"]
    ours = ["batch-sweep", "--engine", "vllm", "--no-hold-batch", *shared]
    sys.argv = ["harness", "profile", *ours, "-o", *options]
    with mock.patch("harness.capture.runs.Sweep", SweepInTurns):
        harness()


if __name__ == "__main__":
    main()

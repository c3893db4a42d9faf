#!/usr/bin/env python3
"""Checks a vLLM run against independent references, prints Markdown tables, and saves RUN/gpu_vllm.json.

Usage: gpu_vllm.py RUN [CHECK...]    with checks from: tokens, coverage, clocks, latency, energy

RUN comes from `harness profile batch-sweep --engine vllm --nsys -o RUN` on this machine. The last two checks share one
start of vLLM with the run's settings and without our hook. The exit status is 1 if a goal is missed.
"""

import contextlib
import functools
import itertools
import json
import os
import random
import statistics
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pynvml

from harness.analysis.pipeline import summarize
from harness.analysis.records import Generation, Step
from harness.analysis.runfolder import RunFolder
from harness.analysis.summary import Cell
from harness.analysis.trace import attribute
from harness.engines.vllm.arguments import llm_arguments
from harness.models import resolve_model
from harness.settings import Profile

Row = dict[str, Any]  # a table's columns; "Met" is None where there is no goal
Span = tuple[float, float]  # Unix seconds

LOOP_S = 5.0
COUNTER_PERIOD_S = 0.1


class Run:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = RunFolder(path).read_manifest()
        self.generations = RunFolder(path).read(self.manifest)
        self.profile = Profile.model_validate(self.manifest["settings"])
        self.scenarios = {scenario.name: scenario for scenario in self.profile.scenarios}
        self.summary = summarize([path])
        self.cells = [cell for cell in self.summary["cells"] if cell["status"] == "done"]

    def of(self, cell: Cell, run_pass: str) -> list[Generation]:
        wanted = (cell["scenario"], cell["batch_size"], run_pass)
        return [one for key, one in self.generations.items() if (key.scenario, key.batch_size, key.run_pass) == wanted]

    def lengths(self, cell: Cell) -> tuple[int, int]:
        scenario = self.scenarios[cell["scenario"]]
        return scenario.prompt_tokens or 0, scenario.output_tokens

    def nearest(self, *sizes: int) -> list[Cell]:
        """Each scenario's cells at the batch sizes nearest to these."""
        present = {cell["batch_size"] for cell in self.cells}
        chosen = dict.fromkeys(min(present, key=lambda size: abs(size - wanted)) for wanted in sizes)
        return [cell for size in chosen for cell in self.cells if cell["batch_size"] == size]

    @functools.cached_property
    def bare(self) -> "Bare":
        return Bare(self)


class Bare:
    """vLLM as a user's script has it."""

    def __init__(self, run: Run) -> None:
        os.environ.pop("HARNESS_TRACE_STEPS", None)
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        import vllm

        on_gpu = not vllm.platforms.current_platform.is_cpu()
        source = resolve_model(run.profile.model, on_gpu=on_gpu)
        cache_root = Path(vllm.envs.VLLM_CACHE_ROOT)
        self.llm = vllm.LLM(**llm_arguments(run.profile, source, on_gpu=on_gpu, cache_root=cache_root))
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


def name(cell: Cell) -> str:
    return f"{cell['scenario']} bs={cell['batch_size']}"


def tokens(run: Run) -> Iterator[Row]:
    for cell in run.summary["cells"]:
        (prompt, output), size = run.lengths(cell), cell["batch_size"]
        planned = (prompt * size, (output - 1) * size, output * size)
        counted = {
            (
                sum(step.prefill_tokens for step in one.steps),
                sum(step.decode_tokens for step in one.steps),
                sum(request.output_tokens or 0 for request in one.requests),
            )
            for one in run.of(cell, "timed")
        }
        shapes = {tuple((s.prefill_tokens, s.decode_tokens) for s in one.steps) for one in run.of(cell, "timed")}
        yield {
            "Cell": name(cell),
            "Prefill, decode, output tokens": " or ".join(map(str, sorted(counted))),
            "Planned": str(planned),
            "Same steps in every repeat": len(shapes) == 1,
            "Met": counted == {planned},
        }


def coverage(run: Run) -> Iterator[Row]:
    for scenario in (*run.scenarios, None):
        rows = [row for row in run.summary["phases"] if row["scenario"] and scenario in (None, row["scenario"])]
        all_ns = sum(row["kernel_ns"] for row in rows)
        share = sum(row["kernel_ns"] for row in rows if row["phase"] != "other") / all_ns if all_ns else None
        yield {
            "Scenario": scenario or "all",
            "Kernel time in its ranges, ms": round(all_ns / 1e6, 1),
            "With a phase": "no kernels" if share is None else f"{share:.4%}",
            "Met": share is not None and share >= 0.999,
        }


def clocks(run: Run) -> Iterator[Row]:
    """A step's first event precedes its first kernel whenever the host is behind, so the goal is set on its end."""
    found = attribute([run.path / trace for trace in run.manifest["traces"]], classify=lambda _: "other")
    seen = defaultdict(list)
    for number, trace, start_ns, end_ns in zip(
        found.steps.row, found.steps.trace, found.steps.start_ns, found.steps.end_ns, strict=True
    ):
        row, epoch_ns = found.phases[number], found.traces[trace]["epoch_ns"] or 0
        if not row["warmup"]:
            seen[row["scenario"], row["batch_size"]].append((epoch_ns + int(start_ns), epoch_ns + int(end_ns)))
    pairs: dict[str, list[tuple[Step, int, int]]] = defaultdict(list)
    for cell in run.cells:
        steps = [step for one in run.of(cell, "traced") for step in one.steps if not step.setup]
        for step, window in zip(steps, seen[cell["scenario"], cell["batch_size"]], strict=True):
            pairs[step.phase].append((step, *window))
    for phase, matched in pairs.items():
        late_us = [(step.end_ns - end_ns) / 1e3 for step, _, end_ns in matched]
        ratio = sum(step.end_ns - step.start_ns for step, _, _ in matched) / sum(b - a for _, a, b in matched)
        yield {
            "Phase": phase,
            "Steps": len(matched),
            "Start, median µs off": round(statistics.median((step.start_ns - a) / 1e3 for step, a, _ in matched)),
            "End, median µs off": round(statistics.median(late_us)),
            "End, most µs off": round(max(map(abs, late_us))),
            "Events' time over the trace's": round(ratio, 3),
            "Met": abs(statistics.median(late_us)) < 1000,
        }


def latency(run: Run) -> Iterator[Row]:
    for cell in run.nearest(1, 256, 16):
        (prompt, output), size = run.lengths(cell), cell["batch_size"]
        ours = [(one.repeat.end_ns - one.repeat.start_ns) / 1e6 for one in run.of(cell, "timed")]
        ours_ms, bare = statistics.median(ours), run.bare
        bare.generate(bare.batch(size, prompt), min(output, 16))
        # Without decoding, the time is mostly a matter of how the batch formed. Held, only our hook differs.
        for held in (False, True) if output == 1 and size > 1 else (False,):
            repeats = max(3, min(20, int(2500 / ours_ms)))
            spans = [bare.generate(bare.batch(size, prompt), output, held=held)[0] for _ in range(repeats)]
            theirs = [1e3 * (end - start) for start, end in spans]
            theirs_ms, spread_ms = statistics.median(theirs), statistics.stdev(theirs)
            yield {
                "Cell": name(cell),
                "Reported, ms": round(ours_ms, 2),
                "Reference": "the same held batch, no hook" if held else "`LLM.generate`",
                "Its median, ms": f"{theirs_ms:.2f} ± {spread_ms:.2f} (n={repeats})",
                "Difference": f"{ours_ms / theirs_ms - 1:+.1%}",
                "Met": abs(ours_ms - theirs_ms) <= max(0.03 * theirs_ms, spread_ms),
            }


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


def looped_j(run: Run, size: int, prompt: int, output: int) -> tuple[float, float]:
    """The joules and watts of one batch's prefill, if `output` is 1, or else of its decode steps alone."""
    bare = run.bare
    batch = bare.batch(size, prompt)
    spans: list[Span] = []
    with counter_ticks([gpu["uuid"] for gpu in run.manifest["gpus"]]) as ticks:
        while sum(end - start for start, end in spans) < LOOP_S:
            (start, end), outputs = bare.generate(batch, output, held=output > 1 and size > 1)
            if output > 1:  # only decode steps follow the batch's last first token
                start = max(out.metrics.arrival_time + out.metrics.first_token_latency for out in outputs)
            spans.append((start, end))
    watts = sum(mean_w(gpu, spans if output > 1 else [(spans[0][0], spans[-1][1])]) for gpu in ticks)
    return watts * statistics.mean(end - start for start, end in spans), watts


def energy(run: Run) -> Iterator[Row]:
    """Prefill at batch 1 is left out: looped, it is mostly the host's time between requests.

    A decode loop holds the pauses between its steps, which a report has under `other`.
    """
    if not run.manifest["gpus"]:
        raise LookupError("the run has no power readings")
    loop = functools.cache(functools.partial(looped_j, run))
    longest = max(sum(run.lengths(cell)) for cell in run.cells)
    wanted = [(cell, {"decode", "other"}) for cell in run.nearest(1, 256) if sum(run.lengths(cell)) == longest]
    wanted += [(cell, {"prefill", "mixed"}) for cell in run.nearest(256, 16) if run.lengths(cell)[0] > 1]
    for cell, phases in wanted:
        prompt, output = run.lengths(cell)
        rows = [row for row in cell["phases"] if row["phase"] in phases]
        ours, low, high = (
            sum(row["energy_j"] or 0 for row in rows),
            sum(row["energy_low_j"] or 0 for row in rows),
            sum(row["energy_high_j"] or 0 for row in rows),
        )
        theirs, watts = loop(cell["batch_size"], prompt, output if "decode" in phases else 1)
        yield {
            "Cell": name(cell),
            "Phase": " + ".join(row["phase"] for row in rows),
            "Reported, J": f"{ours:.1f} ({low:.1f} to {high:.1f})",
            "Looped alone, J": round(theirs, 1),
            "The loop's W": round(watts),
            "Difference": f"{ours / theirs - 1:+.1%}",
            "Met": abs(ours / theirs - 1) <= 0.1,
        }


CHECKS: dict[str, Callable[[Run], Iterator[Row]]] = {c.__name__: c for c in (tokens, coverage, clocks, latency, energy)}


def guarded(check: str, run: Run) -> Iterator[Row]:
    try:
        yield from CHECKS[check](run)
    except Exception as error:
        traceback.print_exc()
        yield {"Error": f"{type(error).__name__}: {error}", "Met": False}


def main() -> None:
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= CHECKS.keys():
        sys.exit(__doc__)
    out = os.fdopen(os.dup(1), "w", buffering=1, encoding="utf-8")
    os.dup2(2, 1)  # vLLM logs to stdout
    run = Run(Path(sys.argv[1]))
    results: dict[str, list[Row]] = {}
    for check in sys.argv[2:] or CHECKS:
        print(f"\n### {check}", file=out)
        rows = results[check] = []
        for row in guarded(check, run):
            if not rows or rows[-1].keys() != row.keys():
                print(f"\n| {' | '.join(row)} |\n{'|---' * len(row)}|", file=out)
            cells = [("yes" if value else "NO") if isinstance(value, bool) else str(value) for value in row.values()]
            print(f"| {' | '.join(cells)} |", file=out)
            rows.append(row)
            (run.path / "gpu_vllm.json").write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")
    sys.exit(not all(row["Met"] for rows in results.values() for row in rows))


if __name__ == "__main__":
    main()

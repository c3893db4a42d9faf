#!/usr/bin/env python3
"""Checks a vLLM run against independent references, prints Markdown tables, and saves RUN/gpu_vllm.json.

Usage: gpu_vllm.py RUN [CHECK...]    with checks from: tokens, coverage, clocks, latency, paired, energy

RUN comes from `harness profile batch-sweep --engine vllm --nsys -o RUN` on this machine, or from gpu_vllm_turns.py.
Checks run in the order above. `latency` starts vLLM twice with the run's settings, unless the run took turns, and the
last two share another start. The exit status is 1 if a goal is missed.
"""

import functools
import json
import statistics
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil
from bare_generate import take_stdout
from bare_vllm import REFERENCE_FILE, Bare, generate_apart, looped_decode, looped_prefill, power_sampler
from latency_goal import TOLERANCE, Times, change_over_cells, in_turn_order, is_met_without_drift, margin_ms

from harness.analysis.pipeline import summarize
from harness.analysis.runfolder.folder import RunFolder
from harness.analysis.runfolder.profile import Profile
from harness.analysis.runfolder.records import Generation, Step
from harness.analysis.schema.summary import Cell
from harness.analysis.trace import attribute
from harness.config.jobs import Job

Row = dict[str, Any]  # a table's columns; "Met" is None where there is no goal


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

    def longest(self, *sizes: int) -> list[Cell]:
        """The same, of the scenario with the most tokens."""
        most = max(sum(self.lengths(cell)) for cell in self.cells)
        return [cell for cell in self.nearest(*sizes) if sum(self.lengths(cell)) == most]

    @functools.cached_property
    def bare(self) -> Bare:
        return Bare(self.profile)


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


def reported_ms(cell: Cell) -> float:
    assert cell["wall_ms"]  # the cell is done
    return cell["wall_ms"]["mean"]


def repeats_ms(cell: Cell) -> Times:
    assert cell["wall_ms"]
    return cell["wall_ms"]["per_repeat"]


def references(run: Run, cell: Cell) -> tuple[bool, ...]:
    """Whether the batch is held. Without decoding, the time is mostly a matter of how the batch formed."""
    was_held = run.profile.vllm.hold_batch and cell["batch_size"] > 1
    return (False, True) if was_held and run.lengths(cell)[1] == 1 else (False,)


def latency_row(cell: Cell, ours: Times, theirs: Times, *, held: bool) -> Row:
    mean, median = statistics.fmean, statistics.median
    spread = f"± {statistics.stdev(theirs):.2f} (n={len(theirs)})"
    return {
        "Cell": name(cell),
        "Reported, ms": round(mean(ours), 2),
        "Reference": "the same held batch, no hook" if held else "`LLM.generate`",
        "Its mean, ms": f"{mean(theirs):.2f} {spread}",
        "Difference": f"{mean(ours) / mean(theirs) - 1:+z.1%}",
        "Met": margin_ms(ours, theirs) >= 0,
        "Its median, ms": f"{median(theirs):.2f} {spread}",
        "Difference of medians": f"{median(ours) / median(theirs) - 1:+z.1%}",
        "Met by medians": margin_ms(ours, theirs, median) >= 0,
        "Met without drift": is_met_without_drift(ours, theirs),
    }


def against_processes(cell: Cell, processes: Sequence[Times]) -> Row:
    """Their times are pooled, since the spread inside one leaves out how processes differ."""
    means = " and ".join(f"{statistics.fmean(times_ms):.2f}" for times_ms in processes)
    return latency_row(cell, repeats_ms(cell), in_turn_order(processes), held=False) | {"Each process, ms": means}


def latency(run: Run) -> Iterator[Row]:
    """The reference is the one that took turns with the run, if there was one."""
    if not (saved := run.path / REFERENCE_FILE).exists():
        yield from latency_afterwards(run)
        return
    theirs = json.loads(saved.read_bytes())
    for cell in run.cells:
        if not isinstance(theirs[name(cell)][0], list):  # the turns of a single process
            theirs[name(cell)] = [theirs[name(cell)]]
        yield against_processes(cell, theirs[name(cell)])
    for scenario in run.scenarios:
        cells = [cell for cell in run.cells if cell["scenario"] == scenario]
        mean, margin = change_over_cells([(repeats_ms(cell), in_turn_order(theirs[name(cell)])) for cell in cells])
        change = f"{mean:+z.1%} ± {margin:.1%}"
        yield {"Scenario": scenario, "Mean over all turns": change, "Met": abs(mean) <= TOLERANCE}


def latency_afterwards(run: Run) -> Iterator[Row]:
    plan = [(c["batch_size"], *run.lengths(c), max(2, min(20, int(4000 / reported_ms(c))))) for c in run.cells]
    on_gpu = run.manifest["engine"] is not None and run.manifest["engine"]["device"] != "cpu"
    earlier = list(generate_apart(run.profile, plan, on_gpu=on_gpu))
    for cell, first, second in zip(run.cells, earlier, generate_apart(run.profile, plan, on_gpu=on_gpu), strict=True):
        yield against_processes(cell, [first, second])


def paired(run: Run) -> Iterator[Row]:
    """Ours and the references take turns in one engine process, since two processes differ in speed by themselves."""
    with power_sampler() as sampler:
        for cell in run.nearest(256, 1, 16):
            yield from take_turns(run, cell, sampler)


def take_turns(run: Run, cell: Cell, sampler: psutil.Process) -> Iterator[Row]:
    bare, (prompt, output), size = run.bare, run.lengths(cell), cell["batch_size"]
    short = reported_ms(cell) < 200  # then a turn is two runs, and the second counts
    bare.generate(bare.batch(size, prompt), min(output, 16))
    ours: list[float] = []
    theirs: dict[bool, list[float]] = {held: [] for held in references(run, cell)}
    for turn in range(10 if short else 3):
        sampler.resume()
        ours.append(bare.reported_ms([Job(run.scenarios[cell["scenario"]], size, turn)] * (1 + short)))
        sampler.suspend()
        with bare.without_statistics():
            for held, times_ms in theirs.items():
                times_ms.append([bare.generate_ms(size, prompt, output, held=held) for _ in range(1 + short)][-1])
    for held, times_ms in theirs.items():
        yield latency_row(cell, ours, times_ms, held=held)


def energy(run: Run) -> Iterator[Row]:
    """Prefill at batch 1 is left out: the GPU waits for the host in it, which a full queue does not reproduce.

    A decode loop holds the pauses between its steps, which a report has under `other`.
    """
    if not (uuids := [gpu["uuid"] for gpu in run.manifest["gpus"]]):
        raise LookupError("the run has no power readings")
    per_prompt = functools.cache(functools.partial(looped_prefill, run.bare, uuids))
    wanted = [(cell, {"decode", "other"}) for cell in run.longest(1, 16, 256)]
    wanted += [(cell, {"prefill", "mixed"}) for cell in run.nearest(256, 16) if run.lengths(cell)[0] > 1]
    for cell, phases in wanted:
        prompt, output = run.lengths(cell)
        rows = [row for row in cell["phases"] if row["phase"] in phases]
        ours, low, high = (
            sum(row["energy_j"] or 0 for row in rows),
            sum(row["energy_low_j"] or 0 for row in rows),
            sum(row["energy_high_j"] or 0 for row in rows),
        )
        if "decode" in phases:
            theirs, watts = looped_decode(run.bare, uuids, cell["batch_size"], prompt, output)
        else:
            prompt_j, watts = per_prompt(prompt)
            theirs = prompt_j * cell["batch_size"]
        yield {
            "Cell": name(cell),
            "Phase": " + ".join(row["phase"] for row in rows),
            "Reported, J": f"{ours:.1f} ({low:.1f} to {high:.1f})",
            "Looped alone, J": round(theirs, 1),
            "The loop's W": round(watts),
            "Difference": f"{ours / theirs - 1:+z.1%}",
            "Met": abs(ours / theirs - 1) <= 0.1,
        }


CHECKS: dict[str, Callable[[Run], Iterator[Row]]] = {
    c.__name__: c for c in (tokens, coverage, clocks, latency, paired, energy)
}


def guarded(check: str, run: Run) -> Iterator[Row]:
    try:
        yield from CHECKS[check](run)
    except Exception as error:
        traceback.print_exc()
        yield {"Error": f"{type(error).__name__}: {error}", "Met": False}


def main() -> None:
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= CHECKS.keys():
        sys.exit(__doc__)
    out = take_stdout()
    run = Run(Path(sys.argv[1]))
    results: dict[str, list[Row]] = {}
    for check in sorted(sys.argv[2:] or CHECKS, key=list(CHECKS).index):  # `latency` needs the GPU's memory to itself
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

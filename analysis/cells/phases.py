"""Joins a trace's phase rows with their joules."""

from collections import defaultdict

from harness.analysis.energy import TraceEnergy, unknown_energy
from harness.analysis.energy.mixed import Work, split_mixed
from harness.analysis.runfolder.records import PHASES, Phase
from harness.analysis.schema.summary import PhaseRow
from harness.analysis.schema.trace import Group, TracePhase, Waits
from harness.analysis.trace.results import Attribution

_Cell = tuple[str | None, int | None, bool]


def phase_rows(attribution: Attribution, energy: TraceEnergy | None) -> list[PhaseRow]:
    """A cell's rows stand together, in the order of PHASES."""
    joules = energy.phases if energy else [unknown_energy() for _ in attribution.phases]
    pairs = list(zip(attribution.phases, joules, strict=True))
    pairs += [(_without_work(group), idle) for group, idle in (energy.extra_rows if energy else [])]
    cells: dict[_Cell, dict[Phase, PhaseRow]] = defaultdict(dict)
    numbers = {}
    for number, (row, row_joules) in enumerate(pairs):
        cell = row["scenario"], row["batch_size"], row["warmup"]
        cells[cell][row["phase"]] = {**row, **row_joules, "split": None, "bound": None, "diagnosis": None}
        numbers[cell, row["phase"]] = number
    for cell, rows in cells.items():
        if "mixed" in rows:
            work = {p: Work(row["kernel_ns"], row["prefill_tokens"], row["decode_tokens"]) for p, row in rows.items()}
            rows["mixed"]["split"] = split_mixed(work, energy.splits.get(numbers[cell, "mixed"]) if energy else None)
    return [rows[phase] for rows in cells.values() for phase in PHASES if phase in rows]


def _without_work(group: Group) -> TracePhase:
    """The row of idle time, which has joules but no kernels."""
    waits = Waits(
        launches=0, graph_kernel_ns=0, gaps=0, longest_gap_ns=None, between_steps_ns=None, sync_calls=0, sync_ns=0
    )
    return TracePhase(
        **group,
        steps=0,
        prefill_tokens=None,
        decode_tokens=None,
        kernels=0,
        kernel_ns=0,
        share=None,
        inferred_kernels=0,
        inferred_ns=0,
        opaque_ns=0,
        reasons={},
        gpus=0,
        busy_ns=0,
        window_ns=None,
        idle_ns=None,
        host_ns=None,
        copies=0,
        copy_ns=0,
        copy_bytes=0,
        first_ns=None,
        last_ns=None,
        step_kernel_ns=None,
        step_window_ns=None,
        waits=waits,
        classes=[],
        top_kernels=[],
    )

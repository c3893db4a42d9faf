"""The settings to try for a fixed batch or a trace: those of its steps, and those that bear on a whole cell."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from harness.analysis.cells import views
from harness.analysis.cells.views import CellView, PhaseView
from harness.analysis.diagnosis.advice import end_to_end
from harness.analysis.diagnosis.advice.engines import levers_of
from harness.analysis.diagnosis.advice.merge.own_form import in_own_form
from harness.analysis.diagnosis.advice.of_step import best_first
from harness.analysis.diagnosis.advice.setting import WORTH_TRYING, EngineSetting
from harness.analysis.diagnosis.advice.words import cell_name
from harness.analysis.diagnosis.context import RunContext
from harness.analysis.runfolder.cell import CellId
from harness.analysis.schema.diagnosis import Advice, Goal, SweepAdvice
from harness.analysis.schema.summary import Cell, Summary

HELD_BACK = ("slots", "kv_cache")  # the codes of advice for a batch that did not run whole
_LARGER = 4  # times the batch
_FULL_CACHE = 0.9
_GOALS: tuple[Goal, ...] = ("tokens_per_s", "j_per_token")
_HELD_BACK_GOALS: tuple[Goal, ...] = (*_GOALS, "ttft")


class _Saving(NamedTuple):
    """The most that a setting could take off one phase of a cell."""

    time_ns: float
    advice: Advice


def advise_batches(summary: Summary, context: RunContext, sweeps: list[SweepAdvice]) -> list[Advice]:
    """Each setting once, for the cell where it could gain most. All gains are of that cell's throughput."""
    cells = views.cells(summary)
    main = views.main_cells(cells) if cells else []
    found = [advice for cell in main for advice in _of_steps(cell)]
    held_back = _held_back(summary, context)
    found += held_back
    if main and not held_back:
        found += _larger_batch(main[-1], summary, context, sweeps)
    best: dict[str, Advice] = {}
    for advice in best_first(found):
        best.setdefault(advice["code"], advice)
    return list(best.values())


def _of_steps(cell: CellView) -> Iterator[Advice]:
    """A setting may shorten the steps of several phases."""
    savings: dict[str, list[_Saving]] = defaultdict(list)
    for view in cell.phases:
        if view.diagnosis and view.diagnosis["step_ns"]:
            phase_ns = view.diagnosis["step_ns"] * (view.row["steps"] or 0)
            for advice in view.diagnosis["advice"]:
                savings[advice["code"]].append(_Saving(phase_ns * (advice["max_gain"] or 0), advice))
    for of_setting in savings.values():
        yield _summed(of_setting, cell.id)


def _summed(savings: list[_Saving], cell: CellId) -> Advice:
    """Its reason is that of the phase where it saves most."""
    savings = sorted(savings, key=lambda saving: -saving.time_ns)
    latencies = [saving.advice["helps"][0] for saving in savings]
    advice = savings[0].advice
    return {
        **advice,
        "reason": _in_cell(advice["reason"], cell),
        "helps": list(dict.fromkeys([*_GOALS, *latencies])),
        "max_gain": end_to_end.as_throughput_gain(advice["max_end_to_end_gain"]),
    }


def _in_cell(reason: str, cell: CellId) -> str:
    return f"{reason.removesuffix('.')} ({cell_name(cell)})." if cell.scenario or cell.batch_size else reason


def _for_throughput(
    setting: EngineSetting, reason: str, cell: Cell, goals: Sequence[Goal], gain: float | None
) -> Advice:
    return setting.advised(_in_cell(reason, CellId.of(cell)), goals, gain, end_to_end.as_time_saved(gain))


def _held_back(summary: Summary, context: RunContext) -> list[Advice]:
    """For the batches that the engine did not run all at once."""
    largest_first = sorted(views.done_cells(summary), key=lambda cell: -cell["batch_size"])
    found = [advice for cell in largest_first for advice in (*_by_slots(cell, context), *_by_cache(cell, context))]
    return [in_own_form(advice, context) for advice in found]


def _by_slots(cell: Cell, context: RunContext) -> Iterator[Advice]:
    size, slots, levers = cell["batch_size"], context.limits.slots, levers_of(context)
    if slots and slots < size and (lift := levers.more_slots(slots, size)):
        reason = f"{levers.SLOTS} lets only {slots:,} of a batch's {size:,} requests run at once.{lift.note}"
        turns = math.ceil(size / slots)
        yield _for_throughput(lift.setting, reason, cell, _HELD_BACK_GOALS, turns - 1)


def _by_cache(cell: Cell, context: RunContext) -> Iterator[Advice]:
    full = cell["preemptions"] or (cell["memory"]["kv_peak_share"] or 0) >= _FULL_CACHE
    running = next((row["step_batch_size"] for row in cell["phases"] if row["phase"] == "decode"), None)
    if not (full and running):
        return
    size = cell["batch_size"]
    reason = f"The KV cache was full, so {running:,.1f} of a batch's {size:,} requests were decoded at once."
    gain = None if cell["preemptions"] else size / running - 1  # prompts that are prefilled again cost more
    for setting in levers_of(context).for_full_cache():
        yield _for_throughput(setting, reason, cell, _HELD_BACK_GOALS, gain)


def _larger_batch(
    largest: CellView, summary: Summary, context: RunContext, sweeps: list[SweepAdvice]
) -> Iterator[Advice]:
    """No step of a larger batch is shorter, nor shorter than its FLOPs need."""
    cell = largest.timed
    if not cell or not _can_be_set(cell, context):
        return
    if _growth_has_ended(cell, summary, sweeps) or not _has_memory(cell, summary, context):
        return
    if not any(view.phase == "decode" and view.row["bound"] != "compute" for view in largest.phases):
        return
    now_ns = sum(view.time_ns or 0 for view in largest.phases)
    then_ns = sum(max(view.time_ns or 0, _LARGER * _computing_ns(view)) for view in largest.phases)
    if _LARGER * now_ns > (1 + WORTH_TRYING) * then_ns:
        setting = EngineSetting("batch", [_LARGER * cell["batch_size"]], key="batch_sizes")
        reason = f"A step's launches and its read of the weights serve a batch of only {cell['batch_size']:,}."
        yield _for_throughput(setting, reason, cell, _GOALS, _LARGER * now_ns / then_ns - 1)


def _computing_ns(view: PhaseView) -> float:
    """The time that the phase's FLOPs need at the GPU's peak; 0 if it is unknown."""
    if not (view.diagnosis and view.rates):
        return 0.0
    compute_share = view.rates["compute_share"] or 0
    if compute_share > 1:
        return 0.0
    busy_share = 1 - (view.diagnosis["idle_share"] or 0)
    return (view.time_ns or 0) * busy_share * compute_share


def _can_be_set(cell: Cell, context: RunContext) -> bool:
    """Whether the profile's `batch_sizes` would bring a larger batch about."""
    if context.kind and context.kind.outside_server:  # its server decides how many requests run at once
        return False
    if context.limits.slots and context.limits.slots < _LARGER * cell["batch_size"]:
        return False
    scenario = context.profile.scenario(cell["scenario"]) if context.profile else None
    return scenario is not None and not scenario.batch_sizes


def _growth_has_ended(cell: Cell, summary: Summary, sweeps: list[SweepAdvice]) -> bool:
    """Whether throughput has levelled off, a latency limit is passed, or a larger batch was tried."""
    name, size = cell["scenario"], cell["batch_size"]
    sweep = next((sweep for sweep in sweeps if sweep["scenario"] == name), None)
    if sweep and (sweep["saturation_batch_size"] or sweep["best_throughput_batch_size"] != size):
        return True
    return any(other["scenario"] == name and other["batch_size"] > size for other in summary["cells"])


def _has_memory(cell: Cell, summary: Summary, context: RunContext) -> bool:
    memory, engine = cell["memory"], summary["run"]["engine"] if summary["run"] else None
    if _LARGER * (memory["kv_peak_share"] or 0) > 1:
        return False
    if not (engine and context.kind and context.kind.own_model_loop):  # the others take their memory at the start
        return True
    loaded_bytes = engine["allocated_bytes"] or 0
    batch_bytes = (memory["torch_peak_allocated_bytes"] or 0) - loaded_bytes
    return loaded_bytes + _LARGER * batch_bytes <= (memory["gpu_total_bytes"] or math.inf)

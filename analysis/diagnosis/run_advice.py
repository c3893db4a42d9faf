"""The settings to try for a fixed batch or a trace: those of its steps, and those that bear on a whole cell."""

import math
from collections.abc import Iterator

from harness.analysis.cells import views
from harness.analysis.cells.views import CellView
from harness.analysis.diagnosis.context import RunContext
from harness.analysis.diagnosis.settings import MOST_MEMORY, WORTH_TRYING, vllm_advice
from harness.analysis.diagnosis.step_advice import best_first
from harness.analysis.schema.diagnosis import Advice, Goal, SweepAdvice
from harness.analysis.schema.summary import Cell, Summary

HELD_BACK = ("slots", "kv_cache")  # the codes of advice for a batch that did not run whole
_LARGER = 4  # times the batch
_FULL_CACHE = 0.9
_GOALS: list[Goal] = ["tokens_per_s", "j_per_token"]


def advise_run(summary: Summary, context: RunContext, sweeps: list[SweepAdvice]) -> list[Advice]:
    """Each setting once, for the cell where it could gain most. All gains are of that cell's throughput."""
    cells = views.cells(summary)
    main = views.main_cells(cells) if cells else []
    found = [advice for cell in main for advice in _of_steps(cell)]
    largest_first = sorted(views.done_cells(summary), key=lambda cell: -cell["batch_size"])
    found += [advice for cell in largest_first for advice in _held_back(cell, context)]
    if main and not any(advice["code"] in HELD_BACK for advice in found):
        found += _larger_batch(main[-1], summary, context, sweeps)
    best: dict[str, Advice] = {}
    for advice in best_first(found):
        best.setdefault(advice["code"], advice)
    return list(best.values())


def _of_steps(cell: CellView) -> Iterator[Advice]:
    """A setting may shorten the steps of several phases. Its reason is that of the phase where it saves most."""
    phases = [(view, view.diagnosis) for view in cell.phases if view.diagnosis and view.diagnosis["step_ns"]]
    times_ns = [(diagnosis["step_ns"] or 0) * (view.row["steps"] or 0) for view, diagnosis in phases]
    savings: dict[str, list[tuple[float, Advice]]] = {}
    for (_, diagnosis), time_ns in zip(phases, times_ns, strict=True):
        for advice in diagnosis["advice"]:
            savings.setdefault(advice["code"], []).append((time_ns * (advice["max_gain"] or 0), advice))
    for saved in savings.values():
        saved.sort(key=lambda pair: -pair[0])
        left_ns = sum(times_ns) - sum(time_ns for time_ns, _ in saved)
        bounded = left_ns > 0 and all(advice["max_gain"] is not None for _, advice in saved)
        advice = saved[0][1]
        yield {
            **advice,
            "reason": _at(cell.id.batch_size, advice["reason"]),
            "helps": list(dict.fromkeys([*_GOALS, *(each["helps"][0] for _, each in saved)])),
            "max_gain": sum(times_ns) / left_ns - 1 if bounded else None,
        }


def _at(batch_size: int | None, reason: str) -> str:
    return f"{reason.removesuffix('.')} (batch size {batch_size})." if batch_size else reason


def _held_back(cell: Cell, context: RunContext) -> Iterator[Advice]:
    if context.engine != "vllm":
        return
    size, slots, options = cell["batch_size"], context.slots, context.options
    helps: list[Goal] = [*_GOALS, "ttft"]
    if slots and slots < size:
        reason = f"max_num_seqs lets only {slots:,} of a batch's {size:,} requests run at once."
        yield vllm_advice("slots", "max_num_seqs", size, reason, helps, math.ceil(size / slots) - 1)
    full = cell["preemptions"] or (cell["memory"]["kv_peak_share"] or 0) >= _FULL_CACHE
    running = next((row["step_batch_size"] for row in cell["phases"] if row["phase"] == "decode"), None)
    if not (full and running and context.profile):
        return
    reason = f"The KV cache was full, so {running:,.1f} of a batch's {size:,} requests were decoded at once."
    gain = None if cell["preemptions"] else size / running - 1  # prompts that are prefilled again cost more
    if fixed_bytes := context.profile.vllm.args.get("kv_cache_memory_bytes"):  # vLLM then ignores the share
        yield vllm_advice("kv_cache", "kv_cache_memory_bytes", 2 * int(fixed_bytes), reason, helps, gain)
    elif context.device == "cuda" and (options.get("gpu_memory_utilization") or 1) < MOST_MEMORY:
        yield vllm_advice("kv_cache", "gpu_memory_utilization", MOST_MEMORY, reason, helps, gain)


def _larger_batch(
    largest: CellView, summary: Summary, context: RunContext, sweeps: list[SweepAdvice]
) -> Iterator[Advice]:
    """No step of a larger batch is shorter, nor shorter than its FLOPs need."""
    if not (cell := largest.timed) or not _has_room(cell, summary, context, sweeps):
        return
    now_ns = then_ns = 0.0
    for view in largest.phases:
        time_ns, rates = view.time_ns or 0, view.rates
        floor_ns = 0.0
        if rates and view.diagnosis and (rates["compute_share"] or 0) <= 1:
            floor_ns = time_ns * (1 - (view.diagnosis["idle_share"] or 0)) * (rates["compute_share"] or 0)
        now_ns, then_ns = now_ns + time_ns, then_ns + max(time_ns, _LARGER * floor_ns)
    decode = next((view.row for view in largest.phases if view.phase == "decode"), None)
    if decode and decode["bound"] != "compute" and _LARGER * now_ns > (1 + WORTH_TRYING) * then_ns:
        yield Advice(
            code="batch",
            flag=None,
            key="batch_sizes",
            value=[_LARGER * cell["batch_size"]],
            reason=f"A step's launches and its read of the weights serve a batch of only {cell['batch_size']:,}.",
            helps=list(_GOALS),
            max_gain=_LARGER * now_ns / then_ns - 1,
            alters_outputs=False,
        )


def _has_room(cell: Cell, summary: Summary, context: RunContext, sweeps: list[SweepAdvice]) -> bool:
    """Whether nothing in the run speaks against a larger batch, and `batch_sizes` would bring it about."""
    size, name, memory = cell["batch_size"], cell["scenario"], cell["memory"]
    sweep = next((sweep for sweep in sweeps if sweep["scenario"] == name), None)
    scenario = context.profile.scenario(name) if context.profile else None
    engine = summary["run"]["engine"] if summary["run"] else None
    loaded_bytes = (engine["allocated_bytes"] or 0) if engine and context.engine == "hf" else 0
    batch_bytes = (memory["torch_peak_allocated_bytes"] or 0) - loaded_bytes if context.engine == "hf" else 0
    return not (
        (sweep and (sweep["saturation_batch_size"] or sweep["best_throughput_batch_size"] != size))
        or any(other["scenario"] == name and other["batch_size"] > size for other in summary["cells"])
        or _LARGER * (memory["kv_peak_share"] or 0) > 1
        or loaded_bytes + _LARGER * batch_bytes > (memory["gpu_total_bytes"] or math.inf)
        or (context.slots or math.inf) < _LARGER * size
        or context.engine == "ollama"  # its server decides how many requests run at once
        or not scenario
        or scenario.batch_sizes
    )

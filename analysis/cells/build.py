"""A run's results per generation: the timed pass's latency, memory and energy, with the trace's kernel time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

from harness.analysis.base.stats import Stats, known, mean, over_repeats, over_requests, ratio, total
from harness.analysis.cells.idle import untraced_causes
from harness.analysis.cells.notices import cell_warnings, early_stops, unsteady_repeats
from harness.analysis.cells.passes import PhaseSteps, by_phase, is_regrouped
from harness.analysis.cells.phases import mixed_split
from harness.analysis.cells.prompt_digests import prompt_digests
from harness.analysis.cells.runs import CellRun
from harness.analysis.cells.scaling import CellKernels, KernelTime, cell_rows, scale_kernels, tracing_slowdown
from harness.analysis.energy.cells import CellEnergy
from harness.analysis.energy.figures import unknown_energy
from harness.analysis.energy.money import cost
from harness.analysis.runfolder.cell import CellId
from harness.analysis.runfolder.manifest import CellEntry, Manifest
from harness.analysis.runfolder.records import PHASES, Generation, Phase, Request
from harness.analysis.schema.energy import Energy
from harness.analysis.schema.options import Prices
from harness.analysis.schema.summary import Cell, CellMemory, CellPhase
from harness.analysis.schema.trace import TracePhase
from harness.analysis.trace.counters import scaled
from harness.analysis.trace.results import Attribution

if TYPE_CHECKING:
    from harness.analysis.runfolder.profile import Profile


@dataclass(frozen=True)
class _CellTrace:
    """What the traced pass says of a cell."""

    kernels: CellKernels
    rows: list[TracePhase]
    slowdown: float | None
    phase_slowdowns: dict[Phase, float]


def build_cell(
    run: CellRun, manifest: Manifest, profile: "Profile | None", attribution: Attribution | None, prices: Prices
) -> Cell:
    entry, timed, requests, energy = run.entry, run.timed, run.requests, run.energy
    wall_ms = over_repeats(_wall_s(g) * 1e3 for g in timed)
    timed_steps = by_phase(timed)
    trace = _read_trace(run, timed_steps, manifest, attribution)
    tokens_per_s = _batch_rate(run, "output_tokens")
    joules = energy.total if energy else unknown_energy()
    return Cell(
        scenario=entry["scenario"],
        batch_size=entry["batch_size"],
        status=entry["timed"],
        error=entry["error"],
        repeats=len(timed),
        prompt_tokens=mean(request.prompt_tokens for request in requests),
        output_tokens=mean(request.output_tokens for request in requests),
        ttft_ms=_of_requests(timed, lambda request: request.ttft_ms),
        tpot_ms=_of_requests(timed, lambda request: request.tpot_ms),
        e2e_ms=_of_requests(timed, lambda request: request.e2e_ms),
        wall_ms=wall_ms,
        tokens_per_s=tokens_per_s,
        input_tokens_per_s=_batch_rate(run, "prompt_tokens"),
        request_tokens_per_s=over_repeats(map(_request_tokens_per_s, timed)),
        repeat_j_per_output_token=_j_per_output_token(run),
        engine_ttft_ms=over_repeats(g.repeat.engine_ttft_ms for g in timed),
        engine_tpot_ms=over_repeats(g.repeat.engine_tpot_ms for g in timed),
        preemptions=mean(g.repeat.preemptions for g in timed),
        drafted_tokens=mean(g.repeat.drafted_tokens for g in timed),
        accepted_tokens=mean(g.repeat.accepted_tokens for g in timed),
        cached_tokens=mean(_batch_total(g, "cached_tokens", entry) for g in timed),
        early_stops=early_stops(run),
        prompt_digests=prompt_digests(run, manifest),
        **joules,
        **cost(prices, manifest, tokens_per_s["mean"] if tokens_per_s else None, joules["j_per_output_token"]),
        memory=_memory(manifest, timed),
        tracing_slowdown=trace.slowdown,
        trace_first_ns=min(known(row["first_ns"] for row in trace.rows), default=None),
        trace_last_ns=max(known(row["last_ns"] for row in trace.rows), default=None),
        phases=_phases(timed_steps, trace, energy),
        warnings=[
            *cell_warnings(run, profile),
            *unsteady_repeats(manifest, timed, wall_ms),
            *trace.kernels.warnings,
            *(energy.warnings if energy else []),
        ],
    )


def _read_trace(
    run: CellRun, timed_steps: Mapping[Phase, PhaseSteps], manifest: Manifest, attribution: Attribution | None
) -> _CellTrace:
    traced_steps = by_phase(run.traced)
    regrouped = is_regrouped(run.timed, run.traced)
    slowdown, phase_slowdowns = tracing_slowdown(timed_steps, traced_steps, regrouped=regrouped)
    if not (attribution and attribution.total["kernels"] and run.timed and run.traced):
        return _CellTrace(CellKernels(), [], slowdown, phase_slowdowns)
    numbers = cell_rows(attribution, CellId.of(run.entry))
    whole = manifest["trace_scope"] == "all" or any(steps.inferred for steps in traced_steps.values())
    kernels = scale_kernels(
        attribution, numbers, timed_steps, traced_steps, generations=len(run.traced), whole=whole, regrouped=regrouped
    )
    rows = [attribution.phases[number] for number in numbers.values()]
    return _CellTrace(kernels, rows, slowdown, phase_slowdowns)


def _of_requests(timed: Sequence[Generation], figure: Callable[[Request], float | None]) -> Stats | None:
    return over_requests(map(figure, generation.requests) for generation in timed)


def _batch_rate(run: CellRun, name: str) -> Stats | None:
    """Of the requests' tokens of this name, per second."""
    return over_repeats(ratio(_batch_total(g, name, run.entry), _wall_s(g)) for g in run.timed)


def _request_tokens_per_s(generation: Generation) -> float | None:
    return mean(ratio(request.output_tokens, request.e2e_ms / 1e3) for request in generation.requests)


def _wall_s(generation: Generation) -> float:
    return (generation.repeat.end_ns - generation.repeat.start_ns) / 1e9


def _batch_total(generation: Generation, name: str, entry: CellEntry) -> float | None:
    if len(generation.requests) != entry["batch_size"]:
        return None
    return total(getattr(request, name) for request in generation.requests)


def _j_per_output_token(run: CellRun) -> Stats | None:
    pairs = zip(run.energy.per_repeat_j, run.energy.repeats, strict=True) if run.energy else ()
    return over_repeats(ratio(joules, _batch_total(run.timed[at], "output_tokens", run.entry)) for joules, at in pairs)


def _memory(manifest: Manifest, timed: Sequence[Generation]) -> CellMemory:
    """The repeats record each figure under the same name, but for the share."""
    memory: dict[str, float | None] = {}
    for name in CellMemory.__annotations__:
        if name != "kv_peak_share":
            worst = min if name == "gpu_free_bytes" else max
            memory[name] = worst(known(getattr(generation.repeat, name) for generation in timed), default=None)
    blocks = manifest["engine"]["cache"].get("blocks") if manifest["engine"] else None
    return cast(CellMemory, memory | {"kv_peak_share": ratio(memory["kv_peak_blocks"], blocks)})


def _phases(timed: Mapping[Phase, PhaseSteps], trace: _CellTrace, energy: CellEnergy | None) -> list[CellPhase]:
    joules = energy.phases if energy else {}
    rows: dict[Phase, CellPhase] = {}
    for phase in PHASES:
        if phase not in timed and phase not in trace.kernels.phases and phase not in joules:
            continue
        row = _bare_phase(phase, trace.phase_slowdowns.get(phase), joules.get(phase) or unknown_energy())
        if phase in timed:
            _add_steps(row, timed[phase])
        _add_kernel_time(row, trace.kernels.phases)
        rows[phase] = row
    for traced in trace.rows:
        if traced["phase"] in rows:
            _carry_over(traced, rows[traced["phase"]])
    if "mixed" in rows:
        rows["mixed"]["split"] = mixed_split(rows, energy.mixed_split_j if energy else None)
    return list(rows.values())


def _bare_phase(phase: Phase, slowdown: float | None, joules: Energy) -> CellPhase:
    """Without steps or kernels."""
    return CellPhase(
        phase=phase,
        steps=None,
        prefill_tokens=None,
        decode_tokens=None,
        decode_positions=None,
        drafted_tokens=None,
        context_tokens=None,
        step_batch_size=None,
        time_ms=None,
        inferred=False,
        kernel_ns=None,
        busy_ns=None,
        share=None,
        estimated=False,
        tracing_slowdown=slowdown,
        idle_causes=None,
        counters=None,
        **joules,
        split=None,
        bound=None,
        diagnosis=None,
        operators=None,
    )


def _add_steps(row: CellPhase, steps: PhaseSteps) -> None:
    row["steps"] = steps.per_generation(steps.count)
    row["prefill_tokens"] = steps.per_generation(steps.prefill_tokens)
    row["decode_tokens"] = steps.per_generation(steps.decode_tokens)
    row["decode_positions"] = steps.per_generation(steps.decode_positions)
    row["drafted_tokens"] = steps.per_generation(steps.drafted_tokens)
    row["context_tokens"] = steps.per_step(steps.context_tokens)
    row["step_batch_size"] = steps.per_step(steps.requests)
    row["time_ms"] = steps.per_generation(steps.time_ns) / 1e6
    row["inferred"] = bool(steps.inferred)


def _add_kernel_time(row: CellPhase, times: Mapping[Phase, KernelTime]) -> None:
    if row["phase"] in times:
        time = times[row["phase"]]
    elif row["phase"] == "other" and times:  # the trace has the cell, and no kernel outside its steps
        time = KernelTime(0, 0, estimated=False)
    else:
        return
    row["kernel_ns"] = time.kernel_ns
    row["busy_ns"] = time.busy_ns
    row["share"] = ratio(time.kernel_ns, sum(one.kernel_ns for one in times.values()))
    # One scaled phase makes every share of the cell an estimate.
    row["estimated"] = any(one.estimated for one in times.values())


def _carry_over(traced: TracePhase, phase: CellPhase) -> None:
    """Gives the phase its traced row's counters and idle causes, for one generation."""
    if not (phase["kernel_ns"] and traced["kernel_ns"]):
        return
    by_time, by_steps = phase["kernel_ns"] / traced["kernel_ns"], ratio(phase["steps"], traced["steps"])
    phase["counters"] = scaled(traced["counters"], by_steps if by_steps and phase["phase"] == "decode" else by_time)
    if by_steps and phase["time_ms"] is not None and phase["busy_ns"] is not None:
        idle_ns = max(phase["time_ms"] * 1e6 * traced["gpus"] - phase["busy_ns"], 0)
        phase["idle_causes"] = untraced_causes(traced["idle_causes"], by_steps, idle_ns)

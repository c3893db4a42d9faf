"""A run's results per generation: the timed pass's latency, memory and energy, with the trace's kernel time."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, cast

from harness.analysis.base.stats import Stats, known, mean, over_repeats, over_requests, ratio, total
from harness.analysis.cells.idle import untraced_causes
from harness.analysis.cells.notices import cell_warnings, early_stops, unsteady_repeats
from harness.analysis.cells.phases import mixed_split
from harness.analysis.cells.runs import CellRun
from harness.analysis.cells.scaling import CellKernels, KernelTime, cell_rows, scale_kernels, tracing_slowdown
from harness.analysis.cells.stepcost import PhaseSteps, by_phase, is_regrouped
from harness.analysis.energy.cells import CellEnergy
from harness.analysis.energy.figures import unknown_energy
from harness.analysis.energy.money import cost
from harness.analysis.runfolder.cell import CellId
from harness.analysis.runfolder.manifest import CellEntry, Manifest
from harness.analysis.runfolder.records import PHASES, Generation, Phase
from harness.analysis.schema.options import Prices
from harness.analysis.schema.summary import Cell, CellMemory, CellPhase
from harness.analysis.schema.trace import TracePhase
from harness.analysis.trace.counters import scaled
from harness.analysis.trace.results import Attribution

if TYPE_CHECKING:
    from harness.analysis.runfolder.profile import Profile


def build_cell(
    run: CellRun, manifest: Manifest, profile: "Profile | None", attribution: Attribution | None, prices: Prices
) -> Cell:
    entry, timed, requests, energy = run.entry, run.timed, run.requests, run.energy
    wall_ms = over_repeats(_wall_s(g) * 1e3 for g in timed)
    timed_steps, traced_steps = by_phase(timed), by_phase(run.traced)
    regrouped = is_regrouped(timed, run.traced)
    slowdown, phase_slowdowns = tracing_slowdown(timed_steps, traced_steps, regrouped=regrouped)
    kernels, spans = CellKernels(), list[TracePhase]()
    if attribution and attribution.total["kernels"] and timed and run.traced:
        rows = cell_rows(attribution, CellId.of(entry))
        whole = manifest["trace_scope"] == "all" or any(steps.inferred for steps in traced_steps.values())
        kernels = scale_kernels(
            attribution, rows, timed_steps, traced_steps, generations=len(run.traced), whole=whole, regrouped=regrouped
        )
        spans = [attribution.phases[number] for number in rows.values()]
    tokens_per_s = over_repeats(ratio(_batch_total(g, "output_tokens", entry), _wall_s(g)) for g in timed)
    joules = energy.total if energy else unknown_energy()
    return Cell(
        scenario=entry["scenario"],
        batch_size=entry["batch_size"],
        status=entry["timed"],
        error=entry["error"],
        repeats=len(timed),
        prompt_tokens=mean(request.prompt_tokens for request in requests),
        output_tokens=mean(request.output_tokens for request in requests),
        ttft_ms=over_requests((r.ttft_ms for r in g.requests) for g in timed),
        tpot_ms=over_requests((r.tpot_ms for r in g.requests) for g in timed),
        e2e_ms=over_requests((r.e2e_ms for r in g.requests) for g in timed),
        wall_ms=wall_ms,
        tokens_per_s=tokens_per_s,
        input_tokens_per_s=over_repeats(ratio(_batch_total(g, "prompt_tokens", entry), _wall_s(g)) for g in timed),
        request_tokens_per_s=over_repeats(
            mean(ratio(r.output_tokens, r.e2e_ms / 1e3) for r in g.requests) for g in timed
        ),
        repeat_j_per_output_token=_j_per_output_token(run),
        engine_ttft_ms=over_repeats(g.repeat.engine_ttft_ms for g in timed),
        engine_tpot_ms=over_repeats(g.repeat.engine_tpot_ms for g in timed),
        preemptions=mean(g.repeat.preemptions for g in timed),
        cached_tokens=mean(_batch_total(g, "cached_tokens", entry) for g in timed),
        early_stops=early_stops(run),
        **joules,
        **cost(prices, manifest, tokens_per_s["mean"] if tokens_per_s else None, joules["j_per_output_token"]),
        memory=_memory(manifest, timed),
        tracing_slowdown=slowdown,
        trace_first_ns=min(known(row["first_ns"] for row in spans), default=None),
        trace_last_ns=max(known(row["last_ns"] for row in spans), default=None),
        phases=_phases(timed_steps, kernels, phase_slowdowns, energy, spans),
        warnings=[
            *cell_warnings(run, profile),
            *unsteady_repeats(manifest, timed, wall_ms),
            *kernels.warnings,
            *(energy.warnings if energy else []),
        ],
    )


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


def _phases(
    timed: Mapping[Phase, PhaseSteps],
    kernels: CellKernels,
    slowdowns: Mapping[Phase, float],
    energy: CellEnergy | None,
    traced: Sequence[TracePhase],
) -> list[CellPhase]:
    joules = energy.phases if energy else {}
    all_kernel_ns = sum(time.kernel_ns for time in kernels.phases.values())
    rows: dict[Phase, CellPhase] = {}
    for phase in PHASES:
        steps, time = timed.get(phase), kernels.phases.get(phase)
        if not (steps or time or phase in joules):
            continue
        if phase == "other" and kernels.phases and not time:  # the trace has the cell, and no kernel outside its steps
            time = KernelTime(0, 0, estimated=False)
        rows[phase] = CellPhase(
            phase=phase,
            steps=steps.per_generation(steps.count) if steps else None,
            prefill_tokens=steps.per_generation(steps.prefill_tokens) if steps else None,
            decode_tokens=steps.per_generation(steps.decode_tokens) if steps else None,
            context_tokens=steps.per_step(steps.context_tokens) if steps else None,
            step_batch_size=steps.per_step(steps.requests) if steps else None,
            time_ms=steps.per_generation(steps.time_ns) / 1e6 if steps else None,
            inferred=bool(steps and steps.inferred),
            kernel_ns=time.kernel_ns if time else None,
            busy_ns=time.busy_ns if time else None,
            share=ratio(time.kernel_ns, all_kernel_ns) if time else None,
            # One scaled phase makes every share of the cell an estimate.
            estimated=bool(time) and any(other.estimated for other in kernels.phases.values()),
            tracing_slowdown=slowdowns.get(phase),
            idle_causes=None,
            counters=None,
            **(joules.get(phase) or unknown_energy()),
            split=None,
            bound=None,
            diagnosis=None,
            operators=None,
        )
    for row in traced:
        if row["phase"] in rows:
            _carry_over(row, rows[row["phase"]])
    if "mixed" in rows:
        rows["mixed"]["split"] = mixed_split(rows, energy.mixed_split_j if energy else None)
    return list(rows.values())


def _carry_over(traced: TracePhase, phase: CellPhase) -> None:
    """Gives the phase its traced row's counters and idle causes, for one generation."""
    if not (phase["kernel_ns"] and traced["kernel_ns"]):
        return
    by_time, by_steps = phase["kernel_ns"] / traced["kernel_ns"], ratio(phase["steps"], traced["steps"])
    phase["counters"] = scaled(traced["counters"], by_steps if by_steps and phase["phase"] == "decode" else by_time)
    if by_steps and phase["time_ms"] is not None and phase["busy_ns"] is not None:
        idle_ns = max(phase["time_ms"] * 1e6 * traced["gpus"] - phase["busy_ns"], 0)
        phase["idle_causes"] = untraced_causes(traced["idle_causes"], by_steps, idle_ns)

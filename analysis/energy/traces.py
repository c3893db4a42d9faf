"""The energy of a trace's phase rows, each summed over its ranges."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from harness.analysis.base.errors import HarnessError, Notice
from harness.analysis.base.stats import known
from harness.analysis.energy.align import clock_ahead_s, gpus_in_use, require_overlap
from harness.analysis.energy.estimator.measure import measure_each
from harness.analysis.energy.estimator.readings import GpuReadings, readings_of
from harness.analysis.energy.estimator.schedule import OTHER, Intervals, StepTimes
from harness.analysis.energy.figures import phase_energies, power_info, unknown_energy
from harness.analysis.energy.notices import Doubts
from harness.analysis.energy.sharing import Split, TokenCounts
from harness.analysis.powerlog.model import Floats, PowerLog
from harness.analysis.runfolder.cell import CellId
from harness.analysis.runfolder.records import PHASES, Phase
from harness.analysis.schema.energy import Energy, PowerInfo
from harness.analysis.schema.trace import Group
from harness.analysis.trace.results import Attribution, Span

_LEAST_ROW_J = 0.001
_LEAST_IDLE_S = 0.5
_MOST_BUSY = 0.05  # time between steps counts as idle only if kernels outside every phase fill less of it than this


class TracedCell(NamedTuple):
    """A trace keeps a cell's warm-ups apart from its measured work."""

    id: CellId
    warmup: bool

    @classmethod
    def of(cls, part: Group | Span) -> "TracedCell":
        if isinstance(part, Span):
            return cls(CellId(part.scenario, part.batch_size), part.warmup)
        return cls(CellId.of(part), part["warmup"])


_OUTSIDE = TracedCell(CellId(None, None), warmup=False)  # the time in no scenario


@dataclass(frozen=True)
class TraceEnergy:
    phases: list[Energy]  # parallel to Attribution.phases
    extra_rows: list[tuple[Group, Energy]]  # `other` rows that hold only idle time, so attribution has none
    splits: dict[int, Split]  # of the mixed rows, by their index in `phases`
    info: PowerInfo
    warnings: list[Notice]


def trace_energy(attribution: Attribution, log: PowerLog, *, idle_w: float | None = None) -> TraceEnergy:
    """`idle_w` is summed over the GPUs in use. Without it, idle power is read where the trace shows no work."""
    log, warnings = gpus_in_use(log, attribution.traces)
    gpus = [readings_of(gpu) for gpu in log.gpus]
    rows: dict[TracedCell, dict[Phase, int]] = {_OUTSIDE: {}}
    for at, row in enumerate(attribution.phases):
        rows.setdefault(TracedCell.of(row), {})[row["phase"]] = at
    for span in attribution.spans:
        rows.setdefault(TracedCell.of(span), {})
    timeline = _timeline(attribution, _zeros_s(attribution, log), list(rows))
    if idle_w is None:
        idle_w = _idle_w(attribution, timeline, gpus)

    result = TraceEnergy([unknown_energy() for _ in attribution.phases], [], {}, power_info(log, idle_w), warnings)
    doubts = Doubts(gpus)
    for (cell, places), measured in zip(rows.items(), measure_each(timeline, len(rows), gpus, idle_w), strict=True):
        own = [attribution.phases[at] for at in places.values()]
        tokens = {
            row["phase"]: TokenCounts(row["prefill_tokens"], row["decode_positions"], row["decode_tokens"])
            for row in own
        }
        energies, split = phase_energies(measured, tokens, idle_w)
        if split:
            result.splits[places["mixed"]] = split
        if "other" not in places and (energies["other"]["energy_j"] or 0) >= _LEAST_ROW_J:
            group = Group(scenario=cell.id.scenario, batch_size=cell.id.batch_size, warmup=cell.warmup, phase="other")
            result.extra_rows.append((group, energies["other"]))
        for phase, at in places.items():
            result.phases[at] = energies[phase]
            # A log seldom spans a whole trace, so unknown time outside every scenario is no news.
            if cell == _OUTSIDE and phase == "other" and len(attribution.phases) > 1:
                continue
            if measured is None or np.isnan(measured.joules[PHASES.index(phase)]):
                doubts.add("power_gap", phase + _of(cell))
        if not cell.warmup:
            doubts.check(measured, _of(cell))
    warnings.extend(doubts.notices())
    return result


def _of(cell: TracedCell) -> str:
    name = "" if cell.id.scenario is None else f" of {'warm-up ' * cell.warmup}[{cell.id.scenario}]"
    return name if cell.id.batch_size is None else f"{name} bs={cell.id.batch_size}"


def _zeros_s(attribution: Attribution, log: PowerLog) -> Floats:
    """The time of each trace's zero on the log's clock."""
    traces = attribution.traces
    ahead_s = clock_ahead_s(log, next((t["utc_offset_s"] for t in traces if t["utc_offset_s"] is not None), None))
    for trace in traces:
        if trace["epoch_ns"] is None:
            raise HarnessError(
                f"{trace['path']} does not say when it was recorded, so {log.path} cannot be aligned with it.",
                "Export the report again with all its tables, or leave out --power.",
            )
    epochs_s: Floats = np.array([trace["epoch_ns"] for trace in traces]) / 1e9
    first_s, last_s = np.array([(trace["first_ns"], trace["last_ns"]) for trace in traces]).T / 1e9 + epochs_s
    require_overlap(log, ahead_s, first_s.min(), last_s.max())
    return epochs_s + ahead_s


def _timeline(attribution: Attribution, zeros_s: Floats, cells: list[TracedCell]) -> StepTimes:
    numbers = {cell: number for number, cell in enumerate(cells)}
    steps = attribution.steps
    of_rows = [(numbers[TracedCell.of(row)], PHASES.index(row["phase"])) for row in attribution.phases]
    cell, phase = np.array(of_rows, np.int64).reshape(-1, 2)[steps.row].T
    keep = phase != OTHER
    start_s, end_s = np.array([steps.start_ns, steps.end_ns])[:, keep] / 1e9 + zeros_s[steps.trace[keep]]
    # Each whole trace is a span too. It opens before all others, so it takes only the time that lies in no scenario.
    spans = [(*extent, at, numbers[_OUTSIDE]) for at, extent in enumerate(_extents_ns(attribution))]
    spans += [(s.start_ns, s.end_ns, s.trace, numbers[TracedCell.of(s)]) for s in attribution.spans]
    first_ns, last_ns, trace, owner = np.array(spans, np.int64).T
    first_s, last_s = first_ns / 1e9 + zeros_s[trace], last_ns / 1e9 + zeros_s[trace]
    first_s[: len(zeros_s)] = np.nextafter(_stretch_starts_s(first_s, last_s)[: len(zeros_s)], -np.inf)
    return StepTimes(Intervals(start_s, end_s, cell[keep]), phase[keep], Intervals(first_s, last_s, owner))


def _stretch_starts_s(first_s: Floats, last_s: Floats) -> Floats:
    """For each span, where the unbroken stretch that holds it starts. Time between two windows is in no trace."""
    order = np.argsort(first_s)
    opens = np.append(True, first_s[order][1:] > np.maximum.accumulate(last_s[order])[:-1])
    starts_s = np.empty_like(first_s)
    starts_s[order] = first_s[order][opens][np.cumsum(opens) - 1]
    return starts_s


def _extents_ns(attribution: Attribution) -> list[tuple[int, int]]:
    """Each trace from its first work to its last. A trace begins well before that, and often before the log."""
    times_ns = known(time_ns for row in attribution.phases for time_ns in (row["first_ns"], row["last_ns"]))
    if len(attribution.traces) == 1 and times_ns:  # with several traces, a row does not say on whose clock it is
        return [(min(times_ns), max(times_ns))]
    return [(trace["first_ns"], trace["last_ns"]) for trace in attribution.traces]


def _idle_w(attribution: Attribution, timeline: StepTimes, gpus: Sequence[GpuReadings]) -> float | None:
    """The median reading well away from every step, if the trace shows that the GPU had little else to do."""
    lengths_s = np.diff(timeline.edges_s)
    worked_s = np.append(0, np.cumsum(lengths_s * (timeline.open_windows > 0)))
    outside_s = sum(row["busy_ns"] for row in attribution.phases if row["phase"] == "other") / 1e9
    if not attribution.total["kernels"] or outside_s > _MOST_BUSY * (lengths_s.sum() - worked_s[-1]):
        return None
    idle_w = 0.0
    for gpu in gpus:
        if not gpu.period_s:
            return None
        since_s = gpu.time_s - gpu.sensors.reach_s
        quiet = np.interp(since_s, timeline.edges_s, worked_s) == np.interp(gpu.time_s, timeline.edges_s, worked_s)
        quiet &= (since_s >= timeline.edges_s[0]) & (gpu.time_s <= timeline.edges_s[-1])
        if gpu.held_s[quiet].sum() < _LEAST_IDLE_S:
            return None
        idle_w += float(np.median(gpu.power_w[quiet]))
    return idle_w

"""What the user should know about a trace. A healthy trace has nothing to say."""

from collections.abc import Iterator, Sequence

from harness.analysis.base import numbers
from harness.analysis.base.errors import HarnessError, Notice
from harness.analysis.schema.trace import RangeRow, TracePhase
from harness.analysis.trace.arrays import FOREVER, factorize, max_by
from harness.analysis.trace.attribution.ranges import process_of
from harness.analysis.trace.attribution.ranks import MergedSteps
from harness.analysis.trace.attribution.remedies import REMEDIES, Remedies
from harness.analysis.trace.attribution.steps import TIMED_PROCESS
from harness.analysis.trace.attribution.tally import Tally
from harness.analysis.trace.attribution.unphased import phase_notices
from harness.analysis.trace.attribution.windows import CLIENT_STEPS
from harness.analysis.trace.counters import flaw
from harness.analysis.trace.dialects import PhasePatterns
from harness.analysis.trace.read.export import CALLS
from harness.analysis.trace.read.metadata import pid_of

_USUAL_MISSING_SHARE = 0.1  # work that was queued when the capture opened has no launch call
_USUAL_SKEW_NS = 10**9


def require_content(tallies: Sequence[Tally]) -> None:
    if all(_is_empty(tally) for tally in tallies):
        raise HarnessError(
            f"{tallies[0].trace.export.path} has no kernels and no ranges. {tallies[0].trace.metadata.recorded_cause}",
            f"{_remedies(tallies[0]).nothing_recorded} {_remedies(tallies[0]).no_kernels}",
        )


def find_notices(
    tallies: Sequence[Tally],
    rows: Sequence[TracePhase],
    ranges: Sequence[RangeRow],
    patterns: PhasePatterns,
    timed: bool,
    merged: MergedSteps,
) -> list[Notice]:
    any_kernels = any(_total(tally, "kernels") for tally in tallies)
    found = [
        *(pair for tally in tallies for pair in _absent_kernels(tally, any_kernels)),
        *(pair for tally in tallies for pair in _cut_off(tally)),
        *(pair for tally in tallies for pair in _flaws(tally, timed)),
        *phase_notices(tallies, rows, ranges, patterns),
        *_across_traces(tallies, merged),
    ]
    return [Notice(code=code, message=message) for code, message in dict.fromkeys(found)]


def _remedies(tally: Tally) -> Remedies:
    return REMEDIES[tally.trace.metadata.profiler]


def _total(tally: Tally, key: str) -> int:
    return int(tally.sums[key].sum())


def _is_empty(tally: Tally) -> bool:
    return not _total(tally, "kernels") and not len(tally.trace.ranges.start)


def _absent_kernels(tally: Tally, any_kernels: bool) -> Iterator[tuple[str, str]]:
    name, cause = tally.trace.export.path.name, tally.trace.metadata.recorded_cause
    stepping = set(factorize(process_of(tally.trace.steps.thread))[0].tolist()) - {TIMED_PROCESS}
    working = {tally.ranks[rank].process for rank in factorize(tally.names.rank)[0]}
    if _is_empty(tally):
        if any_kernels and tally.trace.metadata.profiler == "torch" and not tally.trace.export.capacity(CALLS):
            return  # a server's front end writes a trace too
        yield "empty_trace", f"{name} has no kernels and no ranges, and adds nothing. {cause}"
    elif not any_kernels:
        yield "no_kernels", f"{name} has ranges but no kernels. {cause} {_remedies(tally).no_kernels}"
    elif idle := sorted(stepping - working):
        pids = ", ".join(str(pid_of(process)) for process in idle[:8]) + (" and more" if idle[8:] else "")
        yield (
            "process_without_kernels",
            f"In {name}, process {pids} has phase ranges but no kernels. If it used a GPU, its work is missing: "
            + _remedies(tally).process_without_kernels,
        )


def _cut_off(tally: Tally) -> Iterator[tuple[str, str]]:
    """nsys saves ranges and kernels apart, so a process that ends abruptly keeps steps whose kernels are lost."""
    steps, name = tally.steps, tally.trace.export.path.name
    processes, which = factorize(steps.process)
    worked = steps.first != FOREVER
    last_work = max_by(which[worked], steps.host_start[worked], len(processes))[which]
    lost = (last_work > -FOREVER) & (steps.host_start > last_work) & (steps.process != TIMED_PROCESS)
    if tally.trace.windowed:  # its edge cuts the steps that are queued, and they count as warm-up
        lost &= steps.host_start < tally.trace.rules.scenarios.end[tally.trace.rules.scenarios.end < FOREVER].max(
            initial=0
        )
    if (count := int(lost.sum())) > len(set(steps.process[lost].tolist())):  # one step may just have been open
        yield (
            "steps_without_kernels",
            f"The last {count:,} steps in {name} have no GPU work, so its kernel times may be too low. "
            + _remedies(tally).steps_without_kernels,
        )


def _flaws(tally: Tally, timed: bool) -> Iterator[tuple[str, str]]:
    trace, name = tally.trace, tally.trace.export.path.name
    if replays := _total(tally, "opaque_kernels"):
        yield (
            "opaque_graphs",
            f"{name} has {replays:,} whole CUDA graph replays. Each counts as one kernel, with the gaps inside it. "
            "Record with --cuda-graph-trace=node to see their kernels.",
        )
    if empty := _total(tally, "empty_graph_launches"):
        yield (
            "graphs_without_kernels",
            f"{empty:,} graph launches in {name} have no kernels, so kernel time is too low and idle time too high. "
            + _remedies(tally).graphs_without_kernels,
        )
    if lost := tally.lost_launches:
        yield (
            "launches_without_kernels",
            f"nsys lost the kernels of {lost:,} launches in {name}, so the whole window counts as warm-up: it gives "
            "its load no figures per step and no verdict. Trace that load in a run of its own.",
        )
    for reason in filter(None, map(flaw, () if tally.counted is None else tally.counted)):
        yield "counters_unusable", f"Some phases of {name} have no counters, since {reason}."
    if trace.metadata.losses:
        yield (
            "dropped_events",
            f'nsys dropped events from {name}, so its totals may be too low: "{" ".join(trace.metadata.losses[:3])}" '
            "Synchronize the GPU before the capture ends, or trace a shorter stretch.",
        )
    if (missing := _total(tally, "no_launch")) > _USUAL_MISSING_SHARE * _total(tally, "kernels"):
        yield (
            "missing_launches",
            f"{missing:,} of {_total(tally, 'kernels'):,} kernels in {name} have no launch call, and count as other. "
            + _remedies(tally).missing_launches,
        )
    if tally.untimed:
        yield (
            "invalid_times",
            f"{tally.untimed:,} kernels or copies in {name} end before they start or lack a time, and count as 0 ns. "
            + _remedies(tally).invalid_times,
        )
    if overruns := trace.metadata.overrun_kernels:
        yield (
            "overlong_kernels",
            f"The profiler let {overruns:,} of the kernels in {name} run past later ones of the same stream. "
            "Each is cut at the next one's start, so its time is an upper bound. "
            f"That takes off {numbers.nanoseconds(trace.metadata.overrun_ns).text}.",
        )
    if timed and trace.metadata.epoch_ns is None:
        yield "no_clock", f"{name} has no start time, so requests cannot give it phases. {_remedies(tally).no_clock}"
    if trace.by_client and not _is_empty(tally):
        yield "approximate_phases", CLIENT_STEPS
    for caveat in trace.caveats:
        yield "approximate_phases", caveat


def _across_traces(tallies: Sequence[Tally], merged: MergedSteps) -> Iterator[tuple[str, str]]:
    if merged.staged:
        yield (
            "pipeline_stages",
            "Processes on different GPUs take the same steps one after the other, so they count as the stages of one "
            "pipeline: each step once. A stage's wait for the others counts as idle time.",
        )
    if (skew_ns := merged.skew_ns) > _USUAL_SKEW_NS:
        yield (
            "clock_skew",
            f"The traces hold the same steps, counted once, but their Unix times differ by {skew_ns / 1e9:,.1f} s. "
            "Synchronize the machines' clocks; if these are separate runs, use `harness compare`.",
        )
    for tally in tallies:
        if (tally.scenario_last[tally.trace.rules.own_scenarios :] >= tally.trace.export.first_ns).any():
            yield (
                "borrowed_scenarios",
                "Some traces take their scenarios from another trace, by Unix time. Between machines, work near a "
                "scenario's edge is placed only as well as their clocks agree.",
            )

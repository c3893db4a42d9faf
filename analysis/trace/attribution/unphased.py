"""What to tell the user when kernels lie in no phase, or in one that was not read from a step's range."""

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from harness.analysis.base import numbers
from harness.analysis.runfolder.range_names import SGLANG_RANGES, parse_scenario
from harness.analysis.schema.trace import RangeRow, TracePhase
from harness.analysis.trace.attribution.tally import Tally
from harness.analysis.trace.dialects import PhasePatterns

_MUCH = 0.1  # of the kernel time
_LIKELY_NAMES = {"prefill": r"prefill|prompt|\bforward", "decode": r"decod|generat"}
_LONGEST_NAME = 80
_MOST_KINDS = 3


@dataclass
class _RangeKind:
    """Ranges whose names differ only in their numbers."""

    regex: str
    example: str
    count: int = 0
    unphased_ns: int = 0
    phased_ns: int = 0


def phase_notices(
    tallies: Sequence[Tally], rows: Sequence[TracePhase], ranges: Sequence[RangeRow], patterns: PhasePatterns
) -> Iterator[tuple[str, str]]:
    names = {name for tally in tallies for name in tally.trace.names if name}
    for phase, pattern in patterns:
        if not any(map(pattern.search, names)):
            yield "unmatched_phase", f"--phase {phase}={pattern.pattern} matches no range. {_names_seen(ranges)}"
    inferring = [tally for tally in tallies if tally.trace.refusals is not None]
    if not _has_steps(tallies):
        advice = " ".join(_ways_to_phases(tallies, inferring, ranges, names))
        yield "no_phases", f"No range names a phase, so all work counts as other. {advice}"
        return
    if _has_steps(inferring):
        yield (
            "inferred_phases",
            "Steps and phases are inferred from the kernels. A step that mixes prompts with decoding counts as "
            "prefill, or as decode if the prompts are a small part of it. Mark the steps with ranges to be sure.",
        )
    loops = _looped_phases(rows)
    if loops and not any(tally.trace.by_client for tally in tallies):
        yield (
            "uncounted_steps",
            f"The {' and '.join(loops)} range is a whole loop, so its steps are not counted and it has no figures per "
            "step. Put a range around each step, with harness.phase().",
        )
    if message := _much_unphased(_measured_rows(rows), ranges, names, bool(inferring)):
        yield "unphased_time", message


def _has_steps(tallies: Sequence[Tally]) -> bool:
    return any(len(tally.steps.row) for tally in tallies)


def _ways_to_phases(
    tallies: Sequence[Tally], inferring: Sequence[Tally], ranges: Sequence[RangeRow], names: set[str]
) -> Iterator[str]:
    yield _names_seen(ranges)
    if refusals := _refusals(inferring):
        yield f"--infer-phases found no steps of LLM inference: {'; '.join(refusals)}."
    elif not inferring and any(tally.ranks for tally in tallies):
        yield "Add --infer-phases to find the steps from the kernels."
    if any(tally.trace.metadata.profiler != "torch" for tally in tallies):
        yield f"SGLang marks its steps if it has the nvtx package and {SGLANG_RANGES}=1."
    yield _suggestion(ranges, names) or _how_to_mark(tallies)


def _refusals(inferring: Sequence[Tally]) -> list[str]:
    """Why no steps were inferred, each reason once. A trace without GPU work needs none."""
    refusals = []
    for tally in inferring:
        if tally.ranks and tally.trace.refusals:
            refusals += tally.trace.refusals
    return list(dict.fromkeys(refusals))


def _looped_phases(rows: Sequence[TracePhase]) -> list[str]:
    """Those with a range in which work ran, but no step was counted."""
    looped = {row["phase"] for row in rows if not row["steps"] and row["window_ns"] is not None}
    return sorted(looped - {"other"})


def _measured_rows(rows: Sequence[TracePhase]) -> list[TracePhase]:
    """Warm-ups are left out. So is the work outside scenarios, if the steps are all in them: it loads the model."""
    measured = [row for row in rows if not row["warmup"]]
    steps_outside = any(row["scenario"] is None and row["phase"] != "other" for row in rows)
    if steps_outside:
        return measured
    return [row for row in measured if row["scenario"] is not None]


def _much_unphased(
    rows: Sequence[TracePhase], ranges: Sequence[RangeRow], names: set[str], inferred: bool
) -> str | None:
    total_ns = sum(row["kernel_ns"] for row in rows)
    other_ns = sum(row["kernel_ns"] for row in rows if "no_range" in row["reasons"])
    if not other_ns or other_ns < _MUCH * total_ns:
        return None
    message = f"{other_ns / total_ns:.0%} of the kernel time ({numbers.nanoseconds(other_ns).text}) has no phase"
    large = [kind for kind in _range_kinds(ranges, names) if kind.unphased_ns >= _MUCH * other_ns]
    possible_steps = [kind for kind in large if not kind.phased_ns][:_MOST_KINDS]  # one that holds steps is no step
    if inferred or not possible_steps:
        return f"{message}{_lies_in(large[:_MOST_KINDS])}. If it is inference, mark its steps with harness.phase()."
    step = _likeliest_step(possible_steps)
    phase = _likeliest_phase(step, rows)
    option = shlex.quote(f"{phase}={step.regex}")
    return f"{message}{_lies_in(possible_steps)}. If that is {phase}, add --phase {option}."


def _range_kinds(ranges: Sequence[RangeRow], names: set[str]) -> list[_RangeKind]:
    """Those with the most time outside phases come first. Scenarios are left out."""
    kinds: dict[str, _RangeKind] = {}
    for row in ranges:
        if not row["name"] or parse_scenario(row["name"]):
            continue
        regex = _regex(row["name"], names)
        kind = kinds.setdefault(regex, _RangeKind(regex, example=row["name"]))
        kind.count += row["count"]
        kind.unphased_ns += row["unphased_ns"]
        kind.phased_ns += row["kernel_ns"] - row["unphased_ns"]
    return sorted(kinds.values(), key=lambda kind: -kind.unphased_ns)


def _lies_in(kinds: Sequence[_RangeKind]) -> str:
    if not kinds:
        return ""
    return f", and lies in {', '.join(repr(kind.example[:60]) for kind in kinds)}"


def _likeliest_step(kinds: Sequence[_RangeKind]) -> _RangeKind:
    """One that recurs and holds nearly as much as the largest, which may be the loop around it."""
    largest = kinds[0]
    for kind in kinds:
        if kind.count > 1 and kind.unphased_ns >= (1 - _MUCH) * largest.unphased_ns:
            return kind
    return largest


def _likeliest_phase(step: _RangeKind, rows: Sequence[TracePhase]) -> str:
    lacking = {"prefill", "decode"} - {row["phase"] for row in rows}
    if len(lacking) == 1:
        return lacking.pop()
    for phase, hint in _LIKELY_NAMES.items():
        if re.search(hint, step.example, re.IGNORECASE):
            return phase
    return "decode"


def _how_to_mark(tallies: Sequence[Tally]) -> str:
    if all(tally.trace.metadata.profiler == "torch" for tally in tallies):
        return "Mark the steps with harness.phase() or torch.profiler.record_function()."
    return "Mark the steps with harness.phase(), and record with `-t cuda,nvtx`."


def _candidates(ranges: Sequence[RangeRow]) -> list[str]:
    """Names that may be steps: those that recur come first, each kind in order of time taken."""
    rows = sorted(ranges, key=lambda row: row["count"] == 1)
    if any(row["kernels"] for row in rows):
        rows = [row for row in rows if row["kernels"]]
    return list(dict.fromkeys(row["name"] for row in rows if row["name"] and not parse_scenario(row["name"])))


def _names_seen(ranges: Sequence[RangeRow]) -> str:
    names = list(dict.fromkeys(repr(name[:60]) for name in _candidates(ranges)))[:5]
    return (
        f"The trace's ranges include {', '.join(names)}." if names else "The trace has no range that could be a step."
    )


def _suggestion(ranges: Sequence[RangeRow], whole_names: set[str]) -> str:
    if not (names := _candidates(ranges)):
        return ""
    chosen: dict[str, str] = {}
    for phase, hint in _LIKELY_NAMES.items():
        if likely := [name for name in names[:50] if re.search(hint, name, re.I) and name not in chosen.values()]:
            chosen[phase] = likely[0]
    chosen = chosen or {"prefill": names[0]}
    options = [shlex.quote(f"{phase}={_regex(name, whole_names)}") for phase, name in chosen.items()]
    return f"Name the steps, for example with --phase {' --phase '.join(options)}."


def _regex(name: str, whole_names: set[str]) -> str:
    whole = len(name) <= _LONGEST_NAME and name in whole_names  # else a serial number follows
    regex = re.sub(r"\d+", r"\\d+", re.escape(name[:_LONGEST_NAME]).replace("\\ ", " "))
    return f"^{regex}{'$' if whole else ''}"

"""What to tell the user when kernels lie in no phase, or in one that was not read from a step's range."""

import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence

from harness.analysis.base import numbers
from harness.analysis.runfolder.range_names import SGLANG_RANGES, parse_scenario
from harness.analysis.schema.trace import RangeRow, TracePhase
from harness.analysis.trace.attribution.tally import Tally
from harness.analysis.trace.dialects import PhasePatterns

_MUCH = 0.1  # of the kernel time
_LIKELY_NAMES = {"prefill": r"prefill|prompt|\bforward", "decode": r"decod|generat"}
_LONGEST_NAME = 80


def phase_notices(
    tallies: Sequence[Tally], rows: Sequence[TracePhase], ranges: Sequence[RangeRow], patterns: PhasePatterns
) -> Iterator[tuple[str, str]]:
    names = {name for tally in tallies for name in tally.trace.names if name}
    for phase, pattern in patterns:
        if not any(map(pattern.search, names)):
            yield "unmatched_phase", f"--phase {phase}={pattern.pattern} matches no range. {_names_seen(ranges)}"
    inferring = [tally for tally in tallies if tally.trace.refusals is not None]
    if not any(len(tally.steps.row) for tally in tallies):
        advice = [_names_seen(ranges)]
        if lacks := dict.fromkeys(lack for tally in inferring if tally.ranks for lack in tally.trace.refusals or ()):
            advice.append(f"--infer-phases found no steps of LLM inference: {'; '.join(lacks)}.")
        elif not inferring and any(tally.ranks for tally in tallies):
            advice.append("Add --infer-phases to find the steps from the kernels.")
        if any(tally.trace.metadata.profiler != "torch" for tally in tallies):
            advice.append(f"SGLang marks its steps if it has the nvtx package and {SGLANG_RANGES}=1.")
        advice.append(_suggestion(ranges, names) or _how_to_mark(tallies))
        yield "no_phases", f"No range names a phase, so all work counts as other. {' '.join(advice)}"
        return
    if any(len(tally.steps.row) for tally in inferring):
        yield (
            "inferred_phases",
            "Steps and phases are inferred from the kernels. A step that mixes prompts with decoding counts as "
            "prefill, or as decode if the prompts are a small part of it. Mark the steps with ranges to be sure.",
        )
    loops = sorted({row["phase"] for row in rows if row["phase"] != "other" and _is_uncounted(row)})
    if loops and not any(tally.trace.by_client for tally in tallies):
        yield (
            "uncounted_steps",
            f"The {' and '.join(loops)} range is a whole loop, so its steps are not counted and it has no figures per "
            "step. Put a range around each step, with harness.phase().",
        )
    yield from _much_unphased(rows, ranges, names, bool(inferring))


def _is_uncounted(row: TracePhase) -> bool:
    return not row["steps"] and row["window_ns"] is not None


def _much_unphased(
    rows: Sequence[TracePhase], ranges: Sequence[RangeRow], names: set[str], inferred: bool
) -> Iterator[tuple[str, str]]:
    """Warm-ups are left out. So is the work outside scenarios, if the steps are all in them: it loads the model."""
    outside = any(row["scenario"] is None and row["phase"] != "other" for row in rows)
    rows = [row for row in rows if not row["warmup"] and (outside or row["scenario"] is not None)]
    total_ns = sum(row["kernel_ns"] for row in rows)
    other_ns = sum(row["kernel_ns"] for row in rows if "no_range" in row["reasons"])
    if not other_ns or other_ns < _MUCH * total_ns:
        return
    message = f"{other_ns / total_ns:.0%} of the kernel time ({numbers.nanoseconds(other_ns).text}) has no phase"
    # Ranges that differ only in their numbers are one kind. One that also holds steps is no step.
    held_ns: Counter[str] = Counter()
    phased_ns: Counter[str] = Counter()
    count: Counter[str] = Counter()
    example: dict[str, str] = {}
    for row in ranges:
        if row["name"] and not parse_scenario(row["name"]):
            kind = _regex(row["name"], names)
            example.setdefault(kind, row["name"])
            held_ns[kind] += row.get("unphased_ns", 0)
            phased_ns[kind] += row["kernel_ns"] - row.get("unphased_ns", 0)
            count[kind] += row["count"]
    large = [kind for kind, ns in held_ns.most_common() if ns >= _MUCH * other_ns]
    if not (kinds := [kind for kind in large if not phased_ns[kind]][:3]) or inferred:
        where = f", and lies in {', '.join(repr(example[kind][:60]) for kind in large[:3])}" if large else ""
        yield "unphased_time", f"{message}{where}. If it is inference, mark its steps with harness.phase()."
        return
    kind = max(kinds, key=lambda kind: (held_ns[kind] >= (1 - _MUCH) * held_ns[kinds[0]], count[kind] > 1))
    hinted = [phase for phase, hint in _LIKELY_NAMES.items() if re.search(hint, example[kind], re.IGNORECASE)]
    lacking = sorted({"prefill", "decode"} - {row["phase"] for row in rows})
    phase = (lacking if len(lacking) == 1 else hinted or ["decode"])[0]
    yield (
        "unphased_time",
        f"{message}, and lies in {', '.join(repr(example[kind][:60]) for kind in kinds)}. "
        f"If that is {phase}, add --phase {shlex.quote(f'{phase}={kind}')}.",
    )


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

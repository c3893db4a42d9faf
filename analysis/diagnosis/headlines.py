"""The few sentences to read first. However large the sweep, they follow its one main scenario."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace

from harness.analysis.base import numbers
from harness.analysis.diagnosis.setting import Setting
from harness.analysis.schema.diagnosis import Bound, Diagnosis, SweepAdvice
from harness.analysis.schema.summary import Cell, Summary

_MOST_VERDICTS = 4
_MINOR = 0.1  # below this share of the time, mixed steps get a headline only in place of prefill's


@dataclass(frozen=True)
class _Case:
    """One phase of one cell, from the timed pass or, where there is none, from the trace."""

    scenario: str | None
    batch_size: int | None
    phase: str
    time_ns: float  # untraced time for a cell; kernel time for a trace
    prefill_tokens: float
    energy_j: float | None
    diagnosis: Diagnosis | None

    @property
    def bound(self) -> Bound | None:
        return self.diagnosis["bound"] if self.diagnosis else None


def headlines(summary: Summary, sweeps: list[SweepAdvice], setting: Setting) -> list[str]:
    from_cells = _cell_cases(summary)
    cases = from_cells or _trace_cases(summary)
    if not cases:
        return [line for line in (_failures(summary["cells"]), _without_phases(summary)) if line]
    main = _main_scenario([case for case in cases if setting.uses_cache(case.scenario)] or cases)
    shown = [case for case in cases if case.scenario == main]
    lines = [_failures(summary["cells"]), _split(shown, bool(from_cells))]
    # A phase that the main scenario lacks is taken from the longest scenario that has it.
    for phase in sorted({"prefill", "decode"} - {case.phase for case in shown}):
        if others := [case for case in cases if case.phase == phase]:
            longest = _main_scenario(others)
            shown += [case for case in others if case.scenario == longest]
    lines += _verdicts(shown)
    if sweep := next((sweep for sweep in sweeps if sweep["scenario"] == main), next(iter(sweeps), None)):
        lines.append(f"{sweep['scenario']}: {sweep['message']}")
    return [line for line in lines if line]


def _cell_cases(summary: Summary) -> list[_Case]:
    return [
        _Case(
            cell["scenario"],
            cell["batch_size"],
            phase["phase"],
            phase["time_ms"] * 1e6,
            phase["prefill_tokens"] or 0,
            phase["energy_j"] if phase["resolved"] else None,
            phase["diagnosis"],
        )
        for cell in summary["cells"]
        for phase in cell["phases"]
        if phase["phase"] != "other" and phase["time_ms"]
    ]


def _trace_cases(summary: Summary) -> list[_Case]:
    return [
        _Case(
            row["scenario"],
            row["batch_size"],
            row["phase"],
            row["kernel_ns"],
            row["prefill_tokens"] or 0,
            row["energy_j"] if row["resolved"] else None,
            row["diagnosis"],
        )
        for row in summary["phases"]
        if row["phase"] != "other" and not row["warmup"] and row["kernel_ns"]
    ]


def _main_scenario(cases: list[_Case]) -> str | None:
    """The longest of the scenarios that have both phases. One-token prompts come last: they show no real prefill."""
    time_ns: dict[str | None, float] = defaultdict(float)
    for case in cases:
        time_ns[case.scenario] += case.time_ns
    decoding = {case.scenario for case in cases if case.phase != "prefill"}
    both = {case.scenario for case in cases if case.phase == "prefill"} & decoding
    prompted = both & {case.scenario for case in cases if case.prefill_tokens > (case.batch_size or 1)}
    return max(time_ns, key=lambda name: (name in both, name in prompted, time_ns[name]))


def _failures(cells: list[Cell]) -> str:
    failed = [cell for cell in cells if cell["status"] in ("failed", "out_of_memory")]
    if not failed:
        return ""
    first = min(failed, key=lambda cell: cell["batch_size"])
    how = "ran out of memory" if first["status"] == "out_of_memory" else "failed"
    others = f", and {len(failed) - 1} more of the {len(cells)} cells did not finish" if failed[1:] else ""
    return f"{_place(first['scenario'], first['batch_size'])} {how}{others}."


def _without_phases(summary: Summary) -> str:
    class_ns: Counter[str] = Counter()
    for row in summary["phases"]:
        class_ns.update({entry["kernel_class"]: entry["kernel_ns"] for entry in row["classes"]})
    if not class_ns.total():
        return ""
    shares = ", ".join(f"{name} {time_ns / class_ns.total():.0%}" for name, time_ns in class_ns.most_common(3))
    return (
        f"No kernel ran in a prefill or decode range outside a warm-up, so there is no verdict. Kernel time: {shares}."
    )


def _place(scenario: str | None, batch_size: int | None) -> str:
    return (scenario or "the trace") + (f" at batch {batch_size}" if batch_size else "")


def _split(cases: list[_Case], timed: bool) -> str:
    """How one scenario divides between the phases, at its smallest and largest batch."""
    sizes = sorted({case.batch_size for case in cases}, key=lambda size: size or 0)
    parts: list[str] = []
    for size in dict.fromkeys((sizes[0], sizes[-1])):
        cell = [case for case in cases if case.batch_size == size]
        longest, total_ns = max(cell, key=lambda case: case.time_ns), sum(case.time_ns for case in cell)
        part = f"{longest.phase} takes {numbers.share(longest.time_ns / total_ns).text} of "
        part += numbers.nanoseconds(total_ns).text + ("" if timed else " of kernel time")
        if longest.energy_j and all(case.energy_j for case in cell):
            energy_share = longest.energy_j / sum(case.energy_j or 0 for case in cell)
            part += f" and {numbers.share(energy_share).text} of the phases' energy"
        parts.append(f"at batch {size}, {part}" if size and parts else part)
    return f"In {_place(cases[0].scenario, sizes[0])}, {'; '.join(parts)}."


def _verdicts(cases: list[_Case]) -> list[str]:
    """Each phase's commonest verdict, the longest phase first; then, if there is room, what its other batches meet."""
    atypical = [case for case in cases if _is_atypical_prefill(case, cases)]
    cases = [replace(case, diagnosis=None) if case in atypical else case for case in cases]
    weights: dict[str, float] = defaultdict(float)  # each batch size counts the same
    for case in cases:
        weights[case.phase] += case.time_ns / sum(c.time_ns for c in cases if c.batch_size == case.batch_size)
    first, second, unjudged = [], [], defaultdict(list)
    for phase in sorted(weights, key=lambda phase: -weights[phase]):
        if phase == "mixed" and not atypical and weights[phase] < _MINOR * sum(weights.values()):
            continue
        group = sorted((case for case in cases if case.phase == phase), key=lambda case: case.batch_size or 0)
        bounds = Counter(case.bound for case in group if case.bound)
        lines = [_verdict(group, bound) for bound, _ in bounds.most_common(2)]
        first += lines[:1]
        second += lines[1:]
        if not lines and (diagnosis := group[0].diagnosis):
            unjudged[_action(diagnosis)].append((phase, diagnosis))
    return [*first, *second][:_MOST_VERDICTS] + [_no_verdict(phases) for phases in unjudged.values()]


def _is_atypical_prefill(case: _Case, cases: list[_Case]) -> bool:
    """Whether mixed steps compute more of the prompts and meet another limit, as after a batch's small first step."""
    return case.phase == "prefill" and any(
        (other.scenario, other.batch_size, other.phase) == (case.scenario, case.batch_size, "mixed")
        and other.prefill_tokens > case.prefill_tokens
        and other.bound != case.bound
        for other in cases
    )


def _action(diagnosis: Diagnosis) -> str:
    return (diagnosis["next_step"] or "").partition(". ")[0].removesuffix(".") + "."


def _verdict(cases: list[_Case], bound: Bound) -> str:
    """The evidence is the smallest batch's or, where it takes a large batch to meet the limit, the largest's."""
    places = [place for place, case in enumerate(cases) if case.bound == bound]
    sizes = [str(cases[place].batch_size) for place in places]
    example = cases[places[-1] if bound == "compute" else places[0]]
    assert example.diagnosis
    line = f"{'Mixed steps are' if example.phase == 'mixed' else example.phase.capitalize() + ' is'} {bound}-bound"
    evidence = example.diagnosis["evidence"][0]
    if example.batch_size:
        unbroken = len(sizes) > 2 and places[-1] - places[0] < len(places)
        line += f" at batch {f'{sizes[0]} to {sizes[-1]}' if unbroken else ', '.join(sizes)}"
    if sizes[1:]:
        evidence = f"At {example.batch_size}: {evidence[0].lower()}{evidence[1:]}"
    return f"{line}. {evidence} {_action(example.diagnosis)}"


def _no_verdict(phases: list[tuple[str, Diagnosis]]) -> str:
    names = [name + ("" if d["idle_share"] is None else f" ({d['idle_share']:.0%} idle)") for name, d in phases]
    diagnosis = phases[0][1]
    return f"No verdict on {' or '.join(names)}. {diagnosis['evidence'][0]} {_action(diagnosis)}"

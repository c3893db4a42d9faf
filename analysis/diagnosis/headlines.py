"""The few sentences to read first. However large the sweep, each phase gets at most two."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from harness.analysis.diagnosis.rows import Bound, Diagnosis, SweepAdvice
from harness.analysis.report import numbers
from harness.analysis.summary import Cell, Summary

_MINOR = 0.1  # mixed steps get a headline only above this share of the time


@dataclass(frozen=True)
class _Case:
    """One phase of one cell, from the timed pass or, where there is none, from the trace."""

    scenario: str | None
    batch_size: int | None
    phase: str
    time_ns: float  # untraced time for a cell; kernel time for a trace
    energy_j: float | None
    diagnosis: Diagnosis | None


def headlines(summary: Summary, sweeps: list[SweepAdvice]) -> list[str]:
    from_cells = _cell_cases(summary)
    cases = from_cells or _trace_cases(summary)
    if not cases:
        return [line for line in (_failures(summary["cells"]), _without_phases(summary)) if line]
    main = _main_scenario(cases)
    lines = [_failures(summary["cells"]), _split([case for case in cases if case.scenario == main], bool(from_cells))]
    lines += _verdicts(cases, main)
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
            row["energy_j"] if row["resolved"] else None,
            row["diagnosis"],
        )
        for row in summary["phases"]
        if row["phase"] != "other" and not row["warmup"] and row["kernel_ns"]
    ]


def _main_scenario(cases: list[_Case]) -> str | None:
    """The longest of the scenarios that have both phases."""
    time_ns: dict[str | None, float] = defaultdict(float)
    for case in cases:
        time_ns[case.scenario] += case.time_ns
    decoding = {case.scenario for case in cases if case.phase != "prefill"}
    both = {case.scenario for case in cases if case.phase == "prefill"} & decoding
    return max(time_ns, key=lambda name: (name in both, time_ns[name]))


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
        part = f"{longest.phase} takes {numbers.share(longest.time_ns / total_ns).text} of the "
        part += f"{numbers.nanoseconds(total_ns).text} of {'a generation' if timed else 'kernel time'}"
        if longest.energy_j and all(case.energy_j for case in cell):
            energy_share = longest.energy_j / sum(case.energy_j or 0 for case in cell)
            part += f" and {numbers.share(energy_share).text} of the phases' energy"
        parts.append(f"at batch {size}, {part}" if size and parts else part)
    return f"In {_place(cases[0].scenario, sizes[0])}, {'; '.join(parts)}."


def _verdicts(cases: list[_Case], main: str | None) -> list[str]:
    phases = defaultdict(list)
    for case in cases:
        phases[case.phase].append(case)
    time_ns = {phase: sum(case.time_ns for case in group) for phase, group in phases.items()}
    lines: list[str] = []
    unjudged: dict[str, list[str]] = defaultdict(list)
    for phase in sorted(phases, key=lambda phase: -time_ns[phase]):
        if phase == "mixed" and time_ns[phase] < _MINOR * sum(time_ns.values()):
            continue
        group = phases[phase]
        bounds = Counter(case.diagnosis["bound"] for case in group if case.diagnosis and case.diagnosis["bound"])
        lines += [_verdict(group, bound, main) for bound, _ in bounds.most_common(1 if phase == "mixed" else 2)]
        if not bounds and (diagnosis := _typical(group, main).diagnosis):
            idle = "" if diagnosis["idle_share"] is None else f" ({diagnosis['idle_share']:.0%} idle)"
            unjudged[f"{diagnosis['evidence'][0]} {diagnosis['next_step']}"].append(phase + idle)
    return lines + [f"No verdict on {' or '.join(names)}. {why}" for why, names in unjudged.items()]


def _typical(cases: list[_Case], main: str | None) -> _Case:
    """The smallest batch of the main scenario, or the largest where a large batch is what meets the limit."""
    sign = -1 if cases[0].diagnosis and cases[0].diagnosis["bound"] == "compute" else 1
    return min(cases, key=lambda case: (case.scenario != main, sign * (case.batch_size or 0)))


def _verdict(cases: list[_Case], bound: Bound, main: str | None) -> str:
    bounded = [case for case in cases if case.diagnosis and case.diagnosis["bound"] == bound]
    example = _typical(bounded, main)
    assert example.diagnosis
    line = f"{'Mixed steps are' if example.phase == 'mixed' else example.phase.capitalize() + ' is'} {bound}-bound"
    if cases[1:]:
        line += f" in {'all' if len(bounded) == len(cases) else f'{len(bounded)} of'} {len(cases)} cells"
        if len(bounded) > 1:
            line += ", such as"
        line += f"{':' if len(bounded) == 1 else ''} {_place(example.scenario, example.batch_size)}"
    return f"{line}. {example.diagnosis['evidence'][0]} {example.diagnosis['next_step']}"

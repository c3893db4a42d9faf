"""The few sentences to read first. However large the sweep, they follow its one main scenario."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from harness.analysis.base import numbers
from harness.analysis.base.stats import known, ratio
from harness.analysis.base.text import abridged
from harness.analysis.cells import views
from harness.analysis.cells.limits import throttling
from harness.analysis.cells.views import CellView, PhaseView
from harness.analysis.diagnosis.operators import operator_sentence
from harness.analysis.diagnosis.run_advice import HELD_BACK
from harness.analysis.diagnosis.settings import as_sentences
from harness.analysis.runfolder.cell import CellId
from harness.analysis.runfolder.records import Phase
from harness.analysis.schema.diagnosis import Advice, Bound, Diagnosis, SweepAdvice
from harness.analysis.schema.summary import Cell, Summary

_MOST_VERDICTS = 4
_LONGEST_NAME = 60
# What follows a phase's name, and what follows "Mixed steps".
_LIMITS: dict[Bound, tuple[str, str]] = {
    "host": ("waits for the CPU", "wait for the CPU"),
    "memory": ("is limited by memory bandwidth", "are limited by memory bandwidth"),
    "compute": ("is limited by the GPU's compute", "are limited by the GPU's compute"),
    "communication": ("waits for the other GPUs", "wait for the other GPUs"),
}
_MINOR = 0.1  # below this share of the time, mixed steps get a headline only in place of prefill's


def headlines(summary: Summary, sweeps: list[SweepAdvice], advice: Sequence[Advice] = ()) -> list[str]:
    """What went wrong comes first, then what limits the longest phase, and then how the time divides."""
    cells = views.timed_cells(summary) if _with_time(views.timed_cells(summary)) else views.traced_cells(summary)
    every = _with_time(cells)
    if not every:
        return [line for line in (_failures(summary["cells"]), _without_phases(summary)) if line]
    main = views.main_scenario(every)
    shown = [view for view in every if view.cell.scenario == main]
    split = _split([cell for cell in cells if cell.id.scenario == main and _with_time([cell])], _unphased(summary))
    lines = [_failures(summary["cells"])]
    lines += [as_sentences(each, in_profile=True) for each in advice if each["code"] in HELD_BACK][:1]
    # A phase that the main scenario lacks is taken from the longest scenario that has it.
    for phase in sorted({"prefill", "decode"} - {view.phase for view in shown}):
        if others := [view for view in every if view.phase == phase]:
            longest = views.main_scenario(others)
            shown += [view for view in others if view.cell.scenario == longest]
    verdicts = _verdicts(shown)
    # With much of the trace outside any phase, that is the first thing to know.
    leading = int(any(map(_bound, shown)) and not _unphased(summary))
    lines += [*verdicts[:leading], split, *verdicts[leading : leading + 1]]
    if sweep := next((sweep for sweep in sweeps if sweep["scenario"] == main), next(iter(sweeps), None)):
        lines.append(f"{abridged(sweep['scenario'], _LONGEST_NAME)}: {sweep['message']}")
    lines += verdicts[leading + 1 :]
    return [line for line in lines if line]


def window_verdicts(summary: Summary, scenario: str, suspects: Sequence[Phase], *, act: bool) -> list[str]:
    """What limits the steps of one load's traced window: the `suspects` first, and among equals the longest phase."""
    shown = [view for view in _with_time(views.traced_cells(summary)) if view.cell.scenario == scenario]
    shown.sort(key=lambda view: (view.phase not in suspects, -view.cost_ns))
    judged = [(view, bound) for view in shown if (bound := _bound(view))]
    lines = [_verdict([view], [bound], bound, operator=True, act=act) for view, bound in judged] or _verdicts(shown)
    return [f"In the traced window of {scenario}: {line}" for line in lines]


def _with_time(cells: list[CellView]) -> list[PhaseView]:
    return [view for view in views.phases(cells) if view.phase != "other" and view.cost_ns]


def _failures(cells: list[Cell]) -> str:
    failed = [cell for cell in cells if cell["status"] in ("failed", "out_of_memory")]
    if not failed:
        return ""
    first = min(failed, key=lambda cell: cell["batch_size"])
    how = "ran out of memory" if first["status"] == "out_of_memory" else "failed"
    others = f", and {len(failed) - 1} more of the {len(cells)} cells did not finish" if failed[1:] else ""
    return f"{_place(CellId.of(first))} {how}{others}."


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


def _place(cell: CellId) -> str:
    name = abridged(cell.scenario or "the trace", _LONGEST_NAME)
    return name + (f" at batch size {cell.batch_size}" if cell.batch_size else "")


def _unphased(summary: Summary) -> str:
    return next((notice["message"] for notice in summary["warnings"] if notice["code"] == "unphased_time"), "")


def _split(cells: list[CellView], unphased: str) -> str:
    """How one scenario divides between the phases, at its smallest and largest batch."""
    cells = sorted(cells, key=lambda cell: cell.id.batch_size or 0)
    parts: list[str] = []
    leaders = []
    for cell in [cells[0], *cells[1:][-1:]]:
        own = _with_time([cell])
        leaders.append(longest := max(own, key=lambda view: view.cost_ns))
        share = cell.share(longest)
        part = f"{'mixed steps take' if longest.phase == 'mixed' else longest.phase + ' takes'} "
        part += f"{numbers.share(share).text} of {numbers.nanoseconds(ratio(longest.cost_ns, share)).text}"
        part += "" if longest.timed else " of kernel time"
        if all(view.row["energy_j"] and view.row["resolved"] for view in own):
            energy_share = ratio(longest.row["energy_j"], sum(view.row["energy_j"] or 0 for view in own))
            part += f" and {numbers.share(energy_share).text} of the phases' energy"
        parts.append(f"at batch size {cell.id.batch_size}, {part}" if cell.id.batch_size and parts else part)
    phases = {view.phase for view in leaders}
    has_rival = any(len(_with_time([cell])) > 1 for cell in cells)
    action = f"Speed up {'mixed steps' if 'mixed' in phases else leaders[0].phase} first."
    ending = unphased or (action if has_rival and len(phases) == 1 else "")
    sentences = f"In {_place(cells[0].id)}, {'; '.join(parts)}.", _throttled(leaders), ending
    return " ".join(filter(None, sentences))


def _throttled(among: Sequence[PhaseView]) -> str:
    return f"{words.capitalize()}." if (words := throttling(view.row for view in among)) else ""


def _verdicts(shown: list[PhaseView]) -> list[str]:
    """Each phase's commonest verdict, the longest phase first; then, if there is room, what its other batches meet."""
    atypical = {view for view in shown if _is_atypical_prefill(view, shown)}
    weights: dict[str, float] = defaultdict(float)  # each batch size counts the same
    for view in shown:
        alike = [other for other in shown if other.cell.batch_size == view.cell.batch_size]
        weights[view.phase] += view.cost_ns / sum(other.cost_ns for other in alike)
    first: list[str] = []
    second, unjudged = [], defaultdict(list)
    for phase in sorted(weights, key=lambda phase: -weights[phase]):
        if phase == "mixed" and not atypical and weights[phase] < _MINOR * sum(weights.values()):
            continue
        group = sorted((view for view in shown if view.phase == phase), key=lambda view: view.cell.batch_size or 0)
        bounds = [None if view in atypical else _bound(view) for view in group]
        lines = [
            _verdict(group, bounds, bound, operator=not (first or place))
            for place, (bound, _) in enumerate(Counter(known(bounds)).most_common(2))
        ]
        first += lines[:1]
        second += lines[1:]
        if not lines and group[0] not in atypical and (diagnosis := group[0].diagnosis):
            unjudged[_action(diagnosis)].append((phase, diagnosis))
    return [*first, *second][:_MOST_VERDICTS] + [_no_verdict(phases) for phases in unjudged.values()]


def _bound(view: PhaseView) -> Bound | None:
    return view.diagnosis["bound"] if view.diagnosis else None


def _is_atypical_prefill(view: PhaseView, shown: list[PhaseView]) -> bool:
    """Whether mixed steps compute more of the prompts and meet another limit, as after a batch's small first step."""
    return view.phase == "prefill" and any(
        other.prefill_tokens > view.prefill_tokens and _bound(other) != _bound(view)
        for other in shown
        if (other.cell, other.phase) == (view.cell, "mixed")
    )


def _action(diagnosis: Diagnosis) -> str:
    return (diagnosis["next_step"] or "").partition(". ")[0].removesuffix(".") + "."


def _verdict(
    group: list[PhaseView], bounds: list[Bound | None], bound: Bound, *, operator: bool, act: bool = True
) -> str:
    """The evidence is the smallest batch's or, where it takes a large batch to meet the limit, the largest's."""
    places = [place for place, met in enumerate(bounds) if met == bound]
    sizes = [str(group[place].cell.batch_size) for place in places]
    example = group[places[-1] if bound == "compute" else places[0]]
    assert example.diagnosis
    mixed = example.phase == "mixed"
    line = f"{'Mixed steps' if mixed else example.phase.capitalize()} {_LIMITS[bound][mixed]}"
    evidence = (bound == "host" and example.diagnosis.get("wait")) or example.diagnosis["evidence"][0]
    if example.cell.batch_size:
        line += f" at {_batch_sizes(sizes, unbroken=places[-1] - places[0] < len(places))}"
    if sizes[1:]:
        evidence = f"At batch size {example.cell.batch_size}, {evidence[0].lower()}{evidence[1:]}"
    own = (
        operator_sentence(example.row, "that step" if bound == "host" else f"a {example.phase} step")
        if operator
        else ""
    )
    action = _action(example.diagnosis) if act else ""
    return " ".join(filter(None, (f"{line}.", evidence, own, _throttled([example]), action)))


def _batch_sizes(sizes: Sequence[str], *, unbroken: bool) -> str:
    if not sizes[1:]:
        return f"batch size {sizes[0]}"
    if unbroken and sizes[2:]:
        return f"batch sizes {sizes[0]} to {sizes[-1]}"
    return f"batch sizes {', '.join(sizes[:-1])} and {sizes[-1]}"


def _no_verdict(phases: list[tuple[str, Diagnosis]]) -> str:
    names = [name + ("" if d["idle_share"] is None else f" ({d['idle_share']:.0%} idle)") for name, d in phases]
    diagnosis = phases[0][1]
    return f"No verdict on {' or '.join(names)}. {diagnosis['evidence'][0]} {_action(diagnosis)}"

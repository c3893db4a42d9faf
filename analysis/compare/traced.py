"""Changes in kernel time, and the classes and kernels that explain them."""

from collections.abc import Mapping
from dataclasses import dataclass

from harness.analysis.cells.views import rows_by_phase
from harness.analysis.compare.change import OTHER_STEPS, SMALLER_STEPS, FigureId, make_change, of_change, of_difference
from harness.analysis.compare.operators import operator_changes
from harness.analysis.compare.samples import Noise, Sampled, of_half_width, of_mean
from harness.analysis.compare.timed import BUSY_DRIFT
from harness.analysis.runfolder.cell import CellId
from harness.analysis.runfolder.manifest import run_kind
from harness.analysis.schema.comparison import Change, NoiseBasis, Part, Per, PhaseChange
from harness.analysis.schema.summary import PhaseRow, Summary
from harness.analysis.schema.trace import ClassRow, KernelRow

# A prefill is usually traced once, so its steps show no noise. This stands in, as the half-width of a 95% interval.
_ONE_STEP_NOISE = 0.08
_SAME_TOKENS = 1.02


@dataclass(frozen=True)
class _Scaled:
    """A phase row, with what its sums are divided by."""

    row: PhaseRow
    divisor: float


def phase_changes(a: Summary, b: Summary, drift: float | None) -> list[PhaseChange]:
    """Rows are paired by scenario, batch size and phase. Two traces of one cell each are paired whatever its name."""
    rows_a, rows_b = ({key: row for key, row in rows_by_phase(s).items() if row["kernel_ns"]} for s in (a, b))
    cells_a, cells_b = ({cell for cell, phase in rows if phase != "other"} for rows in (rows_a, rows_b))
    renamed = {next(iter(cells_a)): next(iter(cells_b))} if len(cells_a) == len(cells_b) == 1 else {}
    drift = BUSY_DRIFT if drift is None else drift
    if (
        windows := run_kind(a["run"]) == "load" or run_kind(b["run"]) == "load"
    ):  # each catches a few requests, whose steps are not independent
        drift = max(drift, _ONE_STEP_NOISE)
    changes = []
    for (cell, phase), row in rows_a.items():
        other = rows_b.get((renamed.get(cell, cell), phase))
        # Work outside the steps has no count to divide by. It is shown only if there are no steps at all.
        if other and (phase != "other" or not (cells_a and cells_b)):
            changes.append(_phase_change(row, other, drift))
            if windows and changes[-1]["kernel_time"]["per"] == "token":
                changes[-1]["kernel_time"]["note"] = OTHER_STEPS
    return changes


def lost_phases(a: Summary, paired: list[PhaseChange]) -> list[Change]:
    """The kernel time of the baseline's phases that found no partner."""
    found = {(CellId.of(phase["kernel_time"]), phase["kernel_time"]["phase"]) for phase in paired}
    if run_kind(a["run"]) == "load":  # a window can lack a phase by chance
        found |= {key for key in rows_by_phase(a) if any(key[0] == cell for cell, _ in found)}
    return [
        make_change(FigureId(*key, "kernel_ns", "trace"), Sampled(row["kernel_ns"], row["steps"]), Sampled(), [], None)
        for key, row in rows_by_phase(a).items()
        if row["kernel_ns"] and row["phase"] != "other" and key not in found
    ]


def _phase_change(row_a: PhaseRow, row_b: PhaseRow, drift: float) -> PhaseChange:
    per = _per(row_a, row_b)
    a, b = (
        _Scaled(row, {"step": row["steps"], "token": _tokens(row), "trace": 1}[per] * max(1, row["gpus"]))
        for row in (row_a, row_b)
    )
    return PhaseChange(
        kernel_time=_kernel_time(a, b, per, drift),
        a_bound=row_a["bound"],
        b_bound=row_b["bound"],
        a_idle_share=row_a["diagnosis"]["idle_share"] if row_a["diagnosis"] else None,
        b_idle_share=row_b["diagnosis"]["idle_share"] if row_b["diagnosis"] else None,
        classes=_parts(a, b, drift, *({c["kernel_class"]: c for c in row["classes"]} for row in (row_a, row_b))),
        kernels=_parts(a, b, drift, *({k["name"]: k for k in row["top_kernels"]} for row in (row_a, row_b))),
        operators=operator_changes(row_a, row_b, a.divisor, b.divisor),
    )


def _tokens(row: PhaseRow) -> int:
    return (row["prefill_tokens"] or 0) + (row["decode_tokens"] or 0)


def _per(a: PhaseRow, b: PhaseRow) -> Per:
    if not a["steps"] or not b["steps"]:
        return "trace"
    fewer, more = sorted(_tokens(row) / row["steps"] for row in (a, b))
    return "token" if fewer and more > _SAME_TOKENS * fewer else "step"


def _kernel_time(a: _Scaled, b: _Scaled, per: Per, drift: float) -> Change:
    figure = FigureId(CellId.of(a.row), a.row["phase"], "kernel_ns", per)
    sides = [Sampled(side.row["kernel_ns"] / side.divisor, side.row["steps"] or None) for side in (a, b)]
    if per == "trace":
        return make_change(figure, sides[0], sides[1], [], None, "no steps")
    noises, basis = _step_noise(a.row, b.row, drift)
    same_cell = figure.cell == CellId.of(b.row)
    change = make_change(figure, sides[0], sides[1], noises, basis, None if same_cell else "different cells")
    if per == "token" and not change["note"] and of_change(1, 1 + (change["change"] or 0), noises).low > 0:
        # Fewer tokens in a step cost more each with no kernel being slower, so the steps must be worse too.
        per_step = [row["kernel_ns"] / row["steps"] / max(1, row["gpus"]) for row in (a.row, b.row)]
        if of_change(per_step[0], per_step[1], noises).low <= 0:
            change["note"] = SMALLER_STEPS
    return change


def _step_noise(a: PhaseRow, b: PhaseRow, drift: float) -> tuple[list[Noise], NoiseBasis]:
    assumed = of_half_width(max(_ONE_STEP_NOISE, drift))
    spreads = [row["step_kernel_ns"] for row in (a, b)]
    measured = [of_mean(s["sd"] / s["mean"], s["n"]) for s in spreads if s and s["sd"] is not None and s["mean"]]
    if len(measured) < 2:
        # Two prefill steps are of two prompts, or a chunk and its rest. They tell no more of the noise than one does.
        telling = [noise for noise in measured if a["phase"] == "decode" or noise.degrees > 1]
        return [*telling, assumed], "assumed"
    noises = [*measured, of_half_width(drift)]
    # The chunks of a prefill differ in size. If both runs did the same work, that spread is not noise.
    same_chunks = a["phase"] != "decode" and _tokens(a) and (a["steps"], _tokens(a)) == (b["steps"], _tokens(b))
    if same_chunks and of_difference(0, noises).high > of_difference(0, [assumed]).high:
        return [assumed], "assumed"
    return noises, "steps"


def _parts(a: _Scaled, b: _Scaled, drift: float, *entries: Mapping[str, ClassRow | KernelRow]) -> list[Part]:
    in_a, in_b = entries
    parts = [_part(name, (a, in_a.get(name)), (b, in_b.get(name)), drift) for name in {**in_a, **in_b}]
    return sorted(parts, key=lambda part: -abs(part["delta_ns"]))


_Entry = tuple[_Scaled, ClassRow | KernelRow | None]


def _part(name: str, a: _Entry, b: _Entry, drift: float) -> Part:
    times_ns = [entry["kernel_ns"] / side.divisor if entry else 0.0 for side, entry in (a, b)]
    counts = [entry["kernels"] / side.divisor if entry else 0.0 for side, entry in (a, b)]
    present = [(side, entry) for side, entry in (a, b) if entry]
    spreads = [(side, sd_ns) for side, entry in present if (sd_ns := entry["step_sd_ns"]) is not None]
    noises = [of_mean(sd_ns * n / side.divisor, n) for side, sd_ns in spreads if (n := side.row["steps"]) > 1]
    delta_ns = times_ns[1] - times_ns[0]
    known = len(noises) == len(present)
    interval = of_difference(delta_ns, [*noises, of_half_width(drift * max(times_ns))]) if known else None
    short_name = str(present[0][1].get("short_name", name))
    return Part(
        name=name,
        short_name=short_name,
        function=str(present[0][1].get("function", short_name)),
        kernel_class=present[0][1]["kernel_class"],
        status="added" if a[1] is None else "removed" if b[1] is None else "both",
        a_ns=times_ns[0],
        b_ns=times_ns[1],
        a_kernels=counts[0],
        b_kernels=counts[1],
        delta_ns=delta_ns,
        low_ns=interval.low if interval else None,
        high_ns=interval.high if interval else None,
    )

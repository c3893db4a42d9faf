"""What a reader must know about a cell before trusting its figures, and how a sweep's many warnings are merged."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from harness.analysis.base.errors import Notice
from harness.analysis.base.stats import Stats, known
from harness.analysis.base.text import listed
from harness.analysis.cells.caveats import because
from harness.analysis.cells.runs import CellRun
from harness.analysis.runfolder.cell import CellId
from harness.analysis.runfolder.engines import ENGINES
from harness.analysis.runfolder.manifest import CellEntry, Manifest
from harness.analysis.runfolder.records import Generation
from harness.analysis.schema.summary import Cell

if TYPE_CHECKING:
    from harness.analysis.runfolder.profile import Profile, Scenario

_UNSTEADY = 0.1  # the repeats' standard deviation, over their mean
_SHOWN = 3
_UNRESOLVED = ("power_averaged", "energy_short_phase", "energy_pauses", "energy_few_repeats")
_TRACED_ENERGY = Notice(
    code="traced_energy_unresolved",
    message="Some joules of the traced pass are unresolved, as it is short. Those of cells and loads are unaffected.",
)


def cell_warnings(run: CellRun, profile: "Profile | None") -> list[Notice]:
    counts = _token_counts(run, run.plan, profile) if run.plan and profile and run.requests else ()
    return [*_failure(run.entry), *run.missing_rows, *counts]


def unsteady_repeats(manifest: Manifest, timed: Sequence[Generation], wall_ms: Stats | None) -> Iterator[Notice]:
    """Only for repeats of the same work on a GPU. A run on the CPU has a warning of its own."""
    work = {tuple((r.prompt_tokens, r.output_tokens) for r in generation.requests) for generation in timed}
    if not wall_ms or len(work) > 1 or not manifest["engine"] or manifest["engine"]["device"] != "cuda":
        return
    if wall_ms["spread"] is not None and wall_ms["spread"] > _UNSTEADY * wall_ms["mean"]:
        message = (
            f"Its repeats did the same work in {wall_ms['min']:,.1f} to {wall_ms['max']:,.1f} ms, so another run may "
            "give other figures. Stop other work on the CPU and GPU, or add warm-ups and repeats."
        )
        yield Notice(code="unsteady_repeats", message=message)


def early_stops(run: CellRun) -> int:
    if not run.plan:
        return sum(request.done_reason == "stop" for request in run.requests)
    return sum(tokens < run.plan.output_tokens for tokens in known(request.output_tokens for request in run.requests))


def _failure(entry: CellEntry) -> list[Notice]:
    for name, status in (("timed", entry["timed"]), ("traced", entry["traced"])):
        if status == "out_of_memory":
            message = f"The {name} pass ran out of memory. Use a smaller batch, a shorter sequence or a smaller model."
            return [Notice(code="cell_out_of_memory", message=message)]
        if status == "failed":
            return [Notice(code="cell_failed", message=f"The {name} pass failed{because(entry['error'])}.")]
    return []


def _token_counts(run: CellRun, plan: "Scenario", profile: "Profile") -> Iterator[Notice]:
    requests, stops, asked = run.requests, early_stops(run), profile.sampling.stop_at_eos
    may_stop = asked or (profile.engine in ENGINES and not ENGINES[profile.engine].prevents_early_stop)
    prompts, outputs = known(r.prompt_tokens for r in requests), known(r.output_tokens for r in requests)
    if stops and may_stop and not asked:
        message = (
            f"{stops} of {len(requests)} requests stopped before their {plan.output_tokens} output tokens, which "
            "this engine cannot prevent. Figures use the tokens really produced; a prompt that invites more would help."
        )
        yield Notice(code="early_stop", message=message)
    if may_stop:
        outputs = [max(tokens, plan.output_tokens) for tokens in outputs]
    differences = [
        *_differs("prompt tokens per request", prompts, plan.prompt_tokens),
        *_differs("output tokens per request", outputs, plan.output_tokens),
    ]
    if not differences and not stops:
        differences = _step_differences(plan, run.entry["batch_size"], run.timed)
    for difference in differences:
        yield Notice(code="token_count", message=f"{difference}. Figures use the real counts; see workload.log.")


def _step_differences(plan: "Scenario", batch_size: int, timed: Sequence[Generation]) -> list[str]:
    """A preempted request is prefilled again, and a cached prefix not at all, yet their own counts look right."""
    measured = [g.steps for g in timed if g.steps and not any(step.inferred for step in g.steps)]
    prefill = [sum(step.prefill_tokens for step in steps) for steps in measured]
    decode = [sum(step.decode_tokens for step in steps) for steps in measured]
    return [
        *_differs("prefill tokens in its steps", prefill, plan.prompt_tokens and plan.prompt_tokens * batch_size),
        *_differs("decode tokens in its steps", decode, (plan.output_tokens - 1) * batch_size),
    ]


def _differs(what: str, counts: Sequence[int], planned: int | None) -> Iterator[str]:
    if planned is not None and any(count != planned for count in counts):
        low, high = min(counts), max(counts)
        yield f"It had {low if low == high else f'{low} to {high}'} {what}, where the plan has {planned}"


def distinct(notices: Iterable[Notice]) -> list[Notice]:
    """Each warning once. That a run was on the CPU already says why its trace has no kernels."""
    found = {(notice["code"], notice["message"]): notice for notice in notices}
    on_cpu = any(code == "cpu_run" for code, _ in found)
    return [notice for notice in found.values() if not (on_cpu and notice["code"] == "no_kernels")]


def across_cells(cells: Sequence[Cell]) -> list[Notice]:
    """One warning for all cells whose warnings differ only in their numbers. Each cell keeps its own in full."""
    alike: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for cell in cells:
        for notice in cell["warnings"]:
            kind = notice["code"], re.sub(r"\d[\d.,]*", "", notice["message"])
            alike[kind].setdefault(CellId.of(cell).label, notice["message"])
    return [Notice(code=code, message=_merged(messages)) for (code, _), messages in alike.items()]


def beside_cells(notices: Iterable[Notice]) -> list[Notice]:
    """A trace's energy warnings, in a run. More repeats would not lengthen the traced pass, so that advice goes."""
    return [
        _TRACED_ENERGY if notice["code"] in _UNRESOLVED else {**notice, "message": f"Traced pass: {notice['message']}"}
        for notice in notices
    ]


def _merged(messages: dict[str, str]) -> str:
    first, *others = messages
    if len(set(messages.values())) == 1:
        return f"{_listed([first, *others])}: {messages[first]}"
    return f"{first}: {messages[first]} Likewise in {_listed(others)}."


def _listed(names: Sequence[str]) -> str:
    return listed(names, _SHOWN if len(names) > _SHOWN + 1 else len(names), "more cells")

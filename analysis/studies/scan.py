"""The length scan: one row per request of the scenarios that have an `experiment`, and their medians."""

from collections.abc import Iterator, Sequence
from typing import Any

from harness.analysis.base.stats import median, ratio
from harness.analysis.energy.cells import request_joules
from harness.analysis.schema.studies import LengthScan, ScanRow
from harness.analysis.studies.case import StudyCase, StudyInput, per_second, phase_times_ms

_MEDIANS = (
    "prompt_tokens", "output_tokens", "load_ms", "prefill_ms", "decode_ms", "approx_tpot_ms", "decode_tokens_per_s",
    "total_ms", "client_ms", "ttft_ms", "tpot_ms", "energy_j",
)  # fmt: skip


def length_scan(run: StudyInput) -> LengthScan | None:
    scanned = [(name, case) for case in run.cases if (name := case.plan.experiment)]
    if not scanned:
        return None
    targets = {name: _varied(name, run) for name, _ in scanned}
    groups = [list(_rows(case, name, targets[name])) for name, case in scanned]
    return LengthScan(
        targets=targets, requests=[row for rows in groups for row in rows], medians=list(map(_medians, groups))
    )


def _varied(experiment: str, run: StudyInput) -> str:
    """What differs between the experiment's scenarios. Where nothing does, its name decides."""
    members = [plan for plan in run.plans if plan.experiment == experiment]
    inputs = [key for key in ("prompt_tokens", "prompt_words") if all(getattr(plan, key) for plan in members)][:1]
    keys = ["output_tokens", *inputs] if "output" in experiment.lower() else [*inputs, "output_tokens"]
    return next((key for key in keys if len({getattr(plan, key) for plan in members}) > 1), keys[0])


def _rows(case: StudyCase, experiment: str, target: str) -> Iterator[ScanRow]:
    joules = request_joules(case.generations, case.energy, case.cell["batch_size"])
    for at, generation in enumerate(case.generations):
        for number, request in enumerate(generation.requests):
            prefill_ms, decode_ms = phase_times_ms(request)
            tokens = request.output_tokens
            yield ScanRow(
                experiment=experiment,
                target=getattr(case.plan, target),
                run=at + 1,
                prompt_tokens=request.prompt_tokens,
                output_tokens=tokens,
                load_ms=request.load_ms,
                prefill_ms=prefill_ms,
                decode_ms=decode_ms,
                approx_tpot_ms=ratio(decode_ms, tokens),
                decode_tokens_per_s=per_second(tokens, decode_ms),
                total_ms=request.e2e_ms if request.total_ms is None and request.load_ms is None else request.total_ms,
                client_ms=request.e2e_ms,
                done_reason=request.done_reason,
                ttft_ms=request.ttft_ms,
                tpot_ms=request.tpot_ms,
                energy_j=joules[at][number],
                early_stop=None if tokens is None else tokens < case.plan.output_tokens,
                scenario=case.cell["scenario"],
                batch_size=case.cell["batch_size"],
                request=number,
            )


def _medians(rows: Sequence[ScanRow]) -> dict[str, Any]:
    values = [dict[str, Any](row) for row in rows]
    return {
        "experiment": rows[0]["experiment"],
        "target": rows[0]["target"],
        "n": len(rows),
        **{column: median(row[column] for row in values) for column in _MEDIANS},
        "early_stops": sum(bool(row["early_stop"]) for row in rows),
        "scenario": rows[0]["scenario"],
        "batch_size": rows[0]["batch_size"],
    }

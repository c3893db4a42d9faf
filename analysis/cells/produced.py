"""Gives a speculating run's generations and traced rows the tokens that their steps produced.

A step's range is named before its drafts are verified, so a trace has only positions. The run's own records say more.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from harness.analysis.evidence.reading import Evidence
from harness.analysis.runfolder.cell import CellId
from harness.analysis.runfolder.manifest import overlaps_steps
from harness.analysis.runfolder.produced import with_produced_tokens
from harness.analysis.runfolder.records import Step
from harness.analysis.runfolder.speculation import speculation_of
from harness.analysis.runfolder.steplog_reader import StepLog
from harness.analysis.schema.trace import TracePhase
from harness.analysis.trace.results import Attribution


class _Recorded(NamedTuple):
    """Sums over the recorded steps that a traced row stands for."""

    steps: int
    decode_tokens: int
    decode_positions: int
    drafted_tokens: int
    context_tokens: int


def with_outcomes(evidence: Evidence, logs: Sequence[StepLog]) -> Evidence:
    """`logs` are a load run's, with what `serving` estimated. Without speculation nothing changes."""
    run = evidence.inputs.manifest
    if run and speculation_of(run):
        overlaps = overlaps_steps(run["engine"])
        generations = {key: with_produced_tokens(one, overlaps=overlaps) for key, one in evidence.generations.items()}
        evidence = replace(evidence, generations=generations)
    attribution = evidence.attribution
    if not attribution or not any(row["drafted_tokens"] for row in attribution.phases):
        return evidence
    rows = []
    for number, row in enumerate(attribution.phases):
        if not row["decode_positions"]:
            rows.append(row)
        elif logs:
            of_replicas = list(filter(None, (_logged(attribution, number, log) for log in logs)))
            summed = _Recorded._make(map(sum, zip(*of_replicas, strict=True))) if of_replicas else None
            rows.append(_completed(row, summed))
        else:
            rows.append(_completed(row, _summed(_traced_steps(evidence, row))))
    return replace(evidence, attribution=replace(attribution, phases=rows))


def _completed(row: TracePhase, recorded: _Recorded | None) -> TracePhase:
    """In proportion, where the trace holds a few steps more or fewer."""
    positions = row["decode_positions"]
    if not (positions and recorded and recorded.drafted_tokens):
        return row
    scale, completed = positions / recorded.decode_positions, row.copy()
    completed["decode_tokens"] = round(scale * recorded.decode_tokens)
    if not row["drafted_tokens"]:
        completed["drafted_tokens"] = round(scale * recorded.drafted_tokens)
    if (row["steps"], positions) == (recorded.steps, recorded.decode_positions):
        completed["context_tokens"] = recorded.context_tokens / recorded.steps
    return completed


def _traced_steps(evidence: Evidence, row: TracePhase) -> list[Step]:
    return [
        step
        for key, generation in evidence.generations.items()
        if key.run_pass == "traced" and key.cell == CellId.of(row)
        for step in generation.steps
        if (step.phase, step.setup) == (row["phase"], row["warmup"])
    ]


def _summed(steps: Sequence[Step]) -> _Recorded:
    return _Recorded(
        steps=len(steps),
        decode_tokens=sum(step.decode_tokens for step in steps),
        decode_positions=sum(step.decodes_computed for step in steps),
        drafted_tokens=sum(step.drafted_tokens for step in steps),
        context_tokens=sum(step.context_tokens for step in steps),
    )


def _logged(attribution: Attribution, number: int, log: StepLog) -> _Recorded | None:
    """The log's steps of the row's phase whose middle lies between its first step and its last."""
    steps, spans, traced = log.steps, log.spans, attribution.steps
    own = traced.row == number
    if not (steps.drafting and own.any()):
        return None
    epochs_ns = np.array([trace["epoch_ns"] or 0 for trace in attribution.traces])[traced.trace[own]]
    from_ns, until_ns = (traced.start_ns[own] + epochs_ns).min(), (traced.end_ns[own] + epochs_ns).max()
    middle_ns = steps.start_ns + (steps.end_ns - steps.start_ns) // 2
    is_alike = (steps.prefill_tokens > 0) == (attribution.phases[number]["phase"] == "mixed")
    chosen = (from_ns <= middle_ns) & (middle_ns <= until_ns) & is_alike & (steps.decode_positions > 0)
    chosen_before = np.append(0, np.cumsum(chosen))
    request_steps = int(spans.decode_tokens @ (chosen_before[spans.end_step] - chosen_before[spans.first_step]))
    positions = int(steps.decode_positions[chosen].sum())
    return _Recorded(
        steps=int(chosen.sum()),
        decode_tokens=int(steps.decode_tokens[chosen].sum()),
        decode_positions=positions,
        drafted_tokens=positions - request_steps,
        context_tokens=int(steps.context_tokens[chosen].sum()),
    )

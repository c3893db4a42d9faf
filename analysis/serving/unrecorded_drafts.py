"""What a speculating server's steps produced, where its log has only what they were given.

The client knows each answer's length, so a request's total is exact. It is spread over its steps by their drafts.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from harness.analysis.powerlog.model import Floats
from harness.analysis.runfolder.steplog_reader import Counts, SpanDrafting, Spans, StepDrafting, StepLog
from harness.analysis.serving.steps import NO_ROW, MatchedLog, lengths_by_step, sum_by_step


@dataclass(frozen=True)
class _Answers:
    """For each of the log's requests; NaN unless it is one of the client's that completed."""

    tokens: Floats
    chunks: Floats


def with_estimated_outcomes(matched: MatchedLog, table: pd.DataFrame, *, overlaps: bool) -> MatchedLog:
    """A scheduler that `overlaps` its steps may give a request one more after its last."""
    log = matched.log
    if not (log.steps.drafting and log.spans.drafting) or log.steps.drafting.recorded.all():
        return matched
    spans, drafted, answers = log.spans, log.spans.drafting.drafted_tokens, _answers(matched, table)
    unrecorded = (spans.decode_tokens > 0) & ~log.steps.drafting.recorded[spans.first_step]
    steps = np.where(unrecorded, spans.end_step - spans.first_step, 0)
    too_late = _ends_too_late(spans, answers) & unrecorded & overlaps
    useful_steps = steps - too_late

    recorded_tokens = np.where(unrecorded, 0, log.spans.drafting.produced_tokens)
    accepted = _accepted(spans, answers, useful_steps + recorded_tokens, useful_steps * drafted)
    produced = _whole(useful_steps + accepted) + recorded_tokens
    spans = replace(
        spans,
        context_tokens=np.where(unrecorded, _lengths_before(spans, produced), spans.context_tokens),
        drafting=SpanDrafting(drafted, produced),
    )

    def by_step(of_each_step: NDArray[np.number] | NDArray[np.bool_]) -> Floats:
        return sum_by_step(
            spans.first_step, spans.first_step + useful_steps, of_each_step.astype(float), len(log.steps.end_ns)
        )

    accepted_tokens = _whole(by_step(accepted / np.maximum(useful_steps, 1)))
    counts = log.steps.drafting
    estimated = replace(
        counts,
        drafts=counts.drafts + _whole(by_step(drafted > 0)),
        drafted_tokens=counts.drafted_tokens + _whole(by_step(drafted)),
        accepted_tokens=counts.accepted_tokens + accepted_tokens,
    )
    decode_tokens = _whole(by_step(unrecorded)) + accepted_tokens
    return replace(matched, log=_log_with(log, spans, estimated, decode_tokens))


def _log_with(log: StepLog, spans: Spans, drafting: StepDrafting, decode_tokens: Counts) -> StepLog:
    lengths = np.rint(lengths_by_step(spans, np.arange(len(spans.request)), len(decode_tokens))).astype(np.int32)
    steps = replace(
        log.steps,
        decode_tokens=np.where(drafting.recorded, log.steps.decode_tokens, decode_tokens),
        context_tokens=np.where(drafting.recorded, log.steps.context_tokens, lengths),
        drafting=drafting,
    )
    return StepLog(steps, log.requests, spans)


def _answers(matched: MatchedLog, table: pd.DataFrame) -> _Answers:
    tokens, chunks = np.full((2, len(matched.rows)), np.nan)
    ours = np.flatnonzero(matched.rows != NO_ROW)
    ours = ours[table["failure"].isna().to_numpy()[matched.rows[ours]]]
    tokens[ours] = table["output_tokens"].to_numpy(float)[matched.rows[ours]]
    chunks[ours] = table["chunks"].to_numpy(float)[matched.rows[ours]]
    return _Answers(tokens, chunks)


def _by_request(spans: Spans, amounts: NDArray[np.number] | NDArray[np.bool_], answers: _Answers) -> Floats:
    return np.asarray(np.bincount(spans.request, amounts, len(answers.tokens)), float)


def _ends_too_late(spans: Spans, answers: _Answers) -> NDArray[np.bool_]:
    """The spans whose last step came after their answer's end: it gave no chunk, as every other step does."""
    decode_steps = _by_request(spans, spans.decode_tokens * (spans.end_step - spans.first_step), answers)
    lacks_a_chunk = decode_steps + _prompts_ended(spans, answers) > answers.chunks
    is_last = np.append(spans.request[1:] != spans.request[:-1], True)
    return np.asarray(is_last & lacks_a_chunk[spans.request])


def _prompts_ended(spans: Spans, answers: _Answers) -> Floats:
    """A prompt gives a token as it ends, and so does each that is computed again after a preemption."""
    ends = (spans.prefill_tokens[:-1] > 0) & (spans.decode_tokens[1:] > 0) & (spans.request[1:] == spans.request[:-1])
    return np.maximum(_by_request(spans, np.append(ends, False), answers), 1)


def _accepted(spans: Spans, answers: _Answers, sure_tokens: NDArray[np.number], drafted: NDArray[np.number]) -> Floats:
    """In each span. A request whose answer is unknown is taken to accept as the others do."""
    all_drafted = _by_request(spans, drafted, answers)
    unexplained = answers.tokens - _prompts_ended(spans, answers) - _by_request(spans, sure_tokens, answers)
    accepted = np.clip(unexplained, 0, all_drafted)
    known = np.isfinite(accepted)
    usual_share = accepted[known].sum() / max(all_drafted[known].sum(), 1)
    accepted = np.where(known, accepted, np.rint(usual_share * all_drafted))
    return np.asarray(drafted * (accepted / np.maximum(all_drafted, 1))[spans.request])


def _lengths_before(spans: Spans, produced: Counts) -> NDArray[np.integer]:
    """The scheduler's length is true only of the first decode after a prompt, when no draft is under way."""
    decodes = spans.decode_tokens > 0
    goes_on = np.append(False, decodes[:-1] & decodes[1:] & (spans.request[1:] == spans.request[:-1]))
    first = np.maximum.accumulate(np.where(goes_on, 0, np.arange(len(goes_on))))
    before = np.cumsum(produced) - produced
    return np.asarray(spans.context_tokens[first] + before - before[first], np.int32)


def _whole(amounts: NDArray[np.number]) -> Counts:
    """Rounded so that their sums stay right."""
    return np.diff(np.rint(np.cumsum(amounts)), prepend=0).astype(np.int32)

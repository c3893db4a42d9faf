"""What speculative decoding did during a load: from the server's steps, or else from its counters."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from harness.analysis.base.stats import ratio
from harness.analysis.runfolder.load import ServerMetrics
from harness.analysis.runfolder.manifest import SpeculationInfo
from harness.analysis.runfolder.steplog_reader import StepDrafting
from harness.analysis.schema.serving import Speculation, SpeculationBasis
from harness.analysis.serving.replicas import ServedSteps
from harness.analysis.serving.requests import TimedRequests
from harness.analysis.serving.steps import JoinedSteps


class _Counts(NamedTuple):
    basis: SpeculationBasis
    drafts: int | None = None
    drafted_tokens: int | None = None
    accepted_tokens: int | None = None
    request_steps: int | None = None
    tokens_per_step: float | None = None


class _DraftTime(NamedTuple):
    mean_ms: float | None = None
    share: float | None = None


class _Drafter(NamedTuple):
    """A replica that speculates."""

    joined: JoinedSteps
    counts: StepDrafting


def load_speculation(
    timed: TimedRequests, served: ServedSteps | None, settings: SpeculationInfo | None
) -> Speculation | None:
    """None unless the server speculates."""
    replicas = [one.joined for one in served.replicas] if served else []
    metrics, drafting = (
        timed.entry["metrics"],
        [_Drafter(one, one.steps.drafting) for one in replicas if one.steps.drafting],
    )
    has_answers = timed.from_client and timed.completed.any()  # an estimate rests on their lengths
    if drafting and (_all_recorded(drafting) or has_answers):
        counts, time = _by_steps(drafting, metrics), _draft_time(drafting)
    elif drafting or (not served and (settings or _counts_drafts(metrics))):
        counts, time = _by_metrics(metrics, _answers_begun(timed)), _DraftTime()
    else:
        return None
    return _described(counts, time, metrics, replicas, settings)


def counted_speculation(metrics: ServerMetrics, answers_begun: int | None) -> Speculation | None:
    """From a server's counters alone. A step's tokens take the number of answers, which not every server counts."""
    if not _counts_drafts(metrics):
        return None
    counts = _counters(metrics) if answers_begun is None else _by_metrics(metrics, answers_begun)
    return _described(counts, _DraftTime(), metrics, [], None)


def _described(
    counts: _Counts,
    time: _DraftTime,
    metrics: ServerMetrics | None,
    replicas: Sequence[JoinedSteps],
    settings: SpeculationInfo | None,
) -> Speculation:
    accepted_a_draft = ratio(counts.accepted_tokens, counts.drafts)
    by_position = _acceptance_by_position(metrics)
    return Speculation(
        method=settings["method"] if settings else None,
        draft_tokens=(settings and settings["draft_tokens"]) or _longest_draft(replicas, counts, by_position),
        basis=counts.basis,
        drafts=counts.drafts,
        drafted_tokens=counts.drafted_tokens,
        accepted_tokens=counts.accepted_tokens,
        acceptance=ratio(counts.accepted_tokens, counts.drafted_tokens),
        acceptance_by_position=by_position,
        tokens_per_draft=None if accepted_a_draft is None else 1 + accepted_a_draft,
        request_steps=counts.request_steps,
        tokens_per_step=counts.tokens_per_step,
        draft_ms=time.mean_ms,
        draft_share=time.share,
        payoff=None,
    )


def _answers_begun(timed: TimedRequests) -> int:
    """Also those that failed later: the server counted their tokens too."""
    return int(timed.column("first_ns").notna().sum())


def _longest_draft(replicas: Sequence[JoinedSteps], counts: _Counts, by_position: list[float] | None) -> int | None:
    """For a server whose settings do not say. Its counters may lack a position at which no token ever held."""
    if drafted := [one.spans.drafting.drafted_tokens for one in replicas if one.spans.drafting]:
        return max(int(tokens.max(initial=0)) for tokens in drafted) or None
    mean_length = ratio(counts.drafted_tokens, counts.drafts) or 0
    return len(by_position) if by_position and len(by_position) >= mean_length else None


def _counts_drafts(metrics: ServerMetrics | None) -> bool:
    """Some servers show these, as 0, without speculating."""
    return bool(metrics and (metrics["drafts"] or metrics["drafted_tokens"] or metrics["tokens_per_draft_mean"]))


def _all_recorded(drafting: Sequence[_Drafter]) -> bool:
    return all(one.counts.recorded.all() for one in drafting)


def _by_steps(drafting: Sequence[_Drafter], metrics: ServerMetrics | None) -> _Counts:
    """Where the steps' outcomes were not recorded, the server's counters are better than our estimate."""
    all_spans = (one.joined.spans for one in drafting)
    request_steps = sum(int(np.sum(spans.decode_tokens * (spans.end_step - spans.first_step))) for spans in all_spans)
    counts = _Counts(
        basis="steps" if _all_recorded(drafting) else "estimated",
        drafts=sum(int(one.counts.drafts.sum()) for one in drafting),
        drafted_tokens=sum(int(one.counts.drafted_tokens.sum()) for one in drafting),
        accepted_tokens=sum(int(one.counts.accepted_tokens.sum()) for one in drafting),
        request_steps=request_steps,
        tokens_per_step=ratio(sum(int(one.joined.steps.decode_tokens.sum()) for one in drafting), request_steps),
    )
    if counts.basis == "steps" or not metrics or metrics["accepted_tokens"] is None:
        return counts
    return _counters(metrics)._replace(request_steps=request_steps, tokens_per_step=counts.tokens_per_step)


def _counters(metrics: ServerMetrics) -> _Counts:
    counted = metrics["drafts"], metrics["drafted_tokens"], metrics["accepted_tokens"]
    drafts, drafted, accepted = (None if count is None else round(count) for count in counted)
    return _Counts("metrics", drafts, drafted, accepted)


def _by_metrics(metrics: ServerMetrics | None, requests: int) -> _Counts:
    if not metrics:
        return _Counts("metrics")
    counts = _counters(metrics)
    if not metrics["output_tokens"] or counts.drafts is None:
        return counts._replace(tokens_per_step=metrics["tokens_per_draft_mean"])
    decode_tokens = max(round(metrics["output_tokens"]) - requests, 0)  # an answer's first token is its prompt's
    if counts.accepted_tokens is None:  # such a server counts its verifications, and every decode step is one
        counts = counts._replace(accepted_tokens=max(decode_tokens - counts.drafts, 0) if counts.drafts else None)
    if counts.accepted_tokens is None:
        return counts
    # A step without a draft is in no counter, but it shows as a token that was not accepted.
    request_steps = max(decode_tokens - counts.accepted_tokens, counts.drafts or 0)
    return counts._replace(request_steps=request_steps, tokens_per_step=ratio(decode_tokens, request_steps))


def _acceptance_by_position(metrics: ServerMetrics | None) -> list[float] | None:
    if not metrics or not (drafts := metrics["drafts"]) or not metrics["accepted_by_position"]:
        return None
    return [accepted / drafts for accepted in metrics["accepted_by_position"]]


def _draft_time(drafting: Sequence[_Drafter]) -> _DraftTime:
    """Of the steps that only decode, and do not stall. One that did not draft counts with no time."""
    parts = []
    for joined, counts in drafting:
        at = (joined.steps.prefill_tokens == 0) & (joined.stall_s == 0)
        parts.append((counts.draft_start_ns[at], joined.steps.end_ns[at], joined.time_s[at]))
    start_ns, end_ns, time_s = map(np.concatenate, zip(*parts, strict=True))
    if not start_ns.any():
        return _DraftTime()
    draft_s = np.where(start_ns > 0, end_ns - start_ns, 0) / 1e9
    return _DraftTime(1e3 * float(draft_s.mean()), ratio(float(draft_s.sum()), float(time_s.sum())))

"""Which of the engine's limits a load's steps ran into, and the most that each can have cost. It needs no trace."""

import numpy as np
from numpy.typing import NDArray

from harness.analysis.powerlog.model import Floats
from harness.analysis.runfolder.manifest import EngineInfo
from harness.analysis.runfolder.steplog_reader import Counts
from harness.analysis.schema.serving import Holdup, LoadSteps
from harness.analysis.serving import causes
from harness.analysis.serving.graphs import decodes_in_pieces, has_no_graphs, mode_leaves_out
from harness.analysis.serving.requests import TimedRequests
from harness.analysis.serving.slowest import Splits
from harness.analysis.serving.steps import JoinedSteps, steps_within

_FULL_CACHE = 0.9  # a prompt is admitted only if all of its step's blocks fit, so the cache seldom fills to the last

_StepMask = NDArray[np.bool_]  # those that met a limit


class _Waits:
    """The times of a load's requests, to which a limit's cost is set. Only those that are in its steps count."""

    def __init__(self, timed: TimedRequests, splits: Splits) -> None:
        self._splits, self._joined = splits, splits.joined
        self._known = known = np.flatnonzero(np.isfinite(splits.e2e_ms[:, 0]))
        self._first_s, self._last_s = timed.seconds("first")[known], timed.seconds("last")[known]
        self._queued_s = np.minimum(splits.joined.queued_s[known], self._first_s)
        self._to_first_s = float((self._first_s - timed.seconds("planned")[known]).sum())

    def launching(self, held: _StepMask) -> Holdup:
        """The time that requests spent while the host was still launching these steps."""
        lost = self._joined.running_sum(held * _launching_s(self._joined))
        return self._holdup(held, lost.total(self._queued_s, self._first_s), lost.total(self._first_s, self._last_s))

    def queueing(self, held: _StepMask) -> Holdup:
        """The time that requests waited to be admitted during these steps."""
        return self._holdup(held, self._queued_during_s(held), 0)

    def queueing_or_preempted(self, held: _StepMask) -> Holdup:
        early_s = float(self._splits.ttft_ms[self._known, causes.PREEMPTION].sum()) / 1e3
        all_s = float(self._splits.e2e_ms[self._known, causes.PREEMPTION].sum()) / 1e3
        return self._holdup(held, self._queued_during_s(held) + early_s, all_s - early_s)

    def _queued_during_s(self, held: _StepMask) -> float:
        admitted_s = self._queued_s + self._splits.ttft_ms[self._known, causes.WAITING] / 1e3
        return self._joined.running_sum(self._joined.time_s * held).total(self._queued_s, admitted_s)

    def _holdup(self, held: _StepMask, before_first_s: float, after_first_s: float) -> Holdup:
        streaming_s = float((self._last_s - self._first_s).sum())
        return Holdup(
            steps=int(held.sum()),
            ttft_share=before_first_s / (self._to_first_s or 1),
            tpot_share=after_first_s / (streaming_s or 1),
        )


def load_steps(timed: TimedRequests, splits: Splits, engine: EngineInfo | None) -> LoadSteps:
    """A step that met several limits on admission counts for the first of: slots, the KV cache, the token budget."""
    joined, waits = splits.joined, _Waits(timed, splits)
    steps, time_s = joined.steps, joined.time_s
    tokens, with_prompt = steps.prefill_tokens + steps.decode_tokens, steps.prefill_tokens > 0
    options = engine["options"] if engine else {}

    graphs = graph_tokens = slots = cache = budget = None
    if (outside := _outside_graphs(engine, tokens, with_prompt)) is not None:
        graphs, graph_tokens = waits.launching(outside), _usual_tokens(tokens[outside])
    explained = np.zeros(len(tokens), bool)
    if most_requests := options.get("max_num_seqs"):
        explained = steps.requests >= most_requests
        slots = waits.queueing(explained)
    if engine and (capacity_tokens := engine["cache"].get("capacity_tokens")):
        no_room = _cache_full(joined, capacity_tokens) & ~explained
        cache, explained = waits.queueing_or_preempted(no_room), explained | no_room
    if most_tokens := options.get("max_num_batched_tokens"):
        budget = waits.queueing((tokens >= most_tokens) & ~explained)
    return LoadSteps(
        steps=len(time_s),
        prompt_steps=int(with_prompt.sum()),
        prefill_tokens=int(steps.prefill_tokens.sum()),
        decode_tokens=int(steps.decode_tokens.sum()),
        context_tokens=int(steps.context_tokens.sum()),
        decode_step_ms=_median_ms(time_s[~with_prompt]),
        prompt_step_ms=_median_ms(time_s[with_prompt]),
        busy_share=min(float(time_s.sum()) / timed.duration_s, 1),
        mean_requests=float(steps.requests.mean()),
        most_requests=int(steps.requests.max()),
        preemptions=int(joined.spans.preempted.sum()),
        outside_graphs=graphs,
        outside_graphs_tokens=graph_tokens,
        slots_full=slots,
        token_budget_full=budget,
        kv_cache_full=cache,
    )


def piecewise_decodes(timed: TimedRequests, splits: Splits, engine: EngineInfo | None) -> Holdup | None:
    """The decode steps that ran in pieces of graphs, where one graph could have held each."""
    if not engine or not decodes_in_pieces(engine["options"]):
        return None
    steps = splits.joined.steps
    with_prompt = steps.prefill_tokens > 0
    outside = _outside_graphs(engine, steps.prefill_tokens + steps.decode_tokens, with_prompt)
    return None if outside is None else _Waits(timed, splits).launching(~outside & ~with_prompt)


def _outside_graphs(engine: EngineInfo | None, tokens: Counts, with_prompt: _StepMask) -> _StepMask | None:
    """The steps that ran in no graph at all. None if that is unknown."""
    if not engine or engine["device"] != "cuda":
        return None
    options = engine["options"]
    if has_no_graphs(options):
        return np.ones(len(tokens), bool)
    if not (largest := options.get("max_cudagraph_capture_size")):
        return None
    outside = np.asarray(tokens > largest)
    return outside | with_prompt if mode_leaves_out(options, with_prompt=True) else outside


def _usual_tokens(tokens: Counts) -> int | None:
    return int(np.quantile(tokens, 0.75, method="higher")) if len(tokens) else None


def _cache_full(joined: JoinedSteps, capacity_tokens: int) -> _StepMask:
    # Requests that share a prefix hold its blocks once, so their lengths then overstate the cache's use.
    if np.nansum(joined.cached_tokens) and not joined.spans.preempted.any():
        return np.zeros(len(joined.end_s), bool)
    return (joined.steps.context_tokens >= _FULL_CACHE * capacity_tokens) | _while_preempted(joined)


def _launching_s(joined: JoinedSteps) -> Floats:
    """The part of each step in which the host was still launching it. A graph can save no more than that."""
    return np.asarray(np.clip((joined.steps.host_end_ns - joined.origin_ns) / 1e9 - joined.begin_s, 0, joined.time_s))


def _while_preempted(joined: JoinedSteps) -> _StepMask:
    """vLLM admits no new request while a preempted one waits."""
    spans, steps = joined.spans, len(joined.end_s)
    at = np.flatnonzero(spans.preempted[:-1] & (spans.request[1:] == spans.request[:-1]))
    return steps_within(spans.end_step[at], spans.first_step[at + 1], steps)


def _median_ms(time_s: Floats) -> float | None:
    return 1e3 * float(np.median(time_s)) if len(time_s) else None

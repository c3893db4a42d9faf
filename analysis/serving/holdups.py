"""Which of the engine's limits a load's steps ran into, and the most that each can have cost. It needs no trace."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.analysis.powerlog.model import Floats
from harness.analysis.runfolder.manifest import EngineInfo
from harness.analysis.schema.serving import Holdup, LoadSteps
from harness.analysis.serving import causes
from harness.analysis.serving.requests import TimedRequests
from harness.analysis.serving.slowest import Splits
from harness.analysis.serving.steps import JoinedSteps

_FULL_CACHE = 0.9  # a prompt is admitted only if all of its step's blocks fit, so the cache seldom fills to the last


def load_steps(timed: TimedRequests, splits: Splits, engine: EngineInfo | None) -> LoadSteps:
    load, options = splits.load, engine["options"] if engine else {}
    steps, time_s = load.steps, load.time_s
    tokens, with_prompt = steps.prefill_tokens + steps.decode_tokens, steps.prefill_tokens > 0
    known = np.flatnonzero(np.isfinite(splits.e2e_ms[:, 0]))
    planned_s, first_s, last_s = (timed.seconds(name)[known] for name in ("planned", "first", "last"))
    queued_s = np.minimum(load.queued_s[known], first_s)
    admitted_s = queued_s + splits.ttft_ms[known, causes.WAITING] / 1e3

    def holdup(held: NDArray[np.bool_], before_first_s: float, after_s: float) -> Holdup:
        return Holdup(
            steps=int(held.sum()),
            ttft_share=before_first_s / (float((first_s - planned_s).sum()) or 1),
            tpot_share=after_s / (float((last_s - first_s).sum()) or 1),
        )

    def queued_in(full: NDArray[np.bool_], before_first_s: float = 0, after_s: float = 0) -> Holdup:
        waited_s = load.running(time_s * full).total(queued_s, admitted_s)
        return holdup(full, waited_s + before_first_s, after_s)

    graphs = graph_tokens = slots = budget = cache = None
    if engine and engine["device"] == "cuda" and (outside := _outside_graphs(options, tokens, with_prompt)) is not None:
        lost = load.running(outside * _launching_s(load))
        graphs = holdup(outside, lost.total(queued_s, first_s), lost.total(first_s, last_s))
        graph_tokens = int(np.quantile(tokens[outside], 0.75, method="higher")) if outside.any() else None
    no_slot = steps.requests >= (options.get("max_num_seqs") or np.inf)
    if options.get("max_num_seqs"):
        slots = queued_in(no_slot)
    no_room = np.zeros(len(tokens), bool)
    if engine and (capacity := engine["cache"].get("capacity_tokens")):
        # Requests that share a prefix hold its blocks once, so their lengths then overstate the cache's use.
        full = steps.context_tokens >= _FULL_CACHE * capacity
        full &= bool(load.spans.preempted.any() or not np.nansum(load.cached_tokens))
        early_s, all_s = (float(ms[known, causes.PREEMPTION].sum()) / 1e3 for ms in (splits.ttft_ms, splits.e2e_ms))
        no_room = (full | _while_preempted(load)) & ~no_slot
        cache = queued_in(no_room, early_s, all_s - early_s)
    if most_tokens := options.get("max_num_batched_tokens"):
        budget = queued_in((tokens >= most_tokens) & ~no_slot & ~no_room)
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
        preemptions=int(load.spans.preempted.sum()),
        outside_graphs=graphs,
        outside_graphs_tokens=graph_tokens,
        slots_full=slots,
        token_budget_full=budget,
        kv_cache_full=cache,
    )


def _outside_graphs(
    options: Mapping[str, Any], tokens: NDArray[np.int32], with_prompt: NDArray[np.bool_]
) -> NDArray[np.bool_] | None:
    mode, largest = options.get("cudagraph_mode"), options.get("max_cudagraph_capture_size")
    if options.get("enforce_eager") or mode == "NONE":
        return np.ones(len(tokens), bool)
    return np.asarray((tokens > largest) | (with_prompt & (mode == "FULL_DECODE_ONLY"))) if largest else None


def _launching_s(load: JoinedSteps) -> Floats:
    """The part of each step in which the host was still launching it. A graph can save no more than that."""
    return np.asarray(np.clip((load.steps.host_end_ns - load.origin_ns) / 1e9 - load.begin_s, 0, load.time_s))


def _while_preempted(load: JoinedSteps) -> NDArray[np.bool_]:
    """vLLM admits no new request while a preempted one waits."""
    spans, steps = load.spans, len(load.end_s)
    at = np.flatnonzero(spans.preempted[:-1] & (spans.request[1:] == spans.request[:-1]))
    left, back = (np.bincount(step, minlength=steps + 1) for step in (spans.end_step[at], spans.first_step[at + 1]))
    return np.cumsum(left - back)[:steps] > 0


def _median_ms(time_s: Floats) -> float | None:
    return 1e3 * float(np.median(time_s)) if len(time_s) else None

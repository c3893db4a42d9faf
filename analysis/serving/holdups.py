"""Which of the engine's limits a load's steps ran into, and the most that each can have cost. It needs no trace."""

import numpy as np

from harness.analysis.powerlog.model import Floats
from harness.analysis.runfolder.manifest import EngineInfo
from harness.analysis.runfolder.steplog_reader import Counts
from harness.analysis.schema.serving import Holdup, LoadSteps
from harness.analysis.serving import causes
from harness.analysis.serving.admission import StepMask, admission
from harness.analysis.serving.graphs import decodes_in_pieces, has_no_graphs, mode_leaves_out
from harness.analysis.serving.requests import TimedRequests
from harness.analysis.serving.slowest import Splits
from harness.analysis.serving.steps import RunningSum


class _Waits:
    """The times of a load's requests, to which a limit's cost is set. Only those that are in its steps count.

    A cost is measured without the stalls, which no limit caused, and is a share of the time with them.
    """

    def __init__(self, timed: TimedRequests, splits: Splits) -> None:
        self._splits, self._steady = splits, splits.steady
        self._known = known = np.flatnonzero(np.isfinite(splits.e2e_ms[:, 0]))
        first_s, last_s = timed.seconds("first")[known], timed.seconds("last")[known]
        self._to_first_s = float((first_s - timed.seconds("planned")[known]).sum())
        self._streaming_s = float((last_s - first_s).sum())
        self._first_s, self._last_s = splits.joined.unstalled_s(first_s), splits.joined.unstalled_s(last_s)
        self._queued_s = np.minimum(splits.steady.queued_s[known], self._first_s)

    def launching(self, held: StepMask) -> Holdup:
        """The time that requests spent while the host was still launching these steps. A graph can save no more."""
        joined, steady = self._splits.joined, self._steady
        launched_s = joined.unstalled_s((joined.steps.host_end_ns - joined.origin_ns) / 1e9)
        lost = steady.running_sum(np.where(held, np.clip(launched_s - steady.begin_s, 0, steady.time_s), 0))
        return self._holdup(held, lost.total(self._queued_s, self._first_s), lost.total(self._first_s, self._last_s))

    def queueing(self, held: StepMask) -> Holdup:
        """The time that requests waited to be admitted during these steps."""
        return self._holdup(held, self._queued_during_s(held), 0)

    def queueing_or_preempted(self, held: StepMask) -> Holdup:
        early_s = float(self._splits.ttft_ms[self._known, causes.PREEMPTION].sum()) / 1e3
        all_s = float(self._splits.e2e_ms[self._known, causes.PREEMPTION].sum()) / 1e3
        return self._holdup(held, self._queued_during_s(held) + early_s, all_s - early_s)

    def _queued_during_s(self, held: StepMask) -> float:
        """A step's decision stands until the next one's. With pipeline stages, that can be long after its end."""
        begin_s = self._steady.begin_s
        until_s = np.append(begin_s[1:], self._steady.end_s[-1])
        during = RunningSum(begin_s, until_s, np.append(0, np.cumsum((until_s - begin_s) * held)))
        admitted_s = self._queued_s + self._splits.ttft_ms[self._known, causes.WAITING] / 1e3
        return during.total(self._queued_s, admitted_s)

    def _holdup(self, held: StepMask, before_first_s: float, after_first_s: float) -> Holdup:
        return Holdup(
            steps=int(held.sum()),
            ttft_share=before_first_s / (self._to_first_s or 1),
            tpot_share=after_first_s / (self._streaming_s or 1),
        )


def load_steps(timed: TimedRequests, splits: Splits, engine: EngineInfo | None) -> LoadSteps:
    joined = splits.joined
    limits, waits = admission(joined, engine, timed.entry["metrics"]), _Waits(timed, splits)
    steps, time_s = joined.steps, splits.steady.time_s
    tokens, with_prompt = steps.positions, steps.prefill_tokens > 0

    graphs = graph_tokens = None
    if (outside := _outside_graphs(engine, tokens, with_prompt)) is not None:
        graphs, graph_tokens = waits.launching(outside), _usual_tokens(tokens[outside])
    return LoadSteps(
        steps=len(time_s),
        prompt_steps=int(with_prompt.sum()),
        prefill_tokens=int(steps.prefill_tokens.sum()),
        decode_tokens=int(steps.decode_tokens.sum()),
        decode_positions=int(steps.decode_positions.sum()),
        context_tokens=int(steps.context_tokens.sum()),
        decode_step_ms=_median_ms(time_s[~with_prompt]),
        prompt_step_ms=_median_ms(time_s[with_prompt]),
        busy_share=min(float(joined.time_s.sum()) / timed.duration_s, 1),
        mean_requests=float(steps.requests.mean()),
        most_requests=int(steps.requests.max()),
        preemptions=int(joined.spans.preempted.sum()),
        outside_graphs=graphs,
        outside_graphs_tokens=graph_tokens,
        slots_full=None if limits.slots_full is None else waits.queueing(limits.slots_full),
        token_budget_full=None if limits.token_budget_full is None else waits.queueing(limits.token_budget_full),
        kv_cache_full=None if limits.kv_cache_full is None else waits.queueing_or_preempted(limits.kv_cache_full),
        slots=limits.slots,
        token_budget=limits.token_budget,
    )


def piecewise_decodes(timed: TimedRequests, splits: Splits, engine: EngineInfo | None) -> Holdup | None:
    """The decode steps that ran in pieces of graphs, where one graph could have held each."""
    if not engine or not decodes_in_pieces(engine["options"]):
        return None
    steps = splits.joined.steps
    with_prompt = steps.prefill_tokens > 0
    outside = _outside_graphs(engine, steps.positions, with_prompt)
    return None if outside is None else _Waits(timed, splits).launching(~outside & ~with_prompt)


def _outside_graphs(engine: EngineInfo | None, tokens: Counts, with_prompt: StepMask) -> StepMask | None:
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


def _median_ms(time_s: Floats) -> float | None:
    return 1e3 * float(np.median(time_s)) if len(time_s) else None

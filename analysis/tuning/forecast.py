"""Simulates many settings under one tuning's traffic. Those that differ only in limits out of reach share one run."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from harness.analysis.evidence.options import Options
from harness.analysis.predict.coverage import StepRange
from harness.analysis.predict.loadrun import SimulatedLoad
from harness.analysis.predict.model import ServerModel
from harness.analysis.predict.plan import TrafficPlan
from harness.analysis.predict.settings import EngineSettings
from harness.analysis.predict.whatif import WhatIf, unseen_kinds
from harness.analysis.runfolder.load import LoadEntry
from harness.analysis.schema.options import Prices
from harness.analysis.schema.serving import Slo
from harness.analysis.serving.run import analyze_loads
from harness.analysis.traffic.arrivals import Traffic
from harness.analysis.tuning.outlook import Outlook

_LEAST_SLOWDOWN = 1.5  # from one kind of graph to the next; recorded hosts have 2 to 4
_SAMPLE = 100  # of a closed loop's conversations
_ROOM = 2  # a request holds its slot and its blocks for a step longer than it is computed


@dataclass(frozen=True)
class _Peaks:
    """The most that a simulation's steps held."""

    requests: int
    step_tokens: int
    context_tokens: int


@dataclass(frozen=True)
class _Simulated:
    peaks: _Peaks
    limits: tuple[object, ...]
    outlook: Outlook


class Forecaster:
    def __init__(
        self, model: ServerModel, plan: TrafficPlan, slo: Slo | None, prices: Prices, *, queue_counts: bool
    ) -> None:
        self._model, self._slo, self._prices, self._queue_counts = _with_guesses(model), slo, prices, queue_counts
        self._asked, self._plan = plan, replace(plan, traffic=self._traffic)
        self._drawn: dict[tuple[object, ...], Traffic] = {}
        self._shares_prefixes = False
        self._simulated: list[_Simulated] = []

    def outlook(self, settings: EngineSettings) -> Outlook:
        """Raises UsageError if a request is too long for them."""
        for one in self._simulated:
            if self._limits_in_reach(settings, one.peaks) == one.limits:
                return one.outlook
        server = WhatIf(replace(self._model, settings=settings), slo=self._slo)
        loads = server.simulate(self._plan)
        evidence = server.evidence(self._plan, loads)
        inputs = replace(evidence.inputs, options=Options(prices=self._prices))
        assert inputs.manifest
        serving = analyze_loads(replace(evidence, inputs=inputs), inputs.manifest)
        outlook = replace(
            Outlook.of(serving, queue_counts=self._queue_counts),
            unseen=unseen_kinds(loads),
            is_beyond_measured=any(load.simulation.coverage.beyond for load in loads),
        )
        peaks = _peaks(loads)
        self._simulated.append(_Simulated(peaks, self._limits_in_reach(settings, peaks), outlook))
        return outlook

    def _traffic(self, entry: LoadEntry) -> Traffic:
        """Its lengths are drawn once for all settings."""
        key = entry["load"], entry["rate"], entry["speed"], entry["duration_s"], entry["seed"]
        if key not in self._drawn:
            traffic = self._asked.traffic(entry)
            if not traffic.concurrency:  # a closed loop may have no end of them
                traffic = replace(traffic, shapes=list(map(traffic.shape, range(len(traffic.numbers)))))
            some = traffic.numbers if isinstance(traffic.shapes, Sequence) else traffic.numbers[:_SAMPLE]
            self._shares_prefixes |= any(shape.blocks or shape.later for shape in map(traffic.shape, range(len(some))))
            self._drawn[key] = traffic
        return self._drawn[key]

    def _limits_in_reach(self, settings: EngineSettings, peaks: _Peaks) -> tuple[object, ...]:
        """Settings that agree in these schedule the same steps."""
        if not settings.admits_by_need:
            return (settings,)
        held_tokens = _ROOM * (peaks.context_tokens + peaks.requests * settings.block_tokens) + settings.max_model_len
        sizes = settings.graph_sizes
        return (
            min(settings.max_num_seqs, _ROOM * (peaks.requests + 1)),
            min(settings.token_budget, peaks.step_tokens + 1),
            min(settings.long_prefill_token_threshold or peaks.step_tokens + 1, peaks.step_tokens + 1),
            sizes[: bisect_left(sizes, peaks.step_tokens) + 1],
            settings.cache_tokens if self._shares_prefixes else min(settings.cache_tokens, held_tokens),
            self._shares_prefixes and settings.enable_prefix_caching,
            settings.enforce_eager,
            settings.max_model_len,
            settings.drafts,
        )


def _peaks(loads: Sequence[SimulatedLoad]) -> _Peaks:
    steps = reduce(StepRange.with_those_of, (load.simulation.replicas[0].step_range for load in loads))
    return _Peaks(steps.most_requests, int(steps.most_tokens.max()), steps.most_context_tokens)


def _with_guesses(model: ServerModel) -> ServerModel:
    """Hopeful launch times for the kinds of graph that no run showed. Each kind is slower than the one before it.

    One between two that were seen is put halfway by ratio, as measured hosts are. Any faster would favour small chunks.
    """
    seen_steps, launch_s = model.seen.steps.sum(axis=0), list(model.host.launch_s)
    for kind in np.flatnonzero(seen_steps == 0):
        faster_s = max(launch_s[:kind], default=0.0)
        if seen_steps[kind:].any():
            launch_s[kind] = math.sqrt(faster_s * max(model.host.launch_s))
        else:
            launch_s[kind] = _LEAST_SLOWDOWN * faster_s
    return replace(model, host=replace(model.host, launch_s=tuple(launch_s)))

"""One engine in simulated time: when the host and the GPU begin and end each of the scheduler's steps.

The host schedules a step once it has launched the one before and seen the output of the one before that. The GPU
begins it with the host's first launch, and cannot end it before the last. Between an arrival and a finish every step
serves the same decodes, so such a run of steps is timed at once.
"""

import itertools
import math
from collections.abc import Callable, Iterator, MutableSequence, Sequence
from dataclasses import dataclass

import numpy as np

from harness.analysis.powerlog.model import Floats
from harness.analysis.predict.acceptance import drawn_outcomes
from harness.analysis.predict.drafting_scheduler import DraftingScheduler
from harness.analysis.predict.draftlog import DraftLog
from harness.analysis.predict.engines import SIMULATED
from harness.analysis.predict.frontend import FrontEndQueue
from harness.analysis.predict.model import ServerModel
from harness.analysis.predict.scheduler import EngineRequest, Scheduler
from harness.analysis.predict.settings import EngineSettings
from harness.analysis.predict.stepcost import StepCost, StepCosts
from harness.analysis.predict.tally import StepTally
from harness.analysis.steptime.hosttime import overlapped_s


@dataclass(frozen=True)
class SimulatedServer:
    """What all replicas share."""

    model: ServerModel
    settings: EngineSettings
    costs: StepCosts
    queued_s: MutableSequence[float]  # for each request, when it reached its engine
    on_first_token: Callable[[EngineRequest, float], None]  # with the time at which the client has it
    on_last_token: Callable[[EngineRequest, float], None]


class SimulatedReplica:
    def __init__(self, server: SimulatedServer, seed: Sequence[int], *, keep_steps: bool) -> None:
        model, draws = server.model, np.random.default_rng(seed)
        self.scheduler = _scheduler(server, seed[0], keep_steps=keep_steps)
        preparing = _drawn(model.front_end.scatter, draws)
        self.front_end = FrontEndQueue(model.front_end, preparing, self.scheduler.waiting, server.queued_s)
        self.tally = StepTally(model, server.settings, self.scheduler, keep_steps=keep_steps)
        self.known_until_s = 0.0  # every request that is sent to it before then has been given to `front_end`

        self._server, self._overlaps, self._speed_at = server, server.settings.overlaps, model.front_end.speed_at
        self._host_factors = _drawn(model.host.scatter, draws)
        self._start_s = 0.0  # when the host begins the next step
        self._end_s = 0.0  # when the GPU ends the latest
        # Of the latest step: its requests, and those whose prompts and answers it finished.
        self._streams = 0
        self._prefilled: Sequence[EngineRequest] = ()
        self._finished: Sequence[EngineRequest] = ()

    def run(self) -> Iterator[float]:
        """Goes on as far as `known_until_s` lets it, then yields the time before which it will give no token."""
        scheduler, tally = self.scheduler, self.tally
        while True:
            scheduler.schedule()
            if scheduler.preempted:
                tally.note_preemptions(scheduler)
                self._prefilled = [request for request in self._prefilled if request not in scheduler.undone]
                self._finished = [request for request in self._finished if request not in scheduler.undone]
            if not (scheduler.decodes or scheduler.prefilling):
                yield from self._idle()
                continue
            cost = self._server.costs.of(scheduler, next(self._host_factors) if scheduler.prefilling else 1.0)
            start_s = self._start_s
            self._first_step(cost)
            second_start_s, first_end_s, pace_s = self._start_s, self._end_s, 0.0
            while self.known_until_s < second_start_s:
                yield second_start_s
            if self._takes_requests(cost.requests / (second_start_s - start_s)):
                cost.steps = 1
            if cost.steps > 1:
                pace_s = self._pace_s(cost)
                while self.known_until_s < (next_start_s := self._cut_at_arrival(cost, pace_s)):
                    yield next_start_s
                self._later_steps(cost, pace_s)
            tally.add(scheduler, cost, (start_s, second_start_s, pace_s, first_end_s, self._end_s))
            self._streams = cost.requests
            self._prefilled, self._finished = scheduler.complete(cost.steps)
            if tally.spans:
                tally.spans.end_decodes(self._finished)

    def _first_step(self, cost: StepCost) -> None:
        launched_s = self._start_s + cost.host_s
        end_s = max(self._end_s + cost.gpu_s, self._start_s + cost.first_launch_s + cost.gpu_s, launched_s)
        seen_s = launched_s if self._overlaps and launched_s > self._end_s else self._end_s
        if self._prefilled or self._finished:
            self._deliver(seen_s)
        self._start_s, self._end_s = (seen_s if self._overlaps else end_s) + cost.gap_s, end_s

    def _takes_requests(self, tokens_per_s: float) -> bool:
        """Whether any reach the engine before the next step."""
        if self.front_end.begins_s >= self._start_s:
            return False
        return self.front_end.work_until(self._start_s, self._speed_at(tokens_per_s))

    def _pace_s(self, cost: StepCost) -> float:
        if self._overlaps:
            return overlapped_s(cost.gpu_s, cost.gap_s + cost.host_s, self._server.model.host.jitter)
        return cost.gap_s + _alone_s(cost)

    def _cut_at_arrival(self, cost: StepCost, pace_s: float) -> float:
        """Keeps the steps that begin before the next request reaches the engine. Returns when the next one would."""
        later_steps = (self.front_end.ready_s(self._speed_at(cost.requests / pace_s)) - self._start_s) / pace_s
        if later_steps < cost.steps - 1:
            cost.steps = 1 + math.ceil(later_steps)
        return self._start_s + (cost.steps - 1) * pace_s

    def _later_steps(self, cost: StepCost, pace_s: float) -> None:
        """Where the host sets the pace, the GPU catches up with it."""
        self._start_s += (cost.steps - 1) * pace_s
        gpu_pace_s = pace_s if cost.gpu_s > cost.gap_s + cost.host_s else cost.gpu_s
        self._end_s = max(self._end_s + (cost.steps - 1) * gpu_pace_s, self._start_s - pace_s + _alone_s(cost))
        self._takes_requests(cost.requests / pace_s)

    def _idle(self) -> Iterator[float]:
        """Sees the latest step's output, and waits for something to schedule."""
        now_s = max(self._start_s, self._end_s)
        self._deliver(now_s if self._overlaps else self._end_s)
        self.scheduler.complete(0)
        self.scheduler.complete(0)  # only a turn with no output left to see is an idle one
        while True:
            ready_s = now_s if self.scheduler.waiting else max(now_s, self.front_end.ready_s(1))
            self._start_s = ready_s + self._server.model.host.gap_s
            if self._start_s <= self.known_until_s and self._start_s < math.inf:
                self.front_end.work_until(self._start_s, 1)
                return
            yield self._start_s

    def _deliver(self, seen_s: float) -> None:
        """The latest step's tokens, which the engine sees at that time."""
        server = self._server
        first, last = server.model.front_end.first_token, server.model.front_end.last_token
        for request in self._prefilled:
            back_s = first.base_s + first.stream_s * self._streams + first.prompt_token_s * request.known_tokens
            server.on_first_token(request, seen_s + back_s)
        for request in self._finished:
            server.on_last_token(request, seen_s + last.base_s + last.stream_s * self._streams)
        self._prefilled = self._finished = ()


def _scheduler(server: SimulatedServer, seed: int, *, keep_steps: bool) -> Scheduler:
    settings, drafting = server.settings, server.model.drafting
    if not (settings.drafts and drafting):
        return SIMULATED[settings.engine].scheduler(settings)
    outcomes = drawn_outcomes(drafting.acceptance.cut_to(settings.drafts.tokens), seed)
    return DraftingScheduler(settings, outcomes, DraftLog() if keep_steps else None)


def _alone_s(cost: StepCost) -> float:
    """A step's time if it finds the GPU idle."""
    return max(cost.first_launch_s + cost.gpu_s, cost.host_s)


def _drawn(quantiles: Floats, draws: np.random.Generator) -> Iterator[float]:
    """Each comes once before any comes again, which keeps a short simulation near their mean."""
    return itertools.chain.from_iterable(draws.permutation(quantiles).tolist() for _ in itertools.count())

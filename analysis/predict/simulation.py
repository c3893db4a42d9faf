"""Sends a load's traffic to simulated replicas, through a router, as the client would."""

import heapq
import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray

from harness.analysis.base.errors import UsageError
from harness.analysis.powerlog.model import Floats
from harness.analysis.predict.coverage import ModelCoverage, model_coverage
from harness.analysis.predict.model import ServerModel
from harness.analysis.predict.replica import SimulatedReplica, SimulatedServer
from harness.analysis.predict.scheduler import EngineRequest
from harness.analysis.predict.settings import EngineSettings
from harness.analysis.predict.stepcost import StepCosts
from harness.analysis.predict.tally import POWER_BIN_S, ReplicaResult
from harness.analysis.serving.slo import Latencies
from harness.analysis.trace.arrays import take
from harness.analysis.traffic.arrivals import Traffic
from harness.analysis.traffic.lengths import Shape
from harness.analysis.traffic.settings import check_range

Router = Literal["round-robin", "least-loaded"]  # the second picks the replica with the fewest requests under way
MOST_REPLICAS = 1_000
_SENT_AHEAD = 1_000  # requests whose times and replicas depend on no answer are sent this many at once


class RequestTooLong(UsageError):
    """The server would refuse it."""


@dataclass(frozen=True)
class SimulatedRequests:
    """In order of arrival. Times are seconds from the load's start; the first two tokens' times are the client's."""

    first_s: Floats
    last_s: Floats
    planned_s: Floats
    queued_s: Floats  # it reached its engine
    prompt_tokens: NDArray[np.int32]
    output_tokens: NDArray[np.int32]
    cached_tokens: NDArray[np.int32]
    replica: NDArray[np.int32]


@dataclass(frozen=True)
class Simulation:
    model: ServerModel
    settings: EngineSettings
    requests: SimulatedRequests
    replicas: Sequence[ReplicaResult]

    @property
    def duration_s(self) -> float:
        """To the last answer's end."""
        return float(self.requests.last_s.max())

    @cached_property
    def latencies(self) -> Latencies:
        """As `serving.slo.met` takes them."""
        one = self.requests
        return Latencies.of(np.ones(len(one.first_s)), one.planned_s, one.first_s, one.last_s, one.output_tokens)

    def power_w(self, replica: int) -> Floats | None:
        """In each POWER_BIN_S of the duration, of which the last is shorter."""
        if not self.model.power:
            return None
        widths_s, drawn_j = self._bin_widths_s(), self.replicas[replica].above_idle_j
        above_idle_j = np.zeros(len(widths_s))
        above_idle_j[: len(drawn_j)] = drawn_j[: len(widths_s)]
        return self.model.power.power_w(above_idle_j / widths_s)

    @property
    def energy_j(self) -> float | None:
        """Of all replicas over the whole duration, with their idle power."""
        powers_w = map(self.power_w, range(len(self.replicas)))
        joules = [float(power_w @ self._bin_widths_s()) for power_w in powers_w if power_w is not None]
        return sum(joules) if joules else None

    @cached_property
    def coverage(self) -> ModelCoverage:
        model, simulated = self.model, self.replicas[0].step_range
        for replica in self.replicas[1:]:
            simulated = simulated.with_those_of(replica.step_range)
        coverage = model_coverage(simulated, self.settings, model.seen, model.seen_on_gpu, model.seen_eager)
        if model.drafting and self.settings.num_speculative_tokens < model.drafting.measured.tokens:
            return replace(coverage, assumed=(*coverage.assumed, "fewer_drafts"))
        return coverage

    def of_replica(self, number: int) -> Self:
        """As if that replica had been sent its own requests, and there were no other. It must have had some."""
        own, replica = np.flatnonzero(self.requests.replica == number), self.replicas[number]
        requests = take(self.requests, own)
        if replica.spans is not None:
            places = np.searchsorted(own, replica.spans[:, 0]).astype(np.int32)
            replica = replace(replica, spans=np.column_stack([places, replica.spans[:, 1:]]))
        if drafts := replica.drafts:
            spans = np.column_stack([np.searchsorted(own, drafts.spans[:, 0]), drafts.spans[:, 1:]])
            replica = replace(replica, drafts=drafts._replace(spans=spans))
        return replace(self, requests=requests, replicas=[replica])

    def _bin_widths_s(self) -> Floats:
        return np.diff(np.arange(0, self.duration_s, POWER_BIN_S), append=self.duration_s)


def simulate(
    model: ServerModel,
    traffic: Traffic,
    settings: EngineSettings | None = None,
    *,
    replicas: int = 1,
    router: Router = "round-robin",
    seed: int = 0,
    keep_steps: bool = False,
) -> Simulation:
    """Until every request is answered. The seed draws the host's times, and the drafts' outcomes.

    Raises UsageError for a request too long.
    """
    check_range("--replicas", [replicas], 1, MOST_REPLICAS)
    settings = settings or model.settings
    client = _Client(model, traffic, settings, is_least_loaded=router == "least-loaded" and replicas > 1)
    engines = [SimulatedReplica(client.server, (seed, number), keep_steps=keep_steps) for number in range(replicas)]
    client.send_all(engines)
    return Simulation(model, settings, client.requests(), [engine.tally.result() for engine in engines])


class _Client:
    """Keeps the replicas' clocks in order: none gets ahead of a request that may yet be sent to it."""

    def __init__(
        self, model: ServerModel, traffic: Traffic, settings: EngineSettings, *, is_least_loaded: bool
    ) -> None:
        self._traffic, self._is_least_loaded = traffic, is_least_loaded
        self._planned_s, self._queued_s, self._first_s, self._last_s = (array("d") for _ in range(4))
        self._prompts, self._outputs, self._cached, self._replica = (array("i") for _ in range(4))
        # The cache's reserved block, and the room for a last token that is never computed.
        room_tokens = settings.cache_tokens - settings.block_tokens + 1
        if drafts := settings.drafts:  # those of two steps may be under way
            room_tokens -= 2 * (1 + drafts.tokens) + drafts.lookahead_tokens
        self._longest = min(settings.max_model_len, room_tokens)
        # A heap: when each stream may send its next request.
        self._free_streams_s = np.linspace(0, traffic.ramp_s, traffic.concurrency or 0, endpoint=False).tolist()
        self._answers: list[tuple[float, int]] = []  # a heap of those that the router has not seen end, by replica
        self._under_way: list[int] = []  # at each replica
        self._current: SimulatedReplica
        self.server = SimulatedServer(
            model, settings, StepCosts(model, settings), self._queued_s, self._on_first_token, self._on_last_token
        )

    def send_all(self, engines: Sequence[SimulatedReplica]) -> None:
        is_closed = bool(self._traffic.concurrency)
        at_once = 1 if is_closed or self._is_least_loaded else _SENT_AHEAD * len(engines)
        courses, wakes_s = [engine.run() for engine in engines], [math.inf] * len(engines)
        self._under_way = [0] * len(engines)
        while True:
            send_s, wake_s = self._next_send_s(), min(wakes_s)
            if send_s < wake_s:
                for _ in range(at_once):
                    number = self._send(engines, send_s)
                    wakes_s[number] = min(wakes_s[number], send_s)
                    if at_once > 1 and (send_s := self._next_send_s()) == math.inf:
                        break
            elif wake_s < math.inf:
                number = wakes_s.index(wake_s)
                wakes_s[number], self._current = math.inf, engines[number]
                # In a closed loop, another replica's next answer brings a request too.
                self._current.known_until_s = min(send_s, *wakes_s) if is_closed else send_s
                wakes_s[number] = next(courses[number])
            else:
                return

    def requests(self) -> SimulatedRequests:
        if not self._planned_s:
            raise UsageError("The traffic has no request.", "Give it a longer duration.")
        times_s = (self._first_s, self._last_s, self._planned_s, self._queued_s)
        counts = (self._prompts, self._outputs, self._cached, self._replica)
        return SimulatedRequests(*(np.asarray(column) for column in (*times_s, *counts)))

    def _next_send_s(self) -> float:
        traffic, sent = self._traffic, len(self._planned_s)
        if sent == len(traffic.numbers):
            return math.inf
        if not traffic.concurrency:
            return traffic.times_s[sent]
        is_in_time = self._free_streams_s and self._free_streams_s[0] < traffic.duration_s
        return self._free_streams_s[0] if is_in_time else math.inf

    def _send(self, engines: Sequence[SimulatedReplica], sent_s: float) -> int:
        """Returns the replica that got it."""
        place = len(self._planned_s)
        shape = self._traffic.shape(place)
        if not shape.prompt_tokens or shape.prompt_tokens + shape.output_tokens > self._longest:
            raise self._refusal(shape)
        if self._traffic.concurrency:
            heapq.heappop(self._free_streams_s)
        number = self._least_loaded(sent_s) if self._is_least_loaded else place % len(engines)
        engines[number].front_end.send(engines[number].scheduler.request(place, shape), sent_s)
        self._planned_s.append(sent_s)
        self._queued_s.append(0)
        self._first_s.append(0)
        self._last_s.append(0)
        self._prompts.append(shape.prompt_tokens)
        self._outputs.append(shape.output_tokens)
        self._cached.append(0)
        self._replica.append(number)
        return number

    def _least_loaded(self, now_s: float) -> int:
        while self._answers and self._answers[0][0] <= now_s:
            self._under_way[heapq.heappop(self._answers)[1]] -= 1
        number = self._under_way.index(min(self._under_way))
        self._under_way[number] += 1
        return number

    def _refusal(self, shape: Shape) -> UsageError:
        if not shape.prompt_tokens:
            return UsageError("Only a server can count the tokens of a file's prompts.", "Give --prompt-tokens.")
        tokens = shape.prompt_tokens + shape.output_tokens
        return RequestTooLong(
            f"A request has {tokens:,} tokens, and the server takes {self._longest:,}.",
            "Ask for shorter ones, or raise max-model-len with --set.",
        )

    def _on_first_token(self, request: EngineRequest, time_s: float) -> None:
        if not self._first_s[request.number]:  # it may have been preempted since its real first
            self._first_s[request.number], self._cached[request.number] = time_s, request.cached_tokens

    def _on_last_token(self, request: EngineRequest, time_s: float) -> None:
        place = request.number
        if time_s < self._first_s[place] or self._outputs[place] == 1:
            time_s = self._first_s[place]
        self._last_s[place] = time_s
        if self._is_least_loaded:
            heapq.heappush(self._answers, (time_s, self._replica[place]))
        if self._traffic.concurrency:
            heapq.heappush(self._free_streams_s, time_s)
            self._current.known_until_s = min(self._current.known_until_s, self._next_send_s())

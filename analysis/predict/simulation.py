"""A load on simulated replicas, and its result."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from harness.analysis.powerlog.model import Floats
from harness.analysis.predict.client import NO_REQUEST, SimulatedClient, SimulatedRequests
from harness.analysis.predict.coverage import ModelCoverage, model_coverage
from harness.analysis.predict.model import ServerModel
from harness.analysis.predict.replica import SimulatedReplica
from harness.analysis.predict.router import Router, new_router
from harness.analysis.predict.settings import EngineSettings
from harness.analysis.predict.tally import POWER_BIN_S, ReplicaResult
from harness.analysis.serving.slo import Latencies
from harness.analysis.trace.arrays import take
from harness.analysis.traffic.arrivals import Traffic
from harness.analysis.traffic.settings import check_range

MOST_REPLICAS = 1_000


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
        is_here = np.isin(requests.reuses, own)
        requests = replace(
            requests,
            reusable_tokens=np.where(is_here, requests.reusable_tokens, requests.cached_tokens),
            reuses=np.where(is_here, np.searchsorted(own, requests.reuses), NO_REQUEST).astype(np.int32),
        )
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

    Only the first replica keeps its steps. Raises UsageError for a request too long.
    """
    check_range("--replicas", [replicas], 1, MOST_REPLICAS)
    settings = settings or model.settings
    client = SimulatedClient(model, traffic, settings, new_router(router, replicas))
    engines = [
        SimulatedReplica(client.server, (seed, number), keep_steps=keep_steps and not number)
        for number in range(replicas)
    ]
    client.send_all(engines)
    return Simulation(model, settings, client.requests(), [engine.tally.result() for engine in engines])

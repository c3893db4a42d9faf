"""A simulated load's steps and margins. Of a long load, or of several replicas, they come from one busy stretch."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from harness.analysis.predict.loadrun import SimulatedLoad
from harness.analysis.predict.margins import FASTER, RANKS, SLOWER, ErrorSize
from harness.analysis.predict.simulation import Simulation, simulate
from harness.analysis.predict.whatif import KEPT_REQUESTS, WhatIf
from harness.analysis.schema.prediction import LoadMargins
from harness.analysis.traffic.arrivals import Traffic

_MOST_STEPS = 400_000  # that are analyzed one by one
_REQUESTS, _FEWEST_REQUESTS = 2_000, 20
_LIVES = 8  # of a request or a conversation: the server is empty when a stretch begins
_QUEUE_GROWS = 2.0  # times the TTFT. The longer a load, the further such a queue gets


@dataclass(frozen=True)
class StudiedLoad:
    whole: SimulatedLoad
    with_steps: SimulatedLoad  # on one replica. It is `whole` itself where that is small
    traffic: Traffic  # that gave `with_steps`
    simulation: Simulation  # of that traffic: the same, unless a conversation's turns go to several replicas
    margins: LoadMargins

    @classmethod
    def of(cls, load: SimulatedLoad, traffic: Traffic, server: WhatIf, size: ErrorSize) -> Self:
        whole, size = load.simulation, size.for_steps_of(load.simulation)
        if _is_small(whole):
            if not whole.replicas[0].runs:
                load = replace(load, simulation=simulate(whole.model, traffic, whole.settings, keep_steps=True))
            return cls(load, load, traffic, load.simulation, _margins(whole, traffic, server, size))
        # What a turn finds in one replica's cache depends on where the turns before it went.
        replicas = len(whole.replicas) if whole.requests.has_conversations and server.router != "sticky" else 1
        part = _busiest_stretch(whole, traffic, replicas)
        stretch = simulate(whole.model, part, whole.settings, replicas=replicas, router=server.router, keep_steps=True)
        margins = _margins(stretch, part, server, size)
        if margins["ttft_ms"]["high"][RANKS.index(0.9)] > _QUEUE_GROWS:
            margins = _margins(whole, traffic, server, size)
        rate = load.entry["rate"] and load.entry["rate"] / len(whole.replicas)
        with_steps = SimulatedLoad({**load.entry, "rate": rate}, stretch.of_replica(0))
        return cls(load, with_steps, part, stretch, margins)

    @property
    def without_steps(self) -> SimulatedLoad:
        simulation = self.whole.simulation
        replicas = [replace(replica, runs=None, spans=None, drafts=None) for replica in simulation.replicas]
        return replace(self.whole, simulation=replace(simulation, replicas=replicas))

    @property
    def is_whole(self) -> bool:
        return self.with_steps is self.whole


def _is_small(simulation: Simulation) -> bool:
    [first, *others] = simulation.replicas
    return not others and first.steps <= _MOST_STEPS and len(simulation.requests.first_s) <= KEPT_REQUESTS


def _margins(fitted: Simulation, traffic: Traffic, server: WhatIf, size: ErrorSize) -> LoadMargins:
    """A closed loop sends as many requests again, so that its joules are for the same work."""
    same = replace(traffic, numbers=traffic.numbers[: len(fitted.requests.openings_s)], duration_s=math.inf)
    faster, slower = (
        simulate(
            size.model_at(end, fitted.model), same, fitted.settings, replicas=len(fitted.replicas), router=server.router
        )
        for end in (FASTER, SLOWER)
    )
    return size.margins(fitted, faster, slower)


def _busiest_stretch(whole: Simulation, traffic: Traffic, replicas: int) -> Traffic:
    """Those conversations of the first replicas, one after another, that began in the shortest time."""
    requests, is_own = whole.requests, whole.requests.replica < replicas
    openings = np.flatnonzero(is_own & (requests.turn == 1))
    begun_s, turns = requests.planned_s[openings], is_own.sum() / len(openings)
    ended_s = np.zeros(len(requests.openings_s))
    np.maximum.at(ended_s, requests.conversation, requests.last_s)
    under_way = float((ended_s[requests.conversation[openings]] - requests.first_s[openings]).sum()) / whole.duration_s
    fitting = _MOST_STEPS * len(openings) // max(whole.replicas[0].steps, 1)
    wanted = max(math.ceil(replicas * _REQUESTS / turns), round(_LIVES * under_way))
    count = min(wanted, max(fitting, replicas * _FEWEST_REQUESTS), len(openings))
    first = int(np.argmin(begun_s[count - 1 :] - begun_s[: len(openings) - count + 1]))
    shapes = [traffic.shape(place) for place in requests.conversation[openings[first : first + count]].tolist()]
    if traffic.concurrency:
        streams = math.ceil(traffic.concurrency * replicas / len(whole.replicas))
        return Traffic(range(count), shapes, concurrency=streams, ramp_s=traffic.ramp_s)
    return Traffic(range(count), shapes, (begun_s[first : first + count] - begun_s[first]).tolist())

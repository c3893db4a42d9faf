"""The fewest replicas that meet an SLO, and how far the model's error moves that number and a capacity."""

import math
from collections.abc import Sequence
from dataclasses import replace

from harness.analysis.base import numbers
from harness.analysis.base.errors import HarnessError
from harness.analysis.predict.loadrun import SimulatedLoad
from harness.analysis.predict.margins import FASTER, SLOWER, ErrorSize
from harness.analysis.predict.plan import TrafficPlan
from harness.analysis.predict.simulation import MOST_REPLICAS
from harness.analysis.predict.whatif import WhatIf
from harness.analysis.runfolder.load import LoadEntry
from harness.analysis.schema.prediction import SearchBounds
from harness.analysis.schema.serving import Capacity
from harness.analysis.serving.capacity import capacity
from harness.analysis.serving.slo import met
from harness.analysis.traffic.conversations import turns_of

_SAMPLE = 100
_ALONE = 0.02  # with so few requests under way on each replica, more replicas cannot make them faster


class NeverEnough(HarnessError):
    """No number of replicas meets the SLO."""

    def __init__(self, missed: SimulatedLoad, share: float) -> None:
        replicas = len(missed.simulation.replicas)
        within = f"{numbers.share(share).text} of the requests of {missed.entry['name']} are predicted within it"
        if replicas == MOST_REPLICAS:
            super().__init__(f"Even {replicas:,} replicas miss the SLO: {within}.", "Size a part of the traffic.")
        else:
            super().__init__(
                f"No number of replicas meets the SLO: even with a replica nearly to itself, {within}.",
                "Loosen the SLO, or try other settings or a faster GPU.",
            )
        self.missed = missed


def fewest_replicas(server: WhatIf, plan: TrafficPlan) -> int:
    """With which every load meets the SLO and is kept up with. It starts at the server's own. Raises NeverEnough."""
    heaviest, *unchecked = sorted(plan.loads, key=lambda entry: -_offered_tokens(plan, entry))
    replicas, held = _fewest_for(server, plan, heaviest, too_few=0), [heaviest]
    while unchecked:  # most need no more, which one simulation shows
        entry = unchecked.pop(0)
        needed = _fewest_for(replace(server, replicas=replicas), plan, entry, too_few=replicas - 1)
        if needed > replicas:
            replicas, unchecked, held = needed, [*unchecked, *held], []
        held.append(entry)
    return replicas


def _offered_tokens(plan: TrafficPlan, entry: LoadEntry) -> float:
    """Only a guess at which load needs most, by its first requests."""
    traffic = plan.traffic(entry)
    shapes = [traffic.shape(place) for place in range(min(len(traffic.numbers), _SAMPLE))]
    turns = [turn.shape for shape in shapes for turn in turns_of(shape)]
    tokens = sum((turn.prompt_tokens or 0) + turn.output_tokens for turn in turns) / len(shapes)
    return tokens * (entry["rate"] or entry["concurrency"] or 1)


def _fewest_for(server: WhatIf, plan: TrafficPlan, entry: LoadEntry, too_few: int) -> int:
    """Away from the server's own number in growing strides, then bisecting. An overload tells where to go on."""
    enough, replicas, stride = None, server.replicas, 1
    while enough is None or enough - too_few > 1:
        load = replace(server, replicas=replicas).simulate_load(plan, entry)
        if not server.tried(plan, load).outcome.missed:
            enough = replicas
        elif enough is None and (_is_hopeless(load) or replicas == MOST_REPLICAS):
            assert server.judged_by
            raise NeverEnough(load, met(server.judged_by, load.simulation.latencies).mean())
        else:
            too_few = replicas
        if enough is None and _to_keep_up(load) > too_few + stride:
            replicas, stride = min(_to_keep_up(load), MOST_REPLICAS), 1
        elif enough is None:
            replicas, stride = min(too_few + stride, MOST_REPLICAS), 2 * stride
        elif not too_few:
            replicas, stride = max(enough - stride, 1), 2 * stride
        else:
            replicas = (too_few + enough) // 2
    return enough


def _to_keep_up(load: SimulatedLoad) -> int:
    """The replicas that would do all the work in the time of the arrivals."""
    requests, replicas = load.simulation.requests, len(load.simulation.replicas)
    arrivals_s, last_started_s = requests.openings_s.max(), requests.first_s[requests.turn == 1].max()
    return math.ceil(replicas * last_started_s / arrivals_s) if load.entry["rate"] and arrivals_s else replicas


def _is_hopeless(missed: SimulatedLoad) -> bool:
    requests, replicas = missed.simulation.requests, len(missed.simulation.replicas)
    under_way = (requests.last_s - requests.planned_s).sum() / missed.simulation.duration_s
    has_one_each = replicas >= (missed.entry["concurrency"] or len(requests.last_s))
    return bool(has_one_each or under_way / replicas < _ALONE)


def replica_bounds(found: WhatIf, plan: TrafficPlan, size: ErrorSize) -> SearchBounds:
    def fewest_at(end: int) -> int | None:
        try:
            return fewest_replicas(_at(end, found, size), plan)
        except NeverEnough:
            return None

    low, high = fewest_at(FASTER), fewest_at(SLOWER)
    return SearchBounds(low=min(low or found.replicas, found.replicas), high=high and max(high, found.replicas))


def capacity_of(server: WhatIf, plan: TrafficPlan, loads: Sequence[SimulatedLoad]) -> Capacity:
    return capacity([server.tried(plan, load).outcome for load in loads if load.entry["rate"]])


def capacity_bounds(server: WhatIf, plan: TrafficPlan, found: Capacity, size: ErrorSize) -> SearchBounds:
    """From the rate that a slower server holds to the one that a faster misses."""

    def capacity_at(end: int) -> Capacity:
        other = _at(end, server, size)
        return capacity_of(other, plan, other.simulate(replace(plan, loads=())))

    low, high = capacity_at(SLOWER)["rate"], capacity_at(FASTER)["next_rate"]
    rate, next_rate = found["rate"], found["next_rate"]
    return SearchBounds(low=low and rate and min(low, rate), high=high and next_rate and max(high, next_rate))


def _at(end: int, server: WhatIf, size: ErrorSize) -> WhatIf:
    assert server.judged_by
    slo = size.slo_at(end, server.judged_by)
    return replace(server, model=size.model_at(end, server.model), slo=slo, keeps_steps=False)

"""The GPUs, kWh and cost of a day of one predicted load."""

import math

import numpy as np

from harness.analysis.base.stats import total
from harness.analysis.energy.money import cost_per_day, kwh_per_day
from harness.analysis.evidence.reading import Evidence
from harness.analysis.powerlog.model import PowerLog
from harness.analysis.predict.marked import has_own_slo
from harness.analysis.schema.prediction import SearchBounds, Sizing
from harness.analysis.serving.conversation_pace import last_turn_s
from harness.analysis.serving.featured import sized_load
from harness.analysis.serving.pace import FEWEST_LIVES, SETTLED_LIVES, request_life_s
from harness.analysis.serving.requests import TimedRequests
from harness.analysis.serving.results import ServingAnalysis


def sizing(serving: ServingAnalysis, evidence: Evidence) -> Sizing | None:
    """None unless the question was about replicas, or found a capacity."""
    record, run, prices = evidence.prediction, evidence.inputs.manifest, evidence.inputs.options.prices
    assert record
    assert run
    replicas, of_capacity = record["prediction"]["replicas"], run["load"]["settings"]["find_capacity"]
    if of_capacity and not any(each["rate"] for each in serving.capacities):
        return None
    if not (of_capacity or record["replicas"] or record["replicas_given"]):
        return None
    load = sized_load([one.row for one in serving.loads], serving.capacities if of_capacity else [])
    searched = record["replicas"] if has_own_slo(serving, evidence) else None
    bounds = searched or SearchBounds(low=replicas, high=replicas)
    fewest, most = int(bounds["low"] or replicas), int(bounds["high"]) if bounds["high"] else None

    gpus_each, idle_w = max(len(run["gpus"]) // replicas, 1), (evidence.idle_w or 0) / replicas
    limit_w = (total(gpu["power_limit_w"] for gpu in run["gpus"]) or math.inf) / replicas
    steady_w = _steady_w(next(one.requests for one in serving.loads if one.row is load), evidence.log)
    error = record["margins"][load["name"]]["energy_j"]

    def kwh(count: int | None, factor: float) -> float | None:
        """Another number of replicas does the same work, and differs by their idle power."""
        if count is None or steady_w is None:
            return None
        return kwh_per_day(min(factor * steady_w + (count - replicas) * idle_w, count * limit_w))

    def cost(count: int | None, day_kwh: float | None) -> float | None:
        return None if count is None else cost_per_day(prices, run, count * gpus_each, day_kwh)

    usual_kwh = kwh(replicas, 1)
    low_kwh, high_kwh = kwh(fewest, error["low"][0]), kwh(most, error["high"][0])
    return Sizing(
        load=load["name"],
        searched=searched is not None,
        replicas=replicas,
        replicas_low=fewest,
        replicas_high=most,
        gpus=replicas * gpus_each,
        gpus_low=fewest * gpus_each,
        gpus_high=most and most * gpus_each,
        kwh_per_day=usual_kwh,
        kwh_per_day_low=low_kwh,
        kwh_per_day_high=high_kwh,
        cost_per_day=cost(replicas, usual_kwh),
        cost_per_day_low=cost(fewest, low_kwh),
        cost_per_day_high=cost(most, high_kwh),
    )


def _steady_w(timed: TimedRequests, log: PowerLog | None) -> float | None:
    """A day has no start and no drain, so this is from when the servers have filled to the last new conversation."""
    arrivals_s = float(timed.seconds("planned")[~(timed.numbers("turn") > 1)].max())
    life_s, filled_s = request_life_s(timed), last_turn_s(timed)
    if not log or arrivals_s - filled_s < FEWEST_LIVES * life_s:
        return None
    since_start_s = np.asarray(log.gpus[0].time_s) - timed.origin_ns / 1e9
    settled_s = filled_s + min(SETTLED_LIVES * life_s, (arrivals_s - filled_s) / 2)
    is_steady = (since_start_s > settled_s) & (since_start_s <= arrivals_s)
    return sum(float(gpu.power_w[is_steady].mean()) for gpu in log.gpus) if is_steady.any() else None

"""The joules of each load and request, and the cost model that is fitted to all of a run's loads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from harness.analysis.base.stats import ratio
from harness.analysis.energy.costmodel import (
    CONTEXT_TOKENS,
    DECODE_TOKENS,
    FEWEST_BINS,
    SECONDS,
    STEPS,
    Costs,
    fit_costs,
)
from harness.analysis.energy.meter import Reading, blur_s, read_meter
from harness.analysis.energy.sharing import split_load
from harness.analysis.powerlog.model import Floats, PowerLog
from harness.analysis.schema.serving import CostModel, Fitted, LoadEnergy
from harness.analysis.serving.requests import TimedRequests
from harness.analysis.serving.steps import JoinedSteps
from harness.analysis.serving.work import LoadWork, estimated_work, recorded_work

_BIN_S = 0.5  # long beside a step and the sensor's lag, and short enough that the mix of work differs between bins


@dataclass(frozen=True)
class MeteredLoad:
    reading: Reading
    work: LoadWork


@dataclass(frozen=True)
class RequestJoules:
    """Above idle, for each of a load's requests."""

    energy_j: Floats
    margin_j: Floats  # half of a 95% interval
    idle_share_j: float


class Ledger:
    """Meters each load, then fits the costs to them all."""

    def __init__(
        self,
        loads: Sequence[TimedRequests],
        steps: Sequence[JoinedSteps | None],
        log: PowerLog,
        ahead_s: float,
        idle_w: float | None,
    ) -> None:
        """`ahead_s` is how far the log's clock is ahead of Unix time."""
        short_s = sum(timed.duration_s for timed in loads) / (3 * FEWEST_BINS)
        self._bin_s, self._idle_w = max(min(_BIN_S, short_s), 2 * blur_s(log), 0.1), idle_w
        self._recorded = all(own or not timed.completed.any() for timed, own in zip(loads, steps, strict=True))
        self._recorded &= any(steps)
        self._metered = {
            timed.entry["load"]: metered
            for timed, own in zip(loads, steps, strict=True)
            if (metered := self._meter(timed, own if self._recorded else None, log, ahead_s))
        }
        self._costs = self._fit(list(self._metered.values()))

    def _meter(
        self, timed: TimedRequests, steps: JoinedSteps | None, log: PowerLog, ahead_s: float
    ) -> MeteredLoad | None:
        edges_s = np.linspace(0, timed.duration_s, max(round(timed.duration_s / self._bin_s), 1) + 1)
        if not timed.duration_s or not (reading := read_meter(log, edges_s + timed.origin_ns / 1e9 + ahead_s)):
            return None
        return MeteredLoad(reading, recorded_work(steps, edges_s) if steps else estimated_work(timed, edges_s))

    def _fit(self, loads: Sequence[MeteredLoad]) -> Costs | None:
        if not any(load.work.bins[:, STEPS:].any() for load in loads):
            return None
        bins_j = np.concatenate([load.reading.bins_j for load in loads])
        return fit_costs(np.vstack([load.work.bins for load in loads]), bins_j, self._idle_w)

    def cost_model(self) -> CostModel | None:
        if not (costs := self._costs):
            return None
        work = np.sum([load.work.bins.sum(axis=0) for load in self._metered.values()], axis=0)
        mean_context = float(work[CONTEXT_TOKENS] / (work[DECODE_TOKENS] or 1))
        fits_j = np.vstack([costs.each_j, costs.draws_j])
        fits_j[:, DECODE_TOKENS] += mean_context * fits_j[:, CONTEXT_TOKENS]
        low, high = np.quantile(fits_j[1:], [0.025, 0.975], axis=0)
        second, step, prefill, decode, context = (
            Fitted(value=float(value), low=float(min(low[at], value)), high=float(max(high[at], value)))
            for at, value in enumerate(fits_j[0])
        )
        return CostModel(
            idle_w=second,
            idle_measured=self._idle_w is not None,
            j_per_step=step,
            j_per_prefill_token=prefill,
            j_per_decode_token=decode,
            context_tokens=mean_context,
            j_per_context_token=context,
            basis="steps" if self._recorded else "client",
            bins=sum(len(load.reading.bins_j) for load in self._metered.values()),
            bin_s=self._bin_s,
        )

    def account(self, timed: TimedRequests) -> tuple[LoadEnergy, RequestJoules | None]:
        energy = unknown_load_energy()
        if not (metered := self._metered.get(timed.entry["load"])):
            return energy, None
        total_j, margin_j, costs = metered.reading.energy_j, metered.reading.margin_j, self._costs
        energy["energy_j"], energy["mean_w"] = total_j, total_j / timed.duration_s
        energy["energy_low_j"], energy["energy_high_j"] = max(total_j - margin_j, 0), total_j + margin_j
        energy["j_per_request"] = ratio(total_j, int(timed.completed.sum()))
        energy["j_per_output_token"] = ratio(total_j, float(timed.numbers("output_tokens")[timed.completed].sum()))
        if without := self._fit([other for other in self._metered.values() if other is not metered]):
            energy["held_out_j"] = predicted_j = float(metered.work.bins.sum(axis=0) @ without.each_j)
            energy["held_out_error"] = ratio(predicted_j - total_j, total_j)
        idle_w = float(costs.each_j[SECONDS]) if costs else self._idle_w
        if idle_w is None:
            return energy, None
        energy["idle_j"] = idle_j = min(idle_w * timed.duration_s, total_j)
        if not costs or not metered.work.requests.any():
            return energy, None
        joules, sd_j = split_load(total_j, timed.duration_s, metered.work.requests, costs)
        energy["requests_j"], energy["others_j"] = float(joules[:-1].sum()), float(joules[-1])
        # The model's miss in a bin is also that of the requests in it, and evens out over a longer one.
        bins = np.maximum((timed.seconds("end") - timed.seconds("sent")) / self._bin_s, 1)
        unsure = np.sqrt(costs.misfit**2 / bins + min(margin_j / 1.96 / (total_j - idle_j or math.inf), 1) ** 2)
        return energy, RequestJoules(joules[:-1], 1.96 * np.hypot(sd_j[:-1], joules[:-1] * unsure), idle_j / len(timed))


def unknown_load_energy() -> LoadEnergy:
    return cast(LoadEnergy, dict.fromkeys(LoadEnergy.__annotations__))

"""How much more traffic a watched server would take: its requests, simulated ever faster until they miss the SLO."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from harness.analysis.base.errors import HarnessError
from harness.analysis.diagnosis.advice.effect import MeasuredBaselines, simulated_changes
from harness.analysis.diagnosis.advice.of_load import advise_load
from harness.analysis.diagnosis.advice.words import as_typed
from harness.analysis.diagnosis.context import RunContext
from harness.analysis.predict.beyond import beyond_measured
from harness.analysis.predict.loadrun import SimulatedLoad
from harness.analysis.predict.margins import UNTESTED, ErrorSize
from harness.analysis.predict.plan import TrafficPlan
from harness.analysis.predict.searches import capacity_bounds, capacity_of
from harness.analysis.predict.settings import CannotSimulate
from harness.analysis.predict.watched import at_its_busiest, watched_plan
from harness.analysis.predict.whatif import WhatIf
from harness.analysis.schema.diagnosis import Advice, SettingValue
from harness.analysis.schema.headroom import Headroom, MoreRoom
from harness.analysis.schema.serving import Capacity, Load
from harness.analysis.schema.summary import Summary
from harness.analysis.serving.cache.notable import NOTABLE_HITS
from harness.analysis.serving.results import LoadAnalysis
from harness.analysis.serving.run import analyze_loads
from harness.analysis.traffic.settings import TrafficSettings

_FEWEST_REQUESTS = 10
_REACH = 10  # times the largest batch that was seen. Recorded capacities were within 9% at 10, and 23% off at 20
_OF_A_BATCH = ("requests", "context_tokens")
_WORTH_CHANGING = 1.05  # times the first speed that was too much; the search tells no less apart
_MOST_CHANGES = 2  # that are tried
_SAME_HITS = "as many prefix hits as were watched, though more traffic may evict them"


def unknown_headroom(why: str) -> Headroom:
    return Headroom(
        predicted=True,
        times=None,
        times_low=None,
        times_high=None,
        at_least=False,
        why_unknown=why,
        requests_per_s=None,
        capacity_per_s=None,
        requests=None,
        start_ns=None,
        end_ns=None,
        beyond_measured=[],
        more=None,
    )


def find_headroom(baselines: MeasuredBaselines, summary: Summary, context: RunContext) -> Headroom:
    """Of a watch with steps and an SLO. It never raises."""
    try:
        with np.errstate(all="ignore"):
            return _headroom(baselines, summary, context)
    except HarnessError as error:
        return unknown_headroom(error.cause)
    except Exception as error:  # the measured analysis is worth more than any prediction
        return unknown_headroom(f"The simulation failed with {error!r}.")


@dataclass(frozen=True)
class _Room:
    """What one search found."""

    server: WhatIf
    plan: TrafficPlan
    loads: Sequence[SimulatedLoad]

    @classmethod
    def of(cls, server: WhatIf, load: LoadAnalysis, speed: float) -> "_Room":
        plan = _plan(load, speed)
        return cls(server, plan, server.simulate(plan))

    @cached_property
    def capacity(self) -> Capacity:
        return capacity_of(self.server, self.plan, self.loads)

    @property
    def held(self) -> SimulatedLoad | None:
        """The fastest within the capacity whose steps the model can tell."""
        rate = self.capacity["rate"] or 0
        known = [load for load in self.loads if _rate(load) <= rate and _is_within_reach(load)]
        return max(known, key=_rate, default=None)

    @property
    def missed(self) -> SimulatedLoad | None:
        """The slowest beyond the capacity, if `held` is at the capacity."""
        if self.capacity["rate"] != (self.held and _rate(self.held)):
            return None
        return next((load for load in self.loads if _rate(load) == self.capacity["next_rate"]), None)


def _plan(load: LoadAnalysis, speed: float) -> TrafficPlan:
    """A search that starts at this speed."""
    return watched_plan(load, TrafficSettings(replay=Path("watch"), speed=speed, find_capacity=True), lasting=True)


def _rate(load: SimulatedLoad) -> float:
    return load.entry["rate"] or 0


def _speed(load: SimulatedLoad) -> float:
    return load.entry["speed"] or 1


def _is_within_reach(load: SimulatedLoad) -> bool:
    coverage = load.simulation.coverage
    of_batches = [extent for extent in coverage.beyond if extent.quantity in _OF_A_BATCH]
    return not coverage.unseen and all(extent.simulated <= _REACH * extent.measured for extent in of_batches)


def _headroom(baselines: MeasuredBaselines, summary: Summary, context: RunContext) -> Headroom:
    [whole], [row] = baselines.serving.loads, summary["loads"]
    if whole.row["completed"] < _FEWEST_REQUESTS:
        raise CannotSimulate(f"It takes {_FEWEST_REQUESTS} requests to stand for the traffic. Watch for longer.")
    load, server = at_its_busiest(whole), replace(baselines.of(row["name"]).server, slo=baselines.serving.slo)
    room = _Room.of(server, load, 1)
    if not (held := room.held):
        raise CannotSimulate(_why_none(room))
    coverage, rate = held.simulation.coverage, room.plan.replay_rate
    assert rate
    is_whole = load is whole and whole.row["duration_s"] == row["duration_s"]
    planned_ns = load.requests.column("planned_ns")
    found: Headroom = {
        **unknown_headroom(""),
        "why_unknown": None,
        "times": _speed(held),
        "at_least": room.missed is None,
        "requests_per_s": rate,
        "capacity_per_s": _rate(held),
        "requests": int(load.requests.completed.sum()),
        "start_ns": None if is_whole else int(planned_ns.min()),
        "end_ns": None if is_whole else int(planned_ns.max()),
        "beyond_measured": [_SAME_HITS] * _has_hits(whole.row) + beyond_measured([coverage]),
    }
    if not (missed := room.missed):
        return found
    size = ErrorSize(times=UNTESTED).for_steps_of(held.simulation)
    bounds = capacity_bounds(server, _plan(load, _speed(held)), room.capacity, size)
    found["times_low"], found["times_high"] = (end and end / rate for end in (bounds["low"], bounds["high"]))
    found["more"] = _more_room(room, load, missed, summary, context)
    return found


def _has_hits(row: Load) -> bool:
    return (row["cached_share"] or 0) > NOTABLE_HITS


def _why_none(room: _Room) -> str:
    if room.capacity["rate"]:
        return "More traffic would take steps too unlike those that were seen."
    return "These requests are predicted to miss the SLO however seldom they come. Loosen it, or use a faster server."


def _more_room(
    room: _Room, load: LoadAnalysis, missed: SimulatedLoad, summary: Summary, context: RunContext
) -> MoreRoom | None:
    """The advice for the first load that is too much gets a search of its own."""
    found = []
    for advice, wanted in _advice_at(room, missed, summary, context)[:_MOST_CHANGES]:
        more = MoreRoom(code=advice["code"], change=as_typed(advice, in_profile=False), times=None)
        with contextlib.suppress(HarnessError):
            changes = simulated_changes(wanted, advice["settings"] or {})
            changed = _Room.of(replace(room.server, changes=changes), load, _speed(missed))
            if changed.held and _speed(changed.held) >= _WORTH_CHANGING * _speed(missed):
                more["times"] = _speed(changed.held)
            elif changed.missed and _is_within_reach(changed.missed):
                continue
        found.append(more)
    return max(found, key=lambda more: more["times"] or 0, default=None)


def _advice_at(
    room: _Room, missed: SimulatedLoad, summary: Summary, context: RunContext
) -> list[tuple[Advice, Mapping[str, SettingValue]]]:
    """That which keeps the outputs, each with its setting before it was merged into the user's own."""
    server, wanted = replace(room.server, keeps_steps=True), {}

    def note_setting(advice: Advice, _: str, setting: Mapping[str, SettingValue]) -> Advice:
        wanted[advice["code"]] = setting
        return advice

    traffic = room.plan.traffic(missed.entry)
    share = replace(room.plan, traffic=lambda _: traffic.split(server.replicas)[0])  # of one replica
    evidence = server.evidence(room.plan, [replace(server, replicas=1).simulate_load(share, missed.entry)])
    assert evidence.inputs.manifest
    [row] = analyze_loads(evidence, evidence.inputs.manifest).for_summary()["loads"]
    found = advise_load({**summary, "loads": [row]}, row, replace(context, with_effect=note_setting))
    return [(one, wanted[one["code"]]) for one in found if one["code"] in wanted and not one["alters_outputs"]]

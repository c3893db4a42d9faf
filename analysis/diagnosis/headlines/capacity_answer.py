"""The sentences about capacity: each workload's, the loads that missed, and what leaves it unsettled."""

import math
from collections.abc import Sequence

from harness.analysis.base import numbers
from harness.analysis.base.text import listed
from harness.analysis.schema.serving import Load, WorkloadCapacity
from harness.analysis.serving.capacity import conflicting_rates, rate_outcomes
from harness.analysis.serving.featured import missed_loads
from harness.analysis.serving.pace import SETTLED_LIVES
from harness.analysis.serving.slo import is_narrow
from harness.analysis.serving.workloads import arrival_name, by_workload

_MOST_RATES = 12
_MOST_WORKLOADS = 6
_BEYOND_LUCK = 1.3  # times the capacity


def rate_words(rate: float, loads: Sequence[Load]) -> str:
    return f"{rate:g} {arrival_name(loads)}{'' if rate == 1 else 's'}/s"


def of_one_workload(found: WorkloadCapacity, loads: Sequence[Load], wanted_share: float, target: str) -> str:
    """`target` names the SLO."""
    rate, missed = found["rate"], missed_loads(loads)
    if conflicting := conflicting_rates(rate_outcomes(loads)):
        held = f" It held up to {rate_words(rate, loads)}." if rate else ""
        return (
            f"The capacity is unsettled: the loads conflict. At {rate_words(missed[0]['rate'] or 0, loads)} "
            f"{_how_it_missed(missed[0], wanted_share, target)}, yet {_rates(conflicting, loads)} met it.{held}"
            f"{_also_missed(missed)} Load each rate for longer."
        )
    speed = f", the replay at --speed {found['speed']:g}" if found.get("speed") else ""
    if rate and missed:
        above = f"at {missed[0]['rate']:g} {_how_it_missed(missed[0], wanted_share)}"
        line = f"Capacity is {rate_words(rate, loads)}{speed}: that met {target}, and {above}."
    elif rate:
        least = f"at least {rate_words(rate, loads)}{speed}"
        line = f"Capacity is {least}: that met {target}, and no higher rate has failed it."
    elif missed:
        line = _below_every_rate(missed[0], wanted_share, target)
    else:
        line = f"The capacity within {target} is unknown."
    return line + _also_missed(missed) + _too_short(found, loads) + _held_earlier(found, loads)


def of_several_workloads(
    each: Sequence[WorkloadCapacity], loads: Sequence[Load], wanted_share: float, target: str
) -> str:
    """Those in which a load missed come first."""
    groups = by_workload(loads)
    ordered = sorted(each, key=lambda found: found["next_rate"] is None)
    parts = [f"{found['workload']}: {_in_short(found, groups[found['workload']], wanted_share)}" for found in ordered]
    if len(parts) > _MOST_WORKLOADS:
        parts[_MOST_WORKLOADS:] = [f"{len(parts) - _MOST_WORKLOADS} more, see `capacities` in the JSON"]
    return f"Each workload has its own capacity within {target}. For {'; for '.join(parts)}."


def _in_short(found: WorkloadCapacity, loads: Sequence[Load], wanted_share: float) -> str:
    missed = _rates([load["rate"] or 0 for load in missed_loads(loads)], loads)
    if conflicting := conflicting_rates(rate_outcomes(loads)):
        return f"unsettled, as the loads conflict ({missed} missed, yet {_rates(conflicting, loads)} met it)"
    if found["rate"] and missed:
        return f"{rate_words(found['rate'], loads)} ({missed} missed)"
    if found["rate"]:
        return f"at least {rate_words(found['rate'], loads)}"
    if missed and _missed_narrowly(missed_loads(loads)[0], wanted_share):
        return f"about {found['next_rate']:g} or below ({missed} missed)"
    if missed:
        return f"below {found['next_rate']:g} ({missed} missed)"
    return "unknown (too short to tell)" if _undecided(found, loads) else "unknown"


def _below_every_rate(missed: Load, wanted_share: float, target: str) -> str:
    where = f"at {rate_words(missed['rate'] or 0, [missed])}"
    if missed["status"] == "cut":
        return f"The capacity within {target} is unknown: the load {where} missed it, but was cut short."
    if missed["meets_slo"] is not False:
        return f"The server cannot keep up {where}: its queue kept growing. Its capacity within {target} is below that."
    within = numbers.share_against(missed["slo_share"], wanted_share).text
    how = f"{target} {where}: {within} of requests were within it"
    if _missed_narrowly(missed, wanted_share):
        return f"The server narrowly missed {how}, which may be chance. Its capacity is about that or below."
    return f"The server missed {how}. Its capacity is below that."


def _missed_narrowly(load: Load, wanted_share: float) -> bool:
    share, error = load["slo_share"], load["slo_share_error"]
    if share is None or error is None or load["sustained"] is False or load["status"] == "cut":
        return False
    return is_narrow(share, error, wanted_share)


def _how_it_missed(load: Load, wanted_share: float, target: str = "") -> str:
    if load["status"] == "cut":
        return "the load was cut short, which may not be the rate's doing"
    if load["meets_slo"] is not False:
        return "the queue kept growing"
    within = numbers.share_against(load["slo_share"], wanted_share).text
    return f"only {within} were within {target}" if target else f"only {within} did"


def _also_missed(missed: Sequence[Load]) -> str:
    higher = [load["rate"] for load in missed if load["rate"] and load["rate"] != missed[0]["rate"]]
    return f" {_rates(higher, missed)} missed it too." if higher else ""


def _held_earlier(found: WorkloadCapacity, loads: Sequence[Load]) -> str:
    """A short probe's luck carries it only a little past the capacity."""
    highest = max((each.rate for each in rate_outcomes(loads) if each.held), default=0)
    if not found["rate"] or highest < _BEYOND_LUCK * found["rate"]:
        return ""
    return (
        f" Yet {highest:g} held earlier in the search, so the server's speed may have changed meanwhile: search again."
    )


def _undecided(found: WorkloadCapacity, loads: Sequence[Load]) -> list[Load]:
    """Those between the capacity and the next miss that met the SLO, but might not have for longer."""
    low, high = found["rate"] or 0, found["next_rate"] or math.inf
    between = [load for load in loads if low < (load["rate"] or 0) < high]
    return [load for load in between if load["meets_slo"] and load["sustained"] is None]


def _too_short(found: WorkloadCapacity, loads: Sequence[Load]) -> str:
    if not (undecided := _undecided(found, loads)):
        return ""
    remedy = f"use --duration {max(map(_long_enough_s, undecided))} or more"
    if undecided[0]["speed"]:
        remedy = "replay more requests"
    rates = _rates([load["rate"] or 0 for load in undecided], loads)
    return f" {rates} met it, but too briefly to show that the server sustains that: {remedy}."


def _long_enough_s(load: Load) -> int:
    arrivals, life_ms = load["sent"], load["e2e_ms"]
    if conversations := load["conversations"]:
        arrivals, life_ms = conversations["started"], conversations["duration_ms"]
    lasted_s, life_s = arrivals / (load["rate"] or 1), life_ms["mean"] / 1e3 if life_ms else 0
    return math.ceil(max(2 * lasted_s, SETTLED_LIVES * life_s))


def _rates(rates: Sequence[float], loads: Sequence[Load]) -> str:
    if not rates:
        return ""
    return f"{listed([f'{rate:g}' for rate in sorted(set(rates))], _MOST_RATES)} {arrival_name(loads)}s/s"

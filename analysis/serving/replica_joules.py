"""Each replica's joules: its own GPUs' meter, which replicas on the same GPUs divide by what their work costs."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from harness.analysis.energy.meter import read_meter
from harness.analysis.powerlog.model import Floats, PowerLog
from harness.analysis.runfolder.manifest import EngineInfo, GpuInfo
from harness.analysis.schema.replicas import JoulesBasis


class ReplicaJoules(NamedTuple):
    energy_j: float
    basis: JoulesBasis


class FittedJoules(NamedTuple):
    """What the cost model makes of a load."""

    gpu_idle_j: float  # of one GPU
    work_j: Mapping[int, float]  # of each replica that ran a step


def sharers_by_gpus(engines: Mapping[int, EngineInfo | None]) -> dict[frozenset[str], list[int]]:
    """Sets of GPUs, each with the replicas that use just those. Sets that overlap in part are left out."""
    sharers: dict[frozenset[str], list[int]] = {}
    for number, engine in engines.items():
        if not engine or engine["gpu_uuids"] is None:  # it may use anyone's
            return {}
        sharers.setdefault(frozenset(engine["gpu_uuids"]), []).append(number)
    return {own: numbers for own, numbers in sharers.items() if sum(bool(own & other) for other in sharers) == 1}


def log_of_gpus(log: PowerLog, uuids: Collection[str], gpus: Sequence[GpuInfo]) -> PowerLog | None:
    """None unless it has them all. Another program's log may name a GPU only by its index."""
    by_index = {str(gpu["index"]): gpu["uuid"] for gpu in gpus}
    own = [gpu for gpu in log.gpus if (gpu.uuid or by_index.get(gpu.gpu)) in uuids]
    return replace(log, gpus=own) if len(own) == len(uuids) else None


def replica_joules(
    log: PowerLog,
    ends_s: Floats,
    engines: Mapping[int, EngineInfo | None],
    gpus: Sequence[GpuInfo],
    fitted: FittedJoules | None,
) -> dict[int, ReplicaJoules]:
    """Between two times on the log's clock, for the replicas whose joules can be known."""
    if len(engines) == 1:
        reading = read_meter(log, ends_s)
        return dict.fromkeys(engines, ReplicaJoules(reading.energy_j, "measured")) if reading else {}
    found = {}
    for uuids, sharers in sharers_by_gpus(engines).items():
        own_log = log_of_gpus(log, uuids, gpus)
        if not (own_log and (reading := read_meter(own_log, ends_s))):
            continue
        if len(sharers) == 1:
            found[sharers[0]] = ReplicaJoules(reading.energy_j, "measured")
        elif fitted:
            found |= _divided(reading.energy_j, fitted.gpu_idle_j * len(uuids), sharers, fitted.work_j)
    return found


def _divided(
    energy_j: float, idle_j: float, sharers: Sequence[int], work_j: Mapping[int, float]
) -> dict[int, ReplicaJoules]:
    """Idle joules in equal parts, and the rest by their work."""
    all_work_j = sum(work_j.get(number, 0) for number in sharers)
    above_idle_j = max(energy_j - idle_j, 0) if all_work_j else 0
    each_idle_j = (energy_j - above_idle_j) / len(sharers)
    return {
        number: ReplicaJoules(each_idle_j + above_idle_j * work_j.get(number, 0) / (all_work_j or 1), "estimated")
        for number in sharers
    }

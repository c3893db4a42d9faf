"""The replicas of a run's server: the engines that each take their own requests, and have their own step log."""

from collections.abc import Collection
from pathlib import Path

from harness.analysis.runfolder.files import logged_replicas
from harness.analysis.runfolder.manifest import EngineInfo, Manifest, ReplicaInfo


def replicas_at(run: Manifest, folder: Path | None, time_ns: int) -> dict[int, EngineInfo | None]:
    """Each one's engine, by its number. Also those that ran no step. A resumed run's servers each number their own.

    A replica that did not describe itself is taken to be like the run's engine, on GPUs that are unknown.
    """
    engine = run["engine"]
    undescribed: EngineInfo | None = {**engine, "gpu_uuids": None} if engine else None
    found = dict.fromkeys(logged_replicas(folder) if folder else (), undescribed)
    for one in run.get("replicas", []):
        if engine and one["since_ns"] <= time_ns:
            own: EngineInfo = {**engine, "options": one["options"], "cache": one["cache"]}
            found[one["replica"]] = {**own, "gpu_uuids": one["gpu_uuids"]}
    return dict(sorted(found.items())) or {0: undescribed}


def replicas_by_pid(run: Manifest) -> dict[int, int]:
    return {pid: one["replica"] for one in run.get("replicas", []) for pid in one["pids"]}


def with_replicas(run: Manifest, numbers: Collection[int]) -> Manifest:
    """Also with those of these that did not describe themselves, as when a watch has the steps of several servers."""
    engine, described = run["engine"], run.get("replicas", [])
    missing = sorted(set(numbers) - {one["replica"] for one in described})
    if not engine or (not described and missing in ([], [0])):
        return run
    alike = [
        ReplicaInfo(
            replica=number, since_ns=0, gpu_uuids=None, pids=[], cache=engine["cache"], options=engine["options"]
        )
        for number in missing
    ]
    return {**run, "replicas": [*described, *alike]}

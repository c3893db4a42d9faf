"""What the launcher learns from our hook in an engine that the user's command starts: its model, or why it failed."""

import contextlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.analysis.base.errors import Notice
from harness.analysis.runfolder.files import ENGINE_INFO
from harness.analysis.runfolder.manifest import CacheInfo, EngineInfo, ReplicaInfo
from harness.capture.recording import Recorder
from harness.engines.sizes import joined_ranks
from harness.steplog.faults import COMPLAINT

# vLLM puts the same prefix before each line of the traceback. Its first line that is not indented names the error.
_PLUGIN_FAILED = re.compile(
    r"^(.{0,200})Failed to load plugin harness_steps\n(?:.*\n){1,500}?\1(?!Traceback)(\S.*)\n", re.MULTILINE
)
_START_BYTES = 100_000  # vLLM loads its plugins first
_MOST_FAULTS = 3


@dataclass(frozen=True)
class _Worker:
    """A line that `harness.engines.loaded.tell_launcher` wrote."""

    rank: int
    ranks: int  # of its engine
    engine: EngineInfo  # as if this were its only worker
    engine_id: str | None = None  # the same for all of an engine's workers
    replica: int | None = None  # the number of its step log, if it writes one
    pid: int | None = None


@dataclass(frozen=True)
class _Settled:
    """A later line, from an engine's scheduler: what its workers could not know yet."""

    engine_id: str
    cache: CacheInfo
    options: dict[str, Any]


def plugin_failure(log: Path, from_byte: int = 0) -> str | None:
    """Why vLLM could not load our plugin, if its output says so. It goes on without it."""
    with contextlib.suppress(OSError), log.open("rb") as file:
        file.seek(from_byte)
        text = file.read(_START_BYTES).decode(errors="replace")
        if "harness_steps" in text and (found := _PLUGIN_FAILED.search(text)):
            return found[2][:300].rstrip(". ")
    return None


def hook_faults(log: Path, from_byte: int = 0) -> list[Notice]:
    """What our hook has said of its own faults in the engine's output. Each process may say the same."""
    said: dict[str, None] = {}
    with contextlib.suppress(OSError), log.open("rb") as file:
        file.seek(from_byte)
        for line in file:
            if len(said) < _MOST_FAULTS and (fault := line.partition(COMPLAINT.encode())[2].strip()):
                said[fault.decode(errors="replace")[:500]] = None
    return [Notice(code="hook_failed", message=fault) for fault in said]


def note_engine(recorder: Recorder, since_ns: int = 0, *, keep: bool = False) -> int:
    """Move what the workers have said of themselves into the manifest. Returns how many engines they belong to.

    Their server was started at `since_ns`. To `keep` their lines lets a later call add engines that start late.
    """
    path = recorder.folder.path / ENGINE_INFO
    workers = _read_workers(path)
    if not keep:
        path.unlink(missing_ok=True)
    models = {(model["name"], model["dtype"], model["quantization"]) for model in (w.engine["model"] for w in workers)}
    if len(models) > 1:
        message = "The command loaded several models, so none is recorded. Give `harness analyze` one with --model."
        recorder.warn([Notice(code="several_models", message=message)])
    elif workers:
        recorder.manifest["engine"] = _joined(workers)
    replicas = _replicas(workers, since_ns)
    earlier = [one for one in recorder.manifest.get("replicas", []) if one["since_ns"] != since_ns]
    if earlier or len(replicas) > 1:
        recorder.manifest["replicas"] = [*earlier, *replicas]
    return sum(worker.rank == 0 for worker in workers)


def _read_workers(path: Path) -> list[_Worker]:
    workers: list[_Worker] = []
    with contextlib.suppress(OSError, ValueError):  # there is no engine, or a kill cut the last line
        for line in map(json.loads, path.read_bytes().splitlines()):
            if "rank" in line:
                workers.append(_Worker(**line))
            else:
                _settle(workers, _Settled(**line))
    return workers


def _settle(workers: list[_Worker], settled: _Settled) -> None:
    for worker in workers:
        if worker.engine_id == settled.engine_id:
            worker.engine["cache"].update(settled.cache)
            worker.engine["options"].update(settled.options)


def _replicas(workers: list[_Worker], since_ns: int) -> list[ReplicaInfo]:
    """An engine's GPUs are unknown if its several workers do not say that they belong together."""
    replicas = []
    for first in workers:
        if first.replica is not None:
            own = [one for one in workers if one is first or (first.engine_id and one.engine_id == first.engine_id)]
            replicas.append(
                ReplicaInfo(
                    replica=first.replica,
                    since_ns=since_ns,
                    gpu_uuids=_gpu_uuids(own) if first.engine_id or first.ranks == 1 else None,
                    pids=[one.pid for one in own if one.pid],
                    cache=first.engine["cache"],
                    options=first.engine["options"],
                )
            )
    return sorted(replicas, key=lambda one: one["replica"])


def _gpu_uuids(workers: list[_Worker]) -> list[str]:
    return list(dict.fromkeys(uuid for worker in workers for uuid in worker.engine["gpu_uuids"] or ()))


def _joined(workers: list[_Worker]) -> EngineInfo:
    """Sizes are one engine's."""
    parts = list({worker.rank: worker.engine for worker in workers}.values())
    engine = joined_ranks(parts, workers[0].ranks)
    engine["gpu_uuids"] = _gpu_uuids(workers)  # of all replicas
    return engine

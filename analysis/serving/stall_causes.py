"""A load's stalls as the summary lists them, each with its cause."""

from datetime import datetime
from pathlib import Path

import numpy as np

from harness.analysis.runfolder.compilations import Compilations, any_between, read_compilations
from harness.analysis.runfolder.manifest import Manifest
from harness.analysis.schema.serving import Stall
from harness.analysis.serving.replicas import ServedSteps
from harness.analysis.serving.steps import JoinedSteps

_UNSEEN = Compilations(None, [])


def load_stalls(served: ServedSteps, run: Manifest, folder: Path | None) -> list[Stall]:
    """In order of time."""
    stalled = [(one, int(step)) for one in served.replicas for step in np.flatnonzero(one.joined.stall_s)]
    if not stalled:
        return []
    compilations = read_compilations(folder, _started(run, served.replicas[0].joined)) if folder else _UNSEEN
    stalls = [_stall(one.joined, step, compilations) for one, step in stalled]
    if len(served.replicas) > 1:
        for stall, (one, _) in zip(stalls, stalled, strict=True):
            stall["replica"] = one.replica
    return sorted(stalls, key=lambda stall: stall["start_ns"])


def _started(run: Manifest, joined: JoinedSteps) -> datetime:
    """The load's start, in the zone of the machine that ran it."""
    try:
        zone = datetime.fromisoformat(run["started"]).tzinfo
    except ValueError:
        zone = None
    return datetime.fromtimestamp(joined.origin_ns / 1e9, zone)


def _stall(joined: JoinedSteps, step: int, compilations: Compilations) -> Stall:
    start_ns, end_ns = (joined.origin_ns + round(time_s[step] * 1e9) for time_s in (joined.begin_s, joined.end_s))
    launching_s = (min(int(joined.steps.host_end_ns[step]), end_ns) - int(joined.steps.host_start_ns[step])) / 1e9
    in_launch = launching_s >= joined.stall_s[step] / 2
    compiled = _compiled(compilations, start_ns, end_ns, in_launch=in_launch)
    return Stall(start_ns=start_ns, duration_ms=(end_ns - start_ns) / 1e6, cause="compile" if compiled else "unknown")


def _compiled(compilations: Compilations, start_ns: int, end_ns: int, *, in_launch: bool) -> bool:
    """vLLM logs a kernel once, however many shapes it is compiled for.

    So without the hook's record, a line of its log also explains each later stall that held up a step's launch.
    """
    if compilations.recorded is not None:
        return any_between(compilations.recorded, start_ns, end_ns)
    return any_between(compilations.logged, 0 if in_launch else start_ns, end_ns)

"""Finds the file that a run replayed."""

from dataclasses import replace
from pathlib import Path

from harness.analysis.base.errors import HarnessError
from harness.analysis.runfolder.manifest import Manifest
from harness.analysis.traffic.recorded import from_recorded
from harness.analysis.traffic.settings import TrafficSettings
from harness.analysis.traffic.source import TrafficSource, traffic_source

_FIRST_REQUESTS = 1000


def replay_again(run: Manifest, folder: Path | None, *, only_if_shared: bool = False) -> TrafficSource | None:
    """It may be under its name in the run's folder or beside it, or where it was. Its digest must be the run's.

    With `only_if_shared`, a file is not read to its end unless its first requests name their blocks.
    """
    recorded = run["load"]["settings"]
    if not recorded["replay"]:
        return None
    was = Path(recorded["replay"])
    moved = [place / was.name for place in (folder, folder.resolve().parent)] if folder else []
    for path in (*moved, was):
        try:
            if not (path.is_file() or path.is_dir()):  # a pipe would never answer
                continue
            settings = from_recorded(TrafficSettings, {**recorded, "find_capacity": False, "replay": path})
            if only_if_shared and not _names_blocks(settings):
                continue
            source = traffic_source(settings)
        except (HarnessError, OSError):
            continue
        if source.replay and recorded["replay_digest"] in (None, source.replay.digest):
            return source
    return None


def _names_blocks(settings: TrafficSettings) -> bool:
    first = traffic_source(replace(settings, requests=_FIRST_REQUESTS)).replay
    return first is not None and any(first.traffic.shape(place).blocks for place in first.traffic.numbers)

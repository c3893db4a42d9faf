"""The layout of a step log that is kept in parts, so that it can be left on: under `HARNESS_STEP_LOG`, and in a watch.

    server-NS-PID/            one start of a server
        server.json           who it is
        .engine.jsonl         its engine's description
        server_compiles.csv
        part-NS-REPLICA/      a stretch of one replica's steps: the three files of `steplog`, the two above, and
            part.json         its place among the replica's others

A part numbers its steps and requests from 0, and begins with the requests that were under way. So it reads by itself.
`harness.steplog` imports this module inside the engine.
"""

import contextlib
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

SERVER_INFO, PART_INFO = "server.json", "part.json"
_SERVER = re.compile(r"server-\d+-\d+")
_PART = re.compile(r"part-(\d+)-(\d+)")
_BLOCK_BYTES = 4096
_MOST_LEAD_IN = 8  # parts; a request that never ends must not bring them all


class LoggingServer(NamedTuple):
    """`server.json`."""

    started_ns: int
    command: list[str]  # with no secret


class PartPlace(NamedTuple):
    """`part.json`. These numbers count from the server's start."""

    first_step: int
    first_request: int  # of the first that was not under way
    carried: list[int]  # the requests that were under way, which are its first
    carried_changes: int  # its first rows of changes, which only say what those were doing
    follows: bool  # no row was lost since the replica's part before it


class LogPart(NamedTuple):
    """Parts sort by their server's start, then by replica, then by time."""

    server: Path
    replica: int
    began_ns: int

    @classmethod
    def all_of(cls, server: Path) -> list[Self]:
        found = filter(None, map(_PART.fullmatch, _names_in(server)))
        return sorted(cls(server, int(name[2]), int(name[1])) for name in found)

    @property
    def path(self) -> Path:
        return self.server / f"part-{self.began_ns}-{self.replica}"

    def read_place(self) -> PartPlace:
        """Raises OSError, ValueError or TypeError."""
        return PartPlace(**json.loads((self.path / PART_INFO).read_bytes()))


class DiskUse(NamedTuple):
    written_ns: int  # last
    disk_bytes: int


def lead_in(parts: Sequence[LogPart], first: LogPart) -> list[LogPart]:
    """Of one replica's parts, those before `first` that hold the beginnings of the requests under way in it."""
    earlier = [part for part in parts if part < first][-_MOST_LEAD_IN:]
    needed: list[LogPart] = []
    with contextlib.suppress(OSError, ValueError, TypeError):  # they have been dropped
        place = first.read_place()
        oldest = min(place.carried, default=place.first_request)
        while earlier and oldest < place.first_request:
            place = earlier[-1].read_place()
            needed.insert(0, earlier.pop())
    return needed


def server_name(began_ns: int, pid: int) -> str:
    return f"server-{began_ns}-{pid}"


def servers_in(root: Path) -> list[Path]:
    """From the oldest. Nothing else in the folder is ours."""
    return sorted(root / name for name in _names_in(root) if _SERVER.fullmatch(name))


def read_server(folder: Path) -> LoggingServer | None:
    """From a server's folder, or a part's."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        return LoggingServer(**json.loads((folder / SERVER_INFO).read_bytes()))
    return None


def disk_use(folder: Path) -> DiskUse:
    """Of its own files. Another process may be dropping it."""
    written_ns, disk_bytes = 0, _BLOCK_BYTES
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for found in (entry.stat() for entry in entries if entry.is_file()):
            written_ns = max(written_ns, found.st_mtime_ns)
            disk_bytes += -(-found.st_size // _BLOCK_BYTES) * _BLOCK_BYTES
    return DiskUse(written_ns, disk_bytes)


def _names_in(folder: Path) -> list[str]:
    try:
        return [path.name for path in folder.iterdir()]
    except (FileNotFoundError, NotADirectoryError):
        return []

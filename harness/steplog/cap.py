"""Holds a folder of step logs under its cap, whichever servers and replicas wrote them, by dropping the oldest."""

import shutil
from pathlib import Path

from harness.analysis.runfolder.steplog_parts import DiskUse, LogPart, disk_use, servers_in

_LOOKS = 1024  # a writer looks at the folder each time that it has added this small a share of the cap
_MOST_WRITERS = 64  # at once; what each may add before it looks again is kept free


class DiskCap:
    """Each writer has its own. They need no lock, since all of them drop in the same order."""

    def __init__(self, root: Path, cap_bytes: int) -> None:
        self._root = root
        self._allowance_bytes = cap_bytes // _LOOKS
        self._most_bytes = cap_bytes - _MOST_WRITERS * self._allowance_bytes
        self._left_bytes = 0
        self._closed: dict[Path, DiskUse] = {}  # a call to the system takes the interpreter from the engine's thread

    def make_room(self, for_bytes: int, spared: LogPart) -> None:
        """Call it before these are written to the `spared` part."""
        self._left_bytes -= for_bytes
        if self._left_bytes >= 0:
            return
        self._left_bytes = self._allowance_bytes
        uses = self._uses()
        over_bytes = for_bytes + sum(use.disk_bytes for use in uses.values()) - self._most_bytes
        for folder in sorted(uses, key=uses.__getitem__):
            if over_bytes <= 0:
                return
            if folder not in (spared.path, spared.server):
                shutil.rmtree(folder, ignore_errors=True)
                over_bytes -= uses[folder].disk_bytes

    def _uses(self) -> dict[Path, DiskUse]:
        """Of parts and of servers' own files. Those count as newer than any of the server's parts."""
        uses, closed = {}, {}
        for server in servers_in(self._root):
            parts = LogPart.all_of(server)
            newest = {part.replica: part for part in parts}
            for part in parts:
                path = part.path
                uses[path] = self._closed.get(path) or disk_use(path)
                if part is not newest[part.replica]:
                    closed[path] = uses[path]
            own = disk_use(server)
            last_ns = max([own.written_ns, *(uses[part.path].written_ns for part in parts)])
            uses[server] = DiskUse(last_ns + 1, own.disk_bytes)
        self._closed = closed
        return uses

"""Holds a folder of step logs under its cap, whichever servers and replicas wrote them, by dropping the oldest."""

import shutil
from pathlib import Path

from harness.analysis.runfolder.steplog_parts import Extent, Part, extent_of, servers_in

_LOOKS = 1024  # a writer looks at the folder each time that it has added this small a share of the cap
_MOST_WRITERS = 64  # at once; what each may add before it looks again is kept free


class DiskCap:
    """Each writer has its own. They need no lock, since all of them drop in the same order."""

    def __init__(self, root: Path, cap_bytes: int) -> None:
        self._root = root
        self._allowance_bytes = cap_bytes // _LOOKS
        self._most_bytes = cap_bytes - _MOST_WRITERS * self._allowance_bytes
        self._left_bytes = 0
        self._closed: dict[Path, Extent] = {}  # a call to the system takes the interpreter from the engine's thread

    def make_room(self, for_bytes: int, spared: Part) -> None:
        """Call it before these are written to the `spared` part."""
        self._left_bytes -= for_bytes
        if self._left_bytes >= 0:
            return
        self._left_bytes = self._allowance_bytes
        extents = self._extents()
        over_bytes = for_bytes + sum(extent.disk_bytes for extent in extents.values()) - self._most_bytes
        for folder in sorted(extents, key=extents.__getitem__):
            if over_bytes <= 0:
                return
            if folder not in (spared.path, spared.server):
                shutil.rmtree(folder, ignore_errors=True)
                over_bytes -= extents[folder].disk_bytes

    def _extents(self) -> dict[Path, Extent]:
        """Of parts and of servers' own files. Those count as newer than any of the server's parts."""
        extents, closed = {}, {}
        for server in servers_in(self._root):
            parts = Part.all_of(server)
            newest = {part.replica: part for part in parts}
            for part in parts:
                path = part.path
                extents[path] = self._closed.get(path) or extent_of(path)
                if part is not newest[part.replica]:
                    closed[path] = extents[path]
            own = extent_of(server)
            last_ns = max([own.written_ns, *(extents[part.path].written_ns for part in parts)])
            extents[server] = Extent(last_ns + 1, own.disk_bytes)
        self._closed = closed
        return extents

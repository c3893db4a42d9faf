"""Copies a server's step log into the run folder as it grows, from the watch's start. It only reads that log."""

import contextlib
import shutil
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from harness.analysis.base.errors import UsageError
from harness.analysis.base.files import write_atomically
from harness.analysis.runfolder.files import ENGINE_INFO, SERVER_COMPILES, SERVER_FILES, WATCHED_STEPS
from harness.analysis.runfolder.steplog import CompileRow
from harness.analysis.runfolder.steplog_parts import (
    PART_INFO,
    SERVER_INFO,
    LogPart,
    lead_in,
    read_server,
    servers_in,
)
from harness.capture.hook_reports import note_engine
from harness.capture.recording import Recorder
from harness.environment import STEP_LOG
from harness.load.server import port_option
from harness.steplog.cap import DiskCap

CAP_MB = 2000


def check_step_log(source: Path) -> None:
    if not servers_in(source):
        raise UsageError(
            f"{source} holds no server's steps.",
            f"Start the server with {STEP_LOG}={source.absolute()} and with harness installed in its environment, "
            "or leave out --steps.",
        )


class StepFollower:
    """Make it at the watch's start, and call `copy` every few seconds and at the end."""

    def __init__(self, source: Path, port: int, recorder: Recorder) -> None:
        self._source, self._port, self._recorder = source, str(port), recorder
        self._target = recorder.folder.path / WATCHED_STEPS
        self._target.mkdir(exist_ok=True)
        self._cap = DiskCap(self._target, CAP_MB * 10**6)
        self._ports: dict[Path, str | None] = {}
        self._described: bytes | None = None
        self._compiled: dict[Path, list[str]] = {}
        # For each replica of each server, its newest part and how much of that is no news.
        self._seen = {lane: (parts[-1], _size(parts[-1])) for lane, parts in self._lanes().items()}
        self._following: set[tuple[Path, int]] = set()
        self._describe()

    def copy(self) -> None:
        """Raises OSError if the run folder cannot be written."""
        for lane, parts in self._lanes().items():
            now, before = (parts[-1], _size(parts[-1])), self._seen.get(lane)
            if now == before:
                continue
            news = [part for part in parts if not before or part >= before[0]]
            if lane not in self._following:
                news = lead_in(parts, news[0]) + news
            for part in news:
                self._copy_part(part)
            self._following.add(lane)
            self._seen[lane] = now
        self._describe()
        self._copy_compilations()

    def _servers(self) -> list[Path]:
        """Several may share the folder. Where none names the watched port, a container or a proxy is between."""
        self._ports = {server: self._ports.get(server) or _port_of(server) for server in servers_in(self._source)}
        return [server for server, port in self._ports.items() if port == self._port] or list(self._ports)

    def _lanes(self) -> dict[tuple[Path, int], list[LogPart]]:
        lanes = defaultdict(list)
        for server in self._servers():
            for part in LogPart.all_of(server):
                lanes[server, part.replica].append(part)
        return lanes

    def _copy_part(self, part: LogPart) -> None:
        """Steps are read first and written last, so that none is without its requests."""
        copy = part._replace(server=self._target / part.server.name)
        try:
            part.read_place()
            names = [name for name in (SERVER_INFO, ENGINE_INFO) if (part.path / name).exists()]
            added = {name: _beyond(part.path / name, copy.path / name) for name in (PART_INFO, *SERVER_FILES, *names)}
        except (FileNotFoundError, ValueError):  # it is being made, or has been dropped
            return
        self._cap.make_room(sum(map(len, added.values())), copy)
        copy.path.mkdir(parents=True, exist_ok=True)
        for name, content in reversed(added.items()):
            if content:
                with (copy.path / name).open("ab") as file:
                    file.write(content)

    def _describe(self) -> None:
        """The manifest has the engine of the server that started last."""
        for server in reversed(self._servers()):
            if (folder := _described_in(server)) is None:
                continue
            with contextlib.suppress(FileNotFoundError):
                if (description := (folder / ENGINE_INFO).read_bytes()) != self._described:
                    self._described = description
                    self._note_server(folder)
            return

    def _note_server(self, folder: Path) -> None:
        shutil.copyfile(folder / ENGINE_INFO, self._recorder.folder.path / ENGINE_INFO)
        note_engine(self._recorder)
        settings, server = self._recorder.manifest["load"]["settings"], read_server(folder)
        if server and not settings["command"]:
            settings["command"] = server.command
        self._recorder.save()

    def _copy_compilations(self) -> None:
        before = dict(self._compiled)
        for server in {server for server, _ in self._following}:
            with contextlib.suppress(FileNotFoundError):
                self._compiled[server] = (server / SERVER_COMPILES).read_text().splitlines(keepends=True)[1:]
        if self._compiled != before:
            rows = [row for rows in self._compiled.values() for row in rows]
            header = f"{','.join(CompileRow._fields)}\n"
            write_atomically(self._recorder.folder.path / SERVER_COMPILES, "".join([header, *rows]))


def _port_of(server: Path) -> str | None:
    found = read_server(server) or next(filter(None, (read_server(part.path) for part in LogPart.all_of(server))), None)
    return port_option(found.command) if found else None


def _described_in(server: Path) -> Path | None:
    if (server / ENGINE_INFO).exists():
        return server
    parts: Sequence[LogPart] = LogPart.all_of(server)
    return parts[-1].path if parts else None


def _size(part: LogPart) -> int:
    """A request's end can be written with no new step."""
    with contextlib.suppress(FileNotFoundError):
        return sum((part.path / name).stat().st_size for name in SERVER_FILES)
    return 0


def _beyond(path: Path, copy: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(copy.stat().st_size if copy.exists() else 0)
        return file.read()

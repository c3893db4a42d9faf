"""A run in progress: its folder, its manifest and its power log, kept true whatever ends the run."""

import contextlib
import errno
import os
import shlex
import sys
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from pathlib import Path

from harness.analysis.base.errors import EndedAsAsked, HarnessError, Notice, UsageError
from harness.analysis.base.files import clear_partials, locked
from harness.analysis.base.scratch import clear_abandoned
from harness.analysis.base.secrets import mask_command, redact
from harness.analysis.runfolder.files import LOAD_FILES, MANIFEST, RAW_FILES, WORKLOAD_LOG
from harness.analysis.runfolder.folder import RunFolder
from harness.analysis.runfolder.manifest import FORMAT_VERSION, Manifest, RunKind, RunStatus, ended_as_asked
from harness.capture.machine import describe_machine, versions
from harness.launch.reports import take_reports
from harness.launch.signals import signals_interrupt
from harness.power.sampler import Sampler

_RESERVE = ".reserve"  # given up at the end, so that the manifest can tell of a full disk
_RESERVE_BYTES = 2**19


class RunFailed(HarnessError):
    """A run began and did not complete. Its manifest says why."""

    has_results = False


class RunStopped(RunFailed, EndedAsAsked):
    """The user ended a traced command, which is how a server's trace ends, and the trace was kept."""


def new_manifest(kind: RunKind, name: str, label: str | None) -> Manifest:
    return Manifest(
        format_version=FORMAT_VERSION,
        kind=kind,
        name=name,
        label=label and redact(label),
        status="running",
        error=None,
        started=_now(),
        ended=None,
        command_line=mask_command(["harness", *sys.argv[1:]]),
        settings=None,
        versions=versions(),
        machine=describe_machine(),
        gpus=[],
        engine=None,
        cells=[],
        nsys_command=None,
        trace_scope=None,
        traces=[],
        warnings=[],
    )


def default_folder(name: str) -> Path:
    stem = f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
    return next(path for n in range(1000) if not (path := Path("runs", f"{stem}-{n}" if n else stem)).exists())


def check_free(path: Path, *, force: bool) -> None:
    if path.exists() and not path.is_dir():
        raise UsageError(f"{path} is a file.", "Give -o a folder.")
    if not force and path.is_dir() and any(path.iterdir()):
        raise UsageError(
            f"{path} already holds files.",
            "Choose another folder, finish its run with --resume, or replace its run with --force.",
        )


class Recorder:
    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.folder = RunFolder(path)
        self.manifest = manifest
        self.sampler: Sampler | None = None

    @property
    def log(self) -> Path:
        return self.folder.path / WORKLOAD_LOG

    @contextlib.contextmanager
    def recording(self, *, fresh: bool) -> Iterator[None]:
        """Own the folder for the block, and record how the block ends. `fresh` removes an earlier run's files."""
        self.folder.path.mkdir(parents=True, exist_ok=True)
        with self._locked(), signals_interrupt():
            self._tidy_after_kill()
            if fresh:
                self.folder.clear(self.manifest["name"])
            self.manifest["status"], self.manifest["error"], self.manifest["ended"] = "running", None, None
            try:
                self.save()
                self.log.touch()
                (self.folder.path / _RESERVE).write_bytes(os.urandom(_RESERVE_BYTES))  # random, against compression
                yield
                self.stop_power()
                self.watch()
            except BaseException as error:
                explained = _explain(error, self.folder.path)
                status: RunStatus = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
                with contextlib.suppress(OSError):  # the run's own failure is the one to tell
                    self._end(status, explained or repr(error))
                if not explained:
                    raise
                raise self._failure(explained) from error
            self._end("complete", None)

    def save(self) -> None:
        if self.sampler:
            self.warn(self.sampler.warnings)
        self.folder.write_manifest(self.manifest)

    def warn(self, notices: Iterable[Notice]) -> None:
        for notice in notices:
            safe = Notice(code=notice["code"], message=redact(notice["message"]))
            if safe not in self.manifest["warnings"]:
                self.manifest["warnings"].append(safe)

    def start_power(self, gpus: Sequence[str] | None, interval_ms: float, idle_s: float) -> None:
        """`gpus` None is every visible one. A resumed run keeps the idle power of its first part."""
        if self.sampler or (gpus is not None and not gpus):
            return
        self.sampler = Sampler(self.folder.power_log(self.manifest), gpus, interval_ms / 1000)
        self.sampler.start()
        if idle_s and not self.manifest["gpus"]:
            self.sampler.measure_idle(idle_s)
        before, now = self.manifest["gpus"], self.sampler.describe()
        if before and [gpu["uuid"] for gpu in before] != [gpu["uuid"] for gpu in now]:
            raise HarnessError(
                f"The run began on {', '.join(gpu['uuid'] for gpu in before)}, and those are not the GPUs in use now.",
                "Resume it on the same GPUs, or start a new run.",
            )
        self.manifest["gpus"] = before or now
        self.save()

    def stop_power(self) -> None:
        if self.sampler:
            self.sampler.stop()

    def watch(self) -> None:
        """Raise what went wrong in the background."""
        if self.sampler and self.sampler.error:
            raise self.sampler.error

    def _tidy_after_kill(self) -> None:
        clear_abandoned(self.folder.path)
        clear_partials(self.folder.path, (MANIFEST, *RAW_FILES, *LOAD_FILES))
        take_reports(self.folder.path)

    def _failure(self, cause: str) -> RunFailed:
        cells = self.manifest["cells"]
        measured = bool(cells) and bool(self.folder.read(self.manifest))
        unfinished = any("pending" in (cell["timed"], cell["traced"]) for cell in cells)
        resume = (
            f"Finished cells are kept; `harness profile --resume {shlex.quote(str(self.folder.path))}` runs the rest."
        )
        failure = RunFailed(redact(cause), resume if measured and unfinished else "")
        if ended_as_asked(self.manifest):
            failure = RunStopped(cause, "It ended as asked, and its trace is kept.")
        failure.has_results = measured or bool(self.manifest["traces"])
        return failure

    def _end(self, status: RunStatus, error: str | None) -> None:
        try:
            self.stop_power()
        finally:
            (self.folder.path / _RESERVE).unlink(missing_ok=True)
            self.manifest["status"], self.manifest["error"] = status, error and redact(error)
            self.manifest["ended"] = _now()
            self.save()

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        handle = os.open(self.folder.path, os.O_RDONLY)
        try:
            with locked(handle, HarnessError(f"Another run is writing to {self.folder.path}.", "Wait for it to end.")):
                yield
        finally:
            os.close(handle)


def _explain(error: BaseException, folder: Path) -> str | None:
    """None for a fault of our own."""
    if isinstance(error, KeyboardInterrupt):
        return f"The run was stopped by {str(error) or 'SIGINT'}."
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"The disk is full: cannot write to {folder} ({error.strerror}). Free some space."
    return str(error) if isinstance(error, HarnessError | OSError) else None


def _now() -> str:
    return datetime.now().astimezone().isoformat(timespec="seconds")

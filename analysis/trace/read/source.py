"""Turns the file that the user named into a whole SQLite export, or says what it is instead."""

import contextlib
import gzip
import lzma
import tempfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from harness.analysis.base.errors import HarnessError
from harness.analysis.runfolder.files import REPORT_SUFFIXES
from harness.analysis.trace.read.nsys import find_nsys

Progress = Callable[[str, float], None]  # what is being done, and the fraction done

MAX_FILE_BYTES = 64 * 2**30
AGAIN = "Copy it again, or export it again with `nsys export -t sqlite REPORT`."
_KINDS = "Give an nsys report (.nsys-rep, .qdrep, .qdstrm) or its SQLite export, which may be packed with xz or gzip."
_SQLITE = b"SQLite format 3\0"
_LFS = b"version https://git-lfs"
_GZIP, _XZ = b"\x1f\x8b", b"\xfd7zXZ\0"
_HEADER_BYTES = 100


@contextlib.contextmanager
def as_export(path: Path, nsys_path: str | None, progress: Progress) -> Iterator[Path]:
    """The path of a plain export. Unpacking and converting happen in a temporary folder, never beside the input."""
    with contextlib.ExitStack() as cleanup:

        def scratch(name: str) -> Path:
            return Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="harness-"))) / name

        try:
            plain = path
            if _head(plain, path).startswith((_GZIP, _XZ)):
                plain = scratch("trace" + Path(path.stem).suffix)
                _unpack(path, plain, progress)
            if plain.suffix in REPORT_SUFFIXES and not _head(plain, path).startswith(_SQLITE):
                progress(f"Converting {path.name} with nsys", 0.0)
                report, plain = plain, scratch("trace.sqlite")
                find_nsys(nsys_path).export(report, plain)
            _check_whole(plain, path)
        except OSError as error:
            raise HarnessError(
                f"Cannot read {path}: {error.strerror or error}.",
                "Check the path and its permissions. A packed trace or a report also needs free space in TMPDIR.",
            ) from error
        yield plain


def _head(file: Path, path: Path) -> bytes:
    if file.exists() and not file.is_file():  # opening a pipe would wait for ever
        raise HarnessError(f"{path} is not a regular file.", _KINDS)
    _check_size(file.stat().st_size, path)
    with file.open("rb") as stream:
        head = stream.read(_HEADER_BYTES)
    if not head:
        raise HarnessError(f"{path} is empty.", AGAIN)
    if head.startswith(_LFS):
        raise HarnessError(f"{path} is a Git LFS pointer, not the trace itself.", "Fetch it with `git lfs pull`.")
    return head


def _check_size(size: int, path: Path) -> None:
    if size > MAX_FILE_BYTES:
        raise HarnessError(
            f"{path} is larger than the limit of {MAX_FILE_BYTES / 2**30:g} GiB.", "Trace a shorter stretch of the run."
        )


def _unpack(path: Path, target: Path, progress: Progress) -> None:
    opener = gzip.open if _head(path, path).startswith(_GZIP) else lzma.open
    packed_bytes = path.stat().st_size
    try:
        with path.open("rb") as packed, opener(packed) as stream, target.open("wb") as out:
            block = stream.read(_HEADER_BYTES)
            if target.suffix not in REPORT_SUFFIXES and not block.startswith(_SQLITE):
                out.write(block)  # enough to tell what it is
                return
            _check_size(_declared_bytes(block), path)
            while block:
                out.write(block)
                _check_size(out.tell(), path)
                progress(f"Unpacking {path.name}", packed.tell() / packed_bytes)
                block = stream.read(2**23)
    except (EOFError, lzma.LZMAError, zlib.error, gzip.BadGzipFile) as error:
        raise HarnessError(f"{path} is cut off or corrupt, and cannot be unpacked: {error}.", AGAIN) from error


def _declared_bytes(head: bytes) -> int:
    """The size that SQLite's header states. It is valid only if the header's two change counters agree."""
    if not head.startswith(_SQLITE) or head[24:28] != head[92:96]:
        return 0
    page_bytes = int.from_bytes(head[16:18])
    return int.from_bytes(head[28:32]) * (65536 if page_bytes == 1 else page_bytes)


def _check_whole(file: Path, path: Path) -> None:
    head, size = _head(file, path), file.stat().st_size
    if not _SQLITE.startswith(head[: len(_SQLITE)]):
        raise HarnessError(f"{path} is not an nsys trace: it is no SQLite database.", _KINDS)
    if size < (whole := max(_declared_bytes(head), 512)):
        raise HarnessError(f"{path} is cut off: it has {size:,} of {whole:,} bytes.", AGAIN)
    log = Path(f"{file.resolve()}-wal")
    with contextlib.suppress(OSError):
        if log.stat().st_size:
            raise HarnessError(
                f"{path} has changes that are still in {log.name}.",
                "Close the program that writes to it, or run `sqlite3 FILE 'PRAGMA wal_checkpoint(TRUNCATE)'`.",
            )

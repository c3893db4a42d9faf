"""Knows whether the files that an earlier analysis wrote still hold, and which files those are."""

import hashlib
import json
import os
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import cast

from harness.analysis.base.files import write_atomically
from harness.analysis.evidence.inputs import Inputs
from harness.analysis.roofline.shapes import shape_path
from harness.analysis.schema.summary import Summary

STAMP = ".analysis.json"
SUMMARY = "summary.json"
_WHOLE_BYTES = 32 * 2**20  # hashing more than this would take a good part of a second
_HEAD_BYTES = 2**16  # holds SQLite's change counter


@dataclass(frozen=True)
class Stamp:
    """What was last written into a folder, and from what."""

    sources: list[str] = field(default_factory=list)
    fingerprint: str | None = None  # None if the result must not be used again
    files: dict[str, str] = field(default_factory=dict)  # the marks of the files that the fingerprint vouches for
    extras: list[str] = field(default_factory=list)  # other files of ours: plots, exports, an earlier study's

    def write(self, folder: Path) -> None:
        write_atomically(folder / STAMP, json.dumps(asdict(self), indent=2) + "\n")


def read_stamp(folder: Path) -> Stamp:
    """A stamp that is absent or damaged vouches for nothing."""
    try:
        found = json.loads((folder / STAMP).read_bytes())
        sources, extras = (list(map(str, found[key])) for key in ("sources", "extras"))
        return Stamp(sources, found["fingerprint"], dict(found["files"]), extras)
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        return Stamp()


def fingerprint(inputs: Inputs) -> str:
    """Changes with the inputs, the options and this code, but not with the place of the run folder."""
    files = inputs.files()
    if (model := inputs.options.diagnosis.model) and (shape := shape_path(str(model))):
        files.append(shape)
    options = asdict(replace(inputs.options, nsys_path=None))
    parts = [inputs.label, options, [(inputs.portable(str(path)), mark(path)) for path in files], _code()]
    return _digest([json.dumps(parts, default=_as_text).encode()])


def cached_summary(folder: Path, wanted: str, *, with_reports: bool = False) -> Summary | None:
    """The earlier result, if it has this fingerprint and is untouched; `with_reports`, if the other files are too."""
    stamp = read_stamp(folder)
    names = {SUMMARY, *(stamp.files if with_reports else ())}
    if stamp.fingerprint != wanted or any(mark(folder / name) != stamp.files.get(name) for name in names):
        return None
    return cast(Summary, json.loads((folder / SUMMARY).read_bytes()))


def mark(path: Path) -> str:
    """Stands for a file's contents. A large file goes by its size, its time and its first bytes."""
    try:
        if not path.is_file():  # what a pipe holds cannot be seen without using it up
            return os.urandom(16).hex() if path.exists() and not path.is_dir() else "absent"
        status = path.stat()
        with path.open("rb") as file:
            if status.st_size <= _WHOLE_BYTES:
                return hashlib.file_digest(file, "sha256").hexdigest()
            return _digest([f"{status.st_size} {status.st_mtime_ns}".encode(), file.read(_HEAD_BYTES)])
    except OSError:
        return "unreadable"


def _code() -> str:
    """A version number would miss an install from git, or an edit to the table of kernel classes."""
    files = (path for path in Path(__file__).parent.rglob("*.*") if "__pycache__" not in path.parts)
    return _digest(path.read_bytes() for path in sorted(files) if path.is_file())


def _as_text(value: object) -> str:
    return f"{value.flags} {value.pattern}" if isinstance(value, re.Pattern) else str(value)  # repr cuts a pattern


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()

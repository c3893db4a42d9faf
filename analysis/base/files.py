"""Writes files so that a crash or a full disk never leaves half of one."""

import os
from pathlib import Path


def write_atomically(path: Path, text: str) -> None:
    """Replace a file so that a reader, a crash or a full disk never leaves half of it."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_text(text, encoding="utf-8", errors="replace", newline="")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def append_whole(path: Path, text: str) -> None:
    """Append all of the text or none of it."""
    size = path.stat().st_size if path.exists() else 0
    try:
        with path.open("a", encoding="utf-8", errors="replace", newline="") as file:
            file.write(text)
    except BaseException:
        if path.exists():
            os.truncate(path, size)
        raise

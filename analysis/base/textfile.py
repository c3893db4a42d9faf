"""Reads a file that a person typed, as any editor may have saved it."""

import codecs
from pathlib import Path

from harness.analysis.base.errors import UsageError

MAX_BYTES = 64 * 2**20
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path, what: str) -> str:
    """The text with Unix line ends. `what` names the file in errors."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise UsageError(f"Cannot read the {what} {path}: {reason}.", "Check the path.") from error
    if len(data) > MAX_BYTES:
        raise UsageError(f"The {what} {path} is over {MAX_BYTES // 2**20} MiB.", "Give a smaller file.")
    try:
        text = data.decode(next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig"))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"The {what} {path} is not UTF-8 text (line {line}).", "Save it as UTF-8.") from error
    if "\0" in text:
        raise UsageError(f"The {what} {path} is not UTF-8 text: it has NUL bytes.", "Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")

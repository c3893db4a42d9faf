"""A log's bytes as lines, however it was saved."""

import gzip
import io
import lzma
import re
import unicodedata
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from harness.analysis.base.errors import HarnessError
from harness.analysis.base.textfile import log_encoding
from harness.analysis.powerlog.model import MAX_LOG_BYTES

_MAX_LINES = 8_000_000
_MAX_LINE_LENGTH = 2**16
_BLOCK_SIZE = 2**20
_MAX_LINES_IN_CELL = 50
_CUT_IT = "Cut it to the time that you need."
_SAVE_AS_CSV = "Give the log as text, such as a CSV file."
_OTHER_FILES = {
    b"PK\x03\x04": ("a zip archive or a spreadsheet", "Unpack it, or save the sheet as CSV."),
    b"\xd0\xcf\x11\xe0": ("a spreadsheet", "Save the sheet as CSV."),
    b"SQLite format 3": ("a database", "If it is a trace, give it to `harness analyze`."),
    b"version https://git-lfs": ("a Git LFS pointer", "Fetch the file with `git lfs pull`."),
    b"{": ("JSON", _SAVE_AS_CSV),
}
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_QUOTED_CELL = re.compile(r'(?<![^,;\t\n])"(?:[^"]|""){0,500}+"(?![^,;\t\n])')


def read_lines(path: Path) -> Iterator[list[str]]:
    """The lines in blocks. A block's last line is empty if it ends with a line break."""
    opener = {".gz": gzip.open, ".xz": lzma.open}.get(path.suffix.lower(), open)
    try:
        with io.BufferedReader(opener(path, "rb"), _MAX_LINE_LENGTH) as file:  # type: ignore[operator]
            encoding = _encoding(file.peek())
            if path.is_file():  # counting is far quicker than reading, but a pipe can be read only once
                _check_size(path.stat().st_size, 0)
                lines = 0
                while data := file.read(_BLOCK_SIZE):
                    _check_size(file.tell(), lines := lines + data.count(b"\n"))
                file.seek(0)
            with io.TextIOWrapper(file, encoding, errors="replace") as text:
                yield from _blocks(text)
    except IsADirectoryError as error:
        raise HarnessError("it is a folder.", "Give the log in it, such as NAME_power_log.csv.") from error
    except (OSError, ValueError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise HarnessError(f"{getattr(error, 'strerror', None) or error}.", "Check the path and the file.") from error


def _encoding(start: bytes) -> str:
    for magic, (kind, remedy) in _OTHER_FILES.items():
        if start.startswith(magic):
            raise HarnessError(f"it is {kind}.", remedy)
    # The escapes of terminal colours would count against every encoding that keeps them.
    if (encoding := log_encoding(start.replace(b"\x1b", b" "))) is None:
        raise HarnessError("its bytes are not text.", "Save it as a CSV file in UTF-8.")
    return encoding


def _check_size(size: int, lines: int) -> None:
    if size > MAX_LOG_BYTES:
        raise HarnessError(f"it is over {MAX_LOG_BYTES / 2**30:g} GiB.", _CUT_IT)
    if lines > _MAX_LINES:
        raise HarnessError(f"it has over {_MAX_LINES:,} lines.", _CUT_IT)


def _blocks(file: TextIO) -> Iterator[list[str]]:
    size, lines, empty = 0, 0, True
    while text := file.read(_BLOCK_SIZE) + file.readline(_MAX_LINE_LENGTH + 1):
        for _ in range(_MAX_LINES_IN_CELL):
            if not text.count('"') % 2:
                break
            text += file.readline(_MAX_LINE_LENGTH + 1)
        _check_size(size := size + len(text), lines := lines + text.count("\n"))
        # A machine that lost power leaves NULs or half a character at a file's end. Joined files have byte-order
        # marks inside.
        text = text.rstrip("\0\x1a\ufffd").replace("\0", "\ufffd").replace("\ufeff", "")
        text = _COLOUR.sub("", unicodedata.normalize("NFKC", text))  # no-break spaces and wide digits become plain
        empty = empty and not text.strip()
        if not empty:
            yield _lines(text)
    if empty:
        raise HarnessError("it is empty.", "Check that the logger ran.")


def _lines(text: str) -> list[str]:
    lines = text.split("\n")
    if max(map(len, lines)) > _MAX_LINE_LENGTH:
        raise HarnessError(f"it has a line of over {_MAX_LINE_LENGTH:,} characters.", _SAVE_AS_CSV)
    if '"' not in text:
        return lines
    if any(line.count('"') % 2 for line in lines):  # a spreadsheet's cell may hold line breaks
        lines = _QUOTED_CELL.sub(lambda cell: cell[0].replace("\n", " "), text).split("\n")
    if all(line.count('"') == 2 and line[0] == line[-1] == '"' for line in lines if line):
        return [line[1:-1] for line in lines]  # a spreadsheet took each line for one cell
    return lines

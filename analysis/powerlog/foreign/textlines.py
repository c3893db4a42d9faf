"""A log's bytes as lines, however it was saved."""

import gzip
import lzma
import re
import unicodedata
import zlib
from pathlib import Path

from harness.analysis.base.errors import HarnessError
from harness.analysis.base.textfile import LOG_ENCODINGS, decode
from harness.analysis.powerlog.model import MAX_LOG_BYTES

_MAX_LINES = 8_000_000
_MAX_LINE_LENGTH = 2**16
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


def read_lines(path: Path) -> list[str]:
    """The last line is empty if the file ends with a line break."""
    data = _read_bytes(path)
    for start, (kind, remedy) in _OTHER_FILES.items():
        if data.startswith(start):
            raise HarnessError(f"it is {kind}.", remedy)
    if (text := decode(data, LOG_ENCODINGS)) is None:
        raise HarnessError("its bytes are not text.", "Save it as a CSV file in UTF-8.")
    del data
    # A machine that lost power leaves NULs at a file's end, and joined files have byte-order marks inside.
    text = text.rstrip("\0\x1a").replace("\0", "\ufffd").replace("\ufeff", "")
    text = _COLOUR.sub("", unicodedata.normalize("NFKC", text))  # no-break spaces and full-width digits become plain
    if not text or text.isspace():
        raise HarnessError("it is empty.", "Check that the logger ran.")
    if text.count("\n") > _MAX_LINES:
        raise HarnessError(f"it has over {_MAX_LINES:,} lines.", "Cut it to the time that you need.")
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


def _read_bytes(path: Path) -> bytes:
    opener = {".gz": gzip.open, ".xz": lzma.open}.get(path.suffix.lower(), open)
    try:
        with opener(path, "rb") as file:  # type: ignore[operator]
            data: bytes = file.read(MAX_LOG_BYTES + 1)
    except IsADirectoryError as error:
        raise HarnessError("it is a folder.", "Give the log in it, such as NAME_power_log.csv.") from error
    except (OSError, ValueError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise HarnessError(f"{getattr(error, 'strerror', None) or error}.", "Check the path and the file.") from error
    if len(data) > MAX_LOG_BYTES:
        raise HarnessError(f"it is over {MAX_LOG_BYTES // 2**20} MiB.", "Cut it to the time that you need.")
    return data

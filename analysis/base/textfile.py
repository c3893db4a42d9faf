"""Turns a file's bytes into text, however an editor or a spreadsheet saved it."""

import math
import re
from pathlib import Path
from typing import TYPE_CHECKING

from harness.analysis.base.errors import UsageError

if TYPE_CHECKING:
    from charset_normalizer import CharsetMatch

MAX_BYTES = 64 * 2**20
# UTF-16 and UTF-32 count only behind a byte-order mark, so no bytes fit two of these and nothing is guessed.
_UNICODE = ("utf_8", "utf_16", "utf_32")
# A log's figures are ASCII, so it can afford a guess that would change a prompt's words.
LOG_ENCODINGS = (*_UNICODE, "utf_16_le", "utf_16_be", "cp1252", "latin_1")


def decode(data: bytes, encodings: tuple[str, ...] = _UNICODE) -> str | None:
    """The text with Unix line ends, or None if it is in none of the encodings."""
    match = _best_match(data, encodings)
    return None if match is None else str(match).replace("\r\n", "\n").replace("\r", "\n")


def log_encoding(start: bytes) -> str | None:
    """The encoding of a file that begins so, for reading it as a stream. `start` may end inside a character."""
    between_characters = (end for end in range(len(start) // 4 * 4, 0, -4) if start[end - 1] < 0x80)
    match = _best_match(start[: next(between_characters, 0)], LOG_ENCODINGS)
    return None if match is None else match.encoding


def _best_match(data: bytes, encodings: tuple[str, ...]) -> "CharsetMatch | None":
    from charset_normalizer import from_bytes  # it would slow every command's start

    # No text is too odd to be meant, and a charset that it mentions is not its own. Only its start is weighed, so that
    # damage further on does not sway the choice.
    return from_bytes(
        data, steps=1, threshold=math.inf, cp_isolation=list(encodings), preemptive_behaviour=False, chunk_size=64
    ).best()


def read_text(path: Path, what: str, max_bytes: int = MAX_BYTES) -> str:
    """A file that a person typed. `what` names the file in errors."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise UsageError(f"Cannot read the {what} {path}: {reason}.", "Check the path.") from error
    if len(data) > max_bytes:
        raise UsageError(f"The {what} {path} is over {max_bytes // 2**20} MiB.", "Give a smaller file.")
    if (text := decode(data)) is None or "\0" in text:
        line = re.split("[\0\ufffd]", data.decode(errors="replace"), maxsplit=1)[0].count("\n") + 1
        raise UsageError(f"The {what} {path} is not UTF-8 text (line {line}).", "Save it as UTF-8.")
    return text

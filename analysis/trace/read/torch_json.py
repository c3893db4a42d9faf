"""Decodes a torch profiler trace piece by piece, since a file may be larger than memory.

A piece ends at a comma between two events. It gets a marker event and closing brackets, and the next piece gets opening
ones, so each is a whole document. Only a right cut decodes with the marker as its last event, so a guess is safe.
"""

import codecs
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec
import numpy as np

from harness.analysis.base.errors import HarnessError
from harness.analysis.trace.read.torch_mend import mended

PIECE_BYTES = 2**20
MAX_PIECE_BYTES = 32 * 2**20  # for one event, and for all that stands before or after the events
AGAIN = "Copy it again. A server writes its trace for some time after /stop_profile: wait until the file stops growing."
_GIVE = "Give the file that the torch profiler's export_chrome_trace or tensorboard_trace_handler wrote."
_MARKER = "end of piece"
_BETWEEN_OBJECTS = re.compile(rb".*\}\s*(,)\s*\{", re.DOTALL)
_GUESS_BYTES = 2**16


class Event(msgspec.Struct, gc=False):
    """Most events are dropped, so their times and arguments stay undecoded."""

    ph: str | None = None
    cat: str | None = None
    name: str | None = None
    pid: int | str | None = None
    tid: int | str | None = None
    ts: msgspec.Raw = msgspec.Raw(b"null")
    dur: msgspec.Raw = msgspec.Raw(b"-1")
    args: msgspec.Raw = msgspec.Raw(b"{}")


class DeviceProperties(msgspec.Struct):
    id: int | None = None
    name: str | None = None


class JsonPiece(msgspec.Struct):
    """The only top-level keys that are read. Others can hold the owner's environment, tokens included."""

    events: list[Event] | None = msgspec.field(default=None, name="traceEvents")
    base_ns: int | None = msgspec.field(default=None, name="baseTimeNanoseconds")
    devices: list[DeviceProperties] | None = msgspec.field(default=None, name="deviceProperties")


_DOCUMENT = msgspec.json.Decoder(JsonPiece | list[Event], strict=False)


def not_a_trace(path: Path, sign: str) -> HarnessError:
    return HarnessError(f"{path} is JSON, but not a torch profiler trace: {sign}.", _GIVE)


def cut_off(path: Path) -> HarnessError:
    return HarnessError(f"{path} is cut off: its JSON does not end.", AGAIN)


def _malformed(path: Path, error: msgspec.DecodeError) -> HarnessError:
    cause = re.sub(r" \(byte \d+\)", "", str(error))  # it counts from the piece's start
    return HarnessError(f"{path} is not valid JSON ({cause}).", AGAIN)


def pieces(read: Callable[[int], bytes], path: Path) -> Iterator[JsonPiece]:
    """`read` gives the next bytes of the JSON, and `path` names it in errors."""
    text = read(PIECE_BYTES).removeprefix(codecs.BOM_UTF8)
    while more := read(max(PIECE_BYTES, len(text))):
        if found := _split(text, path):
            piece, text = found
            yield piece
        elif len(text) > MAX_PIECE_BYTES:
            raise HarnessError(
                f"{path} is corrupt, or not a torch profiler trace: no event ends within the limit of "
                f"{MAX_PIECE_BYTES // 2**20} MiB.",
                _GIVE,
            )
        text += more
    try:
        last = _decode(text, path)
    except msgspec.DecodeError as error:
        if "truncated" in str(error):
            raise cut_off(path) from error
        raise _malformed(path, error) from error
    if last.events is None:
        raise not_a_trace(path, "it has no traceEvents")
    yield last


def _split(text: bytes, path: Path) -> tuple[JsonPiece, bytes] | None:
    """The whole events of a document's beginning, and the beginning of a document with the others."""
    bare = re.match(rb"\s*\[", text)
    opening, closing = (b"[", b"]") if bare else (b'{"traceEvents":[', b"]}")
    for cut in _cuts(text, depth=len(closing)):
        try:
            piece = _decode(b"".join([memoryview(text)[:cut], b',{"ph":"%s"}' % _MARKER.encode(), closing]), path)
        except msgspec.DecodeError:
            continue
        if piece.events and piece.events.pop().ph == _MARKER:
            return piece, opening + text[cut + 1 :]
        if piece.events is not None:  # the events have ended, and the cut is in a later list
            break
    try:
        _decode(text[: text.rfind(b",") + 1], path)
    except msgspec.DecodeError as error:
        if "truncated" not in str(error):  # reading on would not mend it
            raise _malformed(path, error) from error
    return None


def _cuts(text: bytes, depth: int) -> Iterator[int]:
    """A guess that is nearly always right; then the last comma at the events' depth, which takes a scan to find."""
    if guess := _BETWEEN_OBJECTS.match(text, max(len(text) - _GUESS_BYTES, 0)):
        yield guess.start(1)
    codes = np.frombuffer(text.replace(b"\\\\", b"__").replace(b'\\"', b"__"), np.uint8)
    outside = ~np.logical_xor.accumulate(codes == ord('"'))
    steps = np.zeros(256, np.int8)
    steps[list(b"[{")], steps[list(b"]}")] = 1, -1
    depths = np.cumsum(steps[codes] * outside, dtype=np.int16)
    commas = (codes == ord(",")) & outside & (depths == depth)
    if commas.any():
        yield len(text) - 1 - int(commas[::-1].argmax())


def _document(text: bytes) -> JsonPiece | list[Event]:
    try:
        # The profiler copies the names of Python functions from memory that may since have been freed.
        found: JsonPiece | list[Event] = _DOCUMENT.decode(text if text.isascii() else text.decode(errors="replace"))
    except msgspec.DecodeError as error:
        if "truncated" in str(error):
            raise
        found = _DOCUMENT.decode(mended(text.decode(errors="replace")))
    return found


def _decode(text: bytes, path: Path) -> JsonPiece:
    try:
        found = _document(text)
    except msgspec.ValidationError as error:
        raise not_a_trace(path, re.sub(r"\[\d+\]", "[]", str(error))) from error
    except RecursionError as error:
        raise not_a_trace(path, "it is nested too deeply") from error
    piece = found if isinstance(found, JsonPiece) else JsonPiece(found)
    if piece.events and not any(event.ph not in (None, _MARKER) for event in piece.events):
        raise not_a_trace(path, "its list holds no events")
    return piece

"""The events of the API, and how they are found among the lines of a server-sent stream."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any, Literal

import msgspec

LONGEST_ERROR = 2**14
_LONGEST_LINE = 2**24


class Delta(msgspec.Struct, gc=False):
    role: Any = None
    content: Any = None
    reasoning: Any = None
    reasoning_content: Any = None
    tool_calls: Any = None
    function_call: Any = None
    refusal: Any = None


class StreamChoice(msgspec.Struct, gc=False):
    text: str | None = None
    delta: Delta | None = None
    finish_reason: str | None = None
    token_ids: Any = None  # vLLM's, if it is asked for them


class _Details(msgspec.Struct, gc=False):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class TokenUsage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    reasoning_tokens: int | None = None  # SGLang's place for them
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None


class StreamEvent(msgspec.Struct, gc=False):
    choices: list[StreamChoice] | None = None
    usage: TokenUsage | None = None
    error: Any = None
    object: Any = None  # older vLLM and SGLang set it to "error", beside a message
    message: Any = None


decode_event = msgspec.json.Decoder(StreamEvent).decode
_Found = StreamEvent | Literal["[DONE]"]


class EventReader:
    """What is not the API's is skipped: comments, plain text, and events of other names. A fault is an error event."""

    def __init__(self) -> None:
        self.between_events = True
        self.unread = b""  # of an event whose JSON takes several lines, or is broken
        self.stray = b""  # the first line that no event stream would have
        self._rest = b""  # of a line
        self._name = b""  # of the event under way
        self._after_return = False

    def read(self, data: bytes) -> Iterator[_Found]:
        if self._after_return:  # a packet may end between the two bytes of a line's end
            data = data.removeprefix(b"\n")
        data, self._after_return = self._rest + data, data.endswith(b"\r")
        lines = data.splitlines()
        self._rest = b"" if data.endswith((b"\n", b"\r")) or not lines else lines.pop()
        if len(self._rest) + len(self.unread) > _LONGEST_LINE:
            yield StreamEvent(error="an event is over 16 MiB long")
        for line in lines:
            if not line:
                self._name = b""
            elif found := self._read_line(line):
                yield found
        self.between_events = not (self._rest or self.unread or self._name or self._after_return)

    def read_rest(self) -> Iterator[_Found]:
        """A last line with no end."""
        return self.read(b"\n" if self._rest else b"")

    def _read_line(self, line: bytes) -> _Found | None:
        field, _, value = line.removeprefix(b"\xef\xbb\xbf").partition(b":")
        if field == b"data":
            return self._read_data(value.strip())
        if field == b"event":
            self._name = value.strip()
        elif field == b"error":  # llama.cpp's
            return StreamEvent(error=error_text(value) or "error")
        elif field not in (b"", b"id", b"retry") and not self.stray:
            self.stray = line[:LONGEST_ERROR]
        return None

    def _read_data(self, value: bytes) -> _Found | None:
        if value == b"[DONE]":
            return "[DONE]"
        if self._name == b"error":
            return StreamEvent(error=error_text(value) or "error")
        if self._name not in (b"", b"message"):  # a few servers name the API's own events
            event = _parsed(value)
            return event if event and event.choices is not None else None
        if not self.unread and not value.startswith(b"{"):
            return None
        is_first_line, self.unread = not self.unread, self.unread + value
        if event := _parsed(self.unread):
            self.unread = b""
        elif not is_first_line and value.startswith(b'{"'):  # the next event has begun
            return StreamEvent(error=not_json(self.unread))
        return event


def _parsed(data: bytes) -> StreamEvent | None:
    """It may not be strict UTF-8."""
    try:
        return decode_event(data)
    except (ValueError, RecursionError):
        with contextlib.suppress(ValueError, RecursionError):
            return msgspec.convert(json.loads(data.decode(errors="replace")), StreamEvent, strict=False)
    return None


def not_json(data: bytes) -> str:
    return f"an event is not the API's JSON: {error_text(data)}"


def error_text(body: bytes) -> str:
    """What a server says in an error's body."""
    text = body[:LONGEST_ERROR].decode(errors="replace").strip()
    try:
        return error_message(json.loads(text))
    except (ValueError, RecursionError):
        return text


def error_message(error: Any) -> str:
    while isinstance(error, dict) and (inner := error.get("error") or error.get("message") or error.get("detail")):
        error = error.get("message") or inner
    return str(error)[:LONGEST_ERROR]

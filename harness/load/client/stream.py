"""An answer's server-sent events: when each token came, how many there were, and whether it is whole."""

import contextlib
import json
import struct
from time import monotonic_ns
from typing import Any

import msgspec

from harness.analysis.runfolder.load import Failure

_CHUNK = struct.Struct("<IH")  # runfolder.load_requests.CHUNK
_LONGEST_GAP_US, _MOST_CHUNK_TOKENS, _MOST_COUNT = 2**32 - 1, 2**16 - 1, 2**31 - 1
_LONGEST_LINE = 2**24
LONGEST_ERROR = 2**14


class _Delta(msgspec.Struct, gc=False):
    role: Any = None
    content: Any = None
    reasoning: Any = None
    reasoning_content: Any = None
    tool_calls: Any = None
    function_call: Any = None
    refusal: Any = None


class _Choice(msgspec.Struct, gc=False):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Details(msgspec.Struct, gc=False):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Event(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    object: Any = None  # older vLLM and SGLang set it to "error", beside a message
    message: Any = None


_decode = msgspec.json.Decoder(_Event).decode


class Answer:
    """What has come of one request so far. Times are the monotonic clock's."""

    def __init__(self, asked_tokens: int) -> None:
        self._asked_tokens = asked_tokens
        self.times_ns: list[int] = []  # of the chunks that held tokens
        self.finish_reason: str | None = None
        self.failure: Failure | None = None
        self.error: str | None = None
        self.http_status: int | None = None
        self.over = False  # it has failed, or the end mark has come
        self._usage: _Usage | None = None
        self._totals: list[int] = []  # the tokens so far, at each chunk that said
        self.has_ended = False  # by its end mark, or with all the tokens that were asked for
        self._ended_ns = 0
        self._rest = b""  # of a line
        self._data = b""  # of an event whose JSON takes several lines
        self._other = b""  # the first text that is no event

    def feed(self, data: bytes, now_ns: int) -> None:
        if data[-2:] == b"\n\n" and data[:5] == b"data:" and not (self._rest or self._data):  # most often, one event
            try:
                event = _decode(data[5:])
            except (ValueError, RecursionError):
                pass
            else:
                return self._take(event, now_ns)
        data = self._rest + data
        lines = data.splitlines()
        self._rest = b"" if data.endswith((b"\n", b"\r")) or not lines else lines.pop()
        if len(self._rest) + len(self._data) > _LONGEST_LINE:
            self.fail("stream_error", "an event is over 16 MiB long")
        for line in filter(None, lines):
            if not self.over and (found := self._parse(line, now_ns)):
                self._take(found, now_ns)

    def _take(self, event: _Event, now_ns: int) -> None:
        usage = event.usage
        if usage:
            self._usage = usage
        if choices := event.choices:
            choice = choices[0]
            delta = choice.delta
            total = usage.completion_tokens if usage else None
            if (
                choice.text
                or (delta and (delta.content or _other_tokens(delta)))
                or (total and self._is_silent_token(total, choice))
            ):
                self.times_ns.append(now_ns)
                if total:
                    self._totals.append(total)
            if choice.finish_reason:
                self.finish_reason, self._ended_ns = choice.finish_reason, now_ns
        if error := event.error or (event.object == "error" and (event.message or "error")):
            self.fail("stream_error", _message(error))

    def fail(self, failure: Failure, error: str) -> None:
        if not self.failure:
            self.failure, self.error, self.over = failure, error, True

    def end(self) -> None:
        """The body has ended in good order. An answer with all the tokens that were asked for needs no end mark."""
        self._take_rest()
        if self.times_ns and self.output_tokens >= self._asked_tokens:
            self.has_ended = True
        self.close("cut", "the stream ended before the answer did")

    def close(self, failure: Failure, error: str) -> None:
        """Nothing more will come. It is this failure if the answer had not ended."""
        self._take_rest()
        if not self.has_ended and not self.finish_reason:
            if self.not_a_stream:
                self.fail("stream_error", f"the answer is no event stream: {error_text(self._other)}")
            self.fail(failure, error)
        elif self._data:
            self.fail("stream_error", f"an event is not the API's JSON: {error_text(self._data)}")
        elif self.finish_reason in ("abort", "error"):
            self.fail("stream_error", f"the server ended it with the reason {self.finish_reason}")
        elif not self.times_ns and self.counted_output_tokens and self._ended_ns:  # none of its tokens has text
            self.times_ns.append(self._ended_ns)
        elif not self.times_ns:
            self.fail("empty", "the answer has no token")

    @property
    def not_a_stream(self) -> bool:
        return bool(self._other) and not (self.times_ns or self.finish_reason or self.has_ended)

    @property
    def counted_prompt_tokens(self) -> int | None:
        return _count(self._usage.prompt_tokens) or None if self._usage else None

    @property
    def counted_output_tokens(self) -> int | None:
        return _count(self._usage.completion_tokens) or None if self._usage else None

    @property
    def output_tokens(self) -> int:
        """Without the server's count, a chunk is one token, unless the answer says that it reached its limit."""
        at_limit = self._asked_tokens if self.times_ns and self.finish_reason == "length" else 0
        return self.counted_output_tokens or max(len(self.times_ns), at_limit)

    @property
    def cached_tokens(self) -> int | None:
        details = self._usage.prompt_tokens_details if self._usage else None
        return _count(details.cached_tokens) if details else None

    def packed_chunks(self, tokens: int) -> tuple[bytes, int, bool]:
        """The chunks as the run folder keeps them, their number, and whether `tokens` had to be spread over them."""
        times, totals = self.times_ns, self._totals
        counted = len(totals) == len(times) and totals[-1:] == [tokens]
        if counted and len(totals) > 1 and totals[0] == tokens:  # each chunk repeats the final count
            counted = False
        if not counted:
            totals = [-(-tokens * place // len(times)) for place in range(1, len(times) + 1)]
        packed, pack, before, before_ns = [], _CHUNK.pack, 0, times[0] if times else 0
        for time_ns, total in zip(times, totals, strict=True):
            if total > before:
                gap_us, new = (time_ns - before_ns) // 1000, total - before
                if gap_us > _LONGEST_GAP_US or new > _MOST_CHUNK_TOKENS:
                    gap_us, new = min(gap_us, _LONGEST_GAP_US), min(new, _MOST_CHUNK_TOKENS)
                packed.append(pack(gap_us, new))
                before, before_ns = total, time_ns
        return b"".join(packed), len(packed), bool(times) and not counted and tokens != len(times)

    def _take_rest(self) -> None:
        rest, self._rest = self._rest, b""
        if rest and not self.failure:
            self.feed(rest + b"\n", monotonic_ns())

    def _is_silent_token(self, total: int, choice: _Choice) -> bool:
        """A token with no text, such as half a character. Only a count on every chunk reveals it."""
        if self.finish_reason:
            return False
        if self.times_ns:
            return bool(self._totals) and total > self._totals[-1]
        return not (choice.finish_reason or (choice.delta and choice.delta.role))

    def _parse(self, line: bytes, now_ns: int) -> _Event | None:
        """None for the end mark, a comment or another field. JSON may take several lines, or not be strict UTF-8."""
        name, _, value = line.removeprefix(b"\xef\xbb\xbf").partition(b":")
        if name == b"data" and value.strip() == b"[DONE]":
            self.has_ended, self.over, self._ended_ns = True, True, self._ended_ns or now_ns
        elif name == b"data" and value.strip():
            with contextlib.suppress(ValueError, RecursionError):
                if not self._data:
                    return _decode(value)
            self._data += value
            try:
                event = msgspec.convert(json.loads(self._data.decode(errors="replace")), _Event, strict=False)
            except (ValueError, RecursionError):
                if self._data != value and value.lstrip().startswith(b'{"'):  # the next event has begun
                    self.fail("stream_error", f"an event is not the API's JSON: {error_text(self._data)}")
                return None
            self._data = b""
            return event
        elif name == b"error":  # llama.cpp's
            self.fail("stream_error", error_text(value))
        elif name not in (b"", b"data", b"event", b"id", b"retry") and not self._other:
            self._other = line[:LONGEST_ERROR]
        return None


def error_text(body: bytes) -> str:
    """What a server says in an error's body."""
    text = body[:LONGEST_ERROR].decode(errors="replace").strip()
    try:
        return _message(json.loads(text))
    except (ValueError, RecursionError):
        return text


def _message(error: Any) -> str:
    while isinstance(error, dict) and (inner := error.get("error") or error.get("message") or error.get("detail")):
        error = error.get("message") or inner
    return str(error)[:LONGEST_ERROR]


def _other_tokens(delta: _Delta) -> bool:
    return bool(delta.reasoning or delta.reasoning_content or delta.tool_calls or delta.function_call or delta.refusal)


def _count(value: int | None) -> int | None:
    return value if value is not None and 0 <= value <= _MOST_COUNT else None

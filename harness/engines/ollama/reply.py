"""One streamed answer of /api/generate, and what its figures mean."""

import hashlib
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypeGuard

from harness.analysis.runfolder.records import Request

_NS_PER_MS = 1e6
_LARGEST = 2**53


@dataclass(frozen=True)
class ReplyChunk:
    """One line of the stream. It may hold several tokens, or none."""

    arrived_ns: int
    fields: dict[str, Any]

    @property
    def text(self) -> str:
        return "".join(part for key in ("thinking", "response") if isinstance(part := self.fields.get(key), str))


@dataclass(frozen=True)
class Reply:
    prompt: str
    sent_ns: int
    chunks: list[ReplyChunk]  # the last one says `done`, and carries the server's figures

    def figure(self, key: str) -> int | None:
        """A count, or a duration in ns. Which of them a server gives depends on its version."""
        value = self.chunks[-1].fields.get(key)
        return int(value) if _is_figure(value) else None

    def fault(self) -> str | None:
        """Why the figures cannot be believed."""
        for key, value in self.chunks[-1].fields.items():
            if key.endswith(("_count", "_duration")) and value is not None and not _is_figure(value):
                return f"its {key} is {value!r}"
        if self.figure("eval_count") is None and self.figure("total_duration") is None:
            return "it has no token counts or timings"
        return None

    @property
    def first(self) -> ReplyChunk:
        return next((chunk for chunk in self.chunks if chunk.text), self.chunks[-1])

    def made_ns(self, chunk: ReplyChunk) -> int:
        """When the server made a chunk, which is before a busy client reads it."""
        try:
            stamp = round(datetime.fromisoformat(chunk.fields["created_at"]).timestamp() * 1e9)
        except (KeyError, TypeError, ValueError, OverflowError, OSError):
            return chunk.arrived_ns
        return stamp if self.sent_ns <= stamp <= chunk.arrived_ns else chunk.arrived_ns

    def request(self) -> Request:
        last, text = self.chunks[-1], "".join(chunk.text for chunk in self.chunks)
        tokens = self.figure("eval_count")
        # The stream's span is too short when text is held back; eval_duration may leave out sampling.
        decode_ns = max(last.arrived_ns - self.first.arrived_ns, self.figure("eval_duration") or 0)
        reason = last.fields.get("done_reason")
        return Request(
            prompt_tokens=self.figure("prompt_eval_count"),
            output_tokens=tokens,
            ttft_ms=(self.first.arrived_ns - self.sent_ns) / _NS_PER_MS,
            tpot_ms=decode_ns / _NS_PER_MS / (tokens - 1) if tokens and tokens > 1 else None,
            e2e_ms=(last.arrived_ns - self.sent_ns) / _NS_PER_MS,
            done_reason=reason if isinstance(reason, str) else None,
            cached_tokens=self.figure("prompt_eval_cached_count"),
            load_ms=self._ms("load_duration"),
            prefill_ms=self._ms("prompt_eval_duration"),
            decode_ms=self._ms("eval_duration"),
            total_ms=self._ms("total_duration"),
            output_digest=hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16],
            input_text=self.prompt,
            output_text=text,
        )

    def _ms(self, key: str) -> float | None:
        duration_ns = self.figure(key)
        return duration_ns / _NS_PER_MS if duration_ns else None


def _is_figure(value: Any) -> TypeGuard[float]:
    return type(value) in (int, float) and bool(0 <= value < _LARGEST)

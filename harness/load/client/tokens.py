"""How many tokens an answer had, and which of its chunks brought them."""

import struct
from itertools import accumulate
from typing import NamedTuple

from harness.load.client.events import TokenUsage
from harness.load.client.textsize import can_hold, most_tokens

_CHUNK = struct.Struct("<IH")  # runfolder.load_requests.CHUNK
_LONGEST_GAP_US, _MOST_CHUNK_TOKENS, _MOST_COUNT = 2**32 - 1, 2**16 - 1, 2**31 - 1
_TOKENS_A_LETTER = 0.6  # prose can hold fewer


class PackedChunks(NamedTuple):
    """An answer's chunks as the run folder keeps them. The other fields are its row's."""

    data: bytes = b""
    chunks: int = 0
    spread: bool = False
    first_tokens: int | None = None
    hidden_tokens: bool = False


class TokenCount:
    """What the stream has said so far. Each chunk adds its time, and the server's count or else its text."""

    def __init__(self, asked: int) -> None:
        self.asked = asked
        self.times_ns: list[int] = []
        self.counts: list[int] = []
        self.texts: list[str] = []
        self.reasoning_chunks = 0
        self.usage: TokenUsage | None = None  # the latest

    @property
    def prompt(self) -> int | None:
        return _valid(self.usage.prompt_tokens) or None if self.usage else None

    @property
    def cached(self) -> int | None:
        details = self.usage.prompt_tokens_details if self.usage else None
        return _valid(details.cached_tokens) if details else None

    @property
    def reported(self) -> int | None:
        """All output tokens by the server's count, its reasoning included. None if the stream shows more."""
        count = _valid(self._completion + self._reasoning_beside)
        return count if count and not self._shows_more_than(count) else None

    @property
    def has_reasoning(self) -> bool:
        return bool(self.reasoning_chunks or self._reasoning)

    @property
    def seen(self) -> int:
        """The fewest that the chunks can have held: one for each, and one for each word."""
        return max(len(self.times_ns), _words(self.texts))

    def estimate(self, *, reached_limit: bool) -> int:
        """For want of a whole count. An answer that says it reached its limit did, if its text can hold as much."""
        fewest = max(len(self.times_ns), min(self.seen, self.asked))
        if self._completion:  # which leaves out the reasoning
            fewest = max(fewest, self._completion + _fewest_tokens(self.texts[: self.reasoning_chunks]))
        if reached_limit and self.times_ns and not self._text_is_too_short(self.asked):
            return max(fewest, self.asked)
        return fewest

    def pack(self, tokens: int) -> PackedChunks:
        """Tokens that were made before any was streamed go with the first chunk."""
        times, unstreamed = self.times_ns, self._unstreamed_reasoning
        if not times:
            return PackedChunks()
        totals = self._counted_totals(tokens, unstreamed)
        hidden = bool(unstreamed) and len(times) == 1
        spread = not totals and tokens - unstreamed != len(times)
        if not totals:
            totals = self._estimated_totals(tokens, unstreamed)
            hidden |= spread and bool(self.reported) and self._text_is_too_short(tokens - unstreamed)
        packed, pack, before, before_ns = [], _CHUNK.pack, 0, times[0]
        for time_ns, total in zip(times, totals, strict=True):
            if total > before:
                gap_us, new = (time_ns - before_ns) // 1000, total - before
                if gap_us > _LONGEST_GAP_US or new > _MOST_CHUNK_TOKENS:
                    gap_us, new = min(gap_us, _LONGEST_GAP_US), min(new, _MOST_CHUNK_TOKENS)
                packed.append(pack(gap_us, new))
                before, before_ns = total, time_ns
        return PackedChunks(b"".join(packed), len(packed), spread, min(max(totals[0], 1), tokens), hidden)

    @property
    def _completion(self) -> int:
        last = (_valid(self.usage.completion_tokens) or 0) if self.usage else 0
        counts_each_alone = last < len(self.counts) == len(self.times_ns)  # a running count is at least its chunks
        return sum(self.counts) if counts_each_alone else last

    @property
    def _reasoning(self) -> int:
        """By the server's word, or else what its total has beyond the prompt and the completion."""
        if not (usage := self.usage):
            return 0
        details = usage.completion_tokens_details
        named = _valid((details and details.reasoning_tokens) or usage.reasoning_tokens or 0)
        return named or self._beyond_completion or 0

    @property
    def _beyond_completion(self) -> int | None:
        """None if the server gives no total. Some gateways count cached tokens apart from the prompt."""
        usage = self.usage
        if not (usage and usage.total_tokens and usage.prompt_tokens) or usage.completion_tokens is None:
            return None
        beyond = _valid(usage.total_tokens - usage.prompt_tokens - usage.completion_tokens) or 0
        return 0 if beyond == self.cached else beyond

    @property
    def _reasoning_beside(self) -> int:
        """OpenAI counts reasoning inside `completion_tokens`, and others beside it."""
        if not (reasoning := self._reasoning):
            return 0
        completion, beyond = self._completion, self._beyond_completion
        cannot_be_inside = reasoning > completion or len(self.times_ns) >= completion + reasoning
        adds_up = completion + reasoning == self.asked if beyond is None else beyond >= reasoning
        return reasoning if cannot_be_inside or adds_up else 0

    @property
    def _unstreamed_reasoning(self) -> int:
        """Reasoning may also come within the content, which then holds more than the rest of the count."""
        reasoning = self._reasoning
        if not reasoning or self.reasoning_chunks or self.seen > (self.reported or 0) - reasoning:
            return 0
        return reasoning

    def _shows_more_than(self, count: int) -> bool:
        """As where reasoning is streamed and counted nowhere. A gateway that types letter by letter shows no more."""
        chunks, most = len(self.times_ns), count + 1
        if not self.reasoning_chunks:
            return chunks > most and _words(self.texts) > most
        if len(self.texts) != chunks:
            return chunks > most
        return self.seen > most and _fewest_tokens(self.texts) > most

    def _counted_totals(self, tokens: int, unstreamed: int) -> list[int]:
        """The tokens so far at each chunk. Empty unless every chunk had a count, and they lead to `tokens`."""
        counts = self.counts
        if len(counts) != len(self.times_ns):
            return []
        repeats_final_count = len(counts) > 1 and counts[0] == counts[-1]
        if counts[-1] == tokens and not repeats_final_count:
            return counts
        if counts[-1] + unstreamed == tokens and not repeats_final_count:
            return [unstreamed + count for count in counts]
        if sum(counts) + unstreamed == tokens:
            return list(accumulate(counts, initial=unstreamed))[1:]
        return []

    def _estimated_totals(self, tokens: int, unstreamed: int) -> list[int]:
        """Each chunk has at least one, and the rest go by the lengths of the chunks' texts."""
        chunks, streamed = len(self.times_ns), tokens - unstreamed
        if streamed <= chunks or len(self.texts) != chunks:
            return [unstreamed - (-streamed * place // chunks) for place in range(1, chunks + 1)]
        lengths = list(accumulate(map(len, self.texts)))
        totals, total = [], 0
        for place, length in enumerate(lengths, 1):
            by_text, most = streamed * length // lengths[-1], streamed - (chunks - place)
            total = min(max(by_text, total + 1), most)
            totals.append(unstreamed + total)
        return totals

    def _text_is_too_short(self, streamed: int) -> bool:
        """Then some tokens never came, as where reasoning is hidden or summarized."""
        if len(self.texts) != len(self.times_ns):
            return not self.texts
        thoughts = slice(self.reasoning_chunks)
        is_summary = self.reasoning_chunks > 0 and not can_hold(
            self.texts[thoughts], self.times_ns[thoughts], self._reasoning
        )
        return is_summary or not can_hold(self.texts, self.times_ns, streamed)


def _words(texts: list[str]) -> int:
    return len("".join(texts).split())


def _fewest_tokens(texts: list[str]) -> int:
    is_typed_by_letter = most_tokens("".join(texts)) < _TOKENS_A_LETTER * len(texts)
    return _words(texts) if is_typed_by_letter else max(_words(texts), len(texts))


def _valid(count: int | None) -> int | None:
    return count if count is not None and 0 <= count <= _MOST_COUNT else None

"""Whether the times of each answer's chunks show the server's pace, and how many tokens they time.

Chunks that came together are one piece. A server's pieces are small: a token, or what one speculating step accepted.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from harness.analysis.base.errors import HarnessError
from harness.analysis.runfolder.load import ClientHealth
from harness.analysis.schema.serving import TpotUnknown

if TYPE_CHECKING:
    import pandas as pd

STREAM_COLUMNS = ["sent_ns", "first_ns", "last_ns", "output_tokens", "first_tokens", "hidden_tokens"]
STREAM_COLUMNS += ["chunks", "chunks_spread", "first_chunk"]

_KNOWN, _HELD_BACK, _READ_LATE, _HIDDEN_TOKENS = range(4)
_TOGETHER_US = 250  # no engine's step is this short
# In chunks. A speculating server may send each token of a step as one, but an answer's first step makes one token.
_BIG_FIRST_PIECE, _BIG_PIECE, _HUGE_PIECE = 6, 8, 16
_FEW_PIECES = 5
_FAST_TOKEN_MS, _FAST_START_MS = 1.0, 25.0  # an answer that ends within these was never held for long
_RUSHED_SHARE = 0.05  # of an answer's whole time
_SHORT_ANSWER = 8  # so few tokens may come together by chance

_PIECE = np.dtype([("gap_us", "<u4"), ("tokens", "<u4")])

_Flags = NDArray[np.bool_]
_Counts = NDArray[np.int32]


@dataclass(frozen=True)
class StreamPieces:
    """One entry per request."""

    first_tokens: _Counts  # that had been made when its first piece came
    doubt: NDArray[np.int8]

    @classmethod
    def of(cls, requests: "pd.DataFrame", completed: _Flags, folder: Path | None, client: ClientHealth | None) -> Self:
        """`requests` has STREAM_COLUMNS. With no `folder` of chunks, each is taken for a piece."""
        streams = _Streams.of(requests, completed, folder)
        bunched = streams.bunched()
        client_stalled = _stall_ms(client) >= streams.piece_ms() / 2  # it then finds as much waiting as a proxy brings

        doubt = np.full(len(requests), _KNOWN, np.int8)
        doubt[bunched & ~client_stalled] = _HELD_BACK
        doubt[bunched & client_stalled & streams.at_once()] = _READ_LATE
        doubt[completed & requests["hidden_tokens"].to_numpy(bool)] = _HIDDEN_TOKENS
        return cls(streams.first_tokens, doubt)

    @property
    def is_unknown(self) -> _Flags:
        return np.asarray(self.doubt != _KNOWN)

    def part(self, places: slice | NDArray[np.intp]) -> "StreamPieces":
        return StreamPieces(self.first_tokens[places], self.doubt[places])

    def unknown_counts(self) -> TpotUnknown | None:
        counts = np.bincount(self.doubt, minlength=4).tolist()
        if counts[_KNOWN] == len(self.doubt):
            return None
        return TpotUnknown(
            held_back=counts[_HELD_BACK], read_late=counts[_READ_LATE], hidden_tokens=counts[_HIDDEN_TOKENS]
        )


def later_pieces(requests: "pd.DataFrame", folder: Path) -> Iterator[NDArray[np.void]]:
    """The pieces after each of these completed answers' first, in batches: each one's gap, and its tokens."""
    streams = _Streams.of(requests, np.ones(len(requests), bool), None)
    too_fast = streams.too_fast_to_be_held()
    for at, firsts, batch in streams.batches(requests, folder):
        is_first = np.zeros(len(batch), bool)
        is_first[firsts] = True
        is_apart = (batch["gap_us"] >= _TOGETHER_US) | np.repeat(too_fast[at], streams.chunks[at])
        starts = np.flatnonzero(is_first | is_apart)
        pieces = np.empty(len(starts), _PIECE)
        for name in ("gap_us", "tokens"):
            pieces[name] = np.add.reduceat(batch[name], starts, dtype=np.uint32)
        yield pieces[~is_first[starts]]


def _stall_ms(client: ClientHealth | None) -> float:
    """Any busy machine has one long stall, so the longest counts for less."""
    if not client:
        return 0
    return max(client["loop_lag_p99_ms"] or 0, (client["loop_lag_max_ms"] or 0) / 2)


@dataclass
class _Streams:
    tokens: _Counts  # 0 for a request that failed, or that no client saw
    chunks: _Counts
    whole_ms: NDArray[np.float32]  # from its sending to its last token
    streaming_ms: NDArray[np.float32]  # from its first token to its last
    pieces: _Counts
    first_chunks: _Counts  # these two are of its first piece
    first_tokens: _Counts

    @classmethod
    def of(cls, requests: "pd.DataFrame", completed: _Flags, folder: Path | None) -> Self:
        def until_last_ms(start: str) -> NDArray[np.float32]:
            return np.asarray((requests["last_ns"] - requests[start]).to_numpy(np.float32, na_value=0) / 1e6)

        chunks = requests["chunks"].to_numpy(np.int32)
        streams = cls(
            tokens=np.where(completed & (chunks > 0), requests["output_tokens"].to_numpy(np.int32), 0),
            chunks=chunks,
            whole_ms=until_last_ms("sent_ns"),
            streaming_ms=until_last_ms("first_ns"),
            pieces=np.maximum(chunks, 1),
            first_chunks=np.ones(len(chunks), np.int32),
            first_tokens=requests["first_tokens"].to_numpy(np.int32, na_value=1, copy=True),
        )
        if folder:
            with contextlib.suppress(HarnessError):  # which is told where ITL needs the file
                streams._find_pieces(requests, folder)
        return streams

    def at_once(self) -> _Flags:
        """In one piece, or in a rush after a long wait, since a hiccup on the way can split one."""
        rushed = self.streaming_ms < np.minimum(_RUSHED_SHARE * self.whole_ms, _FAST_TOKEN_MS * self.tokens)
        return np.asarray((self.pieces == 1) | (rushed & self._mostly_together()))

    def bunched(self) -> _Flags:
        """The answers that came all at once, or in pieces too big to be the server's steps."""
        several = self.tokens > 1
        bunched = several & (self.at_once() | self._in_big_pieces())
        if 2 * bunched.sum() > several.sum():  # it is this route's habit, so the doubtful ones were held too
            return np.asarray(bunched | (several & self._mostly_together()))
        return np.asarray(bunched & (self.tokens >= _SHORT_ANSWER))

    def piece_ms(self) -> NDArray[np.floating]:
        """About how long its first piece took to make, or its mean one if that is bigger."""
        share = np.maximum(self.first_chunks / np.maximum(self.chunks, 1), 1 / self.pieces)
        return np.asarray(share * self.whole_ms)

    def _in_big_pieces(self) -> _Flags:
        per_piece = self.chunks / self.pieces
        begins_big = (self.first_chunks >= _BIG_FIRST_PIECE) & (
            (per_piece >= _BIG_FIRST_PIECE) | (2 * self.first_chunks >= self.chunks)
        )
        few_and_big = (self.pieces <= _FEW_PIECES) & (per_piece >= _BIG_PIECE)
        return np.asarray(begins_big | few_and_big | (per_piece >= _HUGE_PIECE))

    def _mostly_together(self) -> _Flags:
        return np.asarray(self.chunks >= 3 * self.pieces)

    def too_fast_to_be_held(self) -> _Flags:
        """By its own time or by the whole load's, since a busy machine delays any single request."""
        spare_ms = _FAST_START_MS + _FAST_TOKEN_MS * self.tokens - self.whole_ms
        return np.asarray((spare_ms > 0) | (spare_ms[self.tokens > 1].sum() > 0))

    def batches(
        self, requests: "pd.DataFrame", folder: Path
    ) -> Iterator[tuple[NDArray[np.intp], NDArray[np.int64], NDArray[np.void]]]:
        """Some answers of several tokens, the places in a batch where their chunks begin, and that batch."""
        from harness.analysis.runfolder.load_requests import read_chunks  # a bare trace does not pay for pandas

        places = np.flatnonzero(self.tokens > 1)
        places = places[np.argsort(requests["first_chunk"].to_numpy()[places], kind="stable")]
        ends, done, chunks_done = np.cumsum(self.chunks[places], dtype=np.int64), 0, 0
        for batch in read_chunks(folder, requests[["first_chunk", "chunks"]].iloc[places], firsts=True):
            until = int(np.searchsorted(ends, chunks_done + len(batch), side="right"))
            at = places[done:until]
            yield at, ends[done:until] - self.chunks[at] - chunks_done, batch
            done, chunks_done = until, chunks_done + len(batch)

    def _find_pieces(self, requests: "pd.DataFrame", folder: Path) -> None:
        # Older rows lack the first chunk's tokens. Their chunks have them, unless they were spread evenly.
        only_in_file = (requests["first_tokens"].isna() & ~requests["chunks_spread"]).to_numpy(bool)
        too_fast = self.too_fast_to_be_held()
        for at, firsts, batch in self.batches(requests, folder):
            self.first_tokens[at] = np.where(only_in_file[at], batch["tokens"][firsts], self.first_tokens[at])
            self._join_chunks(at, firsts, batch, too_fast[at])

    def _join_chunks(
        self, at: NDArray[np.intp], firsts: NDArray[np.int64], batch: NDArray[np.void], too_fast: _Flags
    ) -> None:
        """`batch` has the chunks of the requests `at`, which begin at its places `firsts`."""
        together = batch["gap_us"] < _TOGETHER_US
        together[firsts] = False
        joined = np.flatnonzero(together)
        owner = np.searchsorted(firsts, joined, side="right") - 1
        joined, owner = joined[~too_fast[owner]], owner[~too_fast[owner]]
        self.pieces[at] -= np.bincount(owner, minlength=len(at)).astype(np.int32)
        nth_joined = np.arange(len(joined)) - np.searchsorted(owner, owner) + 1
        in_first_piece = joined - firsts[owner] == nth_joined
        joined, owner = joined[in_first_piece], owner[in_first_piece]
        self.first_chunks[at] += np.bincount(owner, minlength=len(at)).astype(np.int32)
        self.first_tokens[at] += np.bincount(owner, batch["tokens"][joined], len(at)).astype(np.int32)

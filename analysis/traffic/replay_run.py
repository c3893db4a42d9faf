"""The requests that a run recorded, as traffic again: their conversations, think times and shared text."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

from harness.analysis.traffic.conversations import Opening, Piece
from harness.analysis.traffic.lengths import Shape, Turn
from harness.analysis.traffic.replay_cells import CellReader

_Key = tuple[int, int]  # a request's load and number


class SentRequest(NamedTuple):
    """What traffic needs of a `LoadRequest`."""

    load: int
    request: int
    planned_s: float
    end_s: float
    prompt_tokens: int  # with its history
    output_tokens: int  # to ask for
    answered_tokens: int  # that came, and are in the next turn's history
    conversation: int | None = None
    reusable_tokens: int | None = None
    reuses: int | None = None


def sent_request(row: Mapping[str, Any], cells: CellReader, planned_s: float, asked: Shape) -> SentRequest:
    """Of a row of `load_requests.csv`, with the replay reader's keys. A history is known by the server's counts."""
    conversation = cells.optional_count(row.get("conversation"))
    counted_tokens = None if conversation is None else cells.optional_count(row.get("prompttokens"))
    return SentRequest(
        load=cells.optional_count(row.get("load")) or 0,
        request=cells.optional_count(row.get("request")) or 0,
        planned_s=planned_s,
        end_s=cells.seconds(row["end ns"], 1e-9) if row.get("end ns") else planned_s,
        prompt_tokens=counted_tokens or asked.prompt_tokens or 1,
        output_tokens=asked.output_tokens,
        answered_tokens=cells.optional_count(row.get("outputtokens")) or 0,
        conversation=conversation,
        reusable_tokens=cells.optional_count(row.get("reusabletokens")),
        reuses=cells.optional_count(row.get("reuses")),
    )


def sent_again(requests: Iterable[SentRequest]) -> list[Opening]:
    """In order of time. The requests may come in any order, and some may be missing."""
    ordered = sorted(requests, key=lambda one: (one.planned_s, one.load, one.request))
    conversations: dict[tuple[int, bool, int], list[SentRequest]] = {}
    for one in ordered:
        key = (one.load, False, one.request) if one.conversation is None else (one.load, True, one.conversation)
        conversations.setdefault(key, []).append(one)
    with_history = {(one.load, one.request) for turns in conversations.values() for one in _with_history(turns)}
    texts = _Texts(ordered, with_history)
    return [Opening(turns[0].planned_s, _shape(turns, with_history, texts)) for turns in conversations.values()]


def _with_history(turns: list[SentRequest]) -> Iterator[SentRequest]:
    """Its last turns that had the answer before them. One that had not shares the text of those before it."""
    for one, before in pairwise(reversed(turns)):
        if one.reuses != before.request or (one.reusable_tokens or 0) <= before.prompt_tokens:
            return
        yield one


def _shape(turns: list[SentRequest], with_history: set[_Key], texts: "_Texts") -> Shape:
    later = []
    for before, one in pairwise(turns):
        think_s = round(max(one.planned_s - before.end_s, 0.0), 6)
        if (one.load, one.request) in with_history:
            new_tokens = max(one.prompt_tokens - before.prompt_tokens - before.answered_tokens, 1)
            later.append(Turn(Shape(new_tokens, one.output_tokens), think_s))
        else:
            later.append(Turn(texts.shape(one), think_s, has_history=False))
    return texts.shape(turns[0])._replace(later=tuple(later))


class _Texts:
    """A request's prompt is the start of the one that it reuses, and then a block of its own."""

    def __init__(self, requests: list[SentRequest], with_history: set[_Key]) -> None:
        self._requests = {(one.load, one.request): one for one in requests}
        self._reused = {(one.load, one.reuses) for one in requests if (one.load, one.request) not in with_history}
        self._pieces: dict[_Key, tuple[Piece, ...]] = {}

    def shape(self, one: SentRequest) -> Shape:
        pieces = self._of(one)
        blocks, ends = tuple(piece.name for piece in pieces), tuple(piece.end for piece in pieces)
        return Shape(one.prompt_tokens, one.output_tokens, blocks, ends)

    def _of(self, wanted: SentRequest) -> tuple[Piece, ...]:
        chain: dict[int, SentRequest] = {}  # back to one whose text is known
        one: SentRequest | None = wanted
        while one and (one.load, one.request) not in self._pieces and one.request not in chain:
            chain[one.request] = one
            one = None if one.reuses is None else self._requests.get((one.load, one.reuses))
        for one in reversed(chain.values()):
            self._pieces[one.load, one.request] = self._made(one)
        return self._pieces[wanted.load, wanted.request]

    def _made(self, one: SentRequest) -> tuple[Piece, ...]:
        pieces, start = [], 0
        if one.reuses is not None and (shared := min(one.reusable_tokens or 0, one.prompt_tokens)):
            missing = (Piece(_block(one.load, one.reuses), shared),)
            for name, end in self._pieces.get((one.load, one.reuses), missing):
                if start < shared:
                    start = min(end, shared)
                    pieces.append(Piece(name, start))
        if start < one.prompt_tokens and (one.load, one.request) in self._reused:
            pieces.append(Piece(_block(one.load, one.request), one.prompt_tokens))
        return tuple(pieces)


def _block(load: int, request: int) -> int:
    return load << 32 | request

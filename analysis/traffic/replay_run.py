"""The requests that a run recorded, as traffic again: their conversations, think times and shared text."""

from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

from harness.analysis.traffic.conversations import Piece
from harness.analysis.traffic.lengths import Shape, Turn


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


class Opening(NamedTuple):
    """A conversation, or an independent request."""

    time_s: float
    shape: Shape


def sent_again(requests: Iterable[SentRequest]) -> list[Opening]:
    """In order of time. The requests may come in any order, and some may be missing."""
    ordered = sorted(requests, key=lambda one: (one.planned_s, one.load, one.request))
    texts = _Texts(ordered)
    conversations: dict[tuple[int, bool, int], list[SentRequest]] = {}
    for one in ordered:
        key = (one.load, False, one.request) if one.conversation is None else (one.load, True, one.conversation)
        conversations.setdefault(key, []).append(one)
    return [Opening(turns[0].planned_s, _conversation(turns, texts)) for turns in conversations.values()]


def _conversation(turns: list[SentRequest], texts: "_Texts") -> Shape:
    later = []
    for before, one in pairwise(turns):
        think_s = round(max(one.planned_s - before.end_s, 0.0), 6)
        if _continues(one, before):
            new_tokens = max(one.prompt_tokens - before.prompt_tokens - before.answered_tokens, 1)
            later.append(Turn(Shape(new_tokens, one.output_tokens), think_s))
        else:
            later.append(Turn(texts.shape(one), think_s, has_history=False))
    return texts.shape(turns[0])._replace(later=tuple(later))


def _continues(one: SentRequest, before: SentRequest) -> bool:
    """Whether it had the answer before it in its prompt."""
    is_next = one.conversation is not None and one.conversation == before.conversation and one.reuses == before.request
    return is_next and (one.reusable_tokens or 0) > before.prompt_tokens


class _Texts:
    """A request's prompt is the start of the one that it reuses, and then a block of its own."""

    def __init__(self, requests: list[SentRequest]) -> None:
        self._requests = {(one.load, one.request): one for one in requests}
        self._reused = {(one.load, one.reuses) for one in requests if self._shares(one)}
        self._pieces: dict[tuple[int, int], tuple[Piece, ...]] = {}

    def shape(self, one: SentRequest) -> Shape:
        pieces = self._of(one)
        blocks, ends = tuple(piece.name for piece in pieces), tuple(piece.end for piece in pieces)
        return Shape(one.prompt_tokens, one.output_tokens, blocks, ends)

    def _shares(self, one: SentRequest) -> bool:
        """Other than by its history."""
        if one.reuses is None or not one.reusable_tokens:
            return False
        source = self._requests.get((one.load, one.reuses))
        return not (source and _continues(one, source))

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

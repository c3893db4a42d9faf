"""How much of each prompt an earlier request had: what a cache without a limit could hit."""

import heapq
from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from harness.analysis.traffic.arrivals import Traffic
from harness.analysis.traffic.conversations import Piece, PlannedTurn, planned_turns

_Request = TypeVar("_Request")


class PrefixTree(Generic[_Request]):
    """The texts of the requests so far."""

    def __init__(self) -> None:
        self._longest: dict[int, tuple[int, _Request]] = {}  # by a piece's name: its end, and who first had that much

    def add(self, request: _Request, pieces: Sequence[Piece], prompt_tokens: int) -> tuple[int, _Request | None]:
        """In order of arrival. Returns its reusable tokens, and the request that had them."""
        reusable_tokens, reuses = 0, None
        for name, end in pieces:
            known_end, holder = self._longest.get(name) or (0, None)
            if (common := min(known_end, end, prompt_tokens)) > reusable_tokens:
                reusable_tokens, reuses = common, holder
            if end > known_end:
                self._longest[name] = end, request
        return reusable_tokens, reuses


class TurnId(NamedTuple):
    conversation: int  # one of its traffic's numbers
    turn: int


class PlannedReuse(NamedTuple):
    request: TurnId
    reusable_tokens: int
    reuses: TurnId | None


def planned_reuse(traffic: Traffic) -> Iterator[PlannedReuse]:
    """Of each turn, in the order in which they would come if answers took no time."""
    tree = PrefixTree[TurnId]()
    for conversation, turn in in_planned_order(traffic):
        request = TurnId(conversation, turn.turn)
        yield PlannedReuse(request, *tree.add(request, turn.pieces, turn.prompt_tokens))


def in_planned_order(traffic: Traffic) -> Iterator[tuple[int, PlannedTurn]]:
    """With the numbers of their conversations. A closed loop's come one conversation after another."""
    waiting: list[tuple[float, int, PlannedTurn]] = []
    for place, number in enumerate(traffic.numbers):
        start_s = time_s = traffic.times_s[place] if traffic.times_s else 0.0
        while waiting and (waiting[0][0] <= start_s or not traffic.times_s):
            yield heapq.heappop(waiting)[1:]
        for turn in planned_turns(traffic.shape(place), number):
            time_s = max(time_s + turn.think_s, start_s + turn.due_s)
            heapq.heappush(waiting, (time_s, number, turn))
    while waiting:
        yield heapq.heappop(waiting)[1:]

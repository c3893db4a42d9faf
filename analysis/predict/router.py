"""Which replica gets each request."""

import heapq
import itertools
from typing import Literal

Router = Literal["round-robin", "least-loaded", "sticky"]


class RoundRobin:
    follows_answers = False

    def __init__(self, replicas: int) -> None:
        self._turns = itertools.cycle(range(replicas))

    def choose(self, now_s: float, continued_at: int | None) -> int:
        """`continued_at` is the replica of the request whose text this one continues."""
        return next(self._turns)

    def note_answer(self, replica: int, end_s: float) -> None:
        """Only for a router that `follows_answers`."""


class Sticky(RoundRobin):
    """A conversation stays where it began."""

    def choose(self, now_s: float, continued_at: int | None) -> int:
        return next(self._turns) if continued_at is None else continued_at


class LeastLoaded(RoundRobin):
    """The replica with the fewest requests under way."""

    follows_answers = True

    def __init__(self, replicas: int) -> None:
        self._under_way = [0] * replicas
        self._answers: list[tuple[float, int]] = []  # a heap of those whose ends it has not come to, by replica

    def choose(self, now_s: float, continued_at: int | None) -> int:
        while self._answers and self._answers[0][0] <= now_s:
            self._under_way[heapq.heappop(self._answers)[1]] -= 1
        number = self._under_way.index(min(self._under_way))
        self._under_way[number] += 1
        return number

    def note_answer(self, replica: int, end_s: float) -> None:
        heapq.heappush(self._answers, (end_s, replica))


_ROUTERS: dict[Router, type[RoundRobin]] = {"round-robin": RoundRobin, "least-loaded": LeastLoaded, "sticky": Sticky}


def new_router(name: Router, replicas: int) -> RoundRobin:
    return _ROUTERS[name](replicas) if replicas > 1 else RoundRobin(1)

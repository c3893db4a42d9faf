"""What a stage's prompts share with those of other conversations. Only the parent sees all of them."""

from bisect import bisect, bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from harness.analysis.runfolder.load import LoadRequest
from harness.analysis.traffic.arrivals import Traffic
from harness.analysis.traffic.lengths import Mix
from harness.analysis.traffic.reuse import PrefixTree, in_planned_order
from harness.config.promptentry import Prompt
from harness.load.client.messages import Order

_CHANCE_CHARACTERS = 64  # texts that agree for less have only a phrase in common


class _Shared(NamedTuple):
    request: int
    tokens: int = 0
    reuses: int | None = None
    share: float = 0.0  # of a file's prompt, whose tokens only the server can count


class Sharing:
    """It works through the plan only as far as requests have ended, since a closed loop's has no end."""

    def __init__(self, order: Order) -> None:
        traffic, self._found = order.traffic, dict[int, _Shared]()
        self._planned: Iterator[_Shared] | None = None
        if _has_blocks(traffic):
            self._planned = _by_blocks(traffic, order.first_requests)
        elif order.writer.given:
            self._planned = _by_text(order.writer.given, order.first_requests)

    def of(self, request: LoadRequest) -> tuple[int, int | None]:
        """Its reusable tokens, and the request that had them. A turn with a history knows them itself."""
        if request.reusable_tokens is not None:
            return request.reusable_tokens, request.reuses
        if not self._planned:
            return 0, None
        while request.request not in self._found:
            shared = next(self._planned)
            self._found[shared.request] = shared
        shared = self._found.pop(request.request)
        tokens = shared.tokens or int(shared.share * (request.prompt_tokens or 0))
        return min(tokens, request.prompt_tokens or tokens), shared.reuses if tokens else None


def _has_blocks(traffic: Traffic) -> bool:
    if isinstance(traffic.shapes, Mix):
        return bool(traffic.shapes.prefix_tokens)
    return any(shape.blocks or any(turn.shape.blocks for turn in shape.later) for shape in traffic.shapes)


def _by_blocks(traffic: Traffic, first_requests: Sequence[int]) -> Iterator[_Shared]:
    tree = PrefixTree[int]()
    for conversation, turn in in_planned_order(traffic):
        if not turn.has_history:
            request, pieces = first_requests[conversation] + turn.turn - 1, turn.pieces[: turn.blocks]
            yield _Shared(request, *tree.add(request, pieces, pieces[-1].end if pieces else 0))


def _by_text(prompts: Sequence[Prompt], first_requests: Sequence[int]) -> Iterator[_Shared]:
    """Each pass through the file shares as the first does, and nothing with another."""
    earlier: list[tuple[str, int]] = []  # sorted, so that the most alike are neighbours
    alike: list[tuple[int, int]] = []  # for each entry: the characters that it has in common, and with which
    for conversation, request in enumerate(first_requests):
        entry = conversation % len(prompts)
        text = prompts[entry].text
        if entry == len(alike):
            at = bisect(earlier, (text, entry))
            near = earlier[max(at - 1, 0) : at + 1]
            alike.append(max(((_in_common(text, other), number) for other, number in near), default=(0, 0)))
            earlier.insert(at, (text, entry))
        characters, other_entry = alike[entry]
        share = characters / len(text) if characters >= _CHANCE_CHARACTERS else 0.0
        yield _Shared(request, 0, first_requests[conversation - entry + other_entry], share)


def _in_common(one: str, other: str) -> int:
    return bisect_left(range(min(len(one), len(other))), True, key=lambda at: not other.startswith(one[: at + 1]))

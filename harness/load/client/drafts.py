"""The bodies of an order's requests."""

from collections import deque
from typing import NamedTuple

import msgspec

from harness.analysis.traffic.lengths import Shape
from harness.load.client.messages import Order
from harness.load.prompts import Content

_MOST_READY, _MOST_READY_BYTES = 256, 2**25


class TurnTokens(NamedTuple):
    """The parts of a prompt that has a history."""

    before: int  # the prompt before it, by the server's count
    answer: int  # 0 unless that was kept whole
    new: int  # as asked for; 0 for a file's text

    def reusable(self, prompt_tokens: int | None) -> int:
        """A template may leave out some of the answer, which the prompt's count then shows."""
        if not prompt_tokens:
            return self.before + self.answer
        kept = min(max(prompt_tokens - self.before - self.new, 0), self.answer)
        return min(self.before + kept, prompt_tokens)


class TurnRecord(NamedTuple):
    conversation: int
    turn: int
    turns: int
    tokens: TurnTokens | None = None


class PreparedRequest(NamedTuple):
    number: int
    shape: Shape  # of its whole prompt
    body: bytes
    turn: TurnRecord | None = None
    prompt: Content = ""  # if a turn may follow


class Drafts:
    """An order's first turns. They are written in spare time, so that a burst of long prompts leaves at once."""

    def __init__(self, order: Order) -> None:
        self.order, self.left = order, len(order.traffic.numbers)
        self._ready: deque[PreparedRequest] = deque()
        self._ready_bytes = 0
        while self.write_ahead():
            pass

    def write_ahead(self) -> bool:
        """Write one more, unless enough are ready."""
        if len(self._ready) >= min(self.left, _MOST_READY) or self._ready_bytes > _MOST_READY_BYTES:
            return False
        traffic = self.order.traffic
        place = len(traffic.numbers) - self.left + len(self._ready)
        self._ready.append(self._written(traffic.numbers[place], traffic.shape(place)))
        self._ready_bytes += len(self._ready[-1].body)
        return True

    def _written(self, number: int, shape: Shape) -> PreparedRequest:
        order, writer = self.order, self.order.writer
        shape = writer.own_shape(shape, number)
        prompt = writer.prompt(shape, number, order.salt)
        body = msgspec.json.encode(writer.request(prompt, shape, number))
        if not order.has_conversations:
            return PreparedRequest(number, shape, body)
        turn = TurnRecord(number, 1, 1 + len(shape.later))
        return PreparedRequest(order.first_requests[number], shape, body, turn, prompt)

    def take(self) -> PreparedRequest:
        if not self._ready:
            self.write_ahead()
        draft = self._ready.popleft()
        self.left, self._ready_bytes = self.left - 1, self._ready_bytes - len(draft.body)
        return draft

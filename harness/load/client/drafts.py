"""The bodies of an order's requests."""

from collections import deque
from typing import NamedTuple

import msgspec

from harness.analysis.traffic.lengths import Shape
from harness.load.client.messages import Order

_MOST_READY, _MOST_READY_BYTES = 256, 2**25


class PreparedRequest(NamedTuple):
    number: int
    shape: Shape
    body: bytes


class Drafts:
    """An order's requests in turn. They are written in spare time, so that a burst of long prompts leaves at once."""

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
        number = traffic.numbers[place]
        shape = self.order.writer.own_shape(traffic.shape(place), number)
        body = msgspec.json.encode(self.order.writer.body(shape, number, self.order.salt))
        self._ready.append(PreparedRequest(number, shape, body))
        self._ready_bytes += len(body)
        return True

    def take(self) -> PreparedRequest:
        if not self._ready:
            self.write_ahead()
        draft = self._ready.popleft()
        self.left, self._ready_bytes = self.left - 1, self._ready_bytes - len(draft.body)
        return draft

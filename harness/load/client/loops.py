"""When each of an order's requests leaves: at its planned time, or as soon as another has ended."""

import asyncio
from collections.abc import Coroutine
from time import monotonic_ns
from typing import Any

from harness.load.client.drafts import Drafts
from harness.load.client.messages import Stop
from harness.load.client.sending import Sender

_SPARE_NS = 2_000_000  # before a request is due, in which another may be written
_BATCH = 16  # of a backlog, which leave together
_AFTER_FAILURE_S = 0.05  # a closed loop would otherwise spin on a server that refuses at once


class Loops:
    """The tasks that send one order, from when it is made until none is `running`."""

    def __init__(self, drafts: Drafts, sender: Sender, start_ns: int) -> None:
        self._traffic, self._drafts, self._sender, self._start_ns = drafts.order.traffic, drafts, sender, start_ns
        self._tasks: set[asyncio.Task[Any]] = set()
        self._arrivals: asyncio.Task[Any] | None = None
        self._draining = False
        self.fault: BaseException | None = None  # the first that a task raised
        if self._traffic.concurrency:
            for _ in range(self._traffic.concurrency):
                self._spawn(self._closed_loop())
        else:
            self._arrivals = self._spawn(self._open_loop())

    @property
    def running(self) -> bool:
        return bool(self._tasks)

    def stop(self, how: Stop) -> None:
        self._draining = True
        for task in self._tasks:
            if how == "cancel" or task is self._arrivals:
                task.cancel()

    async def _open_loop(self) -> None:
        for place, time_s in enumerate(self._traffic.times_s):
            planned_ns = self._start_ns + round(time_s * 1e9)
            while monotonic_ns() + _SPARE_NS < planned_ns and self._drafts.write_ahead():
                await asyncio.sleep(0)
            draft = self._drafts.take()
            await _sleep_until(planned_ns)
            self._spawn(self._sender.send(draft, planned_ns))
            if planned_ns + _SPARE_NS > monotonic_ns() or not place % _BATCH:
                await asyncio.sleep(0)  # it leaves before the next is written; a backlog leaves in batches

    async def _closed_loop(self) -> None:
        await _sleep_until(self._start_ns)
        end_ns = self._start_ns + self._traffic.duration_s * 1e9
        while not self._draining and monotonic_ns() < end_ns and self._drafts.left:
            answer = await self._sender.send(self._drafts.take(), monotonic_ns())
            if answer.failure:
                await asyncio.sleep(_AFTER_FAILURE_S)

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._ended)
        return task

    def _ended(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and not self.fault:
            self.fault = task.exception()


async def _sleep_until(time_ns: int) -> None:
    while (left_ns := time_ns - monotonic_ns()) > 0:  # timers count whole milliseconds, and may fire early
        await asyncio.sleep(left_ns / 1e9)

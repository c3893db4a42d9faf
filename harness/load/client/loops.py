"""When each of an order's requests leaves: at its planned time, after another, or after its turn before."""

import asyncio
from collections.abc import Coroutine
from time import monotonic_ns
from typing import Any

from harness.load.client.drafts import Drafts, PreparedRequest
from harness.load.client.messages import Stop
from harness.load.client.sending import Sender
from harness.load.client.stream import Answer
from harness.load.client.talk import KeptAnswer, Talk

_SPARE_NS = 2_000_000  # before a request is due, in which another may be written
_BATCH = 16  # of a backlog, which leave together
_AFTER_FAILURE_S = 0.05  # a closed loop would otherwise spin on a server that refuses at once


class Loops:
    """The tasks that send one order, from when it is made until none is `running`."""

    def __init__(self, drafts: Drafts, sender: Sender, start_ns: int) -> None:
        self._traffic, self._drafts, self._sender, self._start_ns = drafts.order.traffic, drafts, sender, start_ns
        self._tasks: set[asyncio.Task[Any]] = set()
        self._waiting: set[asyncio.Task[Any] | None] = set()  # those that have no request under way
        self._draining = False
        self.fault: BaseException | None = None  # the first that a task raised
        if self._traffic.concurrency:
            for _ in range(self._traffic.concurrency):
                self._spawn(self._closed_loop())
        else:
            self._waiting.add(self._spawn(self._open_loop()))

    @property
    def running(self) -> bool:
        return bool(self._tasks)

    def stop(self, how: Stop) -> None:
        self._draining = True
        for task in self._tasks:
            if how == "cancel" or task in self._waiting:
                task.cancel()

    async def _open_loop(self) -> None:
        for place, time_s in enumerate(self._traffic.times_s):
            planned_ns = self._start_ns + round(time_s * 1e9)
            while monotonic_ns() + _SPARE_NS < planned_ns and self._drafts.write_ahead():
                await asyncio.sleep(0)
            draft = self._drafts.take()
            await _sleep_until(planned_ns)
            self._spawn(self._begin(draft, planned_ns))
            if planned_ns + _SPARE_NS > monotonic_ns() or not place % _BATCH:
                await asyncio.sleep(0)  # it leaves before the next is written; a backlog leaves in batches

    async def _closed_loop(self) -> None:
        await _sleep_until(self._start_ns)
        end_ns = self._start_ns + self._traffic.duration_s * 1e9
        while not self._draining and monotonic_ns() < end_ns and self._drafts.left:
            answer, _ = await self._begin(self._drafts.take(), monotonic_ns())
            if answer.failure:
                await asyncio.sleep(_AFTER_FAILURE_S)

    def _begin(self, draft: PreparedRequest, planned_ns: int) -> Coroutine[Any, Any, tuple[Answer, int]]:
        return self._converse(draft, planned_ns) if draft.shape.later else self._sender.send(draft, planned_ns, Answer)

    async def _converse(self, opening: PreparedRequest, start_ns: int) -> tuple[Answer, int]:
        """Returns its last answer, and when that ended. A turn that fails is the last."""
        talk, later = Talk(self._drafts.order, opening), opening.shape.later
        answer, end_ns = await self._sender.send(opening, start_ns, KeptAnswer)
        del opening  # from here on only the history is held
        for turn in later:
            if answer.failure or self._draining:
                break
            talk.hear(answer)
            del answer
            planned_ns = max(end_ns + round(turn.think_s * 1e9), start_ns + round(turn.due_s * 1e9))
            await self._think_until(planned_ns)
            answer, end_ns = await self._sender.send(talk.next_request(), planned_ns, KeptAnswer)
        return answer, end_ns

    async def _think_until(self, time_ns: int) -> None:
        task = asyncio.current_task()
        self._waiting.add(task)
        await _sleep_until(time_ns)
        self._waiting.remove(task)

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

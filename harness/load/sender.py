"""A process that only sends requests and times their answers, so that nothing else can delay a time stamp."""

import asyncio
import contextlib
import gc
import resource
import sys
import time
from collections import deque
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from time import monotonic_ns
from typing import Any, Literal, NamedTuple

import aiohttp
import msgspec
import uvloop

from harness.analysis.runfolder.load import ClientHealth, LoadRequest, LoadStage
from harness.analysis.traffic.arrivals import Traffic
from harness.analysis.traffic.lengths import Shape
from harness.load.prompts import Writer
from harness.load.stream import Answer, new_session

Stop = Literal["drain", "cancel"]  # send no more; or also end those under way

_REPORT_EVERY_S = 0.2
_TICK_S = 0.01
_SPARE_NS = 2_000_000
_DRAFTS, _DRAFT_BYTES = 256, 2**25
_AFTER_FAILURE_S = 0.05  # a closed loop would otherwise spin on a server that refuses at once


@dataclass(frozen=True)
class Order:
    """One stage of one load, or a process's part of it."""

    load: int
    stage: LoadStage
    traffic: Traffic
    writer: Writer
    url: str
    headers: dict[str, str] = field(repr=False)
    timeout_s: float
    salt: str  # new for each order: it begins the requests' ids, and makes their prompts fresh


@dataclass(frozen=True)
class Start:
    monotonic_ns: int  # all processes of a machine share this clock
    unix_ns: int


@dataclass
class Report:
    """The requests that have ended since the last one. An order's last report has `health`."""

    requests: list[LoadRequest] = field(default_factory=list)
    chunks: bytearray = field(default_factory=bytearray)
    health: ClientHealth | None = None


class _Draft(NamedTuple):
    number: int
    shape: Shape
    body: bytes


class _Drafts:
    """An order's requests in turn. They are written in spare time, so that a burst of long prompts leaves at once."""

    def __init__(self, order: Order) -> None:
        self.order, self.left = order, len(order.traffic.numbers)
        self._ready: deque[_Draft] = deque()
        self._ready_bytes = 0
        while self.write_ahead():
            pass

    def write_ahead(self) -> bool:
        """Write one more, unless enough are ready."""
        if len(self._ready) >= min(self.left, _DRAFTS) or self._ready_bytes > _DRAFT_BYTES:
            return False
        traffic = self.order.traffic
        place = len(traffic.numbers) - self.left + len(self._ready)
        number, shape = traffic.numbers[place], traffic.shape(place)
        body = msgspec.json.encode(self.order.writer.body(shape, number, self.order.salt))
        self._ready.append(_Draft(number, shape, body))
        self._ready_bytes += len(body)
        return True

    def take(self) -> _Draft:
        if not self._ready:
            self.write_ahead()
        draft = self._ready.popleft()
        self.left, self._ready_bytes = self.left - 1, self._ready_bytes - len(draft.body)
        return draft


class _Sending:
    def __init__(self, drafts: _Drafts, start: Start, link: Connection, session: aiohttp.ClientSession) -> None:
        self._order, self._drafts, self._start, self._link, self._session = drafts.order, drafts, start, link, session
        self._report = Report()
        self._lags_ms: list[float] = []
        self._tasks: set[asyncio.Task[Any]] = set()
        self._arrivals: asyncio.Task[Any] | None = None
        self._draining = False
        self._fault: BaseException | None = None

    async def run(self) -> None:
        traffic, began_s, cpu_s = self._order.traffic, time.monotonic(), time.process_time()
        self._arrivals = None if traffic.concurrency else self._spawn(self._open_loop())
        for _ in range(traffic.concurrency or 0):
            self._spawn(self._closed_loop())
        with ThreadPoolExecutor(1) as post:  # a parent that is slow to read must not block the loop
            while self._tasks:
                await self._tick_until(time.monotonic() + _REPORT_EVERY_S)
                if self._fault:
                    raise self._fault
                post.submit(self._link.send, self._report)
                self._report = Report()
            cpu_share = (time.process_time() - cpu_s) / (time.monotonic() - began_s)
            lags = sorted(self._lags_ms) or [0.0]
            health = ClientHealth(
                processes=1, cpu_share=cpu_share, loop_lag_p99_ms=lags[len(lags) * 99 // 100], loop_lag_max_ms=lags[-1]
            )
            post.submit(self._link.send, Report(health=health))

    async def _tick_until(self, until_s: float) -> None:
        while self._tasks and (now_s := time.monotonic()) < until_s:
            await asyncio.sleep(_TICK_S)
            self._lags_ms.append(max(0.0, 1e3 * (time.monotonic() - now_s - _TICK_S)))
            if self._link.poll():
                self._obey()

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._ended)
        return task

    def _ended(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            self._fault = self._fault or task.exception()

    def _obey(self) -> None:
        try:
            stop: Stop = self._link.recv()
        except (EOFError, OSError):  # the parent has died
            stop = "cancel"
        self._draining = True
        for task in self._tasks:
            if stop == "cancel" or task is self._arrivals:
                task.cancel()

    async def _open_loop(self) -> None:
        for place, time_s in enumerate(self._order.traffic.times_s):
            planned_ns = self._start.monotonic_ns + round(time_s * 1e9)
            while monotonic_ns() + _SPARE_NS < planned_ns and self._drafts.write_ahead():
                await asyncio.sleep(0)
            draft = self._drafts.take()
            await _sleep_until(planned_ns)
            self._spawn(self._send(draft, planned_ns))
            if planned_ns + _SPARE_NS > monotonic_ns() or not place % 16:
                await asyncio.sleep(0)  # it leaves before the next is written; a backlog leaves in batches

    async def _closed_loop(self) -> None:
        await _sleep_until(self._start.monotonic_ns)
        end_ns = self._start.monotonic_ns + self._order.traffic.duration_s * 1e9
        while not self._draining and monotonic_ns() < end_ns and self._drafts.left:
            if not await self._send(self._drafts.take(), monotonic_ns()):
                await asyncio.sleep(_AFTER_FAILURE_S)

    async def _send(self, draft: _Draft, planned_ns: int) -> bool:
        order, answer, sent_ns = self._order, Answer(draft.shape.output_tokens), monotonic_ns()
        number, shape, body = draft
        request_id = f"{order.salt}-{number}"
        try:
            await answer.fetch(self._session, order.url, body, request_id, order.timeout_s)
        except asyncio.CancelledError:
            answer.close("cancelled", "its load was cut")
        self._record(number, request_id, shape, answer, planned_ns, sent_ns)
        return not answer.failure

    def _record(
        self, number: int, request_id: str, shape: Shape, answer: Answer, planned_ns: int, sent_ns: int
    ) -> None:
        order, times, to_unix = self._order, answer.times_ns, self._start.unix_ns - self._start.monotonic_ns
        prompt_tokens, output_tokens = answer.counted_prompt_tokens, answer.output_tokens
        estimated = bool(times) and not (prompt_tokens and answer.counted_output_tokens)
        if estimated:
            prompt_tokens = prompt_tokens or order.writer.estimate_tokens(shape, number)
        chunks, count, spread = answer.packed_chunks(output_tokens)
        self._report.chunks += chunks
        self._report.requests.append(
            LoadRequest(
                load=order.load,
                stage=order.stage,
                request=number,
                id=request_id,
                planned_ns=planned_ns + to_unix,
                sent_ns=sent_ns + to_unix,
                first_ns=times[0] + to_unix if times else None,
                last_ns=times[-1] + to_unix if times else None,
                end_ns=monotonic_ns() + to_unix,
                asked_prompt_tokens=shape.prompt_tokens,
                asked_output_tokens=shape.output_tokens,
                prompt_tokens=prompt_tokens,
                output_tokens=output_tokens,
                estimated=estimated,
                cached_tokens=answer.cached_tokens,
                chunks=count,
                chunks_spread=spread,
                finish_reason=answer.finish_reason,
                failure=answer.failure,
                http_status=answer.http_status,
                error=answer.error,
            )
        )


async def _sleep_until(time_ns: int) -> None:
    while (left_ns := time_ns - monotonic_ns()) > 0:  # timers count whole milliseconds, and may fire early
        await asyncio.sleep(left_ns / 1e9)


async def _carry_out(drafts: _Drafts, start: Start, link: Connection) -> None:
    async with new_session(drafts.order.headers, keep_alive=drafts.order.writer.keep_alive) as session:
        await _Sending(drafts, start, link, session).run()


def serve(descriptor: int) -> None:
    """Take an order, say when it is ready, wait for its start, and report until it is done."""
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    for files in (most_files, 24_576):  # macOS allows fewer than it says
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (files, most_files))
            break
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)  # a full collection over thousands of streams would show as a stall
    with contextlib.suppress(EOFError, ConnectionError), Connection(descriptor) as link:
        while True:
            order = link.recv()
            if isinstance(order, Order):  # a stop may come after its order has ended
                drafts = _Drafts(order)
                link.send(None)
                uvloop.run(_carry_out(drafts, link.recv(), link))


if __name__ == "__main__":
    from harness.load import sender  # so that the classes here are the ones that the parent pickles

    sender.serve(int(sys.argv[1]))

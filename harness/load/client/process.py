"""A sending process: `python -m harness.load.client.process DESCRIPTOR` carries out the orders that come there."""

import asyncio
import contextlib
import gc
import resource
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection

import uvloop

from harness.analysis.runfolder.load import ClientHealth
from harness.load.client.drafts import Drafts
from harness.load.client.loops import Loops
from harness.load.client.messages import Order, Report, Start, Stop
from harness.load.client.request import new_session
from harness.load.client.sending import Sender

_REPORT_EVERY_S = 0.2
_TICK_S = 0.01


def _serve(descriptor: int) -> None:
    """Take an order, say when it is ready, wait for its start, and report until it is done."""
    _allow_many_sockets()
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)  # a full collection over thousands of streams would show as a stall
    with contextlib.suppress(EOFError, ConnectionError), Connection(descriptor) as link:
        while True:
            order = link.recv()
            if isinstance(order, Order):  # a stop may come after its order has ended
                drafts = Drafts(order)
                link.send(None)
                uvloop.run(_carry_out(drafts, link.recv(), link))


def _allow_many_sockets() -> None:
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    for files in (most_files, 24_576):  # macOS allows fewer than it says
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (files, most_files))
            return


async def _carry_out(drafts: Drafts, start: Start, link: Connection) -> None:
    order = drafts.order
    async with new_session(order.headers, keep_alive=order.writer.keep_alive) as session:
        sender, meter = Sender(order, start, session), _HealthMeter()
        loops = Loops(drafts, sender, start.monotonic_ns)
        with ThreadPoolExecutor(1) as post:  # a parent that is slow to read must not block the loop
            while loops.running:
                await _attend(loops, meter, link, time.monotonic() + _REPORT_EVERY_S)
                if loops.fault:
                    raise loops.fault
                post.submit(link.send, sender.take_report())
            post.submit(link.send, Report(health=meter.health()))


async def _attend(loops: Loops, meter: "_HealthMeter", link: Connection, until_s: float) -> None:
    while loops.running and time.monotonic() < until_s:
        await meter.tick()
        if link.poll():
            loops.stop(_receive_stop(link))


def _receive_stop(link: Connection) -> Stop:
    try:
        stop: Stop = link.recv()
    except (EOFError, OSError):  # the parent has died
        return "cancel"
    return stop


class _HealthMeter:
    """How busy the process is, and how late its timers fire."""

    def __init__(self) -> None:
        self._began_s, self._cpu_before_s = time.monotonic(), time.process_time()
        self._lags_ms: list[float] = []

    async def tick(self) -> None:
        due_s = time.monotonic() + _TICK_S
        await asyncio.sleep(_TICK_S)
        self._lags_ms.append(max(0.0, 1e3 * (time.monotonic() - due_s)))

    def health(self) -> ClientHealth:
        cpu_share = (time.process_time() - self._cpu_before_s) / (time.monotonic() - self._began_s)
        lags = sorted(self._lags_ms) or [0.0]
        return ClientHealth(
            processes=1, cpu_share=cpu_share, loop_lag_p99_ms=lags[len(lags) * 99 // 100], loop_lag_max_ms=lags[-1]
        )


if __name__ == "__main__":
    _serve(int(sys.argv[1]))

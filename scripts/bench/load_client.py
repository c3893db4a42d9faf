#!/usr/bin/env python3
"""Sets the load client beside `vllm bench serve`'s Python client on a trivial server, and checks docs/speed.md's goals.

The figure is chunks per CPU second, over all of a client's processes and without their start, so other work on the
machine matters little. Exits 1 if a goal is missed or a token is lost.
"""

import argparse
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

from harness.analysis.runfolder.load_requests import read_requests
from harness.analysis.traffic.arrivals import closed_loop
from harness.analysis.traffic.lengths import Lengths, Mix
from harness.load.address import ROUTES, ServerAddress
from harness.load.handshake import shake_hands
from harness.load.loading import Loading
from harness.load.sender import Order
from harness.load.senders import Senders
from harness.load.settings import LoadSettings

HERE = Path(__file__).parent
GOAL = 2.0


@dataclass(frozen=True)
class Case:
    name: str
    step_ms: float  # between two chunks of a stream; 0 sends an answer at once
    streams: int
    requests: int
    tokens: int


CASES = (Case("a chunk a step", 10, 256, 512, 200), Case("as fast as it reads", 0, 64, 1024, 500))
MANY = Case("open streams", 500, 5000, 5000, 16)


def cpu_s(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def ours(url: str, case: Case) -> tuple[float, int]:
    """Chunks per CPU second, and the most streams that were open at once."""
    address, others = ServerAddress.parse(url), set(psutil.Process().children())
    writer = shake_hands(address, LoadSettings(url=url), ()).writer
    mix = Mix(Lengths(100, 100), Lengths(case.tokens, case.tokens), 0)
    with Senders() as senders, tempfile.TemporaryDirectory() as name:
        family = [psutil.Process(), *set(psutil.Process().children()) - others]
        for stage, requests in (("warmup", 1), ("timed", case.requests)):
            traffic = closed_loop(mix, case.streams, None, requests)
            order = Order(0, stage, traffic, writer, address.api + ROUTES["completions"], {}, 120, stage)  # type: ignore[arg-type]
            before_s = cpu_s(family)
            with Loading(senders, order, 1, Path(name), address, None) as loading:
                for _ in loading.follow(lambda: None):
                    pass
        used_s = cpu_s(family) - before_s
        rows = read_requests(Path(name)).query("stage == 'timed'")
    if rows["chunks"].sum() != case.requests * case.tokens:
        sys.exit(f"Chunks were lost: {loading.tally.failures}, {loading.tally.last_error}")
    begun, ended = (np.sort(rows[column].to_numpy(np.int64)) for column in ("first_ns", "last_ns"))
    return case.requests * case.tokens / used_s, int((np.arange(len(begun)) + 1 - np.searchsorted(ended, begun)).max())


def theirs(python: str, url: str, case: Case) -> float:
    arguments = map(str, (url, case.streams, case.requests, case.tokens))
    return float(subprocess.check_output([python, HERE / "load_client_vllm.py", *arguments]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm-python", default=str(HERE.parents[1] / ".tools/vllm/bin/python"))
    parser.add_argument("--turns", type=int, default=3)
    given = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (2 * MANY.streams, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    met = True
    for case in (*CASES, MANY):
        with socket.create_server(("127.0.0.1", 0), backlog=MANY.streams) as listener:
            url, command = f"http://127.0.0.1:{listener.getsockname()[1]}", [HERE / "trivial_server.py"]
            arguments = map(str, (*command, listener.fileno(), case.step_ms))
            server = subprocess.Popen([sys.executable, *arguments], pass_fds=[listener.fileno()])
        try:
            if case is MANY:
                most = ours(url, case)[1]
                print(f"{case.name}: {most:,} at once in one process, and none failed")
                met &= most >= case.streams
                continue
            turns = [(ours(url, case)[0], theirs(given.vllm_python, url, case)) for _ in range(given.turns)]
            our, their = map(statistics.median, zip(*turns, strict=True))
            print(f"{case.name}: {our:,.0f} chunks per CPU second against vLLM's {their:,.0f}: {our / their:.2f} times")
            met &= our >= GOAL * their
        finally:
            server.kill()
            server.wait()
    sys.exit(not met)


if __name__ == "__main__":
    main()

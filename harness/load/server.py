"""The life of a server that we start: its port, its readiness and its end."""

import contextlib
import errno
import shutil
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Self

import httpx

from harness.analysis.base.errors import HarnessError, HostTrouble, UsageError
from harness.analysis.base.secrets import mask_command
from harness.launch.workload import Workload
from harness.load.address import ServerAddress
from harness.load.metrics import plain_client

_PLACEHOLDER = "{port}"
_USUAL_PORT = "8000"
_POLL_S = 0.1


class StartTimedOut(HarnessError):
    """The server still ran, and had not answered, when its time to start was over."""


@dataclass(frozen=True)
class ServerPlan:
    """A command with its port filled in, and where it will answer."""

    command: tuple[str, ...]
    url: str

    @classmethod
    def of(cls, command: Sequence[str], url: str | None = None) -> Self:
        """Refuses a port that is taken: whatever answered there would not be this command."""
        mask_command(command)  # from now on its secrets are masked wherever they appear
        if not shutil.which(command[0]):
            raise UsageError(
                f"Cannot run {command[0]}: there is no such program.", "A script needs `python` before it."
            )
        if not url:
            port = _PLACEHOLDER if any(_PLACEHOLDER in word for word in command) else port_option(command)
            url = f"http://127.0.0.1:{port}"
        if _PLACEHOLDER in url:
            url = url.replace(_PLACEHOLDER, str(_free_port()))
        address = ServerAddress.parse(url)
        if address.listening() or _is_bound(address):
            raise HostTrouble(
                f"Port {address.port} of {address.host} is already in use, so the command's server cannot have it.",
                f"Stop what uses it, or write `--port {_PLACEHOLDER}` in the command to get a free one.",
            )
        return cls(tuple(word.replace(_PLACEHOLDER, str(address.port)) for word in command), url)


@dataclass(frozen=True)
class Server:
    """A started server. Runs that are given its `url` load it without starting it again."""

    url: str
    ready_s: float
    workload: Workload

    def check(self) -> None:
        """Raises if it has died."""
        _check(self.workload, "The server")


@contextlib.contextmanager
def started(
    plan: ServerPlan,
    log: Path,
    timeout_s: float,
    watch: Callable[[], None] = lambda: None,
    prefix: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
) -> Iterator[Server]:
    """The server answers throughout the block, and nothing of it is left afterwards. `watch` raises to give up."""
    workload, began_s, address = Workload(log, watch), time.monotonic(), ServerAddress.parse(plan.url)
    with workload.running(prefix, "harness.launch.handover", plan.command, env or {}):
        with plain_client(address, 2) as client:
            while not is_ready(client, address):
                _check(workload, "Before it answered, the server")
                if time.monotonic() - began_s > timeout_s:
                    raise StartTimedOut(
                        f"The server did not answer at {address.root} within {timeout_s:g} s.",
                        f"See {log}. Give its URL before `--` if it listens elsewhere, or raise --start-timeout.",
                    )
                time.sleep(_POLL_S)
        yield Server(plan.url, time.monotonic() - began_s, workload)
        workload.stop()


def _check(workload: Workload, what: str) -> None:
    if (status := workload.poll()) is not None:
        raise workload.failure(what, status)


def is_ready(client: httpx.Client, address: ServerAddress) -> bool:
    """llama.cpp and SGLang listen while they load or warm up, and say so with a 503."""
    with contextlib.suppress(httpx.HTTPError):
        return all(client.get(url).status_code != 503 for url in (f"{address.api}/models", f"{address.root}/health"))
    return False


def port_option(command: Sequence[str]) -> str:
    words = " ".join(command).replace("--port=", "--port ").split()  # it may be inside a shell's one argument
    ports = [value for flag, value in pairwise(words) if flag == "--port"]
    return ports[-1] if ports else _USUAL_PORT


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _is_bound(address: ServerAddress) -> bool:
    """A server may hold its port while it loads, before it listens."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # past the last server's closing connections
        try:
            probe.bind((address.host, address.port))
        except OSError as error:
            return error.errno == errno.EADDRINUSE
    return False

"""An `ollama serve` of our own. A profiler sees only the processes that it started, so a trace needs one."""

import collections
import os
import shutil
import socket
import time
from pathlib import Path

from harness.analysis.base.errors import HarnessError
from harness.engines.ollama.address import server_address
from harness.launch.processes import Child, describe_exit

_START_S = 60
_SERVICE_MODELS = Path("/usr/share/ollama/.ollama/models")  # where the Linux installer's service keeps them


def find_ollama() -> str:
    named = os.environ.get("HARNESS_OLLAMA")
    if found := shutil.which(named or "ollama"):
        return found
    raise HarnessError(
        f"HARNESS_OLLAMA is {named}, which is not a program." if named else "There is no `ollama` on the PATH.",
        "--nsys starts its own server: install Ollama here, or set HARNESS_OLLAMA to the program.",
    )


class OwnServer:
    """Listens on a free loopback port. `models` is the folder of the server that it stands in for, if one runs."""

    def __init__(self, models: Path | None, parallel: int) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._place = probe.getsockname()
        host = f"127.0.0.1:{self._place[1]}"
        self.address = server_address(host)
        env = {"OLLAMA_NUM_PARALLEL": str(parallel), "OLLAMA_NO_CLOUD": "1", **os.environ, "OLLAMA_HOST": host}
        env["OLLAMA_NOPRUNE"] = "1"  # a starting server otherwise deletes another's unfinished downloads
        if folder := _models_folder(models):
            env["OLLAMA_MODELS"] = str(folder)
        self._log: collections.deque[str] = collections.deque(maxlen=1)
        self._child = Child([find_ollama(), "serve"], env, self._log.append)
        try:
            self._wait_until_it_listens()
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        self._child.kill_all()

    def _wait_until_it_listens(self) -> None:
        deadline = time.monotonic() + _START_S
        while (status := self._child.wait(0.05)) is None and time.monotonic() < deadline:
            with socket.socket() as probe:
                if probe.connect_ex(self._place) == 0:
                    return
        self.stop()
        what = f"did not listen within {_START_S} s" if status is None else describe_exit(status)
        raise HarnessError(
            f"`ollama serve` {what}. Its last line: {''.join(self._log).strip()[:500]!r}.",
            "Check that it starts by hand, and that it can read OLLAMA_MODELS.",
        )


def _models_folder(of_running_server: Path | None) -> Path | None:
    """None leaves the choice to Ollama. A server in a container names a folder that is not there outside it."""
    if of_running_server and os.access(of_running_server / "manifests", os.R_OK):
        return of_running_server
    has_own = os.environ.get("OLLAMA_MODELS") or (Path.home() / ".ollama/models/manifests").is_dir()
    return _SERVICE_MODELS if not has_own and os.access(_SERVICE_MODELS, os.R_OK) else None

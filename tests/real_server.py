"""A real server's command, run on a free loopback port."""

import contextlib
import os
import signal
import subprocess
import time

import httpx

from tests.engines.ollama.conftest import free_host


@contextlib.contextmanager
def real_server(words, env=None):
    """Gives its URL once it answers, and kills all of its processes afterwards."""
    host, port = free_host().split(":")
    url, words = f"http://{host}:{port}", [*map(str, words), "--host", host, "--port", port]
    with subprocess.Popen(words, env=os.environ | (env or {}), start_new_session=True) as server:
        try:
            while True:
                assert server.poll() is None
                with contextlib.suppress(httpx.HTTPError):
                    httpx.get(f"{url}/health", trust_env=False).raise_for_status()
                    break
                time.sleep(0.2)
            yield url
        finally:
            os.killpg(server.pid, signal.SIGKILL)

"""A load and Ollama agree on whether a server is on this machine. Every listener is the test's own, on the loopback."""

import contextlib
import socket
import subprocess
import sys

import pytest

from harness.analysis.base.errors import UsageError
from harness.analysis.runfolder.folder import RunFolder
from harness.capture.runs import RunOptions
from harness.config.locality import is_own_host, runs_here
from harness.engines import ollama
from harness.engines.ollama.address import server_address
from harness.load.run import Limits, capture_load
from harness.load.settings import LoadSettings
from tests.config.resolver import resolve_only
from tests.engines.ollama.conftest import ollama_profile
from tests.load.conftest import SMALL
from tests.mock_server import COMMAND

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere only root can ask who listens")


@pytest.fixture(autouse=True)
def _names(monkeypatch):
    resolve_only(monkeypatch, {"localhost": "127.0.0.1", "alias.test": "127.0.0.1", "far.test": "203.0.113.7"})
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)


@contextlib.contextmanager
def held_by(program, folder):
    """The port of a mock server whose process has this name. It answers as the far end of a tunnel would."""
    link = folder / program
    link.symlink_to(sys.executable)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, number = listener.getsockname()[1], listener.fileno()
        # The system names a process after the file that was run, and Python finds its packages by argv[0].
        process = subprocess.Popen([*COMMAND, "--socket", str(number)], executable=link, pass_fds=[number])
    try:
        yield port
    finally:
        process.kill()
        process.wait()


@pytest.mark.parametrize(
    ("program", "host", "local"),
    [
        ("server", "127.0.0.1", True),
        ("server", "localhost", True),
        ("ssh", "127.0.0.1", False),
        ("kubectl", "localhost", False),
    ],
)
def test_a_load_and_ollama_agree(tmp_path, program, host, local):
    folder = tmp_path / "run"
    with held_by(program, tmp_path) as port:
        address = server_address(f"{host}:{port}")
        assert (address.local, address.may_use_proxy) == (local, False)
        capture_load(LoadSettings(address.url, concurrencies=(1,), requests=1, **SMALL), folder, RunOptions(), Limits())
    manifest = RunFolder(folder).read_manifest()
    assert manifest["load"]["server"]["local"] == local
    assert ("remote_server" in [notice["code"] for notice in manifest["warnings"]]) != local


def test_an_ollama_behind_a_tunnel_cannot_be_traced(tmp_path):
    with held_by("ssh", tmp_path) as port, pytest.raises(UsageError, match="cannot trace the remote"):
        ollama.check(ollama_profile({"prompt_tokens": 8, "output_tokens": 2}, ollama={"host": f":{port}"}), True)


def test_a_tunnel_takes_only_its_own_address_and_port(tmp_path):
    with held_by("ssh", tmp_path) as port, socket.create_server(("127.0.0.2", port)):
        assert runs_here("127.0.0.2", port)
        assert not any(runs_here(host, port) for host in ("alias.test", "::ffff:127.0.0.1", "0.0.0.0"))
        with socket.create_server(("127.0.0.1", 0)) as beside:
            assert runs_here("alias.test", beside.getsockname()[1])


@pytest.mark.parametrize("host", ["far.test", "203.0.113.7", "unknown.test", "a" * 100])
def test_other_hosts_are_not_this_machine(host):
    assert not is_own_host(host)

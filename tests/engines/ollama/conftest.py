"""A real Ollama server with a small model, on a free loopback port, and a stand-in for replies that none gives."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from harness.analysis.runfolder.profile import Profile
from tests.conftest import TOOLS, missing

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORE = TOOLS / "ollama-models"


def free_host():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def ollama_profile(*scenarios, ollama=None, **keys):
    """llama.cpp's threads spin, so on shared cores one thread is faster than several."""
    named = [{"name": f"s{number}", **scenario} for number, scenario in enumerate(scenarios)]
    settings = {"options": {"num_thread": 1}, **(ollama or {})}
    return Profile(name="test", engine="ollama", scenarios=named, ollama=settings, **keys)


def ollama_processes():
    family = psutil.Process().children(recursive=True)
    return {p.pid for p in family if p.status() != psutil.STATUS_ZOMBIE and p.name() == "ollama"}


@pytest.fixture(autouse=True)
def _never_the_default_port(monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", free_host())
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    monkeypatch.delenv("OLLAMA_NUM_PARALLEL", raising=False)


@contextlib.contextmanager
def _serving(program, models):
    host = free_host()
    env = {"OLLAMA_HOST": host, "OLLAMA_MODELS": str(models), "OLLAMA_NO_CLOUD": "1", "OLLAMA_NUM_PARALLEL": "1"}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "env": os.environ | env}
    with subprocess.Popen([program, "serve"], **quiet) as server:
        try:
            while subprocess.run([program, "list"], check=False, **quiet).returncode:
                assert server.poll() is None
                time.sleep(0.1)
            yield host
        finally:
            server.terminate()


def _import_model(program):
    from huggingface_hub import snapshot_download

    source = snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns=["*/*"])
    TOOLS.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=TOOLS) as name:
        folder = Path(name)
        shutil.copytree(source, folder / "source")  # Ollama refuses the hub cache's links
        (folder / "Modelfile").write_text("FROM ./source\n")
        with _serving(program, folder / "models") as host:
            env = os.environ | {"OLLAMA_HOST": host}
            subprocess.run([program, "create", "smol"], cwd=folder, env=env, check=True, capture_output=True)
        with contextlib.suppress(OSError):  # another test process was quicker
            (folder / "models").rename(STORE)


def _program_with_model():
    program = shutil.which(os.environ.get("HARNESS_OLLAMA", TOOLS / "ollama/bin/ollama")) or shutil.which("ollama")
    if not program:
        missing("Ollama is not installed")
    if not STORE.exists():
        _import_model(program)
    return program


def smol_gguf():
    """The model's weights as Ollama converted them, which llama-server reads too."""
    _program_with_model()
    layers = json.loads(next(STORE.glob("manifests/*/*/smol/latest")).read_bytes())["layers"]
    return (
        STORE / "blobs" / next(one for one in layers if one["mediaType"].endswith(".model"))["digest"].replace(":", "-")
    )


@pytest.fixture(scope="session")
def _ollama_server():
    program = _program_with_model()
    with _serving(program, STORE) as host:
        yield SimpleNamespace(host=host, program=str(program), models=STORE)


@pytest.fixture
def ollama(_ollama_server, _never_the_default_port, monkeypatch):
    """A running server that has one model, `smol`, and serves one request at a time."""
    monkeypatch.setenv("OLLAMA_HOST", _ollama_server.host)
    monkeypatch.setenv("HARNESS_OLLAMA", _ollama_server.program)
    return _ollama_server


def lines(*objects):
    return b"".join(json.dumps(each, ensure_ascii=False).encode() + b"\n" for each in objects)


def done(**changes):
    """The last line of a stream. A change to None leaves the key out."""
    fields = {
        "response": "",
        "done": True,
        "done_reason": "length",
        "total_duration": 90_000_000,
        "load_duration": 10_000_000,
        "prompt_eval_count": 20,
        "prompt_eval_duration": 20_000_000,
        "eval_count": 4,
        "eval_duration": 60_000_000,
    }
    return {key: value for key, value in (fields | changes).items() if value is not None}


@pytest.fixture
def stand_in(_never_the_default_port, monkeypatch):
    """Answers prompts with its `replies` in turn, and the last for ever: bytes, (status, bytes), or None to hang."""
    state = SimpleNamespace(replies=[lines(done())], headers=[], bodies=[])
    over = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer((404, b"404 page not found"))

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if self.path != "/api/generate":
                self.do_GET()
            elif not body.get("prompt"):
                self.answer(lines({"done": True, "done_reason": "load"}))
            else:
                state.headers.append(self.headers)
                state.bodies.append(body)
                self.answer(state.replies.pop(0) if len(state.replies) > 1 else state.replies[0])

        def answer(self, reply):
            if reply is None:
                over.wait()
                return
            status, data = reply if isinstance(reply, tuple) else (200, reply)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        state.host = f"127.0.0.1:{server.server_port}"
        monkeypatch.setenv("OLLAMA_HOST", state.host)
        yield state
        over.set()
        server.shutdown()

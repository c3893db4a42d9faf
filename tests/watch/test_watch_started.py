"""Whose life the watcher has in its hands, on a made-up engine that logs its steps; then real vLLM, started once."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from harness.analysis.runfolder.files import OWN_STEP_LOG, WATCHED_METRICS
from tests.conftest import ROOT, harness
from tests.engines.ollama.conftest import free_host
from tests.engines.vllm.conftest import FORKED, vllm_python  # noqa: F401
from tests.watch.test_watch_command import findings, watching

KEY = "not-a-real-key-0123456789"
# Each GET of /ask is a request of 20 tokens in and 4 out.
SERVER = """
import itertools, os, sys, time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from harness.steplog.rolling import adopt_step_log
from harness.steplog.step import ScheduledBatch
from tests import metrics_server
from tests.steplog.engine import Engine

adopt_step_log()
engine, counters, numbers = Engine(Path(os.environ["HARNESS_RUN_DIR"])), metrics_server.Engine(), itertools.count()
engine.writer.start()
print("arguments:", sys.argv[1:])

class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/ask":
            name = f"r{next(numbers)}"
            engine.prefill(name, 20, began_ns=time.time_ns(), received_ns=time.time_ns())
            for _ in range(3):
                engine.decode(time.time_ns())
            engine.finish(name)
            engine._tell(ScheduledBatch({}, set()))
            counters.serve(prompt=20, output=4)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(counters.page().encode())

HTTPServer(("127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1])), Handler).serve_forever()
"""


def made_up(port):
    return [
        sys.executable,
        "-c",
        f"import sys; sys.path.append({str(ROOT)!r})\n{SERVER}",
        "--port",
        port,
        "--api-key",
        KEY,
    ]


def answers(url, path="/metrics"):
    with contextlib.suppress(httpx.HTTPError):
        return httpx.get(url + path, trust_env=False).is_success
    return False


@contextlib.contextmanager
def starting(folder, *words, env=None):
    """Yields the watcher once it has readings. Whatever it started is killed afterwards."""
    arguments = [sys.executable, "-P", "-m", "harness", "watch", "-o", folder, *words]
    pipe, env = subprocess.PIPE, os.environ | (env or {})
    with subprocess.Popen(arguments, stdout=pipe, stderr=pipe, text=True, env=env) as watcher:
        family = []
        try:
            while not (folder / WATCHED_METRICS).exists():
                assert watcher.poll() is None, watcher.stderr.read()
                time.sleep(0.05)
            family = psutil.Process(watcher.pid).children(recursive=True)
            yield watcher
        finally:
            for process in (watcher, *family):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


@pytest.mark.parametrize(("ending", "runs_on"), [(signal.SIGINT, False), (signal.SIGHUP, True)])
def test_ctrl_c_stops_the_server_that_it_started_and_a_closed_terminal_does_not(tmp_path, ending, runs_on):
    url = f"http://{free_host()}"
    with starting(tmp_path, "--format", "json", "--", *made_up(url.rpartition(":")[2])) as watcher:
        assert all(answers(url, "/ask") for _ in range(5))
        [load] = json.loads(findings(watcher, ending))["loads"]
        assert answers(url) == (tmp_path / OWN_STEP_LOG).exists() == runs_on
    assert (load["basis"], load["completed"], load["output_tokens"]) == ("steps", 5, 20)
    assert "arguments:" in (tmp_path / "workload.log").read_text()
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


def test_a_server_that_dies_at_its_start_is_quoted(tmp_path):
    done = harness("watch", "-o", tmp_path, "--", sys.executable, "-c", "exit('no model')", "{port}", status=1)
    assert "exited with status 1" in done.stderr
    assert "no model" in done.stderr


def test_a_folder_with_no_steps_is_refused(tmp_path):
    done = harness("watch", f"http://{free_host()}", "--steps", tmp_path, "-o", tmp_path / "run", status=2)
    assert f"HARNESS_STEP_LOG={tmp_path}" in done.stderr


def wait_for_a_reading(folder):
    """One that began after this call, so the second from now. A busy host gets them less often."""
    record = folder / WATCHED_METRICS
    wanted = record.read_bytes().count(b"\n") + 2
    while record.read_bytes().count(b"\n") < wanted:
        time.sleep(0.05)


def test_it_follows_a_restart_and_leaves_out_another_server_of_the_same_folder(tmp_path):
    url, other = (f"http://{free_host()}" for _ in range(2))

    @contextlib.contextmanager
    def serving(at):
        env = os.environ | {"HARNESS_STEP_LOG": str(tmp_path / "log")}
        with subprocess.Popen(made_up(at.rpartition(":")[2]), env=env) as server:
            try:
                while not answers(at):
                    assert server.poll() is None
                    time.sleep(0.05)
                yield
            finally:
                server.kill()

    with serving(other), contextlib.ExitStack() as first:
        first.enter_context(serving(url))
        assert answers(url, "/ask")  # before the watch
        with watching(url, tmp_path / "run", "--steps", tmp_path / "log", "--format", "json") as watcher:
            assert all(answers(at, "/ask") for at in [url] * 6 + [other] * 4)
            wait_for_a_reading(tmp_path / "run")
            first.close()
            with serving(url):
                assert all(answers(url, "/ask") for _ in range(3))
                summary = json.loads(findings(watcher))
                assert answers(url)
    [load] = summary["loads"]
    assert (load["basis"], load["completed"], summary["watch"]["restarts"]) == ("steps", 9, 1)


@pytest.fixture(scope="module")
def vllm(tmp_path_factory, vllm_python):  # noqa: F811
    """A server that a watch started, whose watcher was then killed. Yields its URL and its step log."""
    home, (host, port) = tmp_path_factory.mktemp("vllm"), free_host().split(":")
    subprocess.run([vllm_python, ROOT / "scripts/serve_model.py", home / "tiny", "tiny"], check=True)
    serve = [vllm_python.with_name("vllm"), "serve", home / "tiny", "--load-format=dummy", "--dtype=float32"]
    serve += ["--enforce-eager", "--max-model-len=256", "--kv-cache-memory-bytes=50000000", "--max-num-seqs=2"]
    serve += ["--block-size=32", "--served-model-name=tiny", "--host", host, "--port", port]
    with starting(home / "first", "--", *serve, env=FORKED) as watcher:
        watcher.kill()
        watcher.wait()
        yield f"http://{host}:{port}", home / "first" / OWN_STEP_LOG


def ask(url, number, tokens):
    """Its usage, and its whole time. All prompts begin with the same block."""
    body = {"model": "tiny", "prompt": [7] * 32 + [10 + number] * (8 + number % 20), "max_tokens": tokens}
    body |= {"ignore_eos": True, "temperature": 0}
    answer = httpx.post(f"{url}/v1/completions", json=body, timeout=120, trust_env=False)
    return {**answer.json()["usage"], "e2e_ms": 1e3 * answer.elapsed.total_seconds()}


@pytest.fixture(scope="module")
def watched(vllm, tmp_path_factory):
    (url, log), folder = vllm, tmp_path_factory.mktemp("watch")
    ask(url, 100, 2)
    with watching(url, folder, "--steps", log, "--slo", "e2e=60s", "--format", "json") as watcher:
        with ThreadPoolExecutor(6) as threads:
            seen = list(threads.map(lambda number: ask(url, number, 10 + number), range(24)))
        return folder, json.loads(findings(watcher)), seen


def test_vllms_steps_agree_with_its_client_and_say_what_to_change(vllm, watched):
    _, summary, seen = watched
    [load] = summary["loads"]
    assert (load["basis"], load["completed"], summary["run"]["engine"]["name"]) == ("steps", 24, "vllm")
    assert load["prompt_tokens"] == sum(answer["prompt_tokens"] for answer in seen)
    assert load["output_tokens"] == sum(answer["completion_tokens"] for answer in seen)
    assert load["cached_share"] == pytest.approx(24 * 32 / load["prompt_tokens"])
    assert load["e2e_ms"]["mean"] == pytest.approx(sum(answer["e2e_ms"] for answer in seen) / 24, rel=0.25)
    assert load["steps"]["slots_full"]["steps"] > 0
    assert "--max-num-seqs" in [advice["flag"] for advice in summary["findings"]["advice"]]
    assert summary["headroom"]["times"] or "does not reproduce" in summary["headroom"]["why_unknown"]  # on a busy host
    assert answers(vllm[0])


def test_a_load_replays_the_watch_and_tells_of_another_client(vllm, watched, tmp_path):
    (url, _), (folder, summary, _) = vllm, watched
    with ThreadPoolExecutor(1) as threads:
        flags = "--replay", folder, "--warmup", 1, "-o", tmp_path, "--format", "json"
        loading = threads.submit(harness, "load", url, *flags)
        while not loading.done():
            ask(url, 200, 20)
    [load], [of_watch] = (replayed := json.loads(loading.result().stdout))["loads"], summary["loads"]
    assert all(load[name] == of_watch[name] for name in ("completed", "prompt_tokens", "output_tokens"))
    assert (load["other_traffic"]["basis"], load["other_traffic"]["output_tokens"] >= 20) == ("metrics", True)
    assert "other_traffic" in [notice["code"] for notice in replayed["warnings"]]

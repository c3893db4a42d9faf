"""`harness watch` as a user runs it: on a mock for its faults, and on real servers beside another client."""

import contextlib
import json
import os
import pty
import resource
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from click.testing import CliRunner

import harness
from harness.cli import main
from tests.conftest import ROOT, TOOLS, missing
from tests.conftest import harness as command
from tests.engines.ollama.conftest import smol_gguf
from tests.engines.vllm.conftest import FORKED, vllm_python  # noqa: F401
from tests.metrics_server import Engine, serving
from tests.power.conftest import gpu  # noqa: F401
from tests.real_server import real_server


@pytest.fixture
def busy():
    engine = Engine().hold(2)
    with serving({"/metrics": lambda: engine.serve().page()}) as server:
        yield server


@contextlib.contextmanager
def watching(url, folder, *flags, stderr=subprocess.PIPE):
    """Yields once the first readings are on disk."""
    arguments = [sys.executable, "-P", "-m", "harness", "watch", url, "-o", folder, *flags]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=stderr, text=True) as watcher:
        try:
            while watcher.poll() is None and not (folder / "metrics.jsonl").exists():
                time.sleep(0.05)
            yield watcher
        finally:
            watcher.kill()


def findings(watcher, ending=signal.SIGINT):
    watcher.send_signal(ending)
    output, errors = watcher.communicate()
    assert watcher.returncode == 0, errors
    return output


def test_it_only_reads_and_keeps_no_secret(busy, tmp_path, gpu):  # noqa: F811
    gpu(WATTS=200)
    url, seen = busy
    with serving({}) as (proxy, proxied):
        arguments = ("watch", url.replace("//", "//me:sesame-1234567@") + "/metrics", "--duration", 2.2, "-o", tmp_path)
        done = command(*arguments, "--kwh-price", 0.36, "--format", "json", env={"http_proxy": proxy, "no_proxy": ""})
    assert ({request[:2] for request in seen}, proxied) == ({("GET", "/metrics")}, [])
    assert all(login for *_, login in seen)
    assert not any(b"sesame" in path.read_bytes() for path in tmp_path.iterdir())
    [load] = json.loads(done.stdout)["loads"]
    assert load["mean_w"] == pytest.approx(200, rel=0.15)
    assert load["cost_per_million_tokens"] == pytest.approx(load["energy_j"] / load["output_tokens"] / 10)
    assert "output tokens/s" in done.stderr
    assert "\x1b" not in done.stderr


def test_a_full_disk_names_the_command_that_recovers_the_watch(busy, tmp_path):
    with watching(busy[0], tmp_path) as watcher:
        while not (size := (tmp_path / "metrics.jsonl").stat().st_size):
            time.sleep(0.05)
        resource.prlimit(watcher.pid, resource.RLIMIT_FSIZE, (size + 10, size + 10))
        errors = watcher.communicate()[1]
    assert (watcher.returncode, f"`harness analyze {tmp_path}`" in errors) == (1, True), errors
    assert harness.analyze(tmp_path).summary["loads"][0]["completed"]


def test_a_terminal_gets_a_live_view_and_sigterm_the_findings(busy, tmp_path, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    ours, theirs = pty.openpty()
    with watching(busy[0], tmp_path, stderr=theirs) as watcher:
        assert "median TTFT of 20–40 ms" in " ".join(findings(watcher, signal.SIGTERM).split())
    os.close(theirs)
    assert "over the last 10 s" in os.read(ours, 2**16).decode()
    os.close(ours)
    assert json.loads((tmp_path / "manifest.json").read_text())["status"] == "complete"


def test_a_killed_watchers_folder_analyzes(busy, tmp_path):
    with watching(busy[0], tmp_path):
        time.sleep(0.1)
    summary = harness.analyze(tmp_path).summary
    assert summary["loads"][0]["completed"] >= 1
    assert "last reading" in summary["warnings"][0]["message"]


def test_python_gets_tables_and_prints_nothing(busy, capfd):
    result = harness.watch_server(busy[0], duration_s=0.2, slo="ttft=40")
    assert (result.loads["meets_slo"].tolist(), result.periods["completed"].tolist()) == ([True], [1])
    assert capfd.readouterr() == ("", "")


def models(owner):
    return {"/v1/models": lambda: json.dumps({"data": [{"id": "m", "owned_by": owner}]})}


@pytest.mark.parametrize(
    ("routes", "words"),
    [
        (models("sglang"), "start SGLang with --enable-metrics."),
        (models("llamacpp") | {"/metrics": lambda: (501, {})}, "start llama-server with --metrics."),
        (models("vllm") | {"/metrics": lambda: "python_info 1\n"}, "start vLLM without --disable-log-stats."),
        ({"/metrics": lambda: "<html>"}, "--enable-metrics; or llama-server"),
        ({"/metrics": lambda: (401, {})}, "OPENAI_API_KEY"),
        ({"/metrics": lambda: (302, {"Location": "/other"})}, "redirects"),
    ],
)
def test_a_server_without_metrics_gets_the_remedy(tmp_path, routes, words):
    with serving(routes) as (url, seen):
        done = CliRunner().invoke(main, ["watch", url, "-o", str(tmp_path / "run")])
    assert (done.exit_code, words in done.output) == (1, True), done.output
    assert {path for _, path, _ in seen} <= {"/metrics", "/v1/models"}
    assert not (tmp_path / "run").exists()


def beside_a_client(url, folder, *, clients, requests, tokens):
    """The watch's summary, and each answer's usage, TTFT and whole time as a plain client saw them."""
    model = httpx.get(f"{url}/v1/models", trust_env=False).json()["data"][0]["id"]

    def ask(number):
        body = {"model": model, "prompt": [10 + number] * 8, "max_tokens": tokens, "ignore_eos": True, "stream": True}
        body |= {"temperature": 0, "stream_options": {"include_usage": True}}
        began, events = time.monotonic(), []
        with client.stream("POST", f"{url}/v1/completions", json=body) as answer:
            events += [(time.monotonic() - began, line) for line in answer.iter_lines() if line.startswith("data: {")]
        return {**json.loads(events[-1][1][6:])["usage"], "ttft_ms": 1e3 * events[0][0], "e2e_ms": 1e3 * events[-1][0]}

    with (
        httpx.Client(trust_env=False, timeout=300, headers={"Connection": "close"}) as client,
        ThreadPoolExecutor(clients) as threads,
    ):
        ask(requests)  # before the watch, so it must not count
        with watching(url, folder, "--format", "json") as watcher:
            answers, until_s = [], time.monotonic() + 3  # long enough for a few readings
            while time.monotonic() < until_s:
                answers += threads.map(ask, range(requests))
            return json.loads(findings(watcher)), answers


def test_vllm_agrees_with_its_client(tmp_path, vllm_python):  # noqa: F811
    subprocess.run([vllm_python, ROOT / "scripts/serve_model.py", tmp_path / "tiny", "tiny"], check=True)
    serve = [vllm_python.with_name("vllm"), "serve", tmp_path / "tiny", "--load-format=dummy", "--dtype=float32"]
    serve += ["--enforce-eager", "--max-model-len=256", "--kv-cache-memory-bytes=50000000", "--max-num-seqs=2"]
    with real_server(serve, FORKED) as url:
        summary, answers = beside_a_client(url, tmp_path / "run", clients=8, requests=32, tokens=40)
    [load] = summary["loads"]
    assert (load["completed"], load["prompt_tokens"]) == (len(answers), 8 * len(answers))
    assert load["output_tokens"] == sum(answer["completion_tokens"] for answer in answers)
    for key in ("ttft_ms", "e2e_ms"):
        assert load[key]["mean"] == pytest.approx(sum(answer[key] for answer in answers) / len(answers), rel=0.25)
    assert summary["watch"]["time_shares"]["queue"] > 0.5
    assert summary["findings"]["advice"][0]["arguments"] == ["--max-num-seqs", "4"]


def test_llama_server_agrees_with_its_client(tmp_path):
    program = shutil.which(TOOLS / "llama/bin/llama-server") or shutil.which("llama-server")
    if not program:
        missing("llama-server is not installed")
    serve = [program, "-m", smol_gguf(), "-t", "1", "-c", "256", "-np", "1", "--metrics"]
    with real_server(serve, {"OMP_NUM_THREADS": "1"}) as url:
        summary, answers = beside_a_client(url, tmp_path / "run", clients=4, requests=4, tokens=3)
    [load] = summary["loads"]
    assert load["output_tokens"] == sum(answer["completion_tokens"] for answer in answers)
    assert (load["completed"], load["ttft_ms"]) == (None, None)
    assert summary["watch"]["time_shares"]["queue"] > 0.4
    assert "Try --parallel 2" in summary["findings"]["headlines"][1]

"""Phases for programs that we do not control: an unchanged script, and `vllm serve`."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx

from harness.capture.hook_reports import hook_faults
from harness.engines.vllm.ray_nsight import traced_environment
from harness.environment import RECORD_STEPS, RUN_DIR
from tests.conftest import harness
from tests.engines.vllm.conftest import FORKED, counts
from tests.ray_cluster import two_nodes


def totals(phases):
    return tuple(sum(row[column] for row in phases.values()) for column in (1, 2))


def test_outside_our_runs_the_plugin_imports_nothing():
    code = "import sys; from harness.engines.vllm.plugin import register; register(); print(*sys.modules)"
    env = {name: value for name, value in os.environ.items() if not name.startswith("HARNESS_")}
    modules = subprocess.run([sys.executable, "-Pc", code], env=env, capture_output=True, text=True, check=True).stdout
    assert not {"vllm", "torch", "numpy", "nvtx", "harness.engines.vllm.inside.hook"} & set(modules.split())


def test_an_unchanged_script_gets_phases_in_and_outside_its_ranges(tmp_path, tiny_folder, vllm_python, nsys):
    script = [vllm_python, Path(__file__).parent / "programs/their_script.py", tiny_folder]
    harness("profile", "--nsys", "-o", tmp_path / "run", "--", *script, env=FORKED | {"VLLM_LOGGING_LEVEL": "ERROR"})
    summary = json.loads(harness("analyze", tmp_path / "run", "--format", "json").stdout)
    assert counts(summary, None, None) == {"prefill": (1, 11, 0), "decode": (4, 0, 4)}  # and none from start-up
    assert totals(counts(summary, "theirs", 3)) == (60, 12)
    assert counts(summary, "teardown", 1) == {"decode": (1, 0, 1)}  # a worker that is killed may lose any last step
    assert summary["run"]["engine"]["model"]["config"]["hidden_size"] == 128


def test_a_server_gets_phases_under_its_users_load(tmp_path, tiny_folder, vllm_python, nsys):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    serve = [vllm_python.with_name("vllm"), "serve", tiny_folder, "--host=127.0.0.1", f"--port={port}"]
    serve += ["--load-format=dummy", "--skip-tokenizer-init", "--dtype=float32", "--enforce-eager"]
    serve += ["--max-model-len=256", "--kv-cache-memory-bytes=50000000"]
    command = [sys.executable, "-Pm", "harness", "profile", "--nsys", "-o", tmp_path / "run", "--", *serve]
    with (
        (tmp_path / "output").open("w") as output,
        subprocess.Popen(command, env=os.environ | FORKED, stdout=output, stderr=output) as launcher,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as client,
    ):
        try:
            while not is_up(client):
                assert launcher.poll() is None, (tmp_path / "output").read_text()
                time.sleep(0.5)
            for token in (5, 6):
                body = {"prompt": [token] * 30, "max_tokens": 4, "temperature": 0, "ignore_eos": True}
                assert client.post("/v1/completions", json=body).json()["usage"]["completion_tokens"] == 4
        finally:
            launcher.send_signal(signal.SIGINT)
    summary = json.loads(harness("analyze", tmp_path / "run", "--format", "json").stdout)
    assert counts(summary, None, None) == {"prefill": (2, 60, 0), "decode": (6, 0, 6)}


def test_a_release_that_the_hook_does_not_know_runs_on_and_the_user_is_told(tmp_path, vllm_python):
    env = os.environ | FORKED | {RECORD_STEPS: "1", RUN_DIR: str(tmp_path)}
    with (tmp_path / "log").open("w") as log:
        program = Path(__file__).parent / "programs/another_release.py"
        done = subprocess.run([vllm_python, program], env=env, stdout=subprocess.PIPE, stderr=log, text=True)
    assert json.dumps(["a request", "its data", *["initialized", "ran 1", "ran 2"] * 2]) in done.stdout
    assert "0.99.0 is newer" in hook_faults(tmp_path / "log")[0]["message"]
    assert "its steps are not recorded" in (tmp_path / "log").read_text()


def test_a_ray_worker_is_traced_under_our_name_and_runs_the_drivers_python(tmp_path, monkeypatch, nsys):
    import ray

    (tmp_path / "python").write_text("#!/bin/sh\nexit 9\n")
    (tmp_path / "python").chmod(0o755)
    monkeypatch.setenv("PATH", os.pathsep.join(map(str, [tmp_path, Path(nsys.path).parent, os.environ["PATH"]])))
    with two_nodes() as cluster, ray.init(cluster.address):
        runtime_env = traced_environment({"nsight": "default"}, "trace.ours")
        seen = ray.remote(runtime_env=runtime_env)(lambda: (sys.executable, "NVTX_INJECTION64_PATH" in os.environ))
        assert ray.get(seen.remote(), timeout=120) == (sys.executable, True)
        assert (
            f"--output={cluster.head_node.get_logs_dir_path()}/nsight/trace.ours.%h.%p " in runtime_env["py_executable"]
        )


def is_up(client):
    with contextlib.suppress(httpx.TransportError):
        return client.get("/health").is_success
    return False

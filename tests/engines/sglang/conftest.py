"""The real SGLang wheel on the CPU, in the environment that scripts/install-sglang-cpu makes."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from harness.analysis.runfolder.load_requests import read_requests
from tests.conftest import ROOT, TOOLS, harness, missing

ON_CPU = {
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_USE_CPU_ENGINE": "1",
}
BACKENDS = {"attention_backend": "torch_native", "sampling_backend": "pytorch", "grammar_backend": "none"}


@pytest.fixture(scope="session")
def sglang_python():
    """Set HARNESS_TEST_SGLANG to another such environment to test another release."""
    python = Path(os.environ.get("HARNESS_TEST_SGLANG", TOOLS / "sglang")) / "bin/python"
    if not python.exists():
        missing("SGLang is not installed; scripts/test installs it")
    return python


def load_sglang(python, home, loads, flags, **env):
    """The folder and the summary of `harness load LOADS -- sglang serve FLAGS`."""
    subprocess.run([python, ROOT / "scripts/serve_model.py", home / "tiny", "tiny"], check=True)
    serve = [python, "-m", "sglang.launch_server", "--model-path", home / "tiny", "--load-format=dummy", "--device=cpu"]
    serve += [f"--{name.replace('_', '-')}={value}" for name, value in BACKENDS.items()]
    serve += ["--host=127.0.0.1", "--port={port}", "--context-length=512", "--enable-metrics", *flags.split()]
    done = harness("load", *loads.split(), "-o", home / "run", "--format", "json", "--", *serve, env=ON_CPU | env)
    return home / "run", json.loads(done.stdout)


def check_requests(folder, logs):
    """Each timed request is in one log, with the client's tokens, and its steps between the client's times."""
    places = {name.decode(): (log, at) for log in logs for at, name in enumerate(log.requests.request_id)}
    requests = read_requests(folder).query("stage == 'timed'")
    assert len(requests)
    for request in requests.itertuples():
        log, number = places[request.id]
        spans, own = log.spans, log.spans.request == number
        steps = (spans.end_step - spans.first_step)[own]
        decoded = spans.drafting.produced_tokens[own].sum() if spans.drafting else steps @ spans.decode_tokens[own]
        prefilled = steps @ spans.prefill_tokens[own] + log.requests.cached_tokens[number]
        assert log.requests.prompt_tokens[number] == request.prompt_tokens
        assert decoded + 1 + spans.preempted[own].sum() == request.output_tokens  # each prefill gives a token
        assert prefilled == request.prompt_tokens or spans.preempted[own].any()
        arrival = log.requests.received_ns[number], log.requests.queued_ns[number]
        last_start_ns = log.steps.start_ns[spans.end_step[own][-1] - 1]
        times_ns = [request.sent_ns, *arrival, log.steps.start_ns[spans.first_step[own][0]], last_start_ns]
        assert (np.diff([*times_ns, request.end_ns]) > 0).all()


def check_totals(load):
    steps = load["steps"]
    assert steps["decode_tokens"] == load["output_tokens"] - load["completed"] - steps["preemptions"]

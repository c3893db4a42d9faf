"""The engine against a real server."""

import subprocess
import sys
from contextlib import closing

import httpx
import pytest

from harness.analysis.base.errors import HarnessError, UsageError
from harness.config.jobs import CellFailed, Job
from harness.engines.ollama import check, describe_server, load
from tests.config.resolver import resolve_only
from tests.conftest import ROOT
from tests.engines.ollama.conftest import free_host, ollama_processes, ollama_profile

SHORT = {"prompt_words": 16, "output_tokens": 4}


def run(engine, profile, scenario=0, batch_size=1, draw=0):
    return engine.generate(Job(profile.scenarios[scenario], batch_size, draw))


def loaded(server):
    return httpx.get(f"http://{server.host}/api/ps", trust_env=False).json()["models"]


def test_counts_times_and_the_prompt_cache(ollama, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", f"http://{free_host()}")  # nothing listens there
    profile = ollama_profile(
        SHORT,
        {"prompt_tokens": 70, "output_tokens": 1},
        {"prompt": "你好。Why is the sky blue?", "prompt_tokens": 40, "chat": True, "output_tokens": 2},
        {"prompt": "Reply with the one word yes.", "chat": True, "output_tokens": 200},
    )
    with closing(load(profile, False)) as engine:
        info = engine.info
        assert (info["device"], info["gpu_uuids"], info["model"]["name"]) == ("cpu", [], "smol:latest")
        assert info["model"]["config"]["num_key_value_heads"] == 3

        batch = run(engine, profile, batch_size=2)
        assert [notice["code"] for notice in engine.warnings] == ["requests_queued"]
        assert [step.phase for step in batch.steps] == ["prefill", "decode"] * 2
        for request in batch.requests:
            assert (len(request.input_text.split()), request.output_tokens, request.done_reason) == (16, 4, "length")
            assert request.prefill_ms < request.ttft_ms < request.e2e_ms
            assert request.tpot_ms >= request.decode_ms / 3 * 0.999

        (one_token,) = run(engine, profile, 1).requests
        assert (one_token.prompt_tokens, one_token.decode_ms, one_token.tpot_ms) == (70, None, None)

        same_text = [run(engine, profile, 2).requests[0] for _ in range(2)]
        assert all(abs(request.prompt_tokens - 40) <= 2 for request in same_text)
        assert same_text[0].input_text[:3] != same_text[1].input_text[:3]

        (early,) = run(engine, profile, 3).requests
        assert early.done_reason == "stop"
        assert early.output_tokens < 200
    assert [model["context_length"] for model in loaded(ollama)] == [info["options"]["num_ctx"]]


def test_nothing_is_cut_silently(ollama):
    long_in, long_out = {"prompt_words": 300, "output_tokens": 1}, {"prompt_words": 40, "output_tokens": 99}
    profile = ollama_profile(long_in, long_out, SHORT, ollama={"num_ctx": 64})
    with closing(load(profile, False)) as engine:
        for scenario in (0, 1):
            with pytest.raises(CellFailed, match=r"context.*ollama\.num_ctx"):
                run(engine, profile, scenario)
        assert run(engine, profile, 2).requests[0].output_tokens == 4


def test_check_names_the_model_or_lists_the_servers(ollama):
    assert check(ollama_profile(SHORT), False).endswith(f"at http://{ollama.host} has smol:latest")
    assert describe_server().endswith("has smol:latest")
    with pytest.raises(HarnessError, match=r"has no model nope\. It has smol:latest\..*ollama pull nope"):
        check(ollama_profile(SHORT, model="nope"), False)


def test_a_remote_server_has_no_local_gpus_and_cannot_be_traced(ollama, monkeypatch):
    # Our own server is the proxy for the remote name, so nothing leaves the loopback.
    resolve_only(monkeypatch, {})
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", f"http://{ollama.host}")
    profile = ollama_profile(SHORT, ollama={"host": "no-such-box.internal"})
    with closing(load(profile, False)) as engine:
        assert (engine.info["device"], engine.info["gpu_uuids"]) == ("remote", [])
    with pytest.raises(UsageError, match="cannot trace the remote"):
        check(profile, True)


@pytest.mark.usefixtures("ollama")
def test_the_gpus_in_use_are_those_that_run_ollama(monkeypatch):
    def found(pids):
        monkeypatch.setenv("FAKE_NVML_PIDS", ",".join(map(str, pids)))
        code = "from harness.engines.ollama.gpus import gpus_with_ollama; print(gpus_with_ollama())"
        return subprocess.check_output([sys.executable, "-P", "-c", code], text=True)

    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/fake_nvml"))
    assert found(ollama_processes()).startswith("['GPU-00000000-")
    assert found([1]) == "None\n"


def test_a_traced_engine_has_its_own_server_with_the_running_ones_models(ollama):
    profile = ollama_profile(SHORT | {"output_tokens": 12}, batch_sizes=[2])
    load(profile, False).close()
    before = ollama_processes()
    with closing(load(profile, True)) as engine:
        assert ollama.host not in engine.info["options"]["host"]
        assert loaded(ollama) == []
        steps = run(engine, profile, batch_size=2).steps
        assert max(step.requests for step in steps) == 2
        assert sum(step.decode_tokens for step in steps) == 22
        assert engine.warnings == []
    assert ollama_processes() <= before


def test_with_no_server_running_a_traced_run_times_its_own(ollama, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", free_host())
    monkeypatch.setenv("OLLAMA_MODELS", str(ollama.models))
    before = ollama_processes()
    assert check(ollama_profile(SHORT), True).startswith("no Ollama server at")
    with closing(load(ollama_profile(SHORT, trace={"enabled": True}), False)) as engine:
        assert [notice["code"] for notice in engine.warnings] == ["own_server"]
    with pytest.raises(HarnessError, match="has no model nope"):
        load(ollama_profile(SHORT, model="nope"), True)
    assert ollama_processes() <= before

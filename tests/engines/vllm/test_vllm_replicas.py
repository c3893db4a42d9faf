"""`harness load` on two real engines: data parallel behind the Rust front end, and a prefill and a decode server."""

import json
import re
import subprocess
from pathlib import Path

import pytest
from pytest import approx

import harness as api
from harness.analysis.schema.serving import TIME_CAUSES
from tests.conftest import ROOT, harness
from tests.engines.vllm.conftest import FORKED

LOAD = ("--concurrency", 4, "--requests", 16, "--prompt-tokens", 60, "--output-tokens", 10)
SHARING_A_NUMA_NODE = FORKED | {"VLLM_CPU_SIM_MULTI_NUMA": "0"}


@pytest.fixture
def serve(tmp_path, vllm_python):
    subprocess.run([vllm_python, ROOT / "scripts/serve_model.py", tmp_path / "tiny", "tiny"], check=True)
    flags = ["--load-format=dummy", "--dtype=float32", "--enforce-eager", "--max-model-len=256", "--block-size=32"]
    flags += ["--kv-cache-memory-bytes=50000000", "--no-enable-prefix-caching", "--host=127.0.0.1"]
    return [vllm_python.with_name("vllm"), "serve", tmp_path / "tiny", *flags]


def loaded(folder, command, **env):
    harness("load", *LOAD, "-o", folder, "--", *command, env=SHARING_A_NUMA_NODE | env)
    result = api.analyze(folder)
    assert not {"no_hook", "hook_failed", "steps_missing"} & {notice["code"] for notice in result.summary["warnings"]}
    requests = result.load_requests
    assert requests[[f"{cause}_ms" for cause in TIME_CAUSES]].sum(axis=1).tolist() == approx(
        requests["e2e_ms"].tolist()
    )
    return result


def test_data_parallel_engines_of_a_hybrid_model_behind_the_rust_front_end(tmp_path, serve):
    config = json.loads((tmp_path / "tiny/config.json").read_bytes())
    config |= {"architectures": ["Olmo3ForCausalLM"], "model_type": "olmo3", "sliding_window": 64}
    config["layer_types"] = ["sliding_attention", "full_attention"]
    (tmp_path / "tiny/config.json").write_text(json.dumps(config))
    result = loaded(tmp_path / "run", [*serve, "--port={port}", "--data-parallel-size=2"], VLLM_USE_RUST_FRONTEND="1")
    [load] = result.summary["loads"]
    served = result.load_requests["replica"].value_counts().sort_index()
    assert [row["requests"] for row in load["replicas"]] == served.tolist() and served.sum() == 16 and len(served) == 2
    assert [(row["prefill_tokens"], row["decode_tokens"]) for row in load["replicas"]] == [
        (60 * n, 9 * n) for n in served
    ]
    assert load["front_end_ms"] is None
    cache = result.summary["run"]["engine"]["cache"]
    logged = re.search(r"KV cache size: ([\d,]+) tokens", (tmp_path / "run/workload.log").read_text())
    assert "Sliding" in cache["kind"] and cache["capacity_tokens"] == int(logged[1].replace(",", ""))


def test_a_prefill_and_a_decode_server_behind_a_proxy_that_renames_requests(tmp_path, serve, vllm_python):
    result = loaded(
        tmp_path / "run", [vllm_python, Path(__file__).parent / "programs/two_servers.py", "{port}", *serve]
    )
    [load] = result.summary["loads"]
    keys = "requests", "prefill_tokens", "decode_tokens", "transferred_tokens"
    assert {row["role"]: tuple(map(row.get, keys)) for row in load["replicas"]} == {
        "prefill": (16, 16 * 60, 0, 0),
        "decode": (16, 16, 16 * 9, 16 * 59),
    }
    assert load["cached_share"] == 0
    assert (result.load_requests["kv_transfer_ms"] > 40).all()

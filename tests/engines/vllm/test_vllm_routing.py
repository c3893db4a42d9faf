"""`harness load --nsys -- vllm serve` on a tiny expert model, once."""

import json
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from harness.analysis.runfolder.routing import read_routing
from tests.conftest import ROOT, harness
from tests.engines.vllm.conftest import FORKED

EXPERTS = {"architectures": ["MixtralForCausalLM"], "model_type": "mixtral", "num_hidden_layers": 2}
EXPERTS |= {"num_local_experts": 16, "num_experts_per_tok": 2, "intermediate_size": 64, "sliding_window": None}


@pytest.fixture(scope="module")
def home(tmp_path_factory, vllm_python, nsys):
    home = tmp_path_factory.mktemp("routing")
    subprocess.run([vllm_python, ROOT / "scripts/serve_model.py", home / "tiny", "tiny"], check=True)
    config = home / "tiny/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | EXPERTS))
    serve = [vllm_python.with_name("vllm"), "serve", home / "tiny", "--host=127.0.0.1", "--port={port}"]
    serve += ["--load-format=dummy", "--dtype=float32", "--enforce-eager", "--max-model-len=128"]
    serve += ["--kv-cache-memory-bytes=50000000", "--worker-cls=expert_worker.ExpertWorker"]
    load = ("--concurrency", 3, "--requests", 6, "--prompt-tokens", 30, "--output-tokens", 8, "--window", 1)
    env = FORKED | {"PYTHONPATH": str(Path(__file__).parent / "programs"), "GIVEN_CHOICES": str(home / "given")}
    harness("load", "--nsys", *load, "-o", home / "run", "--", *serve, env=env)
    return home


def test_each_row_counts_the_choices_that_the_experts_kernel_was_given(home):
    given = [json.loads(line) for line in (home / "given").read_text().splitlines()]
    steps = read_routing(home / "run")
    assert max(step.tokens for step in steps) >= 30 > min(step.tokens for step in steps)
    for step in steps:
        layers = [ids for at_ns, ids in given if at_ns > step.began_ns][:2]
        tokens = [Counter(expert for row in ids for expert in row) for ids in layers]
        assert (step.layers, step.tokens, step.choices) == (2, len(layers[0]), 4 * len(layers[0]))
        assert step.touched == step.chosen == sum(map(len, tokens))
        assert step.busiest == sum(max(each.values()) for each in tokens)


def test_the_window_has_rows_and_the_timed_load_has_none(home):
    manifest = json.loads((home / "run/manifest.json").read_text())
    began_ns = [step.began_ns for step in read_routing(home / "run")]
    (load,), (window,) = manifest["load"]["loads"], manifest["windows"]
    assert min(began_ns) > load["end_ns"]
    assert sum(window["start_ns"] < at_ns < window["end_ns"] for at_ns in began_ns) > 3

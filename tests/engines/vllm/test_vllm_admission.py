"""Which limit kept requests waiting, with vLLM's own scheduler as the oracle. Each case is short of one thing."""

import json
import random
import shutil
from itertools import accumulate
from typing import NamedTuple

import pandas as pd
import pytest

import harness
from harness.analysis.roofline.shapes import shape_path
from harness.analysis.runfolder.files import SERVER_STEPS
from harness.analysis.runfolder.steplog import HeldBy
from harness.analysis.runfolder.steplog_reader import read_step_log
from tests.engines.vllm.conftest import result_of
from tests.loads import request, write_load
from tests.runs import EPOCH_NS

LIMITS = {"slots_full": HeldBy.SLOTS, "token_budget_full": HeldBy.TOKEN_BUDGET, "kv_cache_full": HeldBy.KV_CACHE}
LIMITS["lora_slots_full"] = HeldBy.LORA_SLOTS
LATER_OPTIONS = ("max_num_active_seqs", "max_num_scheduled_tokens", "draft_slots", "api_server_count")
MORE_MEMORY = ("--gpu-memory-utilization", 0.95)


class Case(NamedTuple):
    limit: str | None
    advice: tuple[str, float] | None
    arguments: dict = {}  # noqa: RUF012
    cache_tokens: int = 400_000
    shared: int = 0
    prompt: int = 300
    rate: float = 150

    def requests(self):
        rng = random.Random(0)
        arrivals_ms = accumulate(rng.expovariate(self.rate / 1e3) for _ in range(40))
        return [(at, self.shared, self.prompt + rng.randint(0, 60), rng.randint(30, 50)) for at in arrivals_ms]


CASES = {
    "room": Case(None, None),
    "room in stages": Case(None, None, {"pipeline_parallel_size": 2}),
    "room for a shared prefix": Case(None, None, cache_tokens=12_000, shared=4000, prompt=4100),
    "short prefix": Case("kv_cache_full", MORE_MEMORY, cache_tokens=5000, shared=32, prompt=1100),
    "long prefix": Case("kv_cache_full", MORE_MEMORY, cache_tokens=6000, shared=2000, prompt=3100),
    "long prompts": Case("kv_cache_full", MORE_MEMORY, cache_tokens=20_000, prompt=7000, rate=6),
    "cache in stages": Case("kv_cache_full", MORE_MEMORY, {"pipeline_parallel_size": 4}, 8500, prompt=1500),
    "preemption": Case("kv_cache_full", MORE_MEMORY, cache_tokens=600, prompt=20),
    "slots": Case("slots_full", ("--max-num-seqs", 8), {"max_num_seqs": 4}),
    "two stages": Case("slots_full", ("--max-num-seqs", 12), {"max_num_seqs": 6, "pipeline_parallel_size": 2}),
    "four stages": Case("slots_full", ("--max-num-seqs", 12), {"max_num_seqs": 6, "pipeline_parallel_size": 4}),
    "active": Case("slots_full", ("--max-num-active-seqs", 8), {"max_num_active_seqs": 4}),
    "budget": Case("token_budget_full", ("--max-num-batched-tokens", 128), {"max_num_batched_tokens": 64}),
    "scheduled": Case("token_budget_full", ("--max-num-scheduled-tokens", 128), {"max_num_scheduled_tokens": 64}),
}
INFERRED = list(CASES)
CASES["adapters"] = Case("lora_slots_full", ("--max-loras", 2), {"enable_lora": True, "max_loras": 1})


@pytest.fixture(scope="module")
def scheduled(tmp_path_factory, vllm_python):
    home = tmp_path_factory.mktemp("scheduled")
    shape = json.loads(shape_path("tiny").read_bytes()) | {"max_position_embeddings": 8192}
    (home / "config.json").write_text(json.dumps(shape))
    usual = {"max_num_seqs": 64, "max_num_batched_tokens": 8192, "gpu_memory_utilization": 0.5}
    orders = [
        {"folder": str(home / name), "arguments": usual | case.arguments, "requests": case.requests()}
        | {"blocks": case.cache_tokens // 16, "epoch_ns": EPOCH_NS}
        for name, case in CASES.items()
    ]
    for name in CASES:
        (home / name).mkdir()
    (home / "cases.json").write_text(json.dumps(orders))
    results = result_of(vllm_python, "hooked_scheduler.py", CASES=str(home / "cases.json"), MODEL=str(home))
    return home, dict(zip(CASES, results, strict=True))


@pytest.fixture(params=CASES)
def served(request, scheduled, tmp_path):
    home, results = scheduled
    if not results[request.param]:
        pytest.skip("this vLLM has no such setting")
    return CASES[request.param], shutil.copytree(home / request.param, tmp_path / "run"), results[request.param]


def analyzed(case, folder, result, without=()):
    requests = [
        request(number, at_ms, *result["times_ms"][f"r0-{number}"], prompt=prompt, output=output)
        for number, (at_ms, _, prompt, output) in enumerate(case.requests())
    ]
    options = {name: value for name, value in result["options"].items() if name not in without}
    options |= {"enforce_eager": False, "cudagraph_mode": "FULL_AND_PIECEWISE", "max_cudagraph_capture_size": 8192}
    cache = {"capacity_tokens": case.cache_tokens, "block_tokens": 16}
    return harness.analyze(write_load(folder, requests, options=options, cache=cache)).summary


def check(case, summary):
    [load] = summary["loads"]
    waiting = load["ttft_split"]["waiting_ms"] / load["ttft_ms"]["mean"]
    shares = {limit: load["steps"][limit]["ttft_share"] for limit in LIMITS if load["steps"][limit]}
    if case.limit:
        assert shares.pop(case.limit) > 0.8 * waiting > 0.4
    assert max(shares.values()) < 0.1
    advice = [(each["flag"], each["value"]) for each in summary["findings"]["advice"]]
    assert advice[:1] == ([case.advice] if case.advice else [])
    assert load["stalls"] == []


def test_the_hook_records_the_limit(served):
    case, folder, result = served
    held_by = read_step_log(folder).steps.held_by
    assert (held_by != HeldBy.NOTHING).tolist() == result["left_waiting"]
    check(case, analyzed(case, folder, result))


@pytest.mark.parametrize("served", INFERRED, indirect=True)
@pytest.mark.parametrize("without", [(), LATER_OPTIONS], ids=["with its settings", "without"])
def test_it_is_inferred_for_a_run_without_that_record(served, without):
    case, folder, result = served
    pd.read_csv(folder / SERVER_STEPS).drop(columns="held_by").to_csv(folder / SERVER_STEPS, index=False)
    check(case, analyzed(case, folder, result, without))

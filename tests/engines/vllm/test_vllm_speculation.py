"""A speculating server's tokens, with vLLM's own scheduler and its counters as the oracle."""

import json
import random
import shutil
from itertools import accumulate
from types import SimpleNamespace as Of
from typing import NamedTuple

import pandas as pd
import pytest

import harness
from harness.analysis.roofline.shapes import shape_path
from harness.analysis.runfolder.files import SERVER_BATCHES, SERVER_STEPS
from harness.analysis.runfolder.steplog_reader import read_step_log
from harness.engines.vllm.inside import hook, outcomes
from harness.engines.vllm.inside.adapter import SpeculatingLogAdapter
from harness.engines.vllm.inside.drafter import on_draft
from harness.steplog.clock import HostClock
from harness.steplog.speculating import SpeculatingLogWriter
from harness.steplog.writer import claim_replica
from tests.engines.vllm.conftest import result_of
from tests.engines.vllm.test_vllm_logic import new, schedule
from tests.loads import request, write_load
from tests.runs import EPOCH_NS

COUNTS = ("drafts", "drafted_tokens", "accepted_tokens")


class Case(NamedTuple):
    overlaps: bool
    arguments: dict = {}  # noqa: RUF012
    cache_tokens: int = 400_000
    prompt: int = 100
    all_shared: bool = False

    def requests(self):
        rng = random.Random(0)
        arrivals_ms = accumulate(rng.expovariate(0.1) for _ in range(40))
        return [(at, self.prompt * self.all_shared, self.prompt, rng.randint(30, 50)) for at in arrivals_ms]


CASES = {
    "overlapping": Case(True),
    "drafts of any length": Case(False),
    "chunked prompts": Case(True, {"max_num_batched_tokens": 64}, prompt=150),
    "prompts padded with drafts": Case(True, prompt=33, all_shared=True),
    "preemption": Case(False, cache_tokens=200, prompt=20),
    "preemption while overlapping": Case(True, cache_tokens=200, prompt=20),
}


@pytest.fixture(scope="module")
def scheduled(tmp_path_factory, vllm_python):
    home = tmp_path_factory.mktemp("speculating")
    shutil.copy(shape_path("tiny"), home / "config.json")
    usual = {"max_num_seqs": 16, "max_num_batched_tokens": 8192, "gpu_memory_utilization": 0.5}
    orders = [
        {"folder": str(home / name), "arguments": usual | case.arguments, "requests": case.requests()}
        | {"blocks": case.cache_tokens // 16, "epoch_ns": EPOCH_NS, "overlaps": case.overlaps}
        for name, case in CASES.items()
    ]
    for name in CASES:
        (home / name).mkdir()
    (home / "cases.json").write_text(json.dumps(orders))
    results = result_of(vllm_python, "speculating_scheduler.py", CASES=str(home / "cases.json"), MODEL=str(home))
    return home, dict(zip(CASES, results, strict=True))


@pytest.fixture(params=CASES)
def served(request, scheduled, tmp_path):
    home, results = scheduled
    return CASES[request.param], shutil.copytree(home / request.param, tmp_path / "run"), results[request.param]


def load_of(case, folder, result):
    requests = []
    for number, (at_ms, _, prompt, output) in enumerate(case.requests()):
        chunks = result["chunks"][f"r0-{number}"]
        times_ms = at_ms, chunks[0][0], chunks[-1][0]
        requests.append(request(number, *times_ms, end=1e4, prompt=prompt, output=output, chunks=len(chunks)))
    [load] = harness.analyze(write_load(folder, requests, options={"async_scheduling": case.overlaps})).summary["loads"]
    return load


def test_the_counts_are_vllms_own(served):
    case, folder, result = served
    load = load_of(case, folder, result)
    speculation, steps = load["speculation"], load["steps"]
    assert {name: speculation[name] for name in COUNTS} == result["counted"]
    assert (speculation["basis"], speculation["draft_ms"]) == ("steps", pytest.approx(1))
    assert speculation["draft_share"] == pytest.approx(0.25)
    assert (steps["preemptions"] > 0) == (case.cache_tokens < 1000)
    from_prompts = load["output_tokens"] - steps["decode_tokens"]
    assert 40 <= from_prompts <= 40 + steps["preemptions"]
    assert steps["decode_positions"] > steps["decode_tokens"] > speculation["request_steps"]


def test_a_requests_tokens_and_lengths_are_those_that_its_client_got(served):
    case, folder, result = served
    log = read_step_log(folder)
    spans, context_tokens = log.spans, 0
    for number, name in enumerate(log.requests.request_id.astype(str)):
        own, chunks = spans.request == number, [tokens for _, tokens in result["chunks"][name]]
        assert log.spans.context_tokens[own].max() < case.prompt + sum(chunks)
        if not spans.preempted[own].any():
            assert spans.drafting.produced_tokens[own].sum() == sum(chunks) - 1
            lengths = (spans.end_step - spans.first_step)[own]
            assert lengths @ spans.prefill_tokens[own] + log.requests.cached_tokens[number] == case.prompt
            too_late = lengths @ spans.decode_tokens[own] - (len(chunks) - 1)
            context_tokens += sum(case.prompt - 1 + got for got in accumulate(chunks + [1] * too_late))
    if not (spans.preempted.any() or case.arguments):
        assert log.steps.context_tokens.sum() == context_tokens


def test_a_log_without_outcomes_gets_them_from_the_answers(served):
    case, folder, result = served
    recorded = load_of(case, shutil.copytree(folder, folder.with_name("recorded")), result)
    steps, changes = pd.read_csv(folder / SERVER_STEPS), pd.read_csv(folder / SERVER_BATCHES)
    steps.assign(decode_tokens=steps.decode_positions).iloc[:, :9].to_csv(folder / SERVER_STEPS, index=False)
    changes["decode_tokens"] += changes.drafted_tokens * changes.decode_tokens
    changes.iloc[:, :6].to_csv(folder / SERVER_BATCHES, index=False)

    load = load_of(case, folder, result)
    assert (load["speculation"]["basis"], load["speculation"]["draft_ms"]) == ("estimated", None)
    for name in ("decode_tokens", "decode_positions"):
        assert load["steps"][name] == pytest.approx(recorded["steps"][name], rel=0.01)
    a_token_each = load["speculation"]["request_steps"]
    assert load["steps"]["context_tokens"] == pytest.approx(recorded["steps"]["context_tokens"], abs=a_token_each)
    # The tokens that were accepted beyond an answer's limit leave no trace.
    assert 0.9 < load["speculation"]["accepted_tokens"] / result["counted"]["accepted_tokens"] <= 1


def test_drafts_that_a_grammar_ruled_out_are_not_counted():
    """vLLM 0.26 tells of them beside the drafts; later releases take them off first."""

    def update_from_output(*_):
        for name in "ab":
            counts = {"num_draft_tokens": 3, "num_accepted_tokens": 1, "num_invalid_spec_tokens": {"b": 2}}
            scheduler.make_spec_decoding_stats(None, request_id=name, **counts)
        return {0: Of(outputs=[Of(request_id=name, new_token_ids=[5, 6]) for name in "ab"])}

    scheduler = Of(update_from_output=update_from_output, make_spec_decoding_stats=lambda *_, **__: None)
    scheduler.schedule = lambda: schedule({"a": 4, "b": 4})
    outcomes._OutcomeWatch(scheduler)
    scheduler.update_from_output(scheduler.schedule(), None)
    assert outcomes.carried_by(scheduler.schedule()) == (1, [(0, {"a": 2, "b": 2}, 2, 4, 2)])


def test_steps_are_logged_though_no_outcome_comes(tmp_path):
    """As with a scheduler of the user's own. The V1 runner drafts in a method of its own."""
    log = SpeculatingLogWriter(tmp_path, claim_replica(tmp_path), HostClock())
    runner = Of(drafter="ngram", propose_draft_token_ids=lambda: "drafts")
    on_draft(runner, log.draft_began)
    worker = Of(execute_model=lambda _: runner.propose_draft_token_ids(), sample_tokens=None)
    hook.attach(worker).listener = SpeculatingLogAdapter(log)
    for step, drafts in (schedule({"a": 6}, [new("a", 6)]), {}), (schedule({"a": 3}, cached={"a": 6}), {"a": [1, 2]}):
        step.scheduled_spec_decode_tokens, step.preempted_req_ids = drafts, None
        assert worker.execute_model(step) == "drafts"
    log.write()
    steps = read_step_log(tmp_path).steps
    assert (steps.decode_positions.tolist(), steps.drafting.recorded.any()) == ([0, 3], False)


def test_a_killed_servers_last_tokens_are_taken_at_the_usual_pace(scheduled, tmp_path):
    folder = shutil.copytree(scheduled[0] / "overlapping", tmp_path / "run")
    steps, changes = pd.read_csv(folder / SERVER_STEPS), pd.read_csv(folder / SERVER_BATCHES)
    steps[:80].to_csv(folder / SERVER_STEPS, index=False)
    changes[changes.step < 80].to_csv(folder / SERVER_BATCHES, index=False)
    log = read_step_log(folder)
    assert log.spans.drafting.produced_tokens.sum() == pytest.approx(log.steps.decode_tokens.sum(), rel=0.05)

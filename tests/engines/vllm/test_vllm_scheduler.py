"""The simulated scheduler beside vLLM's own, step for step."""

import json
import random

import numpy as np
import pytest

from harness.analysis.predict.acceptance import Acceptance, drawn_outcomes
from harness.analysis.predict.course import POSITIONS
from harness.analysis.predict.drafting_scheduler import DraftingScheduler
from harness.analysis.predict.drafts import DraftSettings
from harness.analysis.predict.settings import EngineSettings, cuts_lone_prompts
from harness.analysis.predict.vllm_scheduler import VllmScheduler
from tests.engines.scheduling import conversations, independent_requests, served_in, simulated_steps
from tests.engines.vllm.conftest import result_of

WORKLOADS = 30


def workload(seed, requests=independent_requests):
    """Limits so low that each of them binds, and prompts of which many begin alike."""
    draw = random.Random(seed)
    block_tokens, chunked = draw.choice([16, 16, 64]), draw.random() < 0.9
    settings = {
        "max_num_seqs": draw.choice([2, 5, 16, 32]),
        "max_num_batched_tokens": draw.choice([32, 100, 512, 2048]) if chunked else 2048,
        "long_prefill_token_threshold": draw.choice([0, 0, 40, 300]) if chunked else 0,
        "enable_chunked_prefill": chunked,
        "enable_prefix_caching": draw.random() < 0.8,
        "async_scheduling": draw.random() < 0.8,
        "cache_blocks": draw.choice([1024, 1536, 4096]) // block_tokens,
        "block_tokens": block_tokens,
    }
    return {"settings": settings, "requests": requests(draw)}


def conversation_workload(seed):
    return workload(seed, conversations)


def drafting_conversation_workload(seed):
    return drafting_workload(seed, conversations)


def drafting_workload(seed, requests=independent_requests):
    """With async scheduling every draft is whole. Without it, they are of any length, as an n-gram's are."""
    plain, draw = workload(seed, requests), random.Random(-seed)
    tokens, overlaps = draw.choice([1, 3, 5]), draw.random() < 0.6
    decodes = [0] * tokens + [1] if overlaps else [draw.random() for _ in range(tokens + 1)]
    asked = {"decodes": decodes, "accepted_share": draw.choice([0.1, 0.5, 0.9]), "draft_tokens": tokens}
    for number, request in enumerate(plain["requests"]):
        outcomes = outcomes_of(asked).of(number, 0, request["output_tokens"] + 2)
        request |= {name: column.tolist() for name, column in outcomes._asdict().items()}
    plain["settings"]["async_scheduling"] = overlaps
    return plain | asked | {"lookahead_tokens": draw.choice([0, tokens])}


def outcomes_of(workload):
    return drawn_outcomes(Acceptance.of(np.array(workload["decodes"]), workload["accepted_share"]), 0)


def scheduler_of(workload, version):
    limits = {**workload["settings"], "max_model_len": 2048, "cuts_lone_prompts": cuts_lone_prompts(version)}
    if "draft_tokens" not in workload:
        return VllmScheduler(EngineSettings(**limits))
    method = "draft_model" if workload["lookahead_tokens"] else "ngram"
    drafts = DraftSettings(tokens=workload["draft_tokens"], method=method)
    return DraftingScheduler(EngineSettings(**limits, drafts=drafts), outcomes_of(workload))


def positions_in(scheduler, step):
    """A speculating scheduler does not know its requests' lengths, so those are left out."""
    if isinstance(scheduler, DraftingScheduler):
        chunks = [[one.number, one.chunk_tokens] for one in scheduler.prefilling]
        courses = scheduler.courses.items()
        decodes = [[one.number, course.columns[POSITIONS, 1 + step - course.first_step]] for one, course in courses]
        assert sum(positions for _, positions in decodes) == scheduler.decodes + scheduler.drafted_tokens
        return sorted([number, tokens] for number, tokens in chunks + decodes if tokens)
    return served_in(scheduler, step)


@pytest.mark.parametrize(
    ("kinds", "program"),
    [
        ((workload, conversation_workload), "real_scheduler.py"),
        ((drafting_workload, drafting_conversation_workload), "real_drafting_scheduler.py"),
    ],
)
def test_every_step_is_that_of_the_real_scheduler(vllm_python, tiny_folder, tmp_path, kinds, program):
    workloads = [make(seed) for make in kinds for seed in range(WORKLOADS)]
    (tmp_path / "workloads.json").write_text(json.dumps(workloads))
    real = result_of(vllm_python, program, MODEL=tiny_folder, WORKLOADS=tmp_path / "workloads.json")
    requests = []
    for seed, real_steps in enumerate(real["steps"]):
        steps, served = simulated_steps(scheduler_of(workloads[seed], real["version"]), workloads[seed], positions_in)
        assert steps == real_steps, f"workload {seed}"
        requests += served
    assert sum(request.was_preempted for request in requests) > 20
    assert sum(request.cached_tokens > 0 for request in requests) > 20

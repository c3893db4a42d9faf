"""The simulated scheduler beside SGLang's own, step for step."""

import json
import os
import random
import re
import shutil
import subprocess
from pathlib import Path

from harness.analysis.predict.sglang_scheduler import SglangScheduler
from harness.analysis.predict.sglang_settings import SglangSettings
from harness.analysis.roofline.shapes import shape_path
from tests.engines.scheduling import conversations, independent_requests, served_in, simulated_steps
from tests.engines.sglang.conftest import ON_CPU

WORKLOADS = 50


def workload(seed):
    """Limits so low that each of them binds."""
    draw = random.Random(seed)
    page_tokens = draw.choice([1, 1, 16])
    settings = {
        "max_num_seqs": draw.choice([2, 5, 16, 32]),
        "chunk_tokens": draw.choice([None, 64, 128, 512, 2048]),
        "max_prefill_tokens": draw.choice([300, 16384]),
        "prefill_max_requests": draw.choice([None, None, 2]),
        "enable_mixed_chunk": draw.random() < 0.3,
        "enable_prefix_caching": draw.random() < 0.8,
        "async_scheduling": draw.random() < 0.7,
        "schedule_conservativeness": draw.choice([0.1, 0.3, 1.0]),
        "cache_blocks": draw.choice([1024, 1536, 4096]) // page_tokens,
        "block_tokens": page_tokens,
    }
    return {"settings": settings, "requests": draw.choice([independent_requests, conversations])(draw)}


def scheduler_of(workload):
    return SglangScheduler(SglangSettings(**workload["settings"], max_num_batched_tokens=2048, max_model_len=2048))


def test_every_step_is_that_of_the_real_scheduler(sglang_python, tmp_path):
    workloads = [workload(seed) for seed in range(WORKLOADS)]
    (tmp_path / "workloads.json").write_text(json.dumps(workloads))
    shutil.copy(shape_path("tiny"), tmp_path / "config.json")
    env = os.environ | ON_CPU | {"MODEL": tmp_path, "WORKLOADS": tmp_path / "workloads.json"}
    program = Path(__file__).parent / "programs/real_scheduler.py"
    done = subprocess.run([sglang_python, program], env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    real = json.loads(re.search(r"^result: (.*)", done.stdout, re.MULTILINE)[1])
    requests = []
    for seed, (asked, real_steps) in enumerate(zip(workloads, real, strict=True)):
        steps, served = simulated_steps(scheduler_of(asked), asked, served_in)
        assert steps == real_steps, f"workload {seed}"
        requests += served
    assert sum(request.was_preempted for request in requests) > 5
    assert sum(request.cached_tokens > 0 for request in requests) > 100

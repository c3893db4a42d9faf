"""Our engine in a program of its own, for what a run folder cannot show."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.vllm.conftest import ON_CPU


def result_of(python, program, **env):
    command = [python, Path(__file__).parent / "programs" / program]
    done = subprocess.run(command, env=os.environ | ON_CPU | env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(re.search(r"^result: (.*)", done.stdout, re.MULTILINE)[1])


def test_a_generation_ends_before_vllm_logs_its_last_step(vllm_python):
    first_token_ns, end_ns, logged_ns = result_of(vllm_python, "logged_generation.py")
    assert first_token_ns < end_ns < logged_ns


def test_a_scheduler_beside_the_worker_makes_gauges_only_when_needed_and_no_metric_loses_by_it(vllm_python):
    plain, caching = result_of(vllm_python, "step_statistics.py", VLLM_ENABLE_V1_MULTIPROCESSING="0")
    assert plain["with_gauges"] == plain["ends_a_request"] and not all(plain["with_gauges"])
    assert all(caching["with_gauges"])
    for result in (plain, caching):
        assert (result["tokens"], result["preemptions"]) == (12, 1)
        assert result["engine_tpot_ms"] == pytest.approx(sum(result["tpot_ms"]) / 2)

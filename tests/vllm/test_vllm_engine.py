"""Our engine in a program of its own, for what a run folder cannot show."""

import json
import os
import re
import subprocess
from pathlib import Path

from tests.vllm.conftest import ON_CPU


def test_a_generation_ends_before_vllm_logs_its_last_step(vllm_python):
    program = Path(__file__).parent / "programs/logged_generation.py"
    done = subprocess.run([vllm_python, program], env=os.environ | ON_CPU, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    first_token_ns, end_ns, logged_ns = json.loads(re.search(r"^times: (.*)", done.stdout, re.MULTILINE)[1])
    assert first_token_ns < end_ns < logged_ns

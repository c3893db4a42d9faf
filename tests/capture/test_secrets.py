"""Secrets in a run's command and settings reach no file of ours, and a mask never stands in for one."""

import sys

import pytest

from harness.analysis.base import secrets
from harness.analysis.base.errors import UsageError
from harness.analysis.runfolder.folder import RunFolder
from harness.capture.recording import new_manifest
from harness.capture.runs import RunOptions, run_profile
from harness.config.profilefile import Overrides, load_profile
from tests.conftest import harness

PROGRAM = """
import harness, os, sys
with harness.phase("prefill"):
    print(*sys.argv[2::2], os.environ["VLLM_API_KEY"], os.environ["MYSQL_PWD"])
"""


def test_a_traced_command_leaves_its_secrets_only_in_the_file_not_to_share(tmp_path, nsys):
    (tmp_path / "s.py").write_text(PROGRAM)
    arguments = ("--api-key", "hush-1", "--password", "hush-two-long", "--max-tokens", "5")
    command = ("env", "VLLM_API_KEY=hush-three", sys.executable, tmp_path / "s.py", *arguments)
    environment = {"CUDA_VISIBLE_DEVICES": "", "MYSQL_PWD": "hush-four", "UNSUSPECTED": "hush-five"}
    done = harness("profile", "--nsys", "-o", tmp_path / "run", "--", *command, env=environment)
    assert "hush" not in done.stdout + done.stderr
    assert done.stderr.count("Do not share trace.nsys-rep") == 1
    assert {path.name for path in (tmp_path / "run").iterdir() if b"hush-" in path.read_bytes()} <= {"trace.nsys-rep"}
    assert "*** *** 5 *** ***" in (tmp_path / "run/workload.log").read_text()
    assert "--password &#39;***&#39; --max-tokens 5" in (tmp_path / "run/report.html").read_text()


def test_a_recorded_run_asks_for_its_secret_and_resumes_with_it(tmp_path, monkeypatch):
    monkeypatch.setattr(secrets, "_remembered", {})
    given = Overrides(assignments=["ollama.options.api_key=hush-in-a-setting"])
    profile = load_profile("quick", given)
    manifest = new_manifest("sweep", profile.name, None) | {"status": "complete"}
    RunFolder(tmp_path).write_manifest(manifest | {"settings": profile.model_dump(mode="json")})
    assert "hush" not in (tmp_path / "manifest.json").read_text()

    with pytest.raises(UsageError, match=r"add --set ollama\.options\.api_key=VALUE"):
        load_profile(str(tmp_path))
    assert load_profile(str(tmp_path), given) == profile
    assert run_profile(profile, tmp_path, RunOptions(resume=True)).failure is None

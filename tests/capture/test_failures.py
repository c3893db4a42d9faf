"""A run that ends early keeps its finished cells, says why, leaves no process, and can be resumed."""

import json
import os
import resource
import signal
import subprocess
from pathlib import Path

import pytest

from tests.capture.conftest import manifest_of
from tests.conftest import harness

# The second cell's steps fill a small disk.
PROFILE = """
model = "tiny"
repeats = 1
warmups = 0
scenarios = [
  { name = "short", prompt_tokens = 4, output_tokens = 2 },
  { name = "long", prompt_tokens = 4, output_tokens = 1500 },
]
"""


@pytest.fixture
def profile(tmp_path):
    (tmp_path / "two.toml").write_text(PROFILE)
    return tmp_path / "two.toml"


@pytest.fixture
def held_run(tmp_path, profile, background):
    """Starts the profile, and returns once that pass is in its second cell, which it never finishes."""

    def start(run_pass, *arguments):
        held = tmp_path / "held"
        env = {"PYTHONPATH": str(Path(__file__).parent / "held_cell"), "HOLD_PASS": run_pass, "HOLD_FILE": str(held)}
        run = background(profile, *arguments, env=env)
        run.wait_until(held.exists)
        run.engine_pid = int(held.read_text())
        return run

    return start


def statuses(folder, run_pass="timed"):
    return [cell[run_pass] for cell in manifest_of(folder)["cells"]]


def test_ctrl_c_then_resume(tmp_path, profile, held_run):
    folder = tmp_path / "run"
    run = held_run("timed", "-o", folder, "--format", "json", "--gpu-hour-price", 3.6)
    assert "Another run" in harness("profile", "--resume", folder, status=1).stderr
    run.process.send_signal(signal.SIGINT)
    assert "--resume" in run.failed()
    assert (manifest_of(folder)["status"], manifest_of(folder)["error"]) == (
        "interrupted",
        "The run was stopped by SIGINT.",
    )
    before = json.loads(run.stdout)["cells"]
    assert [cell["status"] for cell in before] == ["done", "pending"]

    after = json.loads(harness("profile", profile, "--resume", "-o", folder, "--format", "json").stdout)
    assert after["run"]["status"] == "complete"
    assert after["cells"][0]["ttft_ms"] == before[0]["ttft_ms"]
    assert after["cells"][1]["output_tokens"] == 1500
    assert after["cells"][1]["cost_per_million_tokens"] == pytest.approx(
        1e3 / after["cells"][1]["tokens_per_s"]["mean"]
    )


def test_sigterm_under_nsys_keeps_the_trace_and_resume_traces_again(tmp_path, held_run, nsys):
    folder = tmp_path / "run"
    run = held_run("traced", "--trace-all", "-o", folder)
    run.process.terminate()
    assert "SIGTERM" in run.failed()
    assert (statuses(folder, "traced"), manifest_of(folder)["traces"]) == (["done", "pending"], ["trace.sqlite"])

    summary = json.loads(harness("profile", "--resume", folder, "--format", "json").stdout)
    assert {row["scenario"]: row["steps"] for row in summary["phases"] if row["phase"] == "decode"} == {
        "short": 1,
        "long": 1499,
    }
    assert len((folder / "repeats.csv").read_text().splitlines()) == 1 + 4


def test_a_crash_of_the_engine(tmp_path, held_run):
    folder = tmp_path / "run"
    run = held_run("timed", "-o", folder)
    os.kill(run.engine_pid, signal.SIGKILL)
    assert "killed by SIGKILL" in run.failed()
    assert (manifest_of(folder)["status"], statuses(folder)) == ("failed", ["done", "failed"])


def test_a_full_disk(tmp_path, profile):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=600k", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        assert "The disk is full" in harness("profile", profile, "-o", disk, status=1).stderr
        assert "The disk is full" in manifest_of(disk)["error"]
        assert statuses(disk) == ["done", "pending"]
        assert len((disk / "steps.csv").read_text().splitlines()) == 1 + 2
    finally:
        subprocess.run(["umount", disk], check=True)


def test_out_of_memory_in_one_cell_is_recorded_and_the_run_goes_on(tmp_path, background):
    """Eager attention over this batch asks for over 16 GB at once, which the limit on address space refuses."""
    limit = 16 * 2**30
    arguments = ("--model", "tiny", "--attention", "eager", "--prompt-tokens", 8000, "--output-tokens", 1)
    run = background(
        *arguments,
        *("--batch-sizes", "256,1", "--repeats", 1, "--set", "warmups=0", "-o", tmp_path),
        env={"CUDA_VISIBLE_DEVICES": ""},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (limit, limit)),
    )
    _, stderr = run.process.communicate()
    assert run.process.returncode == 0, stderr
    assert statuses(tmp_path) == ["out_of_memory", "done"]


def test_a_model_that_does_not_exist(tmp_path):
    stderr = harness(
        "profile", "--model", "nobody/nothing", "-o", tmp_path, status=1, env={"HF_HUB_OFFLINE": "1"}
    ).stderr
    assert "Cannot load nobody/nothing" in stderr
    assert "Cannot load" in manifest_of(tmp_path)["error"]
    assert "random:tiny" in harness("profile", "--model", "./absent", cwd=tmp_path, status=2).stderr

"""`harness tune` as a user runs it, on the mock server and on a real model."""

import json
import signal
import subprocess
import sys
import time

import pytest

from harness.analysis.schema.serving import Slo
from harness.analysis.traffic.lengths import Lengths
from harness.capture.runs import RunOptions
from harness.config.profilefile import Overrides, load_profile
from harness.load.settings import LoadSettings
from harness.tune.trial import RunOrder, run_order
from tests.conftest import harness
from tests.tune.conftest import MOCK, SMALL, running_with

KEY = "not-a-real-key-0123456789"


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A grid that is interrupted in its second trial, and then resumed."""
    folder = tmp_path_factory.mktemp("tune") / "out"
    arguments = ["tune", "--vary", "model_ms=300,5,../../<b>x", *SMALL, "--concurrency", 8, "--slo", "ttft=290"]
    arguments += ["--rounds", 2, "--goal", "ttft", "-o", folder]
    command = ["--", *MOCK, "--ttft-ms", "{model_ms}", "--api-key", KEY, "--error-text", folder]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENAI_API_KEY", KEY)
        words = [sys.executable, "-P", "-m", "harness", *map(str, arguments + command)]
        first = subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
        while not (folder / "trials/model_ms-5/manifest.json").exists() and first.poll() is None:
            time.sleep(0.02)
        first.send_signal(signal.SIGINT)
        said = first.communicate()[1]
        assert (first.returncode, "--resume" in said, running_with(str(folder))) == (1, True, []), said
        baseline = (folder / "trials/model_ms-300/manifest.json").read_bytes()
        done = harness(*arguments, "--resume", "--format", "json", *command)
    assert (folder / "trials/model_ms-300/manifest.json").read_bytes() == baseline
    return folder, json.loads(done.stdout), done.stderr


def test_the_winner_is_found_and_a_failed_trial_is_a_row(tuned):
    _, tuning, progress = tuned
    trials, best = tuning["trials"], tuning["best"]
    assert [(one["status"], one["meets_slo"]) for one in trials] == [("done", False), ("done", True), ("failed", None)]
    assert "invalid float value" in trials[2]["error"]
    assert (best["settings"], len(best["rounds"]), best["greedy_agreement"]) == ({"model_ms": "5"}, 2, 1)
    assert best["low"] < best["change"] < min(best["high"], -0.3)
    assert "2 of 3 trials done, about " in progress


def test_the_folder_holds_ordinary_runs_and_a_page_that_links_them(tuned):
    folder, tuning, _ = tuned
    assert json.loads((folder / "tune.json").read_bytes()) == tuning
    assert [path.name for path in folder.parent.iterdir()] == ["out"]
    page = (folder / "tune.html").read_text(encoding="utf-8")
    assert 'href="trials/model_ms-5/report.html"' in page and "<b>x" not in page
    assert (folder / "trials/model_ms-5/report.html").exists()


def test_no_file_holds_the_key_so_resuming_asks_for_the_command(tuned):
    assert [path for path in tuned[0].rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()] == []
    assert "whole command again" in harness("tune", "--resume", tuned[0], status=2).stderr


def run_mock(folder, *flags, timeout_s=60, slo=None, drop_hopeless=False, **load):
    lengths = {"prompt_tokens": (Lengths(8, 8),), "output_tokens": (Lengths(4, 4),), "warmup": 0}
    work = LoadSettings(command=(*MOCK, "--error-text", str(folder), *flags), slo=slo, **lengths | load)
    order = RunOrder("run", work, RunOptions(force=True), slo, [], timeout_s, drop_hopeless=drop_hopeless)
    run = run_order(order, folder)["measurement"]
    assert running_with(str(folder)) == []
    return run


def test_a_trial_that_hangs_is_stopped(tmp_path):
    run = run_mock(tmp_path, "--loading-s", "1000", timeout_s=3)
    assert (run["status"], run["figures"]["ttft"]) == ("timed_out", None)


def test_a_server_that_runs_out_of_memory_says_so(tmp_path):
    assert run_mock(tmp_path, "--faults", "die", requests=2)["status"] == "out_of_memory"


def test_a_hopeless_load_is_dropped(tmp_path):
    run = run_mock(tmp_path, "--ttft-ms", "50", slo=Slo(ttft_ms=1), drop_hopeless=True, rates=(50,), duration_s=20)
    assert (run["status"], run["meets_slo"]) == ("dropped", False)


def test_a_profile_is_judged_by_its_requests(tmp_path):
    keys = {"model": "tiny", "hf.device": "cpu", "repeats": 2, "batch_sizes": [1, 2], "power.idle_s": 0.0}
    profile = load_profile("quick", Overrides(keys, every_scenario={"prompt_tokens": 8, "output_tokens": 3}))
    end = run_order(RunOrder("run", profile, RunOptions(force=True), Slo(e2e_ms=1e6), [], 300), tmp_path)
    run = end["measurement"]
    assert (run["status"], run["meets_slo"], len(end["digests"])) == ("done", True, 2 * (1 + 2))
    assert run["figures"]["goodput"] == pytest.approx(run["figures"]["tokens_per_s"] / 3, rel=0.5)

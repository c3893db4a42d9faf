"""`harness profile --nsys -- COMMAND`, with real nsys."""

import json
import shutil
import signal
import subprocess
import sys

import pytest

import harness as api
from harness.analysis.base.secrets import redact
from tests.capture.conftest import FAKE_GPU, manifest_of
from tests.conftest import harness

TOKEN = "not-a-real-token-0123456789"
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
SCRIPT = """
import os, subprocess, sys, time
import harness

with harness.scenario("mine", batch_size=4):
    with harness.phase("prefill", tokens=400):
        print("token", os.environ.get("HF_TOKEN"))
    for _ in range(3):
        with harness.phase("decode", tokens=4):
            pass
assert "torch" not in sys.modules
assert os.environ["SGLANG_ENABLE_NVTX_FORWARD"] == "1"
"""


def script(tmp_path, ending=""):
    (tmp_path / "theirs.py").write_text(SCRIPT + ending)
    return "--nsys", "-o", tmp_path / "run", "--format", "json", "--", sys.executable, tmp_path / "theirs.py"


def steps(stdout):
    return [(r["scenario"], r["batch_size"], r["phase"], r["steps"]) for r in json.loads(stdout)["phases"]]


def test_the_script_gets_its_token_and_no_file_does(tmp_path, nsys):
    token = "one-that-no-other-test-has"  # nsys sees their processes too
    ending = f"assert os.environ['OWN_TOKEN'] == {token!r}"
    done = harness("profile", *script(tmp_path, ending), env={"OWN_TOKEN": token, **NO_GPU})
    assert steps(done.stdout) == [("mine", 4, "prefill", 1), ("mine", 4, "decode", 3)]
    assert [path.name for path in (tmp_path / "run").iterdir() if token.encode() in path.read_bytes()] == []
    assert "OWN_TOKEN" not in done.stderr  # the report is compressed, so only its export shows what it holds


def test_a_forked_worker_keeps_its_last_steps_and_its_exit_status(tmp_path, nsys):
    ending = """
import multiprocessing

def work():
    with harness.scenario("forked"):
        for _ in range(40):
            with harness.phase("decode", tokens=1):
                pass
    sys.exit(7)

worker = multiprocessing.get_context("fork").Process(target=work)
worker.start()
worker.join()
assert worker.exitcode == 7
"""
    done = harness("profile", *script(tmp_path, ending), env=NO_GPU)
    assert steps(done.stdout)[2:] == [("forked", 1, "decode", 40)]


def test_outside_our_runs_a_range_leaves_the_way_out_alone():
    code = "import harness, os, posix\nwith harness.phase('decode'): assert os._exit is posix._exit"
    assert subprocess.run([sys.executable, "-Pc", code], check=False).returncode == 0


def test_another_processs_token_is_removed_from_the_export(tmp_path, nsys):
    environment = {"PADDING": "x" * 5000, "NEIGHBOURS_TOKEN": "a-neighbours-made-up-token"}
    with subprocess.Popen([shutil.which("cat")], stdin=subprocess.PIPE, env=environment):
        done = harness("profile", *script(tmp_path), env=NO_GPU)
    assert "NEIGHBOURS_TOKEN" in done.stderr
    assert b"neighbours-made-up" not in (tmp_path / "run/trace.sqlite").read_bytes()
    assert len(steps(done.stdout)) == 2


def test_a_token_in_the_command_or_its_output_is_scrubbed(tmp_path, nsys):
    done = harness("profile", *script(tmp_path), TOKEN, env={"HF_TOKEN": TOKEN, **NO_GPU})
    assert "not from trace.nsys-rep" in done.stderr
    assert "token ***" in (tmp_path / "run/workload.log").read_text()
    assert {path.name for path in (tmp_path / "run").iterdir() if TOKEN.encode() in path.read_bytes()} <= {
        "trace.nsys-rep"
    }


def test_a_crash_keeps_the_trace_and_ends_its_orphans(tmp_path, nsys, background):
    ending = f"""
subprocess.Popen(["sleep", "300"], start_new_session=True)
open({str(tmp_path / "ready")!r}, "w").close()
while os.path.exists({str(tmp_path / "ready")!r}):
    time.sleep(0.05)
sys.exit("it broke")
"""
    run = background(*script(tmp_path, ending), env=NO_GPU)
    run.wait_until((tmp_path / "ready").exists)
    (tmp_path / "ready").unlink()
    assert "exited with status 1" in run.failed()
    assert "it broke" in manifest_of(tmp_path / "run")["error"]
    assert len(steps(run.stdout)) == 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_stopping_a_server_keeps_its_trace(tmp_path, nsys, background, number):
    run = background(*script(tmp_path, f"open({str(tmp_path / 'ready')!r}, 'w')\ntime.sleep(300)"), env=NO_GPU)
    run.wait_until((tmp_path / "ready").exists)
    run.process.send_signal(number)
    _, stderr = run.process.communicate()
    assert run.process.returncode == 1
    assert f"stopped by {number.name}. It ended as asked" in stderr
    assert "Error:" not in stderr
    assert "Incomplete run" not in (tmp_path / "run/report.html").read_text()
    assert not any(process.is_running() for process in run.family)
    assert len(steps(harness("analyze", tmp_path / "run", "--format", "json").stdout)) == 2


def test_a_gpu_run_without_kernels_fails_with_the_cause(tmp_path, nsys):
    assert "nsys recorded no kernels" in harness("profile", *script(tmp_path), env=FAKE_GPU, status=1).stderr
    assert manifest_of(tmp_path / "run")["status"] == "failed"


def test_a_flag_that_nsys_refuses(tmp_path, nsys):
    stderr = harness("profile", "--nsys-arg=--no-such-flag", *script(tmp_path), env=NO_GPU, status=1).stderr
    assert "no-such-flag" in stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--", "true"], "takes --nsys"),
        (["--nsys", "--"], "and a command"),
        (["quick", "--nsys", "--", "true"], "takes no profile"),
        (["--nsys", "--", "no-such-program"], "no such program"),
        (["--nsys-arg=-o x"], "Use -o DIR"),
        (["--resume"], "no run to resume"),
        (["--batch-sizes", "1,x"], "whole numbers"),
        (["absent"], "batch-sweep"),
    ],
)
def test_wrong_usage(tmp_path, nsys, arguments, message):
    assert message in harness("profile", *arguments, cwd=tmp_path, status=2).stderr
    assert list(tmp_path.iterdir()) == []


def test_ranges_refuse_what_the_analyzer_could_not_read():
    with pytest.raises(ValueError, match="not a phase"):
        api.phase("backward")
    with pytest.raises(ValueError, match="whole number"):
        api.phase("decode", tokens=-1)


def test_the_api_imports_no_torch():
    program = (
        "import sys, harness; [getattr(harness, name) for name in harness.__all__]; sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-P", "-c", program], check=False).returncode == 0


def test_logins_in_urls_are_redacted():
    assert (
        redact("--set ollama.host=https://me:p@ss@box:1/x a:b@box") == "--set ollama.host=https://***@box:1/x ***@box"
    )

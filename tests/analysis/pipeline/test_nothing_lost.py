"""A passing fault costs no report, a signal leaves no file, and an old folder's secrets go no further."""

import gzip
import json
import os
import resource
import signal
import subprocess
import sys

import pytest

from tests.conftest import harness
from tests.runs import edit_manifest

REPORTS = ("results.db", "summary.csv", "summary.json", "report.html")


@pytest.fixture
def packed(run):
    """A run whose trace must be unpacked into the temporary folder."""
    (run / "trace.sqlite.gz").write_bytes(gzip.compress((run / "trace.sqlite").read_bytes(), 1))
    (run / "trace.sqlite").unlink()
    return run


def test_no_space_to_unpack_leaves_the_earlier_report(packed):
    harness("analyze", packed)
    before = [(packed / name).read_bytes() for name in REPORTS]
    done = subprocess.run(
        [sys.executable, "-BPm", "harness", "analyze", packed, "--force"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)),
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode, "left as they were" in done.stderr) == (1, True)
    assert [(packed / name).read_bytes() for name in REPORTS] == before


def test_sigterm_removes_temporary_files(packed, tmp_path):
    program = f"""
import os, sys
from harness.cli import main

def terminate_once_unpacked(event, arguments):
    if event == "sqlite3.connect":
        print(len(os.listdir(os.environ["TMPDIR"])), flush=True)
        os.kill(os.getpid(), {signal.SIGTERM:d})

sys.addaudithook(terminate_once_unpacked)
main(["analyze", {str(packed)!r}])
"""
    (scratch := tmp_path / "scratch").mkdir()
    environment = {**os.environ, "TMPDIR": str(scratch)}
    done = subprocess.run(
        [sys.executable, "-Pc", program], env=environment, capture_output=True, text=True, check=False
    )
    assert (done.returncode, done.stdout, list(scratch.iterdir())) == (1, "1\n", [])


def test_secrets_in_an_old_manifest_reach_no_report(run):
    def as_0_1_0_wrote_it(manifest):
        manifest["command_line"] += ["--set", "ollama.options.api_key=made-up-one"]
        manifest["settings"]["ollama"]["options"] = {"api_key": "made-up-one"}
        manifest["nsys_command"] = ["nsys", "profile", "s.py", "--password", "made-up-two"]
        manifest.update(status="failed", error="Its last output: made-up-two is wrong")

    edit_manifest(run, as_0_1_0_wrote_it)
    done = harness("analyze", run)
    assert "made-up" not in done.stdout + done.stderr
    assert [name for name in REPORTS if b"made-up" in (run / name).read_bytes()] == []
    assert json.loads((run / "summary.json").read_bytes())["run"]["error"] == "Its last output: *** is wrong"

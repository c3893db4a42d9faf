"""A reader that quits early, as `head` does, costs a command neither its files nor its exit status."""

import json
import os
import subprocess
import sys

import pytest

from tests.runs import write_run


def status_unread(*arguments):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        command = [sys.executable, "-P", "-m", "harness", *map(str, arguments)]
        return subprocess.run(command, stdout=pipe, stderr=pipe, check=False).returncode


@pytest.mark.parametrize("output_format", ["table", "json"])
def test_compare_writes_its_files_and_still_trips(tmp_path, output_format):
    cell = {"scenarios": [("chat", 640, 40)], "batch_sizes": [1]}
    runs = write_run(tmp_path / "a", **cell), write_run(tmp_path / "b", slow=2, **cell)
    assert status_unread("compare", *runs, "--fail-over", 5, "--format", output_format, "-o", tmp_path / "out") == 3
    assert json.loads((tmp_path / "out/compare.json").read_text())["gate"]["status"] == "tripped"


def test_a_profile_runs_to_its_end(tmp_path):
    assert status_unread("profile", "--model", "random:tiny", "--prompt-tokens", 8, "-o", tmp_path / "run") == 0
    cells = json.loads((tmp_path / "run/summary.json").read_text())["cells"]
    assert {cell["status"] for cell in cells} == {"done"}

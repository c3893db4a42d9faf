"""Runs of the real command that a test can watch and disturb."""

import csv
import json
import os
import subprocess
import sys
import time

import psutil
import pytest

from tests.conftest import ROOT

FAKE_GPU = {"PYTHONPATH": str(ROOT / "tests/fake_nvml")}


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_bytes())


def rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def summary_in(folder):
    return json.loads((folder / "summary.json").read_bytes())


class Background:
    def __init__(self, *arguments, env=None, **popen):
        command = [sys.executable, "-P", "-m", "harness", "profile", *map(str, arguments)]
        self.process = subprocess.Popen(
            command,
            env={**os.environ, **(env or {})},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            **popen,
        )
        self.family = []

    def wait_until(self, condition):
        """Also notes every process that the run has started by then."""
        while not condition():
            assert self.process.poll() is None, self.process.communicate()
            time.sleep(0.05)
        self.family = psutil.Process(self.process.pid).children(recursive=True)
        assert self.family

    def failed(self):
        """Its stderr, once it has failed with one message and left no process behind."""
        self.stdout, stderr = self.process.communicate()
        assert self.process.returncode == 1, stderr
        assert "Traceback" not in stderr
        assert [process for process in self.family if process.is_running()] == []
        return stderr


@pytest.fixture
def background():
    runs = []
    yield lambda *arguments, **options: runs.append(Background(*arguments, **options)) or runs[-1]
    for run in runs:
        run.process.terminate()
        run.process.wait()

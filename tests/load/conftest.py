"""Runs against the mock server, in this process and without analysis."""

import itertools
from types import SimpleNamespace

import httpx
import pytest

from harness.analysis.runfolder.folder import RunFolder
from harness.analysis.runfolder.load_requests import read_requests
from harness.analysis.traffic.lengths import Lengths
from harness.capture.runs import RunOptions
from harness.load.run import Limits, capture_load
from harness.load.settings import LoadSettings

SMALL = {"warmup": 0, "prompt_tokens": (Lengths(40, 40),), "output_tokens": (Lengths(6, 6),)}


def seen(url):
    """The loads' requests, without the handshake's."""
    return [body for body in httpx.get(f"{url}/seen", trust_env=False).json() if body["max_tokens"] > 2]


def recorded(folder):
    manifest, rows = RunFolder(folder).read_manifest(), read_requests(folder)
    timed = rows[rows["stage"] == "timed"].sort_values(["load", "request"])
    codes = [notice["code"] for notice in manifest["warnings"]]
    return SimpleNamespace(folder=folder, manifest=manifest, rows=rows, timed=timed, codes=codes, **manifest["load"])


@pytest.fixture(autouse=True)
def _no_key(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)


@pytest.fixture
def load(tmp_path):
    """load(url, **settings) captures into a new folder: run0, then run1."""
    folders = (tmp_path / f"run{number}" for number in itertools.count())

    def capture(url=None, limits=None, **settings):
        folder = next(folders)
        capture_load(LoadSettings(url, **SMALL | settings), folder, RunOptions(), limits or Limits())
        return recorded(folder)

    return capture

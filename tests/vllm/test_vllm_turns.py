"""How many turns a cell takes beside the bare processes."""

import importlib

import pytest

from tests.conftest import ROOT
from tests.vllm.conftest import run_script


@pytest.fixture
def turns(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module("gpu_vllm_turns")


@pytest.mark.parametrize(
    ("taken", "rounds", "expected"),
    [(8, 0, []), (3, 0, []), (8, 2, [8, 9, 10, 11]), (3, 2, [3, 4, 5]), (28, 9, [28, 29, 30, 31]), (40, 9, [])],
)
def test_further_turns_end_on_a_whole_round(turns, taken, rounds, expected):
    time_left = iter([True] * rounds + [False])
    assert list(turns.further_turns(taken, 2, lambda: next(time_left))) == expected


@pytest.mark.parametrize("seconds", ["-1", "nan", "soon"])
def test_a_bad_time_is_refused_before_anything_runs(tmp_path, seconds):
    result = run_script("gpu_vllm_turns.py", tmp_path / "run", "--cell-seconds", seconds)
    assert result.returncode and "--cell-seconds" in result.stderr.splitlines()[-1]
    assert not (tmp_path / "run").exists()

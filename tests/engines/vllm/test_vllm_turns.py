"""How many turns a cell takes beside the bare processes."""

import importlib

import pytest

from tests.conftest import ROOT
from tests.engines.vllm.conftest import run_script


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


def cell(turns, ours_ms, spent_s=8.0):
    """The bare mean is 100 ms, and the goal's edges are at 97 and 103."""
    return turns.Turns([[99, 101], [101, 99]], [ours_ms - 1, ours_ms + 1] * 2, spent_s)


@pytest.mark.parametrize("near_ms", [102.5, 103.5, 96.5, 97.5])
def test_more_turns_go_to_a_cell_near_the_edge_whether_it_meets_the_goal_or_not(turns, near_ms):
    cells = {"inside": cell(turns, 100), "near": cell(turns, near_ms), "outside": cell(turns, 106)}
    assert turns.most_in_doubt(cells, 60) == "near"


def test_a_hit_and_a_miss_by_as_much_are_in_equal_doubt_and_the_cheaper_goes_first(turns):
    for hit_s, miss_s, expected in ((8, 8.1, "hit"), (8.1, 8, "miss")):
        assert turns.most_in_doubt({"hit": cell(turns, 102, hit_s), "miss": cell(turns, 104, miss_s)}, 60) == expected


def test_no_round_starts_that_would_overrun_the_time(turns):
    cells = {"near": cell(turns, 103), "short": cell(turns, 100, spent_s=2)}
    assert [turns.most_in_doubt(cells, left_s) for left_s in (4, 3.9, 0.9)] == ["near", "short", None]


def test_a_host_that_changes_speed_widens_only_the_pooled_spread(turns):
    goal = importlib.import_module("latency_goal")
    for bare, steady_verdict in (([200, 202, 100, 101], False), ([200, 100, 202, 101], True)):
        ours = [1.1 * ms for ms in bare]
        assert goal.margin_ms(ours, bare) > 0
        assert goal.is_met_without_drift(ours, bare) == steady_verdict


def test_a_cell_with_many_turns_weighs_no_more_in_its_scenario(turns):
    change_over_cells = importlib.import_module("latency_goal").change_over_cells
    assert change_over_cells([([121] * 50, [100] * 50), ([7, 7], [7, 7])]) == pytest.approx((0.1, 0))


@pytest.mark.parametrize(
    ("flag", "seconds"),
    [("--cell-seconds", "-1"), ("--cell-seconds", "nan"), ("--cell-seconds", "soon"), ("--timed-seconds", "inf")],
)
def test_a_bad_time_is_refused_before_anything_runs(tmp_path, flag, seconds):
    result = run_script("gpu_vllm_turns.py", tmp_path / "run", flag, seconds)
    assert result.returncode and flag in result.stderr.splitlines()[-1]
    assert not (tmp_path / "run").exists()

"""Rows that were cut from a run's CSV files."""

import shutil

import pytest
from pytest import approx

from harness.analysis.pipeline import summarize
from harness.analysis.report.sections.phases import overview
from tests.runs import edit_manifest, write_run


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return write_run(tmp_path_factory.mktemp("whole"), scenarios=[("chat", 640, 40)], batch_sizes=[2], trace="windows")


def without(whole, tmp_path, name, *starts):
    path = shutil.copytree(whole, tmp_path / "cut")
    lines = (path / name).read_text().splitlines(keepends=True)
    (path / name).write_text("".join(line for line in lines if not line.removeprefix("chat,2,").startswith(starts)))
    return path


def missing(summary):
    return [notice["message"] for notice in summary["warnings"] if notice["code"] == "measurements_missing"]


@pytest.mark.parametrize(
    ("name", "starts", "named"),
    [
        ("repeats.csv", ("timed,4,", "timed,5,"), "timed repeat 4, 5 of 5"),
        ("repeats.csv", ("timed",), "timed repeat 1, 2, 3, 4, 5 of 5"),
        ("repeats.csv", ("traced,3,",), "traced repeat 3 of 3"),
        ("repeats.csv", ("traced",), "traced repeat 1, 2, 3 of 3"),
        ("requests.csv", ("timed,2,1,",), "timed repeat 2 of 5"),
        ("requests.csv", ("traced,1,",), "traced repeat 1 of 3"),
        ("steps.csv", ("timed",), "timed repeat 1, 2, 3, 4, 5 of 5"),
        ("steps.csv", ("timed,2,0,",), "timed repeat 2 of 5"),
        ("steps.csv", ("timed,5,39,",), "timed repeat 5 of 5"),
        ("steps.csv", ("traced,2,",), "traced repeat 2 of 3"),
        ("steps.csv", ("traced,1,3,",), "traced repeat 1 of 3"),
    ],
)
def test_the_file_and_the_repeats_are_named(whole, tmp_path, name, starts, named):
    summary = summarize([without(whole, tmp_path, name, *starts)])
    (message,) = missing(summary)
    assert f"chat bs=2: {name} lacks rows of {named}." in message and "Restore" in message
    assert not any("needs --nsys" in note for table in overview(summary, brief=True) for note in table.notes)


def test_repeats_beyond_the_plan_are_missed_too(whole, tmp_path):
    path = without(whole, tmp_path, "repeats.csv", "timed,5,")
    edit_manifest(path, lambda run: run["settings"].update(repeats=2))
    assert "timed repeat 5 of 5" in missing(summarize([path]))[0]


def test_cut_steps_do_not_shrink_a_phase(whole, tmp_path):
    cut = without(whole, tmp_path, "steps.csv", "timed,1,", "timed,2,2", "timed,3,3")
    before, after = (summarize([path])["cells"][0]["phases"][1] for path in (whole, cut))
    for key in ("steps", "time_ms", "energy_j", "j_per_output_token"):
        assert after[key] == approx(before[key], rel=0.05)

"""What capture writes, analysis reads back."""

import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.analysis.base.errors import HarnessError
from harness.analysis.runfolder.folder import RunFolder
from harness.analysis.runfolder.records import Generation, Key, Repeat, Request, Step
from harness.capture.recording import new_manifest


def manifest_with(**statuses):
    cells = [{"scenario": name, "batch_size": 1, "timed": status, "traced": None} for name, status in statuses.items()]
    return new_manifest("sweep", "t", None) | {"cells": cells}


def generation(text=None):
    request = Request(3, 1, 1.5, None, 1.5, input_text=text)
    return Generation(Repeat(10, 20), (request,), (Step("prefill", 3, 0, 1, 3, 11, 19, setup=True, token=text),))


@given(st.text(st.characters(codec="utf-8")) | st.sampled_from(["=1+1", "'", "", " @x", "-1", "a\r\nb"]))
def test_text_comes_back_as_it_was_and_is_no_formula(tmp_path_factory, text):
    folder = RunFolder(tmp_path_factory.mktemp("run"))
    written = {Key("=a", 1, "timed", 1): generation(text)}
    folder.append(written)
    assert folder.read(manifest_with(**{"=a": "done"})) == written
    with (folder.path / "requests.csv").open(newline="", encoding="utf-8") as file:
        assert not any(cell.lstrip().startswith(("=", "+", "-", "@")) for row in csv.reader(file) for cell in row)


def test_rows_of_a_cell_that_was_cut_off_do_not_count(tmp_path):
    folder = RunFolder(tmp_path)
    folder.append({Key("a", 1, "timed", 1): generation()})
    folder.append({Key("b", 1, "timed", 1): generation()})
    (tmp_path / "steps.csv").write_bytes((tmp_path / "steps.csv").read_bytes()[:-12])
    assert folder.read(manifest_with(a="done", b="pending")) == {Key("a", 1, "timed", 1): generation()}


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    (tmp_path / "manifest.json").write_text(json.dumps(manifest_with() | {"format_version": 99}))
    with pytest.raises(HarnessError, match=r"format version 99.*Upgrade"):
        RunFolder(tmp_path).read_manifest()

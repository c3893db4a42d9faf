"""A load that was recorded on a GPU, with some of its requests taken for another client's."""

import pandas as pd
import pytest

from harness.analysis.pipeline import summarize
from harness.analysis.runfolder.files import LOAD_REQUESTS, SERVER_FILES
from tests.conftest import unpack_run


@pytest.mark.parametrize("basis", ["steps", "metrics"])
def test_a_load_says_how_much_of_the_work_was_not_its_own(tmp_path, basis):
    run = unpack_run("vllm-plain-h200", tmp_path)
    table = pd.read_csv(run / LOAD_REQUESTS, dtype=str)
    theirs = table[(table["load"] == "1") & (table["stage"] == "timed")].iloc[40:80]
    table.drop(theirs.index).to_csv(run / LOAD_REQUESTS, index=False)
    for name in SERVER_FILES if basis == "metrics" else ():
        (run / name).unlink()
    summary = summarize([run])
    alone, shared = (load["other_traffic"] for load in summary["loads"])
    assert (alone, shared["basis"]) == (None, basis)
    for name in ("prompt_tokens", "output_tokens"):
        assert shared[name] == pytest.approx(theirs[name].astype(int).sum(), rel=0.02)
    [warning] = [notice["message"] for notice in summary["warnings"] if notice["code"] == "other_traffic"]
    assert f"rate 32 ({shared['prompt_tokens']:,} prompt" in warning

"""Servers of expert, latent, FP8 and speculating models on an H100."""

import json

import pytest

from harness.analysis.diagnosis import operators as diagnosis
from harness.analysis.operators.times import operator_times
from harness.analysis.pipeline import summarize
from tests.analysis.operators.engines import summary_of
from tests.analysis.trace.synthetic import edited
from tests.conftest import unpack_run

RUNS = ("vllm-eagle", "vllm-moe", "vllm-mla", "vllm-fp8", "vllm-load-h100")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    return {name: summarize([unpack_run(name, folder)]) for name in RUNS}


def whole_steps(summary):
    """The steps at a window's edges count as its warm-up."""
    rows = [row for row in summary["phases"] if row["steps"] and not row["warmup"]]
    return [(row, {one["operator"]: one for one in row["operators"]}) for row in rows]


@pytest.mark.parametrize("name", RUNS)
def test_under_3_percent_of_whole_steps_is_unknown(runs, name):
    rows = whole_steps(runs[name])
    assert len(rows) >= 2
    for row, found in rows:
        assert sum(one["kernel_ns"] for one in found.values()) == row["kernel_ns"]
        assert sum(one["kernel_ns"] for key, one in found.items() if key != "unknown") > 0.97 * row["kernel_ns"]
        assert ("draft" in found) == ("verification" in found) == (name == "vllm-eagle")
    assert "operators_unmatched" not in [notice["code"] for notice in runs[name]["warnings"]]


def test_a_speculating_decode_step(runs):
    """The answers are means over the whole window, of which the copy keeps a third."""
    (found,) = (found for row, found in whole_steps(runs["vllm-eagle"]) if row["phase"] == "decode")
    answers = {"gate_up_proj": 1017660, "lm_head": 263979, "draft": 1275063}
    assert {name: found[name]["step_ns"] for name in answers} == pytest.approx(answers, rel=0.015)


def test_a_drafts_passes_and_its_head(tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(diagnosis, "operator_times", lambda *given: seen.append(operator_times(*given)) or seen[-1])
    summarize([unpack_run("vllm-eagle", tmp_path)])
    row = max(seen[0].rows, key=lambda row: row.passes)
    assert row.draft_passes == 3 * row.passes
    assert row.draft_head_ns / row.passes == pytest.approx(780_000, rel=0.01)


def test_a_bare_trace_shows_its_draft_without_a_model(runs, tmp_path):
    bare = summary_of(unpack_run("vllm-eagle", tmp_path) / "trace.0.sqlite", None)
    for phase in "mixed", "decode":
        (found,) = (found for row, found in whole_steps(bare) if row["phase"] == phase)
        (right,) = (found for row, found in whole_steps(runs["vllm-eagle"]) if row["phase"] == phase)
        assert found["draft"]["kernel_ns"] == pytest.approx(right["draft"]["kernel_ns"], rel=0.1)


def test_a_speculating_servers_inferred_steps_hold_their_head_and_their_draft(tmp_path):
    run = unpack_run("vllm-eagle", tmp_path)
    model = json.loads((run / "manifest.json").read_text())["engine"]["model"]["config"]
    unmarked = edited(run / "trace.0.sqlite", tmp_path / "unmarked.sqlite", "DELETE FROM NVTX_EVENTS")
    summary = summary_of(unmarked, model, infer_phases=True)
    (found,) = (found for row, found in whole_steps(summary) if row["phase"] == "decode")
    answers = {"lm_head": 263979, "draft": 1275063}
    assert {name: found[name]["step_ns"] for name in answers} == pytest.approx(answers, rel=0.1)


def test_a_shared_expert_is_followed_on_its_own_stream(runs):
    for row, found in whole_steps(runs["vllm-mla"]):
        assert found["activation"]["kernels"] == 9 * row["steps"]  # one dense layer and eight shared experts
        assert 9 * row["steps"] <= found["gate_up_proj"]["kernels"] <= 2 * 9 * row["steps"]  # with split-K reductions

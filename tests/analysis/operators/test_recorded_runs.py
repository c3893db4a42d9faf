"""Servers of expert, latent, FP8 and speculating models on an H100 or H200."""

import json
import re
from collections import Counter

import pytest

from harness.analysis.diagnosis import operators as diagnosis
from harness.analysis.operators.times import operator_times
from harness.analysis.pipeline import summarize
from tests.analysis.operators.engines import summary_of
from tests.analysis.trace.synthetic import edited
from tests.conftest import unpack_run

RUNS = ("vllm-eagle", "vllm-moe", "vllm-mla", "vllm-fp8", "vllm-load-h100", "vllm-routed", "vllm-ngram")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    return {name: summarize([unpack_run(name, folder)]) for name in RUNS}


def config_of(run):
    return json.loads((run / "manifest.json").read_text())["engine"]["model"]["config"]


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
        assert ("draft" in found) == (name == "vllm-eagle")
        assert ("verification" in found) == (name == "vllm-eagle" or bool(row["drafted_tokens"]))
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
    unmarked = edited(run / "trace.0.sqlite", tmp_path / "unmarked.sqlite", "DELETE FROM NVTX_EVENTS")
    summary = summary_of(unmarked, config_of(run), infer_phases=True)
    (found,) = (found for row, found in whole_steps(summary) if row["phase"] == "decode")
    answers = {"lm_head": 263979, "draft": 1275063}
    assert {name: found[name]["step_ns"] for name in answers} == pytest.approx(answers, rel=0.1)


@pytest.mark.parametrize("knows_model", [True, False], ids=["model", "no model"])
def test_the_findings_of_a_bare_trace_give_its_drafts_share(tmp_path, knows_model):
    run = unpack_run("vllm-eagle", tmp_path)
    summary = summary_of(run / "trace.0.sqlite", config_of(run) if knows_model else None)
    (share,) = re.findall(r"The draft takes ([\d.]+)% of the kernel time in decode", str(summary["findings"]))
    assert float(share) == pytest.approx(28, abs=1.5)


def test_n_gram_drafts_are_verified_and_take_no_kernels(runs):
    for row, found in whole_steps(runs["vllm-ngram"]):
        assert 28 * row["steps"] <= found["gate_up_proj"]["kernels"] <= 2 * 28 * row["steps"]
        assert found["lm_head"]["kernels"] == row["steps"]
        if row["phase"] == "decode":
            assert found["lm_head"]["flops"] == pytest.approx(2 * row["decode_positions"] * 128256 * 3072)
            assert 0 < found["verification"]["kernel_ns"] < 0.03 * row["kernel_ns"]


def test_n_gram_steps_keep_their_operators_without_ranges(tmp_path):
    run = unpack_run("vllm-ngram", tmp_path)
    unmarked = edited(run / "trace.1.sqlite", tmp_path / "unmarked.sqlite", "DELETE FROM NVTX_EVENTS")
    found, right = Counter(), Counter()
    for sums, trace in (found, unmarked), (right, run / "trace.1.sqlite"):
        for row in summary_of(trace, config_of(run))["phases"]:
            sums.update({one["operator"]: one["kernel_ns"] for one in row["operators"]})
    for name in "gate_up_proj", "lm_head", "verification":
        assert found[name] == pytest.approx(right[name], rel=0.1)
    assert "draft" not in found


def test_a_cut_decode_step_of_another_size_leaves_the_others_their_floors(tmp_path):
    """Thirteen requests with three drafts each, then a step of twelve that the trace cut."""
    run = unpack_run("vllm-eagle", tmp_path)
    named = "coalesce(text, (SELECT value FROM StringIds WHERE id = textId))"
    steps = f"FROM NVTX_EVENTS WHERE {named} GLOB 'decode p=0 *'"
    rename = "UPDATE NVTX_EVENTS SET textId = NULL, text = 'decode p=0 d={} c=400 r={} s={}' WHERE start IN ({});"
    script = rename.format(52, 13, 39, f"SELECT start {steps}") + rename.format(
        48, 12, 36, f"SELECT max(start) {steps}"
    )
    late = "SELECT start FROM CUPTI_ACTIVITY_KIND_KERNEL ORDER BY start DESC LIMIT 1 OFFSET 200"
    script += f"DELETE FROM CUPTI_ACTIVITY_KIND_KERNEL WHERE start > ({late})"
    summary = summary_of(edited(run / "trace.0.sqlite", tmp_path / "cut.sqlite", script), config_of(run))
    (found,) = (found for row, found in whole_steps(summary) if row["phase"] == "decode")
    assert found["lm_head"]["step_flops"] == pytest.approx(2 * 52 * 128256 * 3072)
    assert found["attention"]["floor_ns"]


def test_a_shared_expert_is_followed_on_its_own_stream(runs):
    for row, found in whole_steps(runs["vllm-mla"]):
        assert found["activation"]["kernels"] == 9 * row["steps"]  # one dense layer and eight shared experts
        assert 9 * row["steps"] <= found["gate_up_proj"]["kernels"] <= 2 * 9 * row["steps"]  # with split-K reductions

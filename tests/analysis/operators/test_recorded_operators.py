"""Recorded traces, against answers that were found by other means."""

import json
import lzma
import sqlite3
import tarfile
from contextlib import closing

import pytest

from harness.analysis.compare import compare
from harness.analysis.evidence.options import Options
from harness.analysis.pipeline import summarize
from harness.analysis.report.comparison import render
from harness.analysis.report.sections import all_charts, brief_tables
from harness.analysis.schema.options import DiagnosisOptions
from harness.analysis.trace.read.source import as_export
from tests.analysis.operators.engines import operators, summary_of, times
from tests.analysis.trace.synthetic import edited
from tests.conftest import RECORDED, RUNS, public, unpack_run

QWEN = "qwen2-1.5b"
QWEN3 = str(RECORDED.with_name("faults") / "qwen3_8b")
PRODUCTS = ("qkv_proj", "o_proj", "gate_up_proj", "down_proj", "lm_head")


@pytest.fixture(scope="module")
def vllm(trace):
    return summary_of(trace("vllm_0_26"), QWEN)


def unpacked(packed, folder):
    (path := folder / packed.stem).write_bytes(lzma.decompress(packed.read_bytes()))
    return path


def unknown_share(summary):
    rows = [one for row in summary["phases"] for one in row["operators"]]
    assert sum(one["kernel_ns"] for one in rows) == summary["total"]["kernel_ns"]
    return sum(one["kernel_ns"] for one in rows if one["operator"] == "unknown") / summary["total"]["kernel_ns"]


def test_inside_vllms_graphs(vllm):
    answers = 9871458, 8514391, 39835610, 23775298, 10211331, 23167293
    assert tuple(times(vllm)[name] for name in (*PRODUCTS, "attention")) == answers
    assert unknown_share(vllm) == 0
    assert operators(vllm)["attention"]["bytes"] is None  # its ranges have no context lengths


def test_the_host_hides_a_gain(vllm):
    assert {row["phase"]: row["bound"] for row in vllm["phases"]} == {
        "prefill": "host",
        "mixed": "host",
        "decode": "memory",
    }
    hidden, open_ = operators(vllm, "prefill")["down_proj"], operators(vllm)["down_proj"]
    assert hidden["headroom_ns"] > hidden["gain_ns"] == 0
    assert open_["headroom_ns"] == open_["gain_ns"] > 0


def test_the_report_has_a_table_and_a_chart(vllm):
    (table,) = (table for table in brief_tables(vllm) if table.title == "Operators")
    assert ["decode", "down_proj", "383 µs"] in [[*row[:2], row[2].text] for row in table.rows]
    (chart,) = (chart for chart in all_charts(vllm, []) if chart.title == "Operators in decode")
    at = chart.bars().index("down_proj")
    assert sum(series.y[at] or 0 for series in chart.series) == pytest.approx(23775298 / 62e3)


def test_sglang_on_amd_agrees_with_tracelens(tmp_path):
    found = operators(summary_of(unpacked(public("sglang_mi300_decode_graph.json.xz"), tmp_path), QWEN3))
    assert [found[name]["kernel_ns"] / 1e3 for name in PRODUCTS] == pytest.approx(
        [903.5, 602.3, 2417.7, 1461.9, 396.8], abs=0.1
    )
    rates = [found[name]["bytes"] / found[name]["kernel_ns"] / 1e3 for name in PRODUCTS[1:]]
    assert rates == pytest.approx([2.05, 3.03, 2.52, 3.16], rel=0.01)
    assert "unknown" not in found


@pytest.mark.parametrize(("name", "layers"), [("vllm_serve_torch", 28), ("hf_generate_torch", 4)])
def test_the_order_agrees_with_the_recorded_shapes(tmp_path, name, layers):
    with as_export(unpacked(RECORDED / f"{name}.json.xz", tmp_path), None, lambda *_: None, None) as export:
        shaped, bare = (
            edited(export, tmp_path / "shaped.sqlite", ""),
            edited(export, tmp_path / "bare.sqlite", "DROP TABLE OPERATORS"),
        )
    model = json.loads((RECORDED.parents[2] / f"profiles/shapes/{QWEN}.json").read_text()) | {
        "num_hidden_layers": layers
    }
    model.pop("layer_types", None)
    by_order, by_shapes = summary_of(bare, model), summary_of(shaped, None)
    assert unknown_share(by_order) == 0
    phase = "prefill" if layers == 28 else "other"
    assert times(by_order, phase) == times(by_shapes, phase)
    assert {operators(by_order, phase)[one]["basis"] for one in PRODUCTS} == {"order"}
    assert {operators(by_shapes, phase)[one]["basis"] for one in PRODUCTS} == {"shapes"}

    with closing(sqlite3.connect(shaped)) as db:
        rows = db.execute(
            """SELECT shapes.value, k.end - k.start FROM CUPTI_ACTIVITY_KIND_KERNEL k
            JOIN CUPTI_ACTIVITY_KIND_RUNTIME USING (correlationId) JOIN OPERATORS o ON o.id = operatorId
            JOIN StringIds shapes ON shapes.id = shapesId JOIN StringIds names ON names.id = o.nameId
            WHERE names.value IN ('aten::mm', 'aten::addmm')"""
        ).fetchall()
    rows = [(shapes, ns) for shapes, ns in rows if phase == "other" or shapes.startswith("[[1223,")]
    found = times(by_order, phase)

    def of(*weights):
        return sum(ns for shapes, ns in rows if any(f"],[{weight}]" in shapes for weight in weights))

    assert found["gate_up_proj"] == of("1536,8960", "1536,17920")
    assert found["down_proj"] == of("8960,1536")
    assert found["qkv_proj"] + found["o_proj"] == of("1536,2048", "1536,1536", "1536,256")


def test_shapes_overrule_a_model_of_the_same_depth(tmp_path):
    model = json.loads((RECORDED.parents[2] / f"profiles/shapes/{QWEN}.json").read_text()) | {"hidden_size": 3072}
    summary = summary_of(unpacked(RECORDED / "vllm_serve_torch.json.xz", tmp_path), model)
    assert "down_proj" not in times(summary)
    assert operators(summary, "prefill")["down_proj"]["flops"] == pytest.approx(28 * 2 * 1223 * 8960 * 1536)
    assert any("1,536 wide" in notice["message"] for notice in summary["warnings"])


@pytest.mark.parametrize("name", ["qwen2_eager", "counters_eager"])
def test_eager_engines(trace, name):
    assert unknown_share(summary_of(trace(name), QWEN)) < 0.01


def test_a_profiled_run():
    assert unknown_share(summarize([RUNS / "quick-h100"])) < 0.03


@pytest.mark.parametrize(
    ("name", "model", "changes"),
    [
        ("vllm_gptoss20b_3090_a.json", "openai--gpt-oss-20b", {}),
        ("vllm_mi300_mixed_piecewise.json", "openai--gpt-oss-20b", {}),
        ("vllm_dsa_2gpu_h100.sqlite", "deepseek-ai--DeepSeek-V3.2", {"num_hidden_layers": 1}),
    ],
)
def test_other_peoples_traces_of_experts_and_sparse_attention(tmp_path, name, model, changes):
    with tarfile.open(public("quantized_configs.tar.xz")) as configs:
        configs.extractall(tmp_path, filter="data")
    config = json.loads((tmp_path / model / "config.json").read_text()) | changes
    assert unknown_share(summary_of(unpacked(public(f"{name}.xz"), tmp_path), config)) < 0.03


def test_a_runs_cells_have_operators(tmp_path):
    summary = summarize([unpack_run("vllm-sweep-h100", tmp_path)])
    assert unknown_share(summary) < 0.01
    phases = [phase for cell in summary["cells"] for phase in cell["phases"] if phase["kernel_ns"]]
    assert phases
    for phase in phases:
        assert sum(one["kernel_ns"] for one in phase["operators"]) == pytest.approx(phase["kernel_ns"])
        if phase["phase"] == "decode":
            (head,) = (one for one in phase["operators"] if one["operator"] == "lm_head")
            assert head["bytes"] == pytest.approx(
                phase["steps"] * 151936 * (1536 + phase["step_batch_size"]) * 2, rel=0.01
            )
            assert 0.5 < head["roofline_share"] < 1


def test_a_comparison_across_engines(trace, tmp_path):
    eager = summarize([RUNS / "quick-h100"])
    eager["phases"] = [row for row in eager["phases"] if row["batch_size"] == 1]
    (saved := tmp_path / "eager.json").write_text(json.dumps(eager))
    comparison = compare(saved, trace("vllm_0_26"), options=Options(diagnosis=DiagnosisOptions(model=QWEN)))
    (pair,) = comparison["pairs"]
    assert pair["phases"]
    for phase in pair["phases"]:
        change = phase["kernel_time"]
        assert sum(one["delta_ns"] for one in phase["operators"]) == pytest.approx(change["b"] - change["a"])
        assert {one["operator"] for one in phase["operators"] if one["status"] == "both"} >= {*PRODUCTS, "norm", "rope"}
    assert any("`norm`" in line for line in pair["headlines"])
    assert "Operators that explain the change" in render.as_markdown(comparison)

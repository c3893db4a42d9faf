"""Steps whose tokens are partly unknown, or partly drafts."""

import json
import lzma
from pathlib import Path

import pytest

import harness
from harness.analysis.compare import compare
from tests.conftest import unpack_run

FAULTS = Path(__file__).parents[2] / "data" / "faults"


def test_a_mixed_step_without_its_prompts_tokens_has_no_size(tmp_path):
    text = lzma.decompress((FAULTS / "old_mixed.json.xz").read_bytes()).decode()
    assert "cached_4" in text
    (tmp_path / "a.json").write_text(text)
    (tmp_path / "b.json").write_text(text.replace("cached_4", "cached_1"))
    (pair,) = compare(tmp_path / "a.json", tmp_path / "b.json")["pairs"]
    (change,) = [phase["kernel_time"] for phase in pair["phases"] if phase["kernel_time"]["phase"] == "mixed"]
    assert (change["per"], change["change"]) == ("step", 0)

    phases = harness.analyze(tmp_path / "a.json", model=str(FAULTS / "qwen3_8b")).summary["phases"]
    assert [row["diagnosis"]["roofline"] for row in phases if row["phase"] == "mixed"] == [None]


def test_a_speculating_run_is_compared_per_output_token(tmp_path):
    summary = harness.analyze(unpack_run("vllm-eagle", tmp_path)).summary
    (decode,) = [row for row in summary["phases"] if row["phase"] == "decode" and not row["warmup"]]
    per_output_ns = decode["kernel_ns"] / decode["decode_tokens"]
    (tmp_path / "eagle.json").write_text(json.dumps(summary))
    plain = unpack_run("vllm-fp8", tmp_path / "plain")

    (pair,) = compare(plain, tmp_path / "eagle.json")["pairs"]
    assert {"key": "speculation.draft_tokens", "a": None, "b": 3} in pair["setup"]
    shown = next(change for change in pair["changes"] if change["metric"] == "tokens_per_step")
    assert (shown["a"], shown["b"], shown["verdict"]) == (1, pytest.approx(2.5, abs=0.1), None)
    (change,) = [phase["kernel_time"] for phase in pair["phases"] if phase["kernel_time"]["phase"] == "decode"]
    assert (change["per"], change["b"]) == ("token", per_output_ns)
    assert compare(tmp_path / "eagle.json", tmp_path / "eagle.json", fail_over_pct=20)["pairs"][0]["setup"] == []

"""The profiles of the studies for real, with transformers on the CPU, cut down so that they are quick."""

import json

import pytest

from tests.capture.conftest import rows, summary_in
from tests.conftest import harness
from tests.engines.ollama.conftest import SMOL


def test_kv_cache_on_gpt2(tmp_path):
    shown = harness("profile", "kv-cache", "--output-tokens", 5, "--repeats", 2, "-o", tmp_path, "--details").stdout
    study = summary_in(tmp_path)["studies"]["kv_cache"]
    per_token = 2 * 12 * 768 * 4
    cache = study["cache"]
    assert (cache["layers"], cache["tensor_shape"][1], cache["tensor_shape"][3]) == (12, 12, 64)
    assert cache["measured_bytes_per_token"] == cache["config_bytes_per_token"] == per_token
    (pair,) = study["comparisons"]
    assert pair["tokens_agree"] is True
    on, off = study["runs"]
    assert pair["speedup"] == off["generation_ms"] / on["generation_ms"]

    steps = [row for row in rows(tmp_path / "kv_cache_steps.csv") if row["scenario"] == "cache_on"]
    assert [row["phase"] for row in steps] == ["prefill", *["decode"] * 4]
    assert [(int(row["cache_tokens"]), int(row["cache_bytes"])) for row in steps] == [
        (length, length * per_token) for length in range(55, 60)
    ]
    assert "".join(row["token"] for row in steps) == " a lighthouse. She looked"
    assert '" lighthouse"' in shown
    assert "Decode step time against length" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_text_cases_in_nf4(tmp_path):
    cases = ("--scenario", "short_in_short_out", "--scenario", "短输入_中输出")
    size = ("--output-tokens", 3, "--repeats", 2, "--set", "warmups=0")
    shown = harness("profile", "text-cases", "--model", SMOL, "--quantize", "nf4", *cases, *size, "-o", tmp_path).stdout
    report = json.loads((tmp_path / "text_cases.json").read_bytes())
    assert report["quantization"] == "nf4"
    assert report["load_s"] > 0
    assert report["gpu_total_bytes"] is None
    english, chinese = report["cases"]
    assert chinese["name"] == "短输入_中输出" and chinese["name"] in shown
    assert english["input_tokens"]["mean"] > 30  # the question has 10 tokens; the rest is the chat template
    assert (english["runs"], english["output_tokens"]["max"]) == (2, 3)
    assert english["prefill_ms"]["mean"] + english["decode_ms"]["mean"] == pytest.approx(english["time_ms"]["mean"])
    assert english["process_rss_bytes"] > report["weight_bytes"]
    logged = rows(tmp_path / "text-cases_io_log.csv")
    assert [row["input_text"] for row in logged[::2]] == [english["input_text"], chinese["input_text"]]
    assert logged[0]["output_text"] == english["output_text"]


def test_length_scan_on_transformers(tmp_path):
    cases = ("--scenario", "input_64", "--scenario", "output_32", "--repeats", 1)
    harness("profile", "length-scan", "--engine", "hf", "--model", "random:tiny", *cases, "-o", tmp_path)
    for row in rows(tmp_path / "length_scan.csv"):
        assert (row["output_tokens"], row["load_ms"], row["prefill_ms"]) == ("32", "", row["ttft_ms"])
        assert float(row["tpot_ms"]) == pytest.approx(float(row["decode_ms"]) / 31, rel=1e-4)
    assert list(summary_in(tmp_path)["studies"]) == ["length_scan"]

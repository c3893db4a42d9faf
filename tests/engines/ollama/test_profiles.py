"""The three profiles for real, on the CPU, cut down so that they are quick."""

import csv
import json

import pytest

from tests.conftest import harness
from tests.engines.ollama.conftest import SMOL, ollama_processes

COLUMNS = (
    "experiment,target,run,prompt_tokens,output_tokens,load_ms,prefill_ms,decode_ms,approx_tpot_ms,"
    "decode_tokens_per_s,total_ms,client_ms,done_reason,ttft_ms,"
)
ONE_THREAD = ("--set", "ollama.options.num_thread=1")


def rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def summary(folder):
    return json.loads((folder / "summary.json").read_bytes())


def test_kv_cache_on_gpt2(tmp_path):
    shown = harness("profile", "kv-cache", "--output-tokens", 5, "--repeats", 2, "-o", tmp_path).stdout
    study = summary(tmp_path)["studies"]["kv_cache"]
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


def test_length_scan_on_ollama(ollama, tmp_path):
    cases = [word for name in ("input_64", "input_512", "output_32", "output_128") for word in ("--scenario", name)]
    sizes = ("--set", "scenarios.1.prompt_words=128", "--set", "scenarios.4.output_tokens=48", "--repeats", 2)
    harness("profile", "length-scan", *cases, *sizes, *ONE_THREAD, "-o", tmp_path)
    found = rows(tmp_path / "length_scan.csv")
    assert ",".join(found[0]).startswith(COLUMNS)
    planned = [("input_length", "64"), ("input_length", "128"), ("output_length", "32"), ("output_length", "48")]
    assert [(row["experiment"], row["target"], row["run"]) for row in found] == [
        (*case, run) for case in planned for run in "12"
    ]
    assert [row["output_tokens"] for row in found] == ["32"] * 6 + ["48"] * 2
    for row in found:
        tokens, decode_ms = int(row["output_tokens"]), float(row["decode_ms"])
        assert float(row["approx_tpot_ms"]) == pytest.approx(decode_ms / tokens)
        assert float(row["decode_tokens_per_s"]) == pytest.approx(1000 * tokens / decode_ms)
        assert float(row["prefill_ms"]) < float(row["ttft_ms"]) < float(row["client_ms"])
        assert (row["done_reason"], row["early_stop"], row["energy_j"]) == ("length", "0", "")
    first_words = [row["input_text"].split()[0] for row in rows(tmp_path / "requests.csv")]
    assert len(set(first_words)) == len(found)
    assert [row["n"] for row in rows(tmp_path / "length_scan_medians.csv")] == ["2"] * 4


@pytest.mark.usefixtures("nsys")
def test_length_scan_under_nsys(ollama, tmp_path):
    before = ollama_processes()
    size = ("--scenario", "input_64", "--output-tokens", 4, "--repeats", 1)
    harness("profile", "length-scan", "--nsys", *size, *ONE_THREAD, "-o", tmp_path)
    traced = {row["phase"]: row["steps"] for row in summary(tmp_path)["phases"] if not row["warmup"]}
    assert traced == {"prefill": 1, "decode": 3}
    assert all(phase["inferred"] for phase in summary(tmp_path)["cells"][0]["phases"])
    assert ollama_processes() <= before


def test_length_scan_on_transformers(tmp_path):
    cases = ("--scenario", "input_64", "--scenario", "output_32", "--repeats", 1)
    harness("profile", "length-scan", "--engine", "hf", "--model", "random:tiny", *cases, "-o", tmp_path)
    for row in rows(tmp_path / "length_scan.csv"):
        assert (row["output_tokens"], row["load_ms"], row["prefill_ms"]) == ("32", "", row["ttft_ms"])
        assert float(row["tpot_ms"]) == pytest.approx(float(row["decode_ms"]) / 31, rel=1e-4)
    assert list(summary(tmp_path)["studies"]) == ["length_scan"]

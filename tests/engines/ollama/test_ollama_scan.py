"""The length scan on a real server, on the CPU, cut down so that it is quick."""

import pytest

from tests.capture.conftest import rows, summary_in
from tests.conftest import harness
from tests.engines.ollama.conftest import ollama_processes

COLUMNS = (
    "experiment,target,run,prompt_tokens,output_tokens,load_ms,prefill_ms,decode_ms,approx_tpot_ms,"
    "decode_tokens_per_s,total_ms,client_ms,done_reason,ttft_ms,"
)
ONE_THREAD = ("--set", "ollama.options.num_thread=1")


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
    traced = {row["phase"]: row["steps"] for row in summary_in(tmp_path)["phases"] if not row["warmup"]}
    assert traced == {"prefill": 1, "decode": 3}
    assert all(phase["inferred"] for phase in summary_in(tmp_path)["cells"][0]["phases"])
    assert ollama_processes() <= before

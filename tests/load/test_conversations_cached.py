"""Real servers' prefix caches hit what the record calls reusable. Each server is started once."""

import json
import subprocess

import pytest

import harness
from harness.analysis.base.errors import UsageError
from harness.analysis.traffic.lengths import Lengths, Seconds
from tests.conftest import ROOT, TOOLS, missing
from tests.engines.ollama.conftest import smol_gguf
from tests.engines.vllm.conftest import FORKED, vllm_python  # noqa: F401
from tests.real_server import real_server

TEMPLATE = "{% for m in messages %}{{ 'w7' if m.role == 'assistant' else 'w8' }} {{ m.content }} w9 {% endfor %}w7"
TALK = {"turns": Lengths(3, 3), "conversations": 2, "concurrencies": (1,), "shared_prefix": 64}


@pytest.fixture(scope="module")
def vllm(tmp_path_factory, vllm_python):  # noqa: F811
    model = tmp_path_factory.mktemp("tiny")
    subprocess.run([vllm_python, ROOT / "scripts/serve_model.py", model, "tiny"], check=True)
    # Without its special token w2, which would cut w200 in two.
    (model / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    flags = ["--load-format=dummy", "--dtype=float32", "--enforce-eager", "--max-model-len=512", "--block-size=32"]
    flags += ["--kv-cache-memory-bytes=1100000", "--enable-prompt-tokens-details", f"--chat-template={TEMPLATE}"]
    with real_server([vllm_python.with_name("vllm"), "serve", model, *flags], FORKED) as url:
        yield url


@pytest.fixture(scope="module")
def llama():
    if not (program := TOOLS / "llama/bin/llama-server").exists():
        missing("llama-server is not installed")
    with real_server([program, "-m", smol_gguf(), "-t", 1, "-c", 512, "-np", 1]) as url:
        yield url


@pytest.mark.parametrize("endpoint", ["completions", "chat"])
def test_vllm_hits_every_whole_block_of_the_history_and_the_answer(load, vllm, endpoint):
    rows = load(vllm, endpoint=endpoint, output_tokens=(Lengths(40, 40),), **TALK).timed
    assert rows["prompt_tokens"].tolist() == [104, 184, 264] * 2
    assert rows["reusable_tokens"].tolist() == [0, 144, 224, 64, 144, 224]
    assert rows["cached_tokens"].tolist() == [0, 128, 192, 64, 128, 192]  # an answer's last token is never computed


def test_vllms_evictions_are_told_from_its_blocks(load, vllm):
    """Its cache holds about a thousand tokens."""
    [roomy] = harness.analyze(load(vllm, **TALK).folder).summary["loads"]
    assert roomy["cache"]["missed_tokens"] == roomy["cache"]["rounding_tokens"] > 0
    assert roomy["cache"]["needed_tokens"] < roomy["cache"]["capacity_tokens"]

    many = TALK | {"conversations": 16, "concurrencies": (16,), "think_s": Seconds(0.5, 0.5)}
    [crowded] = harness.analyze(load(vllm, prompt_tokens=(Lengths(90, 90),), **many).folder).summary["loads"]
    assert crowded["cache"]["evicted_tokens"] > 0.7 * crowded["cache"]["missed_tokens"]
    assert crowded["cache"]["needed_tokens"] > 2 * crowded["cache"]["capacity_tokens"]
    assert crowded["conversations"]["completed"] == 16


def test_llama_servers_one_slot_loses_each_conversation_to_the_next(load, llama):
    in_turn = TALK | {
        "conversations": 3,
        "concurrencies": (3,),
        "turns": Lengths(2, 2),
        "output_tokens": (Lengths(2, 2),),
    }
    [row] = harness.analyze(load(llama, **in_turn).folder).summary["loads"]
    assert row["cache"]["evicted_tokens"] > 0.8 * row["cache"]["missed_tokens"] > 0


@pytest.mark.parametrize("endpoint", ["completions", "chat"])
def test_llama_server_hits_the_history(load, llama, endpoint):
    rows = load(llama, endpoint=endpoint, prompt_tokens=(Lengths(24, 24),), **TALK | {"shared_prefix": 24}).timed
    assert (rows["prompt_tokens"] - rows["asked_prompt_tokens"]).abs().max() <= 8
    assert (rows["cached_tokens"] - rows["reusable_tokens"]).abs().max() <= 8
    assert rows["cached_tokens"].iloc[-1] > 75


def test_llama_server_names_its_context_and_takes_a_files_turns(load, llama, tmp_path):
    with pytest.raises(UsageError, match="at turn 12"):
        load(llama, turns=Lengths(12, 12))
    (tmp_path / "a.jsonl").write_text(json.dumps({"turns": ["Name a river.", "And its source?"]}))
    first, second = load(llama, prompt_file=tmp_path / "a.jsonl", prompt_tokens=(), requests=2, rates=(9,)).timed.iloc
    assert second["cached_tokens"] >= first["prompt_tokens"] + 4

"""The transformers engine, on real models, against transformers' own `generate`."""

import json

import pytest
import torch
import transformers

from harness.analysis.base.errors import HarnessError
from harness.analysis.roofline.model import read_model
from harness.analysis.runfolder.profile import Profile
from harness.analysis.schema.options import DiagnosisOptions
from harness.config import prompts
from harness.config.jobs import CellFailed, Job, OutOfMemory
from harness.engines.hf import load

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def start(scenario, model="tiny", **settings):
    profile = Profile.model_validate(
        {"name": "t", "model": model, "scenarios": [{"name": "s", **scenario}], **settings}
    )
    return load(profile, traced=False), profile.scenarios[0]


def digests(generation):
    return [request.output_digest for request in generation.requests]


def test_n_output_tokens_are_one_prefill_and_one_fewer_decode_steps():
    engine, scenario = start({"prompt_tokens": 20, "output_tokens": 4})
    generation = engine.generate(Job(scenario, 3, draw=0))
    steps = [(s.phase, s.prefill_tokens, s.decode_tokens, s.context_tokens) for s in generation.steps]
    assert steps == [("prefill", 60, 0, 60), ("decode", 0, 3, 63), ("decode", 0, 3, 66), ("decode", 0, 3, 69)]
    assert [(r.prompt_tokens, r.output_tokens, r.done_reason) for r in generation.requests] == [(20, 4, "length")] * 3
    request = generation.requests[0]
    assert request.ttft_ms + 3 * request.tpot_ms == pytest.approx(request.e2e_ms)
    times = [time for step in generation.steps for time in (step.start_ns, step.end_ns)]
    assert times == sorted(times)
    assert generation.repeat.torch_peak_allocated_bytes is None
    assert engine.info["model"]["random_weights"]


def test_one_token_has_no_tpot():
    engine, scenario = start({"prompt_tokens": 5, "output_tokens": 1})
    assert engine.generate(Job(scenario, 1, draw=0)).requests[0].tpot_ms is None


def test_a_window_starts_at_the_context_that_the_whole_generation_has_there():
    engine, scenario = start({"prompt_tokens": 10, "output_tokens": 40})
    whole = engine.generate(Job(scenario, 2, draw=0)).steps
    window = engine.generate(Job(scenario, 2, draw=1, skip_tokens=35, decode_steps=4)).steps
    assert [step.setup for step in window] == [True, False, False, False, False]
    assert [step.context_tokens for step in window[1:]] == [step.context_tokens for step in whole[-4:]]


def test_sampling_is_seeded_and_differs_from_greedy():
    scenario = {"prompt_tokens": 8, "output_tokens": 12}
    greedy, plain = start(scenario)
    sampler, _ = start(scenario, sampling={"temperature": 5.0, "top_p": 0.9})
    narrow, _ = start(scenario, sampling={"temperature": 5.0, "top_p": 1e-9})
    job = Job(plain, 2, draw=0)
    assert digests(sampler.generate(job)) == digests(sampler.generate(job)) != digests(greedy.generate(job))
    assert digests(narrow.generate(job)) == digests(greedy.generate(job))


@pytest.mark.parametrize("use_cache", [True, False])
def test_a_padded_batch_gives_the_answers_of_transformers_generate(tmp_path, use_cache):
    texts = ["The capital of France is", "One, two, three, four, five, six, seven,"]
    (tmp_path / "p.jsonl").write_text("\n".join(json.dumps({"prompt": text}) for text in texts))
    scenario = {"prompt_file": str(tmp_path / "p.jsonl"), "output_tokens": 5, "use_cache": use_cache}
    engine, scenario = start(scenario, "openai-community/gpt2")
    answers = [request.output_text for request in engine.generate(Job(scenario, 2, draw=0)).requests]

    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    for text, answer in zip(texts, answers, strict=True):
        output = model.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=5, do_sample=False)
        assert answer == tokenizer.decode(output[0, -5:])
    assert [notice["code"] for notice in engine.warnings] == ["padded_batch"]
    assert len(engine.info["model"]["revision"]) == 40


def test_a_chat_answer_ends_at_the_end_of_text():
    scenario = {"prompt": "What is 2 + 2? Answer with one number.", "chat": True, "output_tokens": 60}
    engine, scenario = start(scenario, SMOL, sampling={"stop_at_eos": True})
    generation = engine.generate(Job(scenario, 1, draw=0))
    assert generation.requests[0].done_reason == "stop"
    assert generation.requests[0].output_tokens == len(generation.steps) < 60
    assert "4" in generation.requests[0].output_text


@pytest.mark.parametrize("length", [40, 41, 300])
def test_text_is_repeated_or_cut_inside_its_template(length):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    scenario = {"name": "s", "prompt": "Tell me about rivers, lakes and seas. " * 3, "chat": True, "output_tokens": 1}
    profile = Profile.model_validate({"name": "t", "scenarios": [scenario | {"prompt_tokens": length}]})
    (ids,) = prompts.token_ids(Job(profile.scenarios[0], 1, draw=0), 1, 49152, tokenizer)
    assert len(ids) == length
    assert "user\nTell me about" in tokenizer.decode(ids)
    assert tokenizer.decode(ids).endswith("<|im_start|>assistant\n")


def test_the_cache_is_measured_at_each_step():
    engine, scenario = start({"prompt_tokens": 6, "output_tokens": 3, "inspect": True})
    bytes_per_token = 2 * 2 * 1 * 64 * 4  # keys and values, layers, heads, head size, float32
    steps = engine.generate(Job(scenario, 1, draw=0)).steps
    assert [step.cache_bytes for step in steps] == [tokens * bytes_per_token for tokens in (6, 7, 8)]
    assert engine.info["cache"]["layers"] == 2
    assert engine.info["cache"]["tensor_shape"] == [1, 1, 4, 64]


def test_a_hybrid_model_in_a_local_folder(tmp_path):
    config = transformers.AutoConfig.for_model(
        "qwen3_5_text",
        vocab_size=512,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=4,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=32,
        linear_num_key_heads=2,
        linear_num_value_heads=2,
        linear_key_head_dim=16,
        linear_value_head_dim=16,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(tmp_path)
    engine, scenario = start({"prompt": "hybrid", "output_tokens": 4, "inspect": True}, str(tmp_path))
    generation = engine.generate(Job(scenario, 1, draw=0))

    expected = model.generate(torch.tensor([list(b"hybrid")]), max_new_tokens=4, do_sample=False)[0, -4:].tolist()
    assert digests(generation) == [prompts.digest(expected)]
    first, second = (step.cache_bytes for step in generation.steps[:2])
    assert second - first == 2 * 32 * 4  # only the one attention layer grows
    assert first > 6 * (second - first)  # the others hold a state of fixed size
    assert "1 of 4 layers" in engine.info["cache"]["kind"]


@pytest.mark.parametrize("quantize", ["nf4", "int8"])
def test_a_built_in_shape_is_quantized(quantize):
    plain, _ = start({"prompt_tokens": 8, "output_tokens": 2})
    engine, scenario = start({"prompt_tokens": 8, "output_tokens": 2}, hf={"quantize": quantize})
    assert engine.generate(Job(scenario, 1, draw=0)).requests[0].output_tokens == 2
    assert engine.info["model"]["quantization"] == quantize
    assert engine.info["model"]["weight_bytes"] < plain.info["model"]["weight_bytes"] * 0.7
    assert engine.info["model"]["parameters"] == plain.info["model"]["parameters"]
    counted = read_model(engine.info["model"], None, DiagnosisOptions())
    assert (counted.basis, counted.layout.weight_bits) == ("loaded", {"nf4": 4.13, "int8": 8}[quantize])


def test_compiled_steps_give_the_same_tokens():
    scenario = {"prompt_tokens": 8, "output_tokens": 5}
    eager, plain = start(scenario)
    compiled, _ = start(scenario, hf={"compile": True})
    for draw in (0, 1):  # the second generation reuses the first's cache
        assert digests(compiled.generate(Job(plain, 2, draw))) == digests(eager.generate(Job(plain, 2, draw)))


def test_the_engine_survives_running_out_of_memory(tmp_path):
    engine, scenario = start({"prompt_tokens": 4, "output_tokens": 2})
    hook = engine._model.module.register_forward_pre_hook(lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(OutOfMemory):
        engine.generate(Job(scenario, 1, draw=0))
    hook.remove()
    assert len(engine.generate(Job(scenario, 1, draw=0)).steps) == 2


def test_a_sequence_longer_than_the_model_is_refused():
    engine, scenario = start({"prompt_tokens": 32768, "output_tokens": 2})
    with pytest.raises(CellFailed, match="needs 32769 positions, and the model has 32768"):
        engine.generate(Job(scenario, 1, draw=0))


def test_a_models_own_code_runs_only_on_request(tmp_path):
    auto_map = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": auto_map}))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(HarnessError, match="--trust-remote-code"):
        start({"prompt_tokens": 1, "output_tokens": 1}, str(tmp_path))
    assert not (tmp_path / "ran").exists()

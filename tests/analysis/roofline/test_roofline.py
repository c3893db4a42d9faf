"""The formulas against torch's counter, and against sums that can be done by eye."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.analysis.base.errors import UsageError
from harness.analysis.diagnosis import DiagnosisOptions
from harness.analysis.roofline.architecture import read_layout
from harness.analysis.roofline.checkpoint import read_checkpoint
from harness.analysis.roofline.config import Config
from harness.analysis.roofline.layout import UnknownArchitecture
from harness.analysis.roofline.peaks import find_peaks, with_memory
from harness.analysis.roofline.precision import StatedPrecision, with_precision
from harness.analysis.roofline.work import MeanStep, step_work


def read_config(model):
    return read_checkpoint(model).config


QWEN = read_config("qwen2-1.5b")
MIXTRAL = read_config("llama3-8b") | {"num_local_experts": 8, "num_experts_per_tok": 2}


def layout(whole, **stated):
    config = Config.of_text_model(whole)
    return with_precision(read_layout(config), config, StatedPrecision(**stated))


def work(config, tokens, requests, context):
    return step_work(layout(config), MeanStep(tokens, requests, context))


def test_prefill_flops_match_torchs_counter():
    import torch
    import transformers
    from torch.utils.flop_counter import FlopCounterMode

    config = read_config("tiny")
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**config, attn_implementation="eager"))
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model(torch.zeros(3, 40, dtype=torch.long), logits_to_keep=1)
    masked_pairs = 3 * 40 * 39 / 2  # eager attention also computes these
    expected = counter.get_total_flops() - masked_pairs * 4 * config["hidden_size"] * config["num_hidden_layers"]
    assert work(config, 120, 3, 120).flops == pytest.approx(expected, rel=0.001)


def test_a_decode_step_reads_the_weights_and_the_grouped_cache_once():
    step = work(QWEN, 8, 8, 8000)
    assert step.weight_bytes == pytest.approx(2 * 1_543_714_304, rel=0.001)
    assert step.cache_bytes == 8000 * 28 * 2 * 2 * 128 * 2


def test_an_untied_embedding_adds_parameters_but_no_traffic():
    untied = QWEN | {"tie_word_embeddings": False}
    assert layout(untied).parameters - layout(QWEN).parameters == 1536 * 151936
    assert work(untied, 1, 1, 1) == work(QWEN, 1, 1, 1)


def test_more_tokens_touch_more_experts():
    expert_bytes = 32 * 3 * 4096 * 14336 * 2
    dense = work(read_config("llama3-8b"), 1, 1, 1)
    router_bytes = 32 * 8 * 4096 * 2
    assert work(MIXTRAL, 1, 1, 1).weight_bytes - dense.weight_bytes == pytest.approx(expert_bytes + router_bytes)
    assert work(MIXTRAL, 1, 1, 1).flops - dense.flops == pytest.approx(expert_bytes + router_bytes)
    all_experts = work(MIXTRAL, 512, 512, 512).weight_bytes - dense.weight_bytes
    assert all_experts == pytest.approx(7 * expert_bytes + router_bytes)


def test_a_sliding_window_caps_the_cache():
    windowed = QWEN | {"sliding_window": 1000, "use_sliding_window": True, "max_window_layers": 0}
    assert work(windowed, 1, 1, 9000) == work(QWEN, 1, 1, 1000)
    assert work(windowed | {"use_sliding_window": False}, 1, 1, 9000) == work(QWEN, 1, 1, 9000)


def test_a_nested_text_config_is_read():
    assert layout({"text_config": QWEN, "vision_config": {"hidden_size": 1}}) == layout(QWEN)


@pytest.mark.parametrize(
    "config",
    [
        {},
        QWEN | {"layer_types": ["linear_attention"]},
        QWEN | {"model_type": "new", "ssm_size": 16},
        QWEN | {"hidden_size": "wide"},
    ],
)
def test_other_architectures_stay_unknown(config):
    with pytest.raises(UnknownArchitecture):
        layout(config)


KEYS = [*MIXTRAL, "head_dim", "layer_types", "sliding_window", "kv_lora_rank", "quantization_config", "text_config"]
VALUES = st.one_of(st.none(), st.integers(-2, 99), st.floats(), st.text(max_size=3), st.just([[]]), st.just({"a": 1}))


@given(st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=3))
def test_a_damaged_config_gives_a_figure_or_is_unknown(damage):
    try:
        step = work(MIXTRAL | damage, 4, 4, 400)
    except UnknownArchitecture:
        return
    assert step.flops > 0 and step.total_bytes > 0


@pytest.mark.parametrize(
    ("stored", "said", "bits", "arithmetic"),
    [
        (None, {"dtype": "float32"}, 32, "float32"),
        (None, {"quantization": "nf4"}, 4.25, "half"),
        (None, {"quantization": "int8"}, 8, "int8"),
        (None, {"quantization": "Q4_K_M"}, 4.8, "int8"),
        (None, {"weight_bits": 3}, 3, "half"),
        ({"quant_method": "gptq", "bits": 8}, {}, 8.25, "half"),
        ({"quant_method": "fp8"}, {}, 8, "fp8"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": False, "load_in_8bit": True}, {}, 8, "int8"),
        ({"config_groups": {"0": {"weights": {"num_bits": 4, "type": "int"}}}}, {}, 4.25, "half"),
    ],
)
def test_weight_width(stored, said, bits, arithmetic):
    precision = layout(QWEN | {"quantization_config": stored}, **said)
    assert (precision.weight_bits, precision.arithmetic) == (bits, arithmetic)


def test_an_unknown_quantization_asks_for_its_width():
    with pytest.raises(UnknownArchitecture, match="--weight-bits"):
        layout(QWEN | {"quantization_config": {"quant_method": "new"}})


@pytest.mark.parametrize(
    ("names", "tflops"),
    [
        (["NVIDIA H100 80GB HBM3"] * 2, 989),
        (["NVIDIA H100 PCIe"], 756),
        (["NVIDIA H20"], 148),
        (["NVIDIA A100-SXM4-80GB"], 312),
        (["NVIDIA H20-3e"], 148),
        (["NVIDIA B300 SXM6 AC"], 2250),
        (["NVIDIA GB10"], None),
        (["NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition"], 438.9),
        (["AMD Instinct MI300X"], 1307.4),
        (["Tesla T4"], 65),
        (["NVIDIA GeForce RTX 4090"], 165.2),
        (["NVIDIA GeForce RTX 4090 D"], 147.1),
        (["NVIDIA GeForce RTX 4070 Ti"], 80.2),
        (["NVIDIA GeForce RTX 4070 Ti SUPER"], 88.2),
        (["NVIDIA GeForce RTX 3080"], 59.5),
        (["NVIDIA GeForce RTX 2080 Ti"], 53.8),
        (["NVIDIA RTX A4000"], 76.7),
        (["NVIDIA RTX 5000 Ada Generation"], 261.1),
        (["NVIDIA GeForce RTX 5090 D"], None),
        (["NVIDIA RTX 5000 Ada Generation Laptop GPU"], None),
        (["NVIDIA GeForce RTX 3070 with Max-Q Design"], None),
        (["NVIDIA GeForce RTX 4090 Laptop GPU"], None),
        (["NVIDIA H100 80GB HBM3 MIG 1g.10gb"], None),
        (["NVIDIA H200", "Tesla T4"], None),
        ([], None),
    ],
)
def test_peaks_need_the_exact_card(names, tflops):
    peaks = find_peaks(names, "half", DiagnosisOptions())
    assert (peaks and peaks["flops_per_s"]) == (tflops and tflops * 1e12)


def test_cards_of_one_name_are_told_apart_by_their_memory():
    names = [with_memory("NVIDIA GeForce RTX 3080", size) for size in (None, 10 * 2**30, int(11.8 * 2**30))]
    peaks = [find_peaks([name], "half", DiagnosisOptions()) for name in names]
    assert [each["bytes_per_s"] for each in peaks] == [760e9, 760e9, 912e9]
    assert ["10 GB" in each["source"] for each in peaks] == [True, False, False]


def test_an_option_replaces_one_peak():
    peaks = find_peaks(["NVIDIA H200"], "fp8", DiagnosisOptions(peak_gb_per_s=4000))
    assert (peaks["flops_per_s"], peaks["bytes_per_s"]) == (1979e12, 4000e9)
    assert "--peak-gb-per-s" in peaks["source"]


def test_a_model_is_a_shape_a_file_or_a_folder(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN))
    assert read_config(str(tmp_path)) == read_config(str(tmp_path / "config.json")) == read_config("random:qwen2-1.5b")
    (tmp_path / "list.json").write_text("[]")
    for bad in (tmp_path / "list.json", tmp_path / "absent", "random:absent", "absent.json"):
        with pytest.raises(UsageError, match="built-in shape"):
            read_config(str(bad))

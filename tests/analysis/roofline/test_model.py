"""Published models' configs, quantized checkpoints and real tensors, without transformers."""

import json
import lzma
import shutil
import statistics
from pathlib import Path

import pytest

import harness
from harness.analysis.roofline.checkpoint import read_checkpoint
from harness.analysis.roofline.model import read_model
from harness.analysis.roofline.work import MeanStep, operator_work, step_work
from harness.analysis.runfolder.tensors import layers_of, tensor_table
from harness.analysis.schema.options import DiagnosisOptions
from tests.conftest import public

FAULTS = Path(__file__).parents[2] / "data" / "faults"
QWEN = read_checkpoint(str(FAULTS / "qwen3_8b")).config
SMALL = QWEN | {"num_hidden_layers": 2}
MOE = SMALL | {"model_type": "qwen3_moe", "num_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 512}
SHAPES = {
    "self_attn.q_proj": (4096, 4096),
    "self_attn.k_proj": (1024, 4096),
    "self_attn.v_proj": (1024, 4096),
    "self_attn.o_proj": (4096, 4096),
    "mlp.gate_proj": (12288, 4096),
    "mlp.up_proj": (12288, 4096),
    "mlp.down_proj": (4096, 12288),
}
ONE_TOKEN = MeanStep(1, 1, None)


def model(path, cache_dtype=None):
    return read_model(None, cache_dtype, DiagnosisOptions(model=str(path)))


@pytest.fixture
def checkpoint(tmp_path):
    """Writes a config, and a safetensors file that ends after its header."""

    def write(config, tensors=()):
        (tmp_path / "config.json").write_text(json.dumps(config))
        if tensors:
            header = json.dumps({name: {"shape": shape, "dtype": dtype} for name, shape, dtype in tensors}).encode()
            (tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
        return tmp_path

    return write


def in_layers(tensors):
    return [(f"model.layers.{layer}.{name}", shape, dtype) for layer in (0, 1) for name, shape, dtype in tensors]


@pytest.mark.parametrize(
    ("name", "millions", "cache_kib", "windowed"),
    [
        ("gemma3_27b", 27_009, 496, 52),
        ("gemma3_12b_with_vocab", 11_766, 384, 40),
        ("llama4_scout", 107_770, 192, 36),
        ("llama4_maverick", 400_712, 192, 36),
        ("gemma4_moe", 25_233, 220, 25),
        ("all_full_attention_list", 228_690, 248, 0),
        ("modelopt_fp8", 70_554, 160, 0),
    ],
)
def test_published_models(name, millions, cache_kib, windowed):
    spec = model(FAULTS / name)
    assert spec.checked
    assert spec.layout.parameters / 1e6 == pytest.approx(millions, abs=1)
    assert spec.layout.cache_bytes_per_token == cache_kib * 1024
    assert sum(bool(cache.window_tokens) for cache in spec.layout.caches) == windowed


def test_gemma_4_runs_its_mlp_beside_the_experts():
    assert step_work(model(FAULTS / "gemma4_moe").layout, ONE_TOKEN).flops == pytest.approx(2 * 3.82e9, rel=0.002)


def test_an_fp8_checkpoint_is_memory_bound():
    summary = harness.analyze(FAULTS / "one_token.sqlite", model=str(FAULTS / "modelopt_fp8")).summary
    (diagnosis,) = [row["diagnosis"] for row in summary["phases"] if row["phase"] == "decode"]
    assert diagnosis["bound"] == "memory"
    assert diagnosis["roofline"]["bytes_per_step"] == pytest.approx(70.55e9, rel=0.001)


def test_only_the_experts_are_narrow_where_the_rest_is_ignored():
    work = operator_work(model(FAULTS / "only_experts_int4").layout, ONE_TOKEN)
    routers = work.pop("router").total_bytes
    assert routers == pytest.approx(60 * 384 * 7168 * 2, rel=0.01)
    assert sum(part.total_bytes for part in work.values()) == pytest.approx(32.7e9, rel=0.002)


@pytest.mark.parametrize(
    ("listed", "wide"),
    [
        ({"modules_to_not_convert": ["mlp.gate", "model.layers.1.mlp"]}, {(1, "gate_up_proj"), (1, "down_proj")}),
        ({"ignored_layers": ["model.layers.0.self_attn.o_proj", "model.layers.10"]}, {(0, "o_proj")}),
        ({"exclude_modules": ["model.layers.0.self_attn*"]}, {(0, "qkv_proj"), (0, "o_proj")}),
        ({"ignore": ["re:.*down_proj$", "re:visual.*"]}, {(0, "down_proj"), (1, "down_proj")}),
        ({"ignore": ["model.visual.blocks.0.attn.qkv", "vision_tower.layers.0.self_attn.q_proj"]}, set()),
    ],
)
def test_listed_modules_stay_wide(checkpoint, listed, wide):
    layers = model(checkpoint(SMALL | {"quantization_config": {"quant_method": "fp8", **listed}})).layout.layers
    assert {(i, m.operator) for i, layer in enumerate(layers) for m in layer.matrices if m.bits == 16} == wide


def test_a_broken_quantization_file_is_named_as_one(checkpoint):
    folder = checkpoint(SMALL)
    (folder / "hf_quant_config.json").write_text('{"quantization": {')
    with pytest.raises(harness.HarnessError, match=r"hf_quant_config\.json is not a quantization config"):
        model(folder)


def test_the_cache_is_as_wide_as_the_run_or_the_checkpoint_says(checkpoint):
    only_cache = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
    folder = checkpoint(QWEN | {"quantization_config": only_cache})
    assert model(folder).layout.weight_bits == 16
    sizes = [model(folder, dtype).layout.cache_bytes_per_token / 1024 for dtype in (None, "auto", "bfloat16")]
    assert sizes == [72, 72, 144]
    assert model(FAULTS / "qwen3_8b", "fp8_e5m2").layout.cache_bytes_per_token == 72 * 1024


def test_headers_give_the_width_of_an_unknown_quantization(checkpoint):
    packed = [(f"{name}.qweight", (columns // 8, rows), "I32") for name, (rows, columns) in SHAPES.items()]
    scales = [(f"{name}.scales", (columns // 32, rows), "F16") for name, (rows, columns) in SHAPES.items()]
    spec = model(checkpoint(SMALL | {"quantization_config": {"quant_method": "new"}}, in_layers(packed + scales)))
    assert (spec.basis, spec.layout.weight_bits, spec.layout.head.bits) == ("checkpoint", 4.5, 16)


def test_headers_give_the_shapes_of_an_unchecked_family(checkpoint):
    shapes = {name: shape for name, shape in SHAPES.items() if "gate" not in name} | {"adapter": (4096, 4096)}
    config = SMALL | {"model_type": "new"}
    warnings = harness.analyze(FAULTS / "one_token.sqlite", model=str(checkpoint(config))).summary["warnings"]
    assert "unchecked_architecture" in [notice["code"] for notice in warnings]
    tensors = in_layers([(f"{name}.weight", shape, "F8_E4M3") for name, shape in shapes.items()])
    layout = model(checkpoint(config, [*tensors, ("visual.blocks.0.attn.qkv.weight", (9, 9), "BF16")])).layout
    assert [(m.rows, m.columns) for m in layout.layers[1].matrices] == list(shapes.values())
    assert (layout.weight_bits, layout.arithmetic) == (8, "fp8")


def test_weights_that_an_engine_has_emptied_leave_the_config(checkpoint):
    tensors = [(f"{name}.weight", (0,) if "mlp" in name else shape, "BF16") for name, shape in SHAPES.items()]
    assert model(checkpoint(SMALL, in_layers(tensors))).basis == "config"


def test_a_pointer_in_place_of_weights_leaves_the_config(tmp_path):
    shutil.copy(FAULTS / "qwen3_8b" / "config.json", tmp_path)
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert model(tmp_path).basis == "config"
    assert model(tmp_path).layout == model(FAULTS / "qwen3_8b").layout


def test_the_table_has_a_row_for_all_layers_and_experts():
    names = [f"model.layers.{layer}.mlp.experts.{expert}.w1.weight" for layer in (1, 2, 3, 7) for expert in range(9)]
    (row,) = tensor_table((name, (4, 2), "BF16") for name in names)
    assert (row["name"], row["layers"], row["copies"]) == ("model.layers.#.mlp.experts.*.w1.weight", "1-3,7", 9)
    assert layers_of(row) == [1, 2, 3, 7]


def test_experts_bytes_lie_between_the_same_experts_and_all_different(checkpoint):
    experts = operator_work(model(checkpoint(MOE)).layout, MeanStep(8, 8, 800))["experts"]
    one = 2 * 3 * 4096 * 512 * 2
    assert experts.low_bytes - experts.activation_bytes == pytest.approx(4 * one)
    assert experts.high_bytes - experts.activation_bytes == pytest.approx(32 * one)
    assert experts.low_bytes < experts.total_bytes < experts.high_bytes


def test_ranks_share_the_weights_and_repeat_the_kv_heads():
    layout, step = model(FAULTS / "qwen3_8b").layout, MeanStep(8, 8, 8000)
    whole, quarter, sixteenth = (step_work(layout, step, ranks) for ranks in (1, 4, 16))
    assert (quarter.flops, quarter.weight_bytes) == (whole.flops / 4, whole.weight_bytes / 4)
    assert sixteenth.cache_bytes == whole.cache_bytes / 8


def test_a_mixed_step_is_its_prompts_and_its_decoding():
    layout = model(FAULTS / "qwen3_8b").layout
    parts = [step_work(layout, step) for step in (MeanStep(2000, 1, 2000), MeanStep(30, 30, 9000))]
    assert step_work(layout, MeanStep(2030, 31, 11000, 30)).flops == pytest.approx(sum(part.flops for part in parts))


def test_the_products_rates_are_those_of_tracelens():
    """TraceLens gives the mean of each call's rate."""
    events = json.loads(lzma.decompress(public("sglang_mi300_decode_graph.json.xz").read_bytes()))["traceEvents"]
    products = [event for event in events if event.get("cat") == "kernel" and event["name"].startswith("Cijk")]
    *times_us, head_us = [event["dur"] for event in sorted(products, key=lambda event: event["ts"])]
    work = operator_work(model(FAULTS / "qwen3_8b").layout, MeanStep(32, 32, None))
    operators = ("qkv_proj", "o_proj", "gate_up_proj", "down_proj")
    rates = [statistics.mean(work[o].total_bytes / 36 / us for us in times_us[i::4]) for i, o in enumerate(operators)]
    rates.append(work["lm_head"].total_bytes / head_us)
    assert [rate / 1e6 for rate in rates] == pytest.approx([2.31, 2.05, 3.03, 2.52, 3.16], rel=0.003)

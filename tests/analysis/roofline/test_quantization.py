"""Which matrices each tool's quantization config makes narrow."""

import json
import signal
import tarfile

import pytest

from harness.analysis.roofline.architecture import read_layout
from harness.analysis.roofline.config import Config
from harness.analysis.roofline.layout import UnknownArchitecture
from harness.analysis.roofline.precision import StatedPrecision, with_precision
from tests.conftest import public

DENSE = {"model_type": "qwen3", "num_hidden_layers": 1}
MOE = DENSE | {"model_type": "qwen2_moe"}
GEMMA = DENSE | {"model_type": "gemma4_text", "enable_moe_block": True, "num_experts": 8, "top_k_experts": 2}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 20}  # 5 bits with its scales
INT4 = {"weights": {"num_bits": 4, "type": "int", "group_size": 16}}
INT8 = {"weights": {"num_bits": 8, "type": "int"}}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
BNB = {"quant_method": "bitsandbytes", "load_in_4bit": True}
TWO_STAGES = [{"dtype": "fp8_e4m3", "qscheme": "per_tensor"}, {"dtype": "int4", "qscheme": "per_channel"}]
QUARK = {"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp4", "group_size": 32}}}


def layout_of(config):
    config = Config.of_text_model(config)
    return with_precision(read_layout(config), config, StatedPrecision())


def groups(*each, ignore=()):
    return {"quant_method": "compressed-tensors", "config_groups": dict(enumerate(each)), "ignore": list(ignore)}


@pytest.mark.parametrize(
    ("model", "stored", "bits"),  # of qkv_proj, down_proj, the experts if there are any, and the head
    [
        (DENSE, GPTQ | {"dynamic": {"lm_head": {}, "-:.*attn.*": {}}}, [16, 5, 16]),
        (DENSE, GPTQ | {"dynamic": {r"+:.*\.0\..*down": {"bits": 8, "group_size": 24}, "-:.*mlp": {}}}, [5, 9, 16]),
        (DENSE, GPTQ | {"lm_head": True}, [5, 5, 5]),
        (DENSE, GPTQ | {"lm_head": True, "dynamic": {"lm_head": {"bits": 8, "group_size": -1}}}, [5, 5, 8]),
        (DENSE, GPTQ | {"modules_in_block_to_quantize": [["mlp.up_proj"], ["mlp.down_proj"]]}, [16, 5, 16]),
        (MOE, GPTQ | {"dynamic": {"-:.*shared_expert.*": {}}}, [5, 16, 5, 16]),
        (DENSE, GPTQ | {"extra_config": {"lm_head": {"bits": 4}, r"self_attn\..*": {"bits": 16}}}, [16, 5, 5]),
        (MOE, GPTQ | {"quant_method": "awq", "modules_to_not_convert": ["attn", "gate"]}, [16, 5, 5, 16]),
        (DENSE, groups(INT4 | {"targets": ["Linear"]}, INT8 | {"targets": ["re:.*lm_head"]}), [5, 5, 8]),
        (DENSE, groups(INT4 | {"targets": ["Linear"]}, ignore=["model.layers.0.self_attn"]), [5, 5, 16]),
        (MOE, groups(INT8 | {"targets": ["Linear"]}, INT4 | {"targets": ["re:.*experts$"]}), [8, 8, 5, 16]),
        (GEMMA, NVFP4 | {"ignore": ["lm_head", "model.language_model.layers.0.mlp*"]}, [4.5, 16, 4.5, 16]),
        (DENSE, NVFP4 | {"exclude_modules": ["*self_attn*"]}, [16, 4.5, 4.5]),
        (DENSE, {"quant_algo": "MIXED", "quantized_layers": {"lm_head": {"quant_algo": "NVFP4"}}}, [16, 16, 4.5]),
        (DENSE, QUARK | {"layer_quant_config": {"*self_attn*": {"weight": {"dtype": "fp8_e4m3"}}}}, [8, 4.25, 16]),
        (MOE, {"quant_method": "mxfp4"}, [16, 16, 4.25, 16]),
        (DENSE, {"quant_method": "fp8", "modules_to_not_convert": [r".*\.down_proj$"]}, [8, 16, 16]),
        (DENSE | {"model_type": "mixtral"}, groups(INT4, ignore=["re:.*gate"]), [5, 5, 16]),
        (DENSE | {"model_type": "llama4_text"}, groups(INT4, ignore=["re:.*mlp.*"]), [5, 5, 5, 16]),
        (DENSE, GPTQ | {"dynamic": {r"-:^(?!model\.layers\.\d+\.mlp\.|lm_head).*": {}}}, [16, 5, 16]),
        (DENSE, groups(INT4, ignore=["re:^(?!.*language_model).*"]), [5, 5, 16]),
        (DENSE, groups(INT4, ignore=[r"re:model\.layers\.0\.(?!mlp).*"]), [16, 5, 16]),
        (MOE, groups(INT4, ignore=[r"re:^(?!.*\.experts\.\d+\.).*"]), [16, 16, 5, 16]),
        (MOE, groups(INT4, ignore=["re:.*(?<!shared_)experts.*"]), [5, 5, 16, 16]),
        (MOE | {"num_experts": 11}, GPTQ | {"dynamic": {r"-:.*experts\.0\.": {}}}, [5, 5, 6, 16]),
        (MOE | {"num_experts": 11}, GPTQ | {"dynamic": {r"-:.*experts\.(8|9|10)\.": {}}}, [5, 5, 8, 16]),
        (DENSE, GPTQ | {"block_name_to_quantize": "model.layers.1,model.layers.2"}, [16, 16, 16]),
        (DENSE, GPTQ | {"block_name_to_quantize": ["model.layers.0"]}, [5, 5, 16]),
        (DENSE, GPTQ | {"block_name_to_quantize": "llm.model.layers"}, [5, 5, 16]),
        (DENSE, GPTQ | {"bits": 8.0, "group_size": 24}, [9, 9, 16]),
        (DENSE, NVFP4 | {"exclude_modules": ["lm_head", "attn", None, 0]}, [16, 4.5, 16]),
        (DENSE, {"quant_algo": "W4A16_AWQ", "group_size": 128}, [4.125, 4.125, 16]),
        (DENSE, groups() | {"kv_cache_scheme": {"num_bits": 8}}, [16, 16, 16]),
        (DENSE, QUARK | {"global_quant_config": {"weight": TWO_STAGES}}, [4, 4, 16]),
        (DENSE, {"quant_method": "fp8", "kv_cache_scheme": "static"}, [8, 8, 16]),
        (DENSE, BNB, [4.5, 4.5, 16]),
        (DENSE, BNB | {"bnb_4bit_use_double_quant": True}, [4.126953125, 4.126953125, 16]),
    ],
)
def test_each_module_has_its_own_width(model, stored, bits):
    layout = layout_of(model | {"quantization_config": stored})
    operators = ("qkv_proj", "down_proj", "experts", "lm_head")
    found = [{m.bits for m in (*layout.matrices, layout.head) if m.operator == operator} for operator in operators]
    assert [each for each in found if each] == [{each} for each in bits]


@pytest.mark.parametrize(
    ("stored", "said"),
    [
        (GPTQ | {"dynamic": {"-:*down": {}}}, r"'\*down' in its quantization config does not compile"),
        (groups(INT4, ignore=["re:(.*)*!"]), r"'\(\.\*\)\*!' in its quantization config takes too long"),
        (groups(INT4) | {"ignore": "re:.*mlp.*"}, "ignore in its quantization config is not a list"),
        (GPTQ | {"dynamic": ["-:.*mlp.*"]}, "dynamic in its quantization config is not a table"),
        (GPTQ | {"bits": "8"}, "bits in its quantization config is not a number"),
        (groups(INT8) | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse weights needs --weight-bits"),
    ],
)
def test_a_config_that_cannot_be_followed_says_why(stored, said):
    with pytest.raises(UnknownArchitecture, match=said):
        layout_of(DENSE | {"quantization_config": stored})
    assert signal.getitimer(signal.ITIMER_VIRTUAL) == (0, 0)


@pytest.mark.parametrize(
    ("name", "gigabytes", "head_bits"),
    [
        ("nvidia--Gemma-4-26B-A4B-NVFP4", 17.7, 16),
        ("nvidia--Qwen3.6-27B-NVFP4", 17.6, 4.5),
        ("deepseek-ai--DeepSeek-V3.2", 672, 16),
    ],
)
def test_published_checkpoints(name, gigabytes, head_bits):
    with tarfile.open(public("quantized_configs.tar.xz")) as archive:
        (member,) = [each for each in archive if each.name.endswith(f"{name}/config.json")]
        layout = layout_of(json.load(archive.extractfile(member)))
    size = sum(matrix.weights * matrix.bits for matrix in (*layout.matrices, layout.head)) / 8e9
    assert (size, layout.head.bits) == (pytest.approx(gigabytes, rel=0.01), head_bits)

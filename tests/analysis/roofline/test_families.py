"""Every checked family against transformers' real class, on the meta device."""

import json
import re
import runpy
from collections import Counter
from pathlib import Path

import pytest

from harness.analysis.roofline.architecture import read_layout
from harness.analysis.roofline.config import Config, class_defaults
from harness.analysis.roofline.module_operators import matrix_operator, module_operator
from harness.analysis.roofline.spellings import Spelling
from harness.analysis.roofline.tensors import with_tensors
from harness.analysis.runfolder.tensors import LAYER_MARK, loaded_tensors, tensor_table

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
defaults_of = runpy.run_path(str(Path(__file__).parents[3] / "scripts" / "model_defaults.py"))["defaults_of"]
FAMILIES = [family for family in class_defaults() if family in transformers.CONFIG_MAPPING]
LAYERS = 12  # enough for every family's pattern
# What a class leaves open, and the variants that its defaults do not show.
SETTINGS = {
    "bamba": {"attn_layer_indices": [2, 7]},
    "deepseek_v2": {"num_experts_per_tok": 6, "first_k_dense_replace": 1},
    "gemma4_text": {"num_kv_shared_layers": 6, "use_double_wide_mlp": True},
    "glm_moe_dsa": {"index_topk_freq": 4, "index_skip_topk_offset": 3},
    "granitemoehybrid": {"layer_types": ["mamba", "mamba", "attention"] * 4},
    "lfm2": {"full_attn_idxs": [2, 5]},
    "llama4_text": {"interleave_moe_layer_step": 2},
    "nemotron_h": {"hybrid_override_pattern": "M-ME*E" * 2, "moe_latent_size": 1024},
    "qwen2": {"use_sliding_window": True, "max_window_layers": 4},
}
MOE = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 704}
GEMMA4_MOE = MOE | {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "hidden_size_per_layer_input": 0}


def real_model(config):
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    with torch.device("meta"):
        return (transformers.AutoModelForCausalLM if causal else transformers.AutoModel).from_config(config)


def matrices(model):
    """In the layers, by name."""
    named = ((name, weights) for name, weights in model.named_parameters() if "layers." in name or ".h." in name)
    other = ("conv1d", "conv.conv", "A_log", "bias", "norm")
    return {name: weights for name, weights in named if weights.dim() > 1 and not any(map(name.count, other))}


def matrix_weights(model):
    return sum(weights.numel() for weights in matrices(model).values())


def test_the_defaults_are_those_of_the_classes():
    assert len(FAMILIES) > 50
    assert {family: class_defaults()[family] for family in FAMILIES} == {f: defaults_of(f) for f in FAMILIES}


every_family = pytest.mark.parametrize(
    ("family", "settings"), [*((f, SETTINGS.get(f, {})) for f in FAMILIES), ("gemma4_text", GEMMA4_MOE)]
)


@every_family
def test_the_count_is_that_of_the_real_class(family, settings):
    short = {"num_hidden_layers": LAYERS, **settings}
    config = transformers.AutoConfig.for_model(family, **short)
    model = real_model(config)
    layout = read_layout(Config(json.loads(config.to_json_string(use_diff=False))))

    assert read_layout(Config({"model_type": family, **short})) == layout
    in_layers = [matrix for matrix in layout.matrices if matrix.module != "per_layer_model_projection"]
    assert sum(matrix.weights for matrix in in_layers) == pytest.approx(matrix_weights(model), rel=1e-4)
    if model.get_output_embeddings() is not None:
        assert layout.parameters == pytest.approx(model.num_parameters(), rel=0.015)  # biases and learnt positions
    assert with_tensors(layout, loaded_tensors(model)) == layout
    if kinds := getattr(config, "layer_types", None):
        windowed = [bool(layer.attention and layer.attention.window_tokens) for layer in layout.layers]
        assert windowed == [kind in ("sliding_attention", "chunked_attention") for kind in kinds]


@every_family
def test_a_modules_range_its_tensor_and_the_formulas_agree_on_its_operator(family, settings):
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=LAYERS, **settings)
    real = Counter()
    for name, weights in matrices(real_model(config)).items():
        (row,) = tensor_table([(name, weights.shape, "bfloat16")])
        of_range = module_operator(re.sub(r"\.\d+\b", "", name.rpartition(".")[0]))
        assert of_range == matrix_operator(row["name"].rpartition(LAYER_MARK)[2]), name
        real[of_range] += weights.numel()
    counted = Counter()
    for matrix in read_layout(Config(config.to_dict())).matrices:
        assert module_operator(f"model.layers.{matrix.module}") == matrix.operator, matrix.module
        if matrix.module != "per_layer_model_projection":
            counted[matrix.operator] += matrix.weights
    assert real == pytest.approx(counted, rel=0.02)  # the formulas leave out a shared expert's gate


@every_family
def test_a_matrix_has_its_real_name_among_its_spellings(family, settings):
    if family in ("minimax", "minimax_m2", "mixtral", "phimoe"):
        pytest.skip("transformers renames its checkpoint's modules")
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=LAYERS, **settings)
    modules = (name.removesuffix(".weight") for name in matrices(real_model(config)))
    real = {re.sub(r"^layers", "model.layers", name) for name in modules}
    for number, layer in enumerate(read_layout(Config(config.to_dict())).layers):
        for matrix in layer.matrices:
            if matrix.module != "per_layer_model_projection":
                assert real & set(Spelling(family, True, LAYERS).names(matrix, number)), matrix.module


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_next", {"num_experts": 2, "num_experts_per_tok": 1, "linear_num_value_heads": 16}),
        ("mamba", {}),
        ("mamba2", {"num_heads": 2, "n_groups": 1}),
    ],
)
def test_the_state_is_that_of_the_real_cache(family, settings):
    config = transformers.AutoConfig.for_model(family, hidden_size=64, num_hidden_layers=4, vocab_size=64, **settings)
    with torch.no_grad():
        output = transformers.AutoModelForCausalLM.from_config(config)(torch.zeros(1, 2).long(), use_cache=True)
    kept = (output.get("past_key_values") or output["cache_params"]).layers[0].recurrent_states
    kept = kept if torch.is_tensor(kept) else kept[0]
    assert read_layout(Config(config.to_dict())).layers[0].state.recurrent_values == kept.numel()

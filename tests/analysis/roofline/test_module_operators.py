"""Names that the checked families of transformers do not have. `test_families` goes through those."""

import pytest

from harness.analysis.roofline.module_operators import matrix_operator, module_operator


@pytest.mark.parametrize(
    ("module", "tensor", "operator"),
    [
        # vLLM
        ("feed_forward.w13", "weight", "gate_up_proj"),
        ("self_attn.fused_qkv_a_proj", "weight_scale_inv", "qkv_proj"),
        ("attention.wqkv", "weight", "qkv_proj"),
        ("attention.wo", "weight", "o_proj"),
        ("mlp.shared_expert_gate", "weight", "router"),
        ("mlp.experts", "w13_weight", "experts"),
        ("mlp.experts.routed_experts", "w2_weight", "experts"),
        ("mlp.experts.gate", "weight", "router"),
        ("mlp.experts._shared_experts.down_proj", "weight", "down_proj"),
        # Gated attention
        ("self_attn.gate_proj", "weight", "qkv_proj"),
        ("self_attn.q_gate_proj", "weight", "qkv_proj"),
        # Adapters and quantized checkpoints
        ("mlp.down_proj.lora_A.default", "weight", "down_proj"),
        ("self_attn.o_proj", "weight.absmax", "o_proj"),
        ("block_sparse_moe.experts.3.w1", "qweight", "experts"),
    ],
)
def test_a_module_and_its_tensor_get_one_operator(module, tensor, operator):
    assert module_operator(f"model.layers.{module}") == operator
    assert matrix_operator(f".{module}.{tensor}") == operator


@pytest.mark.parametrize("module", ["self_attn", "self_attn.attn", "mlp", "mlp.shared_experts", "mixer", "mlp.dropout"])
def test_a_module_that_is_no_one_operator_has_none(module):
    assert module_operator(f"model.layers.{module}") is None


def test_a_matrix_of_an_unknown_name_still_counts():
    assert module_operator("model.layers.self_attn.mla_attn") is None
    assert matrix_operator(".self_attn.mla_attn.W_UV") == "qkv_proj"
    assert matrix_operator(".laurel.linear_left.weight") == "other"

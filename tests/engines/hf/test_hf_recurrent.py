"""State-space and hybrid models, on prompts of unequal length, against transformers' own `generate`."""

import pytest
import torch
import transformers

from harness.analysis.runfolder.profile import Profile
from harness.engines.hf.decoding import Batch, CausalModel

SMALL = {"vocab_size": 256, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.5}
ATTENTION = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 32}
MODELS = {
    "mamba": {},
    "falcon_mamba": {},
    "mamba2": {"num_heads": 4, "head_dim": 16, "n_groups": 1, "state_size": 8, "chunk_size": 8},
    "jamba": ATTENTION | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "use_mamba_kernels": False},
    "bamba": ATTENTION | {"attn_layer_indices": [1], "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8},
    "lfm2": ATTENTION | {"layer_types": ["conv", "full_attention"]},
    "bloom": {"n_head": 4},  # attention, and yet no position_ids
}
PROMPTS = [list(range(10, 22)), list(range(50, 57))]


@pytest.mark.parametrize("kind", MODELS)
def test_tokens_are_generates_and_a_decode_step_computes_one_position(kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL, **MODELS[kind])
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    ids = torch.tensor([[0] * (12 - len(prompt)) + prompt for prompt in PROMPTS])
    expected = model.generate(ids, attention_mask=(ids > 0).long(), max_new_tokens=6, eos_token_id=None, pad_token_id=0)

    widths = []
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(lambda _, inputs, __: widths.append(inputs[0].shape[:-1].numel()))
    profile = Profile(name="t", scenarios=[{"name": "s", "prompt_tokens": 1, "output_tokens": 6}])
    causal = CausalModel(model, profile)
    with torch.inference_mode():
        batch = Batch(causal, PROMPTS, profile, use_cache=True, max_tokens=17, seed=0)
        batch.step()
        widths.clear()
        for _ in range(5):
            batch.step()
    assert torch.cat(batch.tokens, dim=1).tolist() == expected[:, 12:].tolist()
    assert set(widths) == {len(PROMPTS)}

"""Counts a decoder-only transformer's weights from its config. Norms and biases are left out: they are under 0.1%."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Config = Mapping[str, Any]

_SPELLINGS = {
    "hidden_size": ("n_embd", "d_model", "n_embed"),
    "num_hidden_layers": ("n_layer", "num_layers", "n_layers"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads"),
    "num_key_value_heads": ("num_kv_heads", "n_head_kv", "multi_query_group_num"),
    "intermediate_size": ("n_inner", "ffn_dim", "ffn_hidden_size"),
    "vocab_size": ("padded_vocab_size",),
    "num_experts": ("num_local_experts", "n_routed_experts", "moe_num_experts"),
    "num_experts_per_tok": ("experts_per_token", "moe_topk", "moe_k", "top_k_experts"),
    "n_shared_experts": ("num_shared_experts", "moe_num_shared_experts"),
    "shared_expert_intermediate_size": ("shared_intermediate_size",),
    "decoder_sparse_step": ("interleave_moe_layer_step", "moe_layer_freq"),
    "sliding_window": ("attention_chunk_size",),
}
# Their MLP has two matrices, not a gated three, and is four times as wide as the model unless the config says.
_UNGATED = {
    "apertus", "arcee", "bloom", "codegen", "falcon", "gpt2", "gpt_bigcode", "gpt_neo", "gpt_neox", "gptj", "mpt",
    "nemotron", "opt", "persimmon", "phi", "starcoder2",
}  # fmt: skip
# A key that starts with one of these describes layers that the formulas do not cover.
_UNCOVERED_KEYS = (
    "mamba", "ssm_", "linear_", "hybrid_", "state_size", "conv_", "attn_type_list", "block_configs", "block_types",
    "ffn_config", "index_topk", "is_encoder_decoder", "num_kv_shared_layers", "hidden_size_per_layer_input",
)  # fmt: skip
_WINDOWED_LAYERS = ("sliding_attention", "chunked_attention")


class UnknownArchitecture(Exception):
    """The formulas do not fit this config. The message says why."""


@dataclass(frozen=True)
class Experts:
    count: int
    per_token: int
    weights: int  # of one expert, summed over the layers


@dataclass(frozen=True)
class Architecture:
    layers: int
    dense_weights: int  # what every token passes through, without the LM head
    experts: Experts | None
    head_weights: int
    embedding_weights: int  # 0 if tied. A step looks up a few rows, so they count only towards the model's size
    cache_values: int  # per token and layer
    pair_flops: int  # per layer, for one token that attends to one other
    activation_values: int  # per token: what the matrix products of all layers read and write
    windowed_layers: int
    window_tokens: int

    @property
    def parameters(self) -> int:
        routed = self.experts.count * self.experts.weights if self.experts else 0
        return self.dense_weights + routed + self.head_weights + self.embedding_weights


@dataclass(frozen=True)
class _Attention:
    weights: int
    cache_values: int
    pair_flops: int


def text_config(config: Config) -> Config:
    """The language model's part of a multimodal config, over the keys that it shares with the whole."""
    for key in ("text_config", "llm_config", "language_config"):
        if isinstance(config.get(key), dict):
            return {**config, **{name: value for name, value in config[key].items() if value is not None}}
    return config


def read_architecture(whole: Config) -> Architecture:
    config = text_config(whole)
    kinds = [kind for kind in _listed(config, "layer_types") if kind not in ("full_attention", *_WINDOWED_LAYERS)]
    keys = [key for key, value in config.items() if value and key.startswith(_UNCOVERED_KEYS)]
    if odd := kinds + keys:
        raise UnknownArchitecture(f"it is not a plain decoder-only transformer ({odd[0]} in its config)")
    hidden, layers = _size(config, "hidden_size"), _size(config, "num_hidden_layers")
    attention = _latent_attention(config, hidden) if config.get("kv_lora_rank") else _attention(config, hidden)
    matrices = 2 if str(config.get("model_type")) in _UNGATED else 3
    experts, dense_width, active_width = _feed_forward(config, layers, hidden, matrices)
    head = hidden * _size(config, "vocab_size")
    windowed_layers = _windowed_layers(config, layers)
    return Architecture(
        layers=layers,
        dense_weights=layers * attention.weights + matrices * hidden * dense_width,
        experts=experts,
        head_weights=head,
        embedding_weights=0 if config.get("tie_word_embeddings", True) else head,
        cache_values=attention.cache_values,
        pair_flops=attention.pair_flops,
        activation_values=layers * (6 * hidden + attention.cache_values) + matrices * active_width,
        windowed_layers=windowed_layers,
        window_tokens=_size(config, "sliding_window") if windowed_layers else 0,
    )


def _size(config: Config, key: str, default: int | None = None) -> int:
    value = next((config[name] for name in (key, *_SPELLINGS.get(key, ())) if config.get(name)), default)
    if value is None:
        raise UnknownArchitecture(f"its config has no {key}")
    if not isinstance(value, int) or not 0 <= value < 2**31:
        raise UnknownArchitecture(f"{key} in its config is not a size")
    return value


def _listed(config: Config, key: str) -> list[Any]:
    return config[key] if isinstance(config.get(key), list) else []


def _attention(config: Config, hidden: int) -> _Attention:
    heads = _size(config, "num_attention_heads")
    one_shared = config.get("multi_query") and not config.get("new_decoder_architecture")
    kv_heads = 1 if one_shared else _size(config, "num_key_value_heads", heads)
    head_dim = _size(config, "head_dim", hidden // heads)
    return _Attention(2 * hidden * head_dim * (heads + kv_heads), 2 * kv_heads * head_dim, 4 * heads * head_dim)


def _latent_attention(config: Config, hidden: int) -> _Attention:
    """DeepSeek's MLA caches one compressed vector per token."""
    heads, rank = _size(config, "num_attention_heads"), _size(config, "kv_lora_rank")
    plain, rotary, value = (_size(config, key) for key in ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    query_width, query_rank = heads * (plain + rotary), _size(config, "q_lora_rank", 0)
    queries = query_rank * (hidden + query_width) if query_rank else hidden * query_width
    weights = queries + hidden * (rank + rotary) + rank * heads * (plain + value) + heads * value * hidden
    return _Attention(weights, rank + rotary, 2 * heads * (plain + rotary + value))


def _feed_forward(config: Config, layers: int, hidden: int, matrices: int) -> tuple[Experts | None, int, int]:
    """The routed experts; then, summed over layers, the width that all tokens share and the width that one uses."""
    width = _size(config, "intermediate_size", 4 * hidden if matrices == 2 else None)
    count = _size(config, "num_experts", 0)
    if count < 2:
        return None, layers * width, layers * width
    expert_width, per_token = _size(config, "moe_intermediate_size", width), _size(config, "num_experts_per_tok")
    shared_experts = _size(config, "n_shared_experts", int(config.get("model_type") == "llama4_text"))
    shared_width = _size(config, "shared_expert_intermediate_size", shared_experts * expert_width)
    routed = (layers - _size(config, "first_k_dense_replace", 0)) // _size(config, "decoder_sparse_step", 1)
    routed -= len(_listed(config, "mlp_only_layers"))
    if routed < 0 or per_token > count:
        raise UnknownArchitecture("its config's counts of experts and layers do not fit together")
    dense_width = (layers - routed) * _size(config, "intermediate_size_mlp", width) + routed * shared_width
    experts = Experts(count, per_token, routed * matrices * hidden * expert_width)
    return experts, dense_width, dense_width + routed * per_token * expert_width


def _windowed_layers(config: Config, layers: int) -> int:
    if not _size(config, "sliding_window", 0) or config.get("use_sliding_window") is False:
        return 0
    if kinds := _listed(config, "layer_types"):
        return min(layers, sum(kind in _WINDOWED_LAYERS for kind in kinds))
    full_every = _size(config, "sliding_window_pattern", 2 if config.get("model_type") == "gemma2" else 0)
    return layers - layers // full_every if full_every else layers

"""Reads a model's config.json by one set of key names, with the defaults that the file leaves out."""

import functools
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.analysis.roofline.layout import UnknownArchitecture

Json = Mapping[str, Any]

SPELLINGS = {
    "hidden_size": ("n_embd", "d_model", "n_embed"),
    "num_hidden_layers": ("n_layer", "num_layers", "n_layers"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads"),
    "num_key_value_heads": ("num_kv_heads", "n_head_kv", "multi_query_group_num"),
    "intermediate_size": ("block_ff_dim", "n_inner", "ffn_dim", "ffn_hidden_size"),
    "intermediate_size_mlp": ("dense_intermediate_size",),
    "vocab_size": ("padded_vocab_size",),
    "tie_word_embeddings": ("tie_embedding",),
    "num_experts": ("num_local_experts", "n_routed_experts", "moe_num_experts"),
    "num_experts_per_tok": ("experts_per_token", "num_experts_per_token", "moe_topk", "moe_k", "top_k_experts"),
    "n_shared_experts": ("num_shared_experts", "moe_num_shared_experts"),
    "shared_expert_intermediate_size": ("shared_intermediate_size", "moe_shared_expert_intermediate_size"),
    "first_k_dense_replace": ("num_dense_layers", "moe_layer_start_index"),
    "decoder_sparse_step": ("interleave_moe_layer_step", "moe_layer_freq", "moe_layer_interval"),
    "sliding_window": ("attention_chunk_size",),
    "sliding_window_pattern": ("_sliding_window_pattern", "no_rope_layer_interval"),
    "layer_types": ("layers_block_type",),
    "attn_layer_indices": ("full_attn_idxs",),
    "mamba_d_state": ("ssm_state_size", "state_size"),
    "mamba_d_conv": ("conv_kernel", "linear_conv_kernel_dim", "conv_L_cache"),
    "mamba_expand": ("expand",),
    "mamba_n_groups": ("n_groups",),
    "mamba_n_heads": ("mamba_num_heads", "num_heads"),
    "mamba_d_head": ("mamba_head_dim",),
    "mamba_dt_rank": ("time_step_rank",),
    "mamba_ssm_cache_dtype": ("mamba_ssm_dtype",),
    "dtype": ("torch_dtype",),
}
_SAME_AS = {"kimi_k2": "deepseek_v3", "gemma3": "gemma3_text", "gemma4": "gemma4_text", "llama4": "llama4_text"}
_UNGATED = (
    "apertus", "arcee", "bloom", "codegen", "falcon", "gpt2", "gpt_bigcode", "gpt_neo", "gpt_neox", "gptj", "mpt",
    "nemotron", "nemotron_h", "opt", "persimmon", "phi", "starcoder2",
)  # fmt: skip
_GATED_DELTA = {"attn_output_gate": True, "full_attention_interval": 4}
# What a family's code fixes, and so its config need not say. Those that are no key of any config start with "fixed".
_TRAITS: dict[str, Json] = {family: {"fixed_ungated": True} for family in _UNGATED} | {
    "cohere2": {"sliding_window_pattern": 4},
    "gemma2": {"sliding_window_pattern": 2, "fixed_norms": 4},
    "gemma3_text": {"sliding_window_pattern": 6, "fixed_norms": 4},
    "gemma4_text": {"sliding_window_pattern": 6, "fixed_norms": 4, "global_head_dim": 512},
    "glm4_moe_lite": {"first_k_dense_replace": 1},
    "gpt_oss": {"sliding_window_pattern": 2},
    "llama4_text": {"n_shared_experts": 1},
    "minimax": {"layer_types": ["full_attention", "linear_attention"]},
    "olmo3": {"sliding_window_pattern": 4},
    "qwen3_5_moe_text": _GATED_DELTA,
    "qwen3_5_text": _GATED_DELTA,
    "qwen3_next": _GATED_DELTA,
}


def table(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def entries(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


@functools.cache
def class_defaults() -> dict[str, Json]:
    """By model type: the families whose counts are checked against transformers' classes."""
    return tomllib.loads(Path(__file__).with_name("defaults.toml").read_text(encoding="utf-8"))


@dataclass(frozen=True)
class Config:
    given: Json

    @classmethod
    def of_text_model(cls, whole: Json) -> "Config":
        """The language model's part of a multimodal config, over the keys that it shares with the whole."""
        for key in ("thinker_config", "text_config", "llm_config", "language_config"):
            if isinstance(part := whole.get(key), dict):
                kept = {name: value for name, value in part.items() if value is not None or not whole.get(name)}
                return cls.of_text_model({name: value for name, value in whole.items() if name != key} | kept)
        return cls(whole)

    @property
    def family(self) -> str:
        name = str(self.given.get("model_type") or "")
        return _SAME_AS.get(name, name)

    @property
    def checked(self) -> bool:
        return self.family in class_defaults()

    @property
    def tied_head(self) -> bool:
        return self.get("tie_word_embeddings") is not False

    def get(self, key: str) -> Any:
        """A null in the file turns a default off, as it does in transformers."""
        names = (key, *SPELLINGS.get(key, ()))
        for source in (self.given, class_defaults().get(self.family, {}), _TRAITS.get(self.family, {})):
            if found := [source[name] for name in names if name in source]:
                return next((value for value in found if value is not None), None)
        return None

    def size(self, key: str, default: int | None = None) -> int:
        value = self.get(key)
        if not value or value == "auto":
            value = default
        if value is None:
            raise UnknownArchitecture(f"its config has no {key}")
        if not isinstance(value, int) or not 0 <= value < 2**31:
            raise UnknownArchitecture(f"{key} in its config is not a size")
        return value

    def listed(self, key: str) -> list[Any]:
        return entries(self.get(key))

    def of_layer(self, index: int) -> "Config":
        overrides = self.given.get("per_layer_config")
        for number, changes in overrides.items() if isinstance(overrides, dict) else ():
            if str(number).lstrip("0") == str(index).lstrip("0") and isinstance(changes, dict):
                return Config({**self.given, **changes})
        return self

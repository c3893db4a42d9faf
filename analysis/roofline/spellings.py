"""The names that a layout's matrices have in a family's checkpoints, and in the engines that load them."""

import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from harness.analysis.roofline.layout import Matrix

_Renames = Mapping[str, tuple[str, ...]]  # by one or two parts of a Llama-like name: all that stands in their place

_LAYERS = (
    "model.layers", "language_model.model.layers", "model.language_model.layers", "thinker.model.layers",
    "language_model.layers",
)  # fmt: skip
_HEADS = ("lm_head", "language_model.lm_head", "model.language_model.lm_head", "thinker.lm_head", "embed_out")
# Engines fuse some matrices, and checkpoints keep experts one by one or as one tensor.
_USUAL: _Renames = {
    "layers": _LAYERS,
    "experts": ("experts", "experts.0"),
    "shared_experts": ("shared_experts", "shared_expert"),
    "gate": ("gate", "router"),
    "in_proj_qkvz": ("in_proj_qkvz", "in_proj_qkv"),
    "in_proj_ba": ("in_proj_ba", "in_proj_b"),
    **{part: (part, "gate_up_proj") for part in ("gate_proj", "up_proj")},
    **{part: (part, "qkv_proj") for part in ("q_proj", "k_proj", "v_proj")},
    **{part: (part, "fused_qkv_a_proj") for part in ("q_a_proj", "kv_a_proj_with_mqa")},
}
_NUMBERED: _Renames = {"gate_proj": ("w1",), "up_proj": ("w3",), "down_proj": ("w2",)}
_FEED_FORWARD: _Renames = {"mlp": ("feed_forward",)}
_MIXTRAL: _Renames = {"mlp": ("block_sparse_moe",), **_NUMBERED}
_BACKBONE: _Renames = {
    "layers": ("backbone.layers", *_LAYERS),
    **dict.fromkeys(("self_attn", "mamba", "mlp"), ("mixer",)),
}
_GRANITE: _Renames = {
    "mlp": ("shared_mlp",),
    "mlp.shared_experts": ("shared_mlp",),
    "mlp.experts": ("block_sparse_moe", "block_sparse_moe.experts", "block_sparse_moe.experts.0"),
    "mlp.gate": ("block_sparse_moe.router",),
    **{part: (part, "input_linear", "gate_up_proj") for part in ("gate_proj", "up_proj")},
    "down_proj": ("down_proj", "output_linear"),
}
_IN_H: _Renames = {"layers": ("transformer.h",), "self_attn": ("attn",)}
_C_MLP: _Renames = {"up_proj": ("c_fc",), "down_proj": ("c_proj",)}
_GPT2: _Renames = {
    **_IN_H,
    **_C_MLP,
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), ("c_attn",)),
    "o_proj": ("c_proj",),
}
_MEGATRON: _Renames = {
    **_IN_H,
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), ("query_key_value",)),
    "self_attn": ("self_attention",),
    "o_proj": ("dense",),
    "up_proj": ("dense_h_to_4h",),
    "down_proj": ("dense_4h_to_h",),
}
# A family's own names replace the usual ones: a pattern for its `mlp` must not reach what only we call so.
_FAMILIES: Mapping[str, _Renames] = {
    **dict.fromkeys(("bamba", "falcon_h1", "jamba", "llama4_text"), _FEED_FORWARD),
    **dict.fromkeys(("minimax", "minimax_m2", "mixtral", "phimoe"), _MIXTRAL),
    **dict.fromkeys(("falcon_mamba", "mamba", "mamba2", "nemotron_h"), _BACKBONE),
    **dict.fromkeys(("granitemoe", "granitemoehybrid"), _GRANITE),
    **dict.fromkeys(("gpt2", "gpt_bigcode"), _GPT2),
    **dict.fromkeys(("bloom", "falcon"), _MEGATRON),
    "gemma4_text": {"mlp.experts": ("experts", "experts.0", "moe", "moe.experts"), "mlp.gate": ("router.proj",)},
    "gpt_neox": {**_MEGATRON, "layers": ("gpt_neox.layers",), "self_attn": ("attention",)},
    "gpt_oss": {"self_attn": ("self_attn", "attn")},
    "gptj": {**_IN_H, "o_proj": ("out_proj",), "up_proj": ("fc_in",), "down_proj": ("fc_out",)},
    "lfm2": {**_FEED_FORWARD, **_NUMBERED, "o_proj": ("out_proj",)},
    "opt": {
        "layers": ("model.decoder.layers",),
        "o_proj": ("out_proj",),
        "mlp.up_proj": ("fc1",),
        "mlp.down_proj": ("fc2",),
    },
    "phi": {"o_proj": ("dense",), "up_proj": ("fc1",), "down_proj": ("fc2",)},
    "starcoder2": _C_MLP,
}
# A family that is not checked may have any of the common names.
_UNCHECKED: _Renames = {
    "layers": (*_LAYERS, "backbone.layers", "transformer.h"),
    "self_attn": ("self_attn", "attn", "attention", "mixer"),
    "mlp": ("mlp", "feed_forward", "block_sparse_moe", "mixer"),
    **{part: (*_USUAL.get(part, (part,)), *numbered) for part, numbered in _NUMBERED.items()},
}
_UP_TO_EXPERTS = re.compile(r".*\bexperts\b")


@dataclass(frozen=True)
class Spelling:
    family: str
    checked: bool
    layers: int  # a layer past these is the model's own draft

    def names(self, matrix: Matrix, layer: int | None, expert: int = 0) -> Sequence[str]:
        """`layer` is None for the head."""
        if layer is None:
            return _HEADS
        stems = [f"{stem}.{layer}" for stem in _renames(self)["layers"]]
        if layer >= self.layers:
            stems.append(f"mtp.layers.{layer - self.layers}")
        modules = [name.replace("experts.0", f"experts.{expert}") for name in _within_layer(self, matrix.module)]
        return [f"{stem}.{module}" for stem in stems for module in modules]


def _renames(spelling: Spelling) -> _Renames:
    return {**_USUAL, **(_FAMILIES.get(spelling.family, {}) if spelling.checked else _UNCHECKED)}


@functools.cache
def _within_layer(spelling: Spelling, module: str) -> list[str]:
    renames, parts = _renames(spelling), module.split(".")
    if (pair := ".".join(parts[:2])) in renames:
        parts[:2] = [pair]
    names = [".".join(chosen) for chosen in itertools.product(*(renames.get(part, (part,)) for part in parts))]
    # An engine asks once for all of a layer's experts, by the name of the module that holds them.
    holders = [found[0] for name in names if (found := _UP_TO_EXPERTS.match(name))]
    return list(dict.fromkeys(names + holders))

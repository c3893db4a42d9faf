"""Lays out a decoder-only model from its config. Biases and convolutions are left out: they are about 0.1% of it."""

from dataclasses import replace

from harness.analysis.roofline import mixers
from harness.analysis.roofline.config import Config
from harness.analysis.roofline.layout import Layer, Layout, Matrix, UnknownArchitecture

_MAX_LAYERS = 1024
_FULL, _SLIDING, _CHUNKED, _RECURRENT = "full_attention", "sliding_attention", "chunked_attention", "linear_attention"
_KINDS = {kind: kind for kind in (_FULL, _SLIDING, _CHUNKED, _RECURRENT, "hybrid", "mlp", "moe")}
_KINDS |= {"attention": _FULL, "mamba": _RECURRENT, "conv": _RECURRENT}
_KINDS |= {"indexed_attention": _FULL, "deepseek_sparse_attention": _FULL}
_KINDS |= {"*": _FULL, "M": _RECURRENT, "-": "mlp", "E": "moe"}  # Nemotron-H's pattern
_KINDS |= {"1": _FULL, "0": _RECURRENT}  # MiniMax's list
_NO_MLP = ("mamba", "mamba2", "falcon_mamba", "nemotron_h")  # a layer is a mixer alone, or an MLP alone
# A key that starts with one of these describes layers that the formulas do not cover.
_UNCOVERED_KEYS = (
    "block_configs", "block_types", "ffn_config", "is_encoder_decoder", "altup_", "num_mem_blocks",
    "zero_expert_num", "compress_ratios", "hybrid_layer_pattern",
)  # fmt: skip
_RECURRENT_KEYS = ("mamba", "ssm_", "linear_", "hybrid_", "state_size", "conv_")


def read_layout(config: Config) -> Layout:
    """Every weight has 16 bits here: `precision` sets the widths."""
    uncovered: tuple[str, ...] = _UNCOVERED_KEYS if config.checked else _UNCOVERED_KEYS + _RECURRENT_KEYS
    if not (config.checked and config.get("kv_lora_rank")):
        uncovered += ("index_topk",)
    if odd := [key for key, value in config.given.items() if value and key.startswith(uncovered)]:
        raise UnknownArchitecture(f"it has layers of a kind not known here ({odd[0]} in its config)")
    hidden, vocabulary = config.size("hidden_size"), config.size("vocab_size")
    kinds = _layer_kinds(config)
    with_cache = len(kinds) - config.size("num_kv_shared_layers", 0)
    layers = tuple(_layer(config.of_layer(index), index, kind, index < with_cache) for index, kind in enumerate(kinds))
    per_layer_input = _per_layer_input(config)
    unread = hidden * (1 + len(layers) * config.size("fixed_norms", 2) + (0 if config.tied_head else vocabulary))
    unread += len(layers) * per_layer_input * config.size("vocab_size_per_layer_input", vocabulary)
    if per_layer_input:  # one product before the first layer makes every layer's input
        inputs = Matrix("other", "per_layer_model_projection", len(layers) * per_layer_input, hidden)
        layers = (replace(layers[0], matrices=(inputs, *layers[0].matrices)), *layers[1:])
    return Layout(layers, Matrix("lm_head", "lm_head", vocabulary, hidden), unread)


def _per_layer_input(config: Config) -> int:
    """Gemma 4's class defaults are those of its small dense models. The one with experts has no such inputs."""
    key = "hidden_size_per_layer_input"
    return 0 if config.get("enable_moe_block") and key not in config.given else config.size(key, 0)


def _layer_kinds(config: Config) -> list[str]:
    pattern = config.get("hybrid_override_pattern")
    named = config.listed("layer_types") or config.listed("attn_type_list") or list(str(pattern or ""))
    count = len(named) if config.family == "nemotron_h" and named else config.size("num_hidden_layers")
    if count > _MAX_LAYERS:
        raise UnknownArchitecture(f"it has more than {_MAX_LAYERS:,} layers")
    if odd := [name for name in named if str(name) not in _KINDS]:
        raise UnknownArchitecture(f"it has layers of a kind not known here ({odd[0]} in its config)")
    if config.family == "falcon_h1":
        return ["hybrid"] * count
    return [_KINDS[str(named[index % len(named)])] if named else _implied_kind(config, index) for index in range(count)]


def _implied_kind(config: Config, index: int) -> str:
    """The kind of a layer in a config that does not list them."""
    if period := config.size("attn_layer_period", 0):
        return _FULL if index % period == config.size("attn_layer_offset", 0) else _RECURRENT
    if interval := config.size("full_attention_interval", 0):
        return _RECURRENT if (index + 1) % interval else _FULL
    if config.get("attn_layer_indices") or config.get("mamba_d_state"):
        return _FULL if index in config.listed("attn_layer_indices") else _RECURRENT
    windowed = config.get("sliding_window") and config.get("use_sliding_window") is not False
    if not windowed or index < config.size("max_window_layers", 0):
        return _FULL
    pattern = config.get("sliding_window_pattern")
    full_every = len(pattern) if isinstance(pattern, str) else config.size("sliding_window_pattern", 0)  # "LLLG" is 4
    if full_every and (index + 1) % full_every == 0:
        return _FULL
    return _CHUNKED if config.get("attention_chunk_size") else _SLIDING


def _layer(config: Config, index: int, kind: str, owns_cache: bool) -> Layer:
    if kind in ("mlp", "moe"):
        return Layer(tuple(_experts(config) if kind == "moe" else _mlp(config, "mlp", _dense_width(config))))
    if kind == "hybrid":  # both, side by side
        first, second = mixers.recurrent(config), mixers.attention(config, _FULL, owns_cache)
        layer = Layer(first.matrices + second.matrices, second.attention, first.state)
    elif kind == _RECURRENT:
        layer = mixers.recurrent(config)
    elif config.get("index_topk"):
        layer = mixers.sparse(config, index)
    else:
        layer = mixers.attention(config, kind, owns_cache)
    if config.family in _NO_MLP:
        return layer
    matrices, routed = list(layer.matrices), _is_routed(config, index)
    if not routed or config.get("enable_moe_block"):  # Gemma 4 keeps its MLP beside the experts
        widened = 2 if config.get("use_double_wide_mlp") and not owns_cache else 1
        matrices += _mlp(config, "mlp", widened * _dense_width(config))
    if routed:
        matrices += _experts(config)
    if width := _per_layer_input(config):
        hidden = config.size("hidden_size")
        matrices.append(Matrix("other", "per_layer_input_gate", width, hidden, max_ranks=1))
        matrices.append(Matrix("other", "per_layer_projection", hidden, width, max_ranks=1))
    return replace(layer, matrices=tuple(matrices))


def _is_routed(config: Config, index: int) -> bool:
    if config.size("num_experts", 0) < 2 or config.get("enable_moe_block") is False:
        return False
    if flags := config.listed("mlp_layer_types") or config.listed("decoder_sparse_step"):
        return flags[index % len(flags)] not in ("dense", 0)
    if isinstance(config.get("moe_layers"), list):
        return index in config.listed("moe_layers")
    if period := config.size("expert_layer_period", 0):
        return index % period == config.size("expert_layer_offset", 0)
    dense = index < config.size("first_k_dense_replace", 0) or index in config.listed("mlp_only_layers")
    return not dense and (index + 1) % config.size("decoder_sparse_step", 1) == 0


def _dense_width(config: Config) -> int:
    if config.family == "granitemoehybrid":
        return config.size("shared_expert_intermediate_size")
    usual = 4 * config.size("hidden_size") if config.get("fixed_ungated") else None
    width = config.size("intermediate_size_mlp", 0) or config.size("intermediate_size", usual)
    if config.get("block_auto_adjust_ff_dim"):  # LFM2 rounds two thirds of it up
        multiplier, unit = config.get("block_ffn_dim_multiplier"), config.size("block_multiple_of", 1)
        width = 2 * width // 3
        if isinstance(multiplier, int | float) and 0 < multiplier < 100:
            width = -(-int(multiplier * width) // unit) * unit
    return width


def _mlp(config: Config, module: str, width: int, hidden: int | None = None) -> list[Matrix]:
    hidden, gated = hidden or config.size("hidden_size"), not config.get("fixed_ungated")
    return [
        *([Matrix("gate_up_proj", f"{module}.gate_proj", width, hidden)] if gated else []),
        Matrix("gate_up_proj", f"{module}.up_proj", width, hidden, fusable=gated),
        Matrix("down_proj", f"{module}.down_proj", hidden, width, split="columns"),
    ]


def _experts(config: Config) -> list[Matrix]:
    """The router, the experts that all tokens share, and the routed ones."""
    hidden, count, active = (config.size(key) for key in ("hidden_size", "num_experts", "num_experts_per_tok"))
    if active > count:
        raise UnknownArchitecture("its config sends a token to more experts than there are")
    width = config.size("moe_intermediate_size", 0) or config.size("intermediate_size")
    shared_width = config.size("shared_expert_intermediate_size", config.size("n_shared_experts", 0) * width)
    latent = config.size("moe_latent_size", 0)
    routed = _mlp(config, "mlp.experts", width, latent)
    routed = [replace(matrix, operator="experts", copies=count, active=active) for matrix in routed]
    if latent:
        routed.insert(0, Matrix("other", "mlp.fc1_latent_proj", latent, hidden, max_ranks=1))
        routed.append(Matrix("other", "mlp.fc2_latent_proj", hidden, latent, max_ranks=1))
    shared = _mlp(config, "mlp.shared_experts", shared_width) if shared_width else []
    return [Matrix("router", "mlp.gate", count, hidden, max_ranks=1), *shared, *routed]

"""The part of a layer that looks at earlier tokens: attention, or what hybrid models have in its place."""

from dataclasses import replace

from harness.analysis.roofline.config import Config
from harness.analysis.roofline.layout import Attention, Indexer, Layer, Matrix, State, UnknownArchitecture


def attention(config: Config, kind: str, owns_cache: bool) -> Layer:
    """`kind` is full_attention, sliding_attention or chunked_attention."""
    matrices, shape = _latent(config) if config.get("kv_lora_rank") else _grouped(config, kind, owns_cache)
    output = _output(config, "self_attn.o_proj", shape.heads * shape.value_dim)
    window = None if kind == "full_attention" else config.size("sliding_window", 0) or None
    shape = replace(shape, window_tokens=window, chunked=kind == "chunked_attention", owns_cache=owns_cache)
    return Layer((*matrices, output), attention=shape)


def sparse(config: Config, index: int) -> Layer:
    """DeepSeek's sparse attention: latent attention over the keys that an indexer picks."""
    matrices, shape = _latent(config)
    shape = replace(shape, top_tokens=config.size("index_topk"))
    if _has_indexer(config, index):
        heads, head_dim = config.size("index_n_heads"), config.size("index_head_dim")
        matrices += [
            Matrix("qkv_proj", "self_attn.indexer.wq_b", heads * head_dim, config.size("q_lora_rank"), max_ranks=1),
            _input(config, "self_attn.indexer.wk", head_dim, max_ranks=1),
            _input(config, "self_attn.indexer.weights_proj", heads, True, 1),
        ]
        shape = replace(shape, indexer=Indexer(heads, head_dim))
    return Layer((*matrices, _output(config, "self_attn.o_proj", shape.heads * shape.value_dim)), attention=shape)


def _has_indexer(config: Config, index: int) -> bool:
    """GLM-5.2's other layers reuse the last choice of keys."""
    kinds = config.get("indexer_types") or config.get("index_topk_pattern")
    if isinstance(kinds, list | str) and index < len(kinds):
        return kinds[index] not in ("shared", "S")
    offset = 2 if config.get("index_skip_topk_offset") is None else config.size("index_skip_topk_offset", 0)
    return max(index - offset + 1, 0) % config.size("index_topk_freq", 1) == 0


def recurrent(config: Config) -> Layer:
    if config.family == "minimax":
        return _lightning(config)
    if config.family in ("lfm2", "lfm2_moe"):
        return _short_convolution(config)
    if config.get("linear_num_value_heads"):
        return _gated_delta(config)
    if config.get("mamba_d_state"):
        return _mamba2(config) if config.get("mamba_n_heads") else _mamba(config)
    raise UnknownArchitecture(f"its linear attention ({config.family or 'no model_type'}) is of a kind not known here")


def _input(config: Config, module: str, rows: int, fusable: bool = False, max_ranks: int | None = None) -> Matrix:
    return Matrix("qkv_proj", module, rows, config.size("hidden_size"), fusable=fusable, max_ranks=max_ranks)


def _output(config: Config, module: str, columns: int) -> Matrix:
    return Matrix("o_proj", module, config.size("hidden_size"), columns, split="columns")


def _grouped(config: Config, kind: str, owns_cache: bool) -> tuple[list[Matrix], Attention]:
    heads = config.size("num_attention_heads")
    one_shared = config.get("multi_query") and not config.get("new_decoder_architecture")
    kv_heads = 1 if one_shared else config.size("num_key_value_heads", heads)
    head_dim = config.size("head_dim", config.size("hidden_size") // heads or None)
    keys_are_values = kind == "full_attention" and config.get("attention_k_eq_v")  # both are still cached
    if kind == "full_attention" and not config.get("per_layer_config"):
        head_dim = config.size("global_head_dim", head_dim)
        kv_heads = config.size("num_global_key_value_heads", kv_heads) if keys_are_values else kv_heads
    value_dim = config.size("v_head_dim", head_dim)
    matrices = [_input(config, "self_attn.q_proj", heads * head_dim * (2 if config.get("attn_output_gate") else 1))]
    if owns_cache:
        matrices.append(_input(config, "self_attn.k_proj", kv_heads * head_dim, True, kv_heads))
    if owns_cache and not keys_are_values:
        matrices.append(_input(config, "self_attn.v_proj", kv_heads * value_dim, True, kv_heads))
    return matrices, Attention(heads, kv_heads, head_dim, value_dim, kv_heads * (head_dim + value_dim))


def _latent(config: Config) -> tuple[list[Matrix], Attention]:
    """DeepSeek's MLA caches one compressed vector per token, of which every rank holds a copy."""
    heads, rank = config.size("num_attention_heads"), config.size("kv_lora_rank")
    plain, rotary, value = (config.size(key) for key in ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    query_width, query_rank = heads * (plain + rotary), config.size("q_lora_rank", 0)
    matrices = [_input(config, "self_attn.kv_a_proj_with_mqa", rank + rotary, bool(query_rank), 1)]
    if query_rank:
        matrices.insert(0, _input(config, "self_attn.q_a_proj", query_rank, max_ranks=1))
        matrices.append(Matrix("qkv_proj", "self_attn.q_b_proj", query_width, query_rank))
    else:
        matrices.append(_input(config, "self_attn.q_proj", query_width))
    matrices.append(Matrix("qkv_proj", "self_attn.kv_b_proj", heads * (plain + value), rank))
    return matrices, Attention(heads, 1, plain + rotary, value, rank + rotary)


def _state(config: Config, recurrent_values: int, convolved: int) -> State:
    return State(recurrent_values, convolved * (config.size("mamba_d_conv") - 1))


def _gated_delta(config: Config) -> Layer:
    heads, key_dim = config.size("linear_num_value_heads"), config.size("linear_key_head_dim")
    keys, values = config.size("linear_num_key_heads") * key_dim, heads * config.size("linear_value_head_dim")
    matrices = (
        _input(config, "linear_attn.in_proj_qkvz", 2 * (keys + values)),
        _input(config, "linear_attn.in_proj_ba", 2 * heads),
        _output(config, "linear_attn.out_proj", values),
    )
    return Layer(matrices, state=_state(config, key_dim * values, 2 * keys + values))


def _lightning(config: Config) -> Layer:
    heads = config.size("num_attention_heads")
    head_dim = config.size("head_dim", config.size("hidden_size") // heads or None)
    matrices = (
        _input(config, "self_attn.qkv_proj", 3 * heads * head_dim),
        _input(config, "self_attn.output_gate", heads * head_dim),
        _output(config, "self_attn.out_proj", heads * head_dim),
    )
    return Layer(matrices, state=State(heads * head_dim * head_dim, 0))


def _short_convolution(config: Config) -> Layer:
    hidden = config.size("hidden_size")
    matrices = _input(config, "conv.in_proj", 3 * hidden), _output(config, "conv.out_proj", hidden)
    return Layer(matrices, state=_state(config, 0, hidden))


def _mamba(config: Config) -> Layer:
    hidden, state = config.size("hidden_size"), config.size("mamba_d_state")
    inner, step_rank = hidden * config.size("mamba_expand"), config.size("mamba_dt_rank", -(-hidden // 16))
    matrices = (
        _input(config, "mamba.in_proj", 2 * inner),
        Matrix("qkv_proj", "mamba.x_proj", step_rank + 2 * state, inner, split="columns"),
        Matrix("qkv_proj", "mamba.dt_proj", inner, step_rank),
        _output(config, "mamba.out_proj", inner),
    )
    return Layer(matrices, state=_state(config, inner * state, inner))


def _mamba2(config: Config) -> Layer:
    heads, state = config.size("mamba_n_heads"), config.size("mamba_d_state")
    inner = heads * config.size("mamba_d_head", 0) or config.size(
        "mamba_d_ssm", config.size("hidden_size") * config.size("mamba_expand")
    )
    convolved = inner + 2 * config.size("mamba_n_groups", 1) * state
    matrices = _input(config, "mamba.in_proj", inner + convolved + heads), _output(config, "mamba.out_proj", inner)
    return Layer(matrices, state=_state(config, inner * state, convolved))

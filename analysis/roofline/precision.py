"""How wide each of a model's matrices, its cache and its activations are, and in which type the GPU multiplies."""

import functools
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

from harness.analysis.roofline.config import Config, Json, table
from harness.analysis.roofline.layout import Layer, Layout, Matrix
from harness.analysis.roofline.patterns import matching_limit
from harness.analysis.roofline.quantization import Quantization, narrows_weights
from harness.analysis.roofline.schemes import Width
from harness.analysis.roofline.spellings import Spelling


@dataclass(frozen=True)
class StatedPrecision:
    """What the run or the user says, which goes before the config."""

    dtype: str | None = None
    quantization: str | None = None
    cache_dtype: str | None = None
    weight_bits: float | None = None


_WidthOf = Callable[[Matrix, int | None], Width]  # from a matrix and its layer, which is None for the head
_GGUF_BITS = {"1": 1.7, "2": 3.0, "3": 3.9, "4": 4.8, "5": 5.7, "6": 6.6, "8": 8.5}  # llama.cpp's usual mixes
_SPARSE_FP8_BITS = 8 * 656 / 576  # FlashMLA keeps a token's 576 values in 656 bytes, and multiplies in 16 bits


def with_precision(layout: Layout, config: Config, stated: StatedPrecision, first_layer: int = 0) -> Layout:
    """With no dtype anywhere, values have 16 bits. `first_layer` is the checkpoint's number for the layout's first."""
    stored = _stored(config)
    value_bits = 32.0 if "32" in str(stated.dtype or config.get("dtype")) else 16.0
    if stated.weight_bits and stated.weight_bits >= 16:
        value_bits = stated.weight_bits
    if gguf := re.match(r"i?q([1-68])(_|$)", (stated.quantization or "").lower()):
        value_bits, mean = 16.0, Width(stated.weight_bits or _GGUF_BITS[gguf[1]], "int8")
        width_of: _WidthOf = lambda matrix, layer: mean  # noqa: E731
    else:
        plain = Width(value_bits, "float32" if value_bits > 16 else "half")
        width_of = _widths(layout, config, stored, stated, plain)
    cache_bits = _cache_bits(stored, stated.cache_dtype) or value_bits
    state_bits = 32.0 if "32" in str(config.get("mamba_ssm_cache_dtype")) else value_bits

    def sized(matrix: Matrix, layer: int | None) -> Matrix:
        width = width_of(matrix, layer)
        return replace(matrix, bits=width.bits, arithmetic=width.arithmetic)

    with matching_limit(len(str(stored))):
        layers = tuple(
            Layer(
                tuple(sized(matrix, index) for matrix in layer.matrices),
                layer.attention and replace(layer.attention, cache_bits=cache_bits),
                layer.state and replace(layer.state, recurrent_bits=state_bits, window_bits=value_bits),
            )
            for index, layer in enumerate(layout.layers, first_layer)
        )
        return replace(layout, layers=layers, head=sized(layout.head, None), value_bits=value_bits)


def _stored(config: Config) -> Json:
    stored = config.get("quantization_config") or config.get("compression_config") or {}
    if not isinstance(stored, dict):
        return {"quant_method": stored}
    return {**stored, **table(stored.get("quantization"))}  # ModelOpt nests it


def _cache_bits(stored: Json, cache_dtype: str | None) -> float | None:
    name = cache_dtype
    if name == "fp8_ds_mla":
        return _SPARSE_FP8_BITS
    if name in (None, "auto"):
        name = stored.get("kv_cache_quant_algo") or stored.get("kv_cache_scheme")
    if bits := table(name).get("num_bits"):
        return 8.0 if bits == 8 else 4.5 if bits == 4 else None
    digits = re.search(r"32|16|8|4", name) if isinstance(name, str) else None
    return {"32": 32.0, "16": 16.0, "8": 8.0, "4": 4.5}[digits[0]] if digits else None


def _widths(layout: Layout, config: Config, stored: Json, stated: StatedPrecision, plain: Width) -> _WidthOf:
    name = (stated.quantization or "").lower()
    unquantized = name in ("", "f16", "bf16", "f32") and not stored
    if stated.weight_bits:
        given = replace(plain, bits=stated.weight_bits)
        return lambda matrix, layer: plain if matrix.operator in ("router", "lm_head") else given
    if unquantized or not narrows_weights(stored):
        return lambda matrix, layer: plain
    routed = any(matrix.copies > 1 for matrix in layout.matrices)
    quantization = Quantization(name, stored, tied_head=config.tied_head, routed=routed)
    spelling = Spelling(config.family, config.checked, config.size("num_hidden_layers", len(layout.layers)))

    def width_of(matrix: Matrix, layer: int | None) -> Width:
        @functools.cache
        def of_expert(expert: int) -> Width:
            return quantization.width(matrix, spelling.names(matrix, layer, expert)) or plain

        return _mean(_tally(of_expert, 0, matrix.copies - 1))

    return width_of


def _tally(of_expert: Callable[[int], Width], first: int, last: int) -> Counter[Width]:
    """Asking for each of a model's experts would take seconds, so those between two of one width get that width."""
    if of_expert(first) == of_expert(last):
        return Counter({of_expert(first): last - first + 1})
    middle = (first + last) // 2
    return _tally(of_expert, first, middle) + _tally(of_expert, middle + 1, last)


def _mean(widths: Counter[Width]) -> Width:
    ((usual, _),) = widths.most_common(1)
    extra_bits = sum((width.bits - usual.bits) * count for width, count in widths.items())
    return replace(usual, bits=usual.bits + extra_bits / widths.total())

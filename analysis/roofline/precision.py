"""How wide each of a model's matrices, its cache and its activations are, and in which type the GPU multiplies."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from harness.analysis.roofline.config import Config, Json
from harness.analysis.roofline.layout import Layer, Layout, Matrix, UnknownArchitecture
from harness.analysis.roofline.modules import ModuleList


@dataclass(frozen=True)
class StatedPrecision:
    """What the run or the user says, which goes before the config."""

    dtype: str | None = None
    quantization: str | None = None
    cache_dtype: str | None = None
    weight_bits: float | None = None


@dataclass(frozen=True)
class _Width:
    bits: float  # per weight, with the scales
    arithmetic: str  # a column of peaks.toml


_WidthOf = Callable[[Matrix, int | None], _Width]  # from a matrix and its layer, which is None for the head
# By text in the quantization's name. The first match wins.
_SCHEMES = {
    "w4a16.*fp4|fp4.*a16": _Width(4.5, "half"),
    "w4a8|w4afp8": _Width(4.25, "fp8"),
    "nvfp4|modelopt_fp4": _Width(4.5, "fp4"),
    "nf4|fp4|4bit|int4|w4|awq|gptq": _Width(4.25, "half"),
    "mxfp8": _Width(8.25, "fp8"),
    "w8a16|int8_wo": _Width(8.0, "half"),
    "fp8": _Width(8.0, "fp8"),
    "int8|8bit|w8a8": _Width(8.0, "int8"),
}
_GGUF_BITS = {"1": 1.7, "2": 3.0, "3": 3.9, "4": 4.8, "5": 5.7, "6": 6.6, "8": 8.5}  # llama.cpp's usual mixes
_USUAL_GROUP = 64  # weights that share a scale, where a config does not say
_SKIP_KEYS = (
    "ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules", "exclude", "llm_int8_skip_modules",
)  # fmt: skip


def with_precision(layout: Layout, config: Config, stated: StatedPrecision) -> Layout:
    """With no dtype anywhere, values have 16 bits."""
    stored = _table(config.get("quantization_config") or config.get("compression_config"))
    stored = {**stored, **_table(stored.get("quantization"))}  # ModelOpt nests it
    value_bits = 32.0 if "32" in str(stated.dtype or config.get("dtype")) else 16.0
    if stated.weight_bits and stated.weight_bits >= 16:
        value_bits = stated.weight_bits
    if gguf := re.match(r"i?q([1-68])(_|$)", (stated.quantization or "").lower()):
        value_bits, mean = 16.0, _Width(stated.weight_bits or _GGUF_BITS[gguf[1]], "int8")
        width_of: _WidthOf = lambda matrix, layer: mean  # noqa: E731
    else:
        width_of = _widths(config, stored, stated, _Width(value_bits, "float32" if value_bits > 16 else "half"))
    cache_bits = _cache_bits(stored, stated.cache_dtype) or value_bits
    state_bits = 32.0 if "32" in str(config.get("mamba_ssm_cache_dtype")) else value_bits

    def sized(matrix: Matrix, layer: int | None) -> Matrix:
        width = width_of(matrix, layer)
        return replace(matrix, bits=width.bits, arithmetic=width.arithmetic)

    layers = tuple(
        Layer(
            tuple(sized(matrix, index) for matrix in layer.matrices),
            layer.attention and replace(layer.attention, cache_bits=cache_bits),
            layer.state and replace(layer.state, recurrent_bits=state_bits, window_bits=value_bits),
        )
        for index, layer in enumerate(layout.layers)
    )
    return replace(layout, layers=layers, head=sized(layout.head, None), value_bits=value_bits)


def _table(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def _entries(value: object) -> list[object]:
    return value if isinstance(value, list) else []


def _cache_bits(stored: Json, cache_dtype: str | None) -> float | None:
    name = cache_dtype
    if name in (None, "auto"):
        name = stored.get("kv_cache_quant_algo") or stored.get("kv_cache_scheme")
    if bits := _table(name).get("num_bits"):
        return 8.0 if bits == 8 else 4.5 if bits == 4 else None
    digits = re.search(r"32|16|8|4", name) if isinstance(name, str) else None
    return {"32": 32.0, "16": 16.0, "8": 8.0, "4": 4.5}[digits[0]] if digits else None


def _widths(config: Config, stored: Json, stated: StatedPrecision, plain: _Width) -> _WidthOf:
    name = (stated.quantization or "").lower()
    unquantized = name in ("", "f16", "bf16", "f32") and not stored
    only_cache = not stored.get("quant_algo", True) and not stored.get("config_groups")
    narrow: Callable[[Matrix, int | None], _Width | None]
    if stated.weight_bits:
        given = replace(plain, bits=stated.weight_bits)
        return lambda matrix, layer: plain if matrix.operator in ("router", "lm_head") else given
    if unquantized or only_cache:
        return lambda matrix, layer: plain
    narrow = _by_group(stored) or _by_module(stored) or _everywhere(_scheme(name, stored))
    skipped = ModuleList(entry for key in _SKIP_KEYS for entry in _entries(stored.get(key)))

    def width_of(matrix: Matrix, layer: int | None) -> _Width:
        # Routers and heads are left wide by every method, often without being listed.
        kept = matrix.operator == "router" or (matrix.operator == "lm_head" and stored.get("lm_head") is not True)
        kept = kept or (config.family == "gpt_oss" and matrix.operator != "experts")
        return plain if kept or skipped.has(matrix, layer) else narrow(matrix, layer) or plain

    return width_of


def _everywhere(width: _Width) -> _WidthOf:
    return lambda matrix, layer: width


def _first_listed(groups: list[tuple[ModuleList | None, _Width]]) -> Callable[[Matrix, int | None], _Width | None]:
    """A group without a list takes all that no other has."""
    groups = sorted(groups, key=lambda group: group[0] is None)
    return lambda matrix, layer: next((w for names, w in groups if names is None or names.has(matrix, layer)), None)


def _by_group(stored: Json) -> Callable[[Matrix, int | None], _Width | None] | None:
    """compressed-tensors gives each group of modules its own scheme."""
    groups: list[tuple[ModuleList | None, _Width]] = []
    for group in map(_table, _table(stored.get("config_groups")).values()):
        weights, inputs = _table(group.get("weights")), _table(group.get("input_activations"))
        if not isinstance(bits := weights.get("num_bits"), int) or not 0 < bits <= 16:
            continue
        floating = weights.get("type") == "float"
        size = weights.get("group_size", _USUAL_GROUP if bits < 8 else None)
        # FP4 and MX formats have an 8-bit scale for each group; the others a 16-bit one, and perhaps a zero point.
        scale_bits = 8 if floating else 16 + (bits if weights.get("symmetric") is False else 0)
        arithmetic = "half"
        if inputs.get("num_bits", 16) in (4, 8):
            arithmetic = f"fp{inputs['num_bits']}" if inputs.get("type", weights.get("type")) == "float" else "int8"
        width = _Width(bits + (scale_bits / size if isinstance(size, int) and size > 0 else 0), arithmetic)
        targets = _entries(group.get("targets"))
        groups.append((ModuleList(targets) if targets and "Linear" not in targets else None, width))
    return _first_listed(groups) if groups else None


def _by_module(stored: Json) -> Callable[[Matrix, int | None], _Width | None] | None:
    """ModelOpt's mixed precision names each module's scheme."""
    modules: dict[_Width, list[str]] = {}
    for module, scheme in _table(stored.get("quantized_layers")).items():
        modules.setdefault(_scheme("", _table(scheme)), []).append(module)
    return _first_listed([(ModuleList(names), width) for width, names in modules.items()]) if modules else None


def _scheme(name: str, stored: Json) -> _Width:
    if isinstance(bits := stored.get("bits") or stored.get("w_bit"), int) and 0 < bits < 16:
        size = stored.get("group_size") or stored.get("q_group_size")
        if not isinstance(size, int):
            return _Width(bits + 0.25, "half")
        return _Width(bits + ((16 + bits) / size if size > 0 else 0), "half")  # a scale and a zero point a group
    flags = [key for key in ("load_in_4bit", "load_in_8bit") if stored.get(key)]
    words = [name, stored.get("quant_method"), stored.get("quant_algo"), *flags]
    words.append(_table(_table(stored.get("global_quant_config")).get("weight")).get("dtype"))  # AMD's Quark
    described = " ".join(str(word).lower() for word in words if word)
    for pattern, width in _SCHEMES.items():
        if re.search(pattern, described):
            return width
    raise UnknownArchitecture(f"the width of its quantization ({described or 'unnamed'}) needs --weight-bits")

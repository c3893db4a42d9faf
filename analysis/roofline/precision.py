"""How wide a model's weights and activations are, and in which type the GPU multiplies them."""

import re
from dataclasses import dataclass, replace

from harness.analysis.roofline.architecture import Config, UnknownArchitecture

# Text in the quantization's name, bits per weight with the scales, and the column of peaks.toml. First match wins.
_SCHEMES = (
    ("nvfp4", 4.5, "fp4"),
    ("mxfp4", 4.25, "half"),
    ("nf4|fp4|4bit|int4|w4|awq|gptq", 4.25, "half"),
    ("fp8", 8.0, "fp8"),
    ("int8|8bit|w8a8", 8.0, "int8"),
)
_GGUF_BITS = {"1": 1.7, "2": 3.0, "3": 3.9, "4": 4.8, "5": 5.7, "6": 6.6, "8": 8.5}  # llama.cpp's usual mixes


@dataclass(frozen=True)
class Precision:
    weight_bits: float  # of the layers' matrices, the experts apart
    expert_bits: float
    head_bits: float
    value_bits: float  # of activations
    cache_bits: float
    arithmetic: str  # a column of peaks.toml


def read_precision(
    config: Config,
    *,
    dtype: str | None = None,
    quantization: str | None = None,
    cache_dtype: str | None = None,
    weight_bits: float | None = None,
) -> Precision:
    """What the run or the user says goes before the config. With no dtype anywhere, values have 16 bits."""
    bits = 32.0 if "32" in str(dtype or config.get("dtype") or config.get("torch_dtype")) else 16.0
    if weight_bits and weight_bits >= 16:
        bits = weight_bits
    cache_bits = 8.0 if "8" in str(cache_dtype) else bits
    plain = Precision(bits, bits, bits, bits, cache_bits, "float32" if bits > 16 else "half")
    if weight_bits:
        return replace(plain, weight_bits=weight_bits, expert_bits=weight_bits)
    name = (quantization or "").lower()
    if gguf := re.match(r"i?q([1-68])(_|$)", name):
        mean_bits = _GGUF_BITS[gguf[1]]
        return Precision(mean_bits, mean_bits, mean_bits, 16.0, 16.0, "int8")
    stored = config.get("quantization_config")
    if name in ("", "f16", "bf16", "f32") and not isinstance(stored, dict):
        return plain
    narrow, arithmetic = _quantized(name, stored if isinstance(stored, dict) else {})
    only_experts = config.get("model_type") == "gpt_oss"
    return replace(plain, weight_bits=bits if only_experts else narrow, expert_bits=narrow, arithmetic=arithmetic)


def _quantized(name: str, stored: Config) -> tuple[float, str]:
    if isinstance(groups := stored.get("config_groups"), dict) and (scheme := _compressed_tensors(groups)):
        return scheme
    if isinstance(bits := stored.get("bits") or stored.get("w_bit"), int) and 0 < bits < 16:
        return bits + 0.25, "half"
    flags = [key for key in ("load_in_4bit", "load_in_8bit") if stored.get(key)]
    words = [name, stored.get("quant_method"), stored.get("quant_algo"), *flags]
    described = " ".join(str(word).lower() for word in words if word)
    for pattern, scheme_bits, arithmetic in _SCHEMES:
        if re.search(pattern, described):
            return scheme_bits, arithmetic
    raise UnknownArchitecture(f"the width of its quantization ({described or 'unnamed'}) needs --weight-bits")


def _compressed_tensors(groups: Config) -> tuple[float, str] | None:
    group = next(iter(groups.values()), None)
    weights = group.get("weights") if isinstance(group, dict) else None
    if not isinstance(group, dict) or not isinstance(weights, dict) or weights.get("num_bits") not in (4, 8):
        return None
    bits = 8.0 if weights["num_bits"] == 8 else 4.25
    if not group.get("input_activations"):
        return bits, "half"
    return bits, f"fp{weights['num_bits']}" if weights.get("type") == "float" else "int8"

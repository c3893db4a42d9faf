"""The width of a weight under one scheme of quantization, from each tool's way of describing a scheme."""

import re
from dataclasses import dataclass, replace

from harness.analysis.roofline.config import Json, table
from harness.analysis.roofline.layout import UnknownArchitecture


@dataclass(frozen=True)
class Width:
    bits: float  # per weight, with the scales
    arithmetic: str  # a column of peaks.toml


FP8 = Width(8.0, "fp8")
# By text in the quantization's name. The first match wins.
_NAMED = {
    "w4a16.*mxfp4": Width(4.25, "half"),
    "w4a16.*fp4|fp4.*a16": Width(4.5, "half"),
    "w4a8.*nvfp4": Width(4.5, "fp8"),
    "w4a8|w4afp8": Width(4.25, "fp8"),
    "nvfp4|modelopt_fp4": Width(4.5, "fp4"),
    "nf4|fp4|4bit|int4|w4|awq|gptq": Width(4.25, "half"),
    "mxfp8": Width(8.25, "fp8"),
    "w8a16|int8_wo|experts_int8": Width(8.0, "half"),
    "fp8": FP8,
    "int8|8bit|w8a8": Width(8.0, "int8"),
}
# bitsandbytes has a 32-bit scale for 64 weights, and may quantize 256 of those scales to 8 bits in turn.
_BNB_PLAIN = Width(4 + 32 / 64, "half")
_BNB_NESTED = Width(4 + (8 + 32 / 256) / 64, "half")
_UNGROUPED = ("channel", "tensor", "per_channel", "per_tensor")  # compressed-tensors' strategies, and Quark's
_USUAL_GROUP = 64  # weights that share a scale, where a config does not say


def scheme(name: str, stored: Json) -> Width:
    """Of a config with `bits`, as GPTQ, AWQ and AutoRound write it, or else by its method's name."""
    if (bits := stored.get("bits", stored.get("w_bit"))) is not None:
        return _by_bits(bits, stored)
    if stored.get("load_in_4bit"):
        return _BNB_NESTED if stored.get("bnb_4bit_use_double_quant") else _BNB_PLAIN
    words = [name, stored.get("quant_method"), stored.get("quant_algo"), stored.get("load_in_8bit") and "load_in_8bit"]
    described = " ".join(str(word).lower() for word in words if word)
    for pattern, width in _NAMED.items():
        if re.search(pattern, described):
            return _with_group(width, described, stored.get("group_size"))
    raise UnknownArchitecture(f"the width of its quantization ({described or 'unnamed'}) needs --weight-bits")


def _with_group(width: Width, described: str, size: object) -> Width:
    """ModelOpt's AWQ has a 16-bit scale for each group. FP4's name already tells the size of its groups."""
    if "awq" in described and "fp4" not in described and size:
        return replace(width, bits=4 + _per_weight(16, size))
    return width


def _by_bits(bits: object, stored: Json) -> Width:
    if not isinstance(bits, int | float) or not 1 <= bits <= 32:
        raise UnknownArchitecture("bits in its quantization config is not a number from 1 to 32")
    if bits >= 16:
        return Width(16.0, "half")
    size = stored.get("group_size") or stored.get("q_group_size")
    if "fp" in str(stored.get("data_type")):  # AutoRound's MX and NVFP4 formats
        return Width(bits + _per_weight(8, size), _arithmetic(stored.get("act_bits"), floating=True))
    if not isinstance(size, int):
        return Width(bits + 0.25, "half")
    return Width(bits + _per_weight(16 + bits, size), "half")  # a scale and a zero point a group


def group_scheme(group: Json) -> Width | None:
    """Of one of compressed-tensors' `config_groups`. None if it leaves the weights alone."""
    weights, inputs = table(group.get("weights")), table(group.get("input_activations"))
    if not isinstance(bits := weights.get("num_bits"), int) or not 0 < bits <= 16:
        return None
    grouped = bits < 8 and weights.get("strategy") not in _UNGROUPED
    size = weights.get("group_size", _USUAL_GROUP if grouped else None)
    scale_bits = _scale_bits(bits, weights.get("type") == "float", weights.get("symmetric"))
    arithmetic = _arithmetic(inputs.get("num_bits"), inputs.get("type", weights.get("type")) == "float")
    return Width(bits + _per_weight(scale_bits, size), arithmetic)


def quark_scheme(entry: Json) -> Width | None:
    """Of an entry of Quark's config. None if it leaves the weights alone."""
    weights, inputs = (_stored_stage(entry.get(key)) for key in ("weight", "input_tensors"))
    if not (bits := _narrow_bits(weights)):
        return None
    grouped = bits < 8 and weights.get("qscheme") not in _UNGROUPED
    size = weights.get("group_size", _USUAL_GROUP // 2 if grouped else None)
    scale_bits = _scale_bits(bits, "fp" in weights["dtype"], weights.get("symmetric"))
    arithmetic = _arithmetic(_narrow_bits(inputs), "fp" in str(inputs.get("dtype")))
    if "input_tensors" not in entry and weights["dtype"].startswith("fp8"):
        arithmetic = "fp8"
    return Width(bits + _per_weight(scale_bits, size), arithmetic)


def _stored_stage(stages: object) -> Json:
    """Quark may quantize in stages, or quantize the scales too. The narrowest type is that of the values."""
    if not isinstance(stages, list):
        return table(stages)
    return min(map(table, stages), key=lambda stage: _narrow_bits(stage) or 16, default={})


def _narrow_bits(stage: Json) -> int | None:
    found = re.match(r"(?:fp|u?int)([2-8])(?!\d)", str(stage.get("dtype")))
    return int(found[1]) if found else None


def _scale_bits(bits: int, floating: bool, symmetric: object) -> int:
    """FP4 and MX formats have an 8-bit scale for each group; the others a 16-bit one, and perhaps a zero point."""
    if floating:
        return 8
    return 16 + bits if symmetric is False else 16


def _per_weight(group_bits: float, size: object) -> float:
    return group_bits / size if isinstance(size, int) and size > 0 else 0


def _arithmetic(input_bits: object, floating: bool) -> str:
    if input_bits not in (4, 8):
        return "half"
    return f"fp{input_bits}" if floating else "int8"

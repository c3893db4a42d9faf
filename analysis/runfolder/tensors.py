"""A model's tensors as a short table: those that differ only by layer or expert share a row."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, TypedDict

_LAYER = re.compile(r"(?<![^.])(layers|h|blocks)\.(\d{1,4})\.")
_EXPERT = re.compile(r"(?<=experts\.)\d+(?=\.)")
_SPAN = re.compile(r"(\d{1,4})(?:-(\d{1,4}))?")
LAYER_MARK = "#"


class TensorRow(TypedDict):
    name: str  # with # for the layer's number and * for an expert's
    shape: list[int]
    dtype: str  # as torch or safetensors spells it
    layers: str  # those that have it, as "0-2,5"; empty outside the layers
    copies: int  # in each of them


def tensor_table(tensors: Iterable[tuple[str, Sequence[int], str]]) -> list[TensorRow]:
    """From each tensor's name, shape and type."""
    copies: Counter[tuple[str, tuple[int, ...], str, int | None]] = Counter()
    for name, shape, dtype in tensors:
        layer = _LAYER.search(name)
        pattern = _EXPERT.sub("*", _LAYER.sub(rf"\1.{LAYER_MARK}.", name, count=1))
        copies[pattern, tuple(shape), dtype, int(layer[2]) if layer else None] += 1
    layers: defaultdict[tuple[str, tuple[int, ...], str, int], list[int]] = defaultdict(list)
    for (pattern, shape, dtype, number), count in copies.items():
        layers[pattern, shape, dtype, count] += [] if number is None else [number]
    return [
        TensorRow(name=pattern, shape=list(shape), dtype=dtype, layers=_spans(numbers), copies=count)
        for (pattern, shape, dtype, count), numbers in layers.items()
    ]


def loaded_tensors(model: Any) -> list[TensorRow]:
    """The table of a torch module's parameters."""
    named = model.named_parameters()
    return tensor_table((name, tensor.shape, str(tensor.dtype).removeprefix("torch.")) for name, tensor in named)


def layers_of(row: TensorRow) -> list[int]:
    spans = _SPAN.findall(row["layers"])
    return [number for first, last in spans for number in range(int(first), int(last or first) + 1)]


def _spans(numbers: list[int]) -> str:
    present = set(numbers)
    firsts = sorted(number for number in present if number - 1 not in present)
    lasts = sorted(number for number in present if number + 1 not in present)
    return ",".join(f"{a}-{b}" if b > a else str(a) for a, b in zip(firsts, lasts, strict=True))

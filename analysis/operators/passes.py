"""Cuts a sequence of kernels into forward passes, and reads each one layer by layer. It needs no model."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from harness.analysis.operators.layers import Labels, LayerStretch, read_inputs, read_stretch, with_tails
from harness.analysis.schema.operators import Operator

# RMSNorm as transformers writes it: widen, square, mean, add, root, scale; then narrow and weigh, in either order.
_UNFUSED_NORM = re.compile(r"c?[w*]m\+r\*(?:c\*|c?\+\*c|c?\*c|\*)?")
_RESIDUAL = re.compile(r"\+(?=N)")  # engines fuse it with the norm, so it counts as the norm's everywhere
# Marlin takes a long prompt in several launches, and AWQ leaves its split-K reduction to torch.
_SPLIT_PRODUCT = re.compile(r"M+|Pu")
_UNFUSED_ATTENTION = re.compile(r"P[^PNGXTO]*O[^PNGXTSs]*P")
_ROPE_TABLE = re.compile(r"c*(?:Pp?[^PNAtEe]*)?t[t*c.]*")  # transformers makes it once a step, from a product
_ATTENTION = re.compile(r"A+")
_NEW_LAYER = re.compile(r"P.*[NGXCF].*P|(?:P.*){4}")  # latent attention and Mamba have products among their kernels
_NEW_PASS = re.compile(r"P[^P]*?S[^P]*?(?=[Ee][^EeP]*P)|P[^P]*S(?=[^P]*P)")

_WITHIN_ATTENTION: dict[str, Operator] = {
    "W": "kv_write",
    "R": "rope",
    "Q": "quantize",
    "C": "communication",
    "F": "communication",
}
_BEFORE_LAYERS: dict[str, Operator] = {
    "N": "norm",
    "e": "embedding",
    "C": "communication",
    "F": "communication",
    "R": "rope",
}
_LONGEST_STRETCH = 20_000  # kernels without attention. No layer has so many, and searching them would be slow


@dataclass(frozen=True)
class ForwardPass:
    start: int
    end: int
    labels: Labels = ()  # none if its kernels are in no order that we know
    layers: tuple[LayerStretch, ...] = ()
    inputs: tuple[int, ...] = ()  # each layer's products of `qkv_proj`


def simplified(kinds: str) -> str:
    """With the parts of a split product, of an unfused norm and of unfused attention under the whole's letter."""
    kinds = _SPLIT_PRODUCT.sub(lambda match: "P".ljust(len(match[0]), "p"), kinds)
    kinds = _RESIDUAL.sub("N", _UNFUSED_NORM.sub(lambda match: "N" * len(match[0]), kinds))
    return kinds if "A" in kinds else _UNFUSED_ATTENTION.sub(lambda match: "A" * len(match[0]), kinds)


def read_passes(kinds: str, streams: str) -> Iterator[ForwardPass]:
    """They cover all of `kinds`, which are simplified. `streams` has a letter for each kernel's stream."""
    start = 0
    cores: list[tuple[int, int]] = []
    for match in _ATTENTION.finditer(kinds):
        between = kinds[cores[-1][1] : match.start()] if cores else ""
        if len(between) > _LONGEST_STRETCH:
            yield ForwardPass(start, match.start())
            start, cores, between = match.start(), [], ""
        if cores and not _NEW_LAYER.search(between):
            cores[-1] = cores[-1][0], match.end()
            continue
        if "S" in between and (sampled := _NEW_PASS.search(between)) and "X" not in between[sampled.end() :]:
            end = cores[-1][1] + sampled.end()
            yield _read_pass(kinds, streams, start, end, cores)
            start, cores = end, []
        cores.append(match.span())
    yield _read_pass(kinds, streams, start, len(kinds), cores)


def _read_pass(kinds: str, streams: str, start: int, end: int, cores: list[tuple[int, int]]) -> ForwardPass:
    within = cores and max(cores[0][0] - start, end - cores[-1][1]) <= _LONGEST_STRETCH
    opening = _read_opening(kinds[start : cores[0][0]], streams[start : cores[0][0]]) if within else None
    if opening is None:
        return ForwardPass(start, end)
    labels, inputs, layers = list(opening[0]), [opening[1]], []
    for (first, last), (following, _) in itertools.pairwise([*cores, (end, end)]):
        final = following == end
        stretch = read_stretch(kinds[last:following], streams[last:following], 1 if final else inputs[0], final)
        if stretch is None:
            return ForwardPass(start, end)
        labels += [_WITHIN_ATTENTION.get(kind, "attention") for kind in kinds[first:last]]
        labels += stretch.labels
        layers.append(stretch)
        inputs.append(stretch.following)
    return ForwardPass(start, end, tuple(labels), tuple(layers), tuple(inputs[:-1]))


def _read_opening(kinds: str, streams: str) -> tuple[Labels, int] | None:
    """From the step's start to its first attention, with the count of its products."""
    table = _ROPE_TABLE.search(kinds) if "t" in kinds else None
    if table:
        kinds = kinds[: table.start()] + "R" * len(table[0]) + kinds[table.end() :]
    first = kinds.find("P")
    if first < 0 or set("GX") & set(kinds):
        return None
    labels = [_BEFORE_LAYERS.get(kind, "prepare") for kind in kinds[:first]]
    if "e" not in kinds[:first] and "E" in kinds[:first]:
        labels[kinds.rfind("E", 0, first)] = "embedding"
    if kinds[:first].endswith("Q"):
        labels[-1] = "quantize"
    return with_tails(kinds, streams, (*labels, *read_inputs(kinds[first:]))), kinds.count("P")

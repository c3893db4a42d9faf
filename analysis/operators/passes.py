"""Cuts a sequence of kernels into forward passes, and reads each one layer by layer. It needs no model."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from harness.analysis.operators.layers import Labels, LayerStretch, read_inputs, read_stretch, with_tails
from harness.analysis.schema.operators import Operator

KernelSpan = tuple[int, int]  # some kernels, from the first to the one after the last

# RMSNorm as transformers writes it: widen, square, mean, add, root, scale; then narrow and weigh, in either order.
_UNFUSED_NORM = re.compile(r"c?[w*]m\+r\*(?:c\*|c?\+\*c|c?\*c|\*)?")
_RESIDUAL = re.compile(r"\+(?=N)")  # engines fuse it with the norm, so it counts as the norm's everywhere
# Marlin takes a long prompt in several launches, and AWQ leaves its split-K reduction to torch.
_SPLIT_PRODUCT = re.compile(r"M+|Pu")
_UNFUSED_ATTENTION = re.compile(r"P[^PNGXTO]*O[^PNGXTSs]*P")
_ROPE_TABLE = re.compile(r"c*(?:Pp?[^PNAtEe]*)?t[t*c.]*")  # transformers makes it once a step, from a product
_ATTENTION = re.compile(r"A+")
_NEW_LAYER = re.compile(r"P.*[NGXCF].*P|(?:P.*){4}")  # latent attention and Mamba have products among their kernels
_SAMPLED = re.compile(r"[SVUD]")
_HEAD_AND_SAMPLER = re.compile(rf"P[^P]*{_SAMPLED.pattern}(?:[^P]*(?P<embedding>[Ee])|(?:[^P]*s)?c*)")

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
    """Or what stands between two passes and has no attention, such as Medusa's heads."""

    start: int
    end: int
    cores: tuple[KernelSpan, ...] = ()  # each layer's attention
    labels: Labels = ()  # none if the kernels before its first attention are in no order that we know
    layers: tuple[LayerStretch, ...] = ()
    inputs: tuple[int, ...] = ()  # each layer's products of `qkv_proj`

    @property
    def depth(self) -> int:
        return len(self.cores)

    def opening(self, kinds: str) -> str:
        """Its kernels before the first attention."""
        return kinds[self.start : self.cores[0][0] if self.cores else self.end]

    def closing(self, kinds: str) -> str:
        """Its kernels from its last product on: in a whole pass, the LM head and the sampler."""
        return kinds[max(kinds.rfind("P", self.start, self.end), self.start) : self.end]


def simplified(kinds: str) -> str:
    """With the parts of a split product, of an unfused norm and of unfused attention under the whole's letter."""
    kinds = _SPLIT_PRODUCT.sub(lambda match: "P".ljust(len(match[0]), "p"), kinds)
    kinds = _RESIDUAL.sub("N", _UNFUSED_NORM.sub(lambda match: "N" * len(match[0]), kinds))
    return kinds if "A" in kinds else _UNFUSED_ATTENTION.sub(lambda match: "A" * len(match[0]), kinds)


def read_passes(kinds: str, streams: str, start: int, end: int) -> Iterator[ForwardPass]:
    """They cover that part of `kinds`, which are simplified. `streams` has a letter for each kernel's stream."""
    cores: list[KernelSpan] = []
    for match in _ATTENTION.finditer(kinds, start, end):
        since = cores[-1][1] if cores else start
        if cores and match.start() - since > _LONGEST_STRETCH:
            yield ForwardPass(start, match.start())
            start, cores, since = match.start(), [], match.start()
        if cores and not _NEW_LAYER.search(kinds, since, match.start()):
            cores[-1] = cores[-1][0], match.end()
            continue
        for cut in _pass_ends(kinds, since, match.start()):
            yield _read_pass(kinds, streams, start, cut, cores)
            start, cores = cut, []
        cores.append(match.span())
    for cut in _pass_ends(kinds, cores[-1][1], end) if cores else ():
        if "P" in kinds[cut:end]:
            yield _read_pass(kinds, streams, start, cut, cores)
            start, cores = cut, []
    yield _read_pass(kinds, streams, start, end, cores)


def _pass_ends(kinds: str, since: int, until: int) -> list[int]:
    """A pass ends with its sampler, or at the embedding after that. A choice before some experts is their router's."""
    if not _SAMPLED.search(kinds, since, until):
        return []
    samplers = _HEAD_AND_SAMPLER.finditer(kinds, max(since, kinds.rfind("X", since, until)), until)
    return [match.start("embedding") if match["embedding"] else match.end() for match in samplers]


def _read_pass(kinds: str, streams: str, start: int, end: int, cores: list[KernelSpan]) -> ForwardPass:
    within = cores and max(cores[0][0] - start, end - cores[-1][1]) <= _LONGEST_STRETCH
    opening = _read_opening(kinds[start : cores[0][0]], streams[start : cores[0][0]]) if within else None
    if opening is None:
        return ForwardPass(start, end, tuple(cores))
    labels, inputs, layers = list(opening[0]), [opening[1]], []
    for (first, last), (following, _) in itertools.pairwise([*cores, (end, end)]):
        final = following == end
        stretch = read_stretch(kinds[last:following], streams[last:following], 1 if final else inputs[0], final)
        labels += [_WITHIN_ATTENTION.get(kind, "attention") for kind in kinds[first:last]]
        labels += stretch.labels
        layers.append(stretch)
        inputs.append(stretch.following)
    return ForwardPass(start, end, tuple(cores), tuple(labels), tuple(layers), tuple(inputs[:-1]))


def _read_opening(kinds: str, streams: str) -> tuple[Labels, int] | None:
    """From the step's start to its first attention, with the count of its products."""
    table = _ROPE_TABLE.search(kinds) if "t" in kinds else None
    if table:
        kinds = kinds[: table.start()] + "R" * len(table[0]) + kinds[table.end() :]
    first = kinds.find("P")
    if first < 0 or set("GX") & set(kinds[first:]):
        return None
    labels = [_BEFORE_LAYERS.get(kind, "prepare") for kind in kinds[:first]]
    if "e" not in kinds[:first] and "E" in kinds[:first]:
        labels[kinds.rfind("E", 0, first)] = "embedding"
    if kinds[:first].endswith("Q"):
        labels[-1] = "quantize"
    return with_tails(kinds, streams, (*labels, *read_inputs(kinds[first:]))), kinds.count("P")

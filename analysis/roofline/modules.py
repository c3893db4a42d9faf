"""Finds a layout's matrices in the lists of module names by which a checkpoint says what it has quantized."""

import fnmatch
import functools
import itertools
import re
from collections.abc import Iterable

from harness.analysis.roofline.layout import Matrix, UnknownArchitecture

_ROOTS = ("model.", "language_model.model.", "model.language_model.", "backbone.")
# How other families, and fused checkpoints, spell each part of a Llama-like name.
_PARTS = {
    "self_attn": ("attn", "mixer"),
    "mamba": ("mixer",),
    "mlp": ("feed_forward", "block_sparse_moe", "mixer"),
    "experts": ("experts.0",),
    "shared_experts": ("shared_expert",),
    "gate": ("router",),
    "gate_proj": ("w1", "gate_up_proj"),
    "up_proj": ("w3", "gate_up_proj"),
    "down_proj": ("w2",),
    "in_proj_qkvz": ("in_proj_qkv",),
    "in_proj_ba": ("in_proj_b",),
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), ("qkv_proj",)),
}


class ModuleList:
    """An entry is `re:` and a regular expression, a glob, or whole parts of a name: `mlp.gate` is not `gate_proj`."""

    def __init__(self, entries: Iterable[object]) -> None:
        self._plain: set[str] = set()
        patterns = []
        for entry in map(str, entries):
            if entry.startswith("re:"):
                patterns.append(entry[3:])
            elif "*" in entry:
                patterns += [fnmatch.translate(entry), fnmatch.translate(entry + ".*")]
            else:
                self._plain.add(entry.strip(".").removesuffix(".weight"))
        try:
            self._pattern = re.compile("|".join(f"(?:{pattern})" for pattern in patterns)) if patterns else None
        except (re.error, OverflowError, RecursionError) as error:
            raise UnknownArchitecture(f"a pattern in its quantization config does not compile ({error})") from error

    def has(self, matrix: Matrix, layer: int | None) -> bool:
        """`layer` is None for the head."""
        if not self._plain and not self._pattern:
            return False
        names = ["lm_head", "language_model.lm_head"]
        if layer is not None:
            names = [f"{root}layers.{layer}.{name}" for root in _ROOTS for name in _spellings(matrix.module)]
        return any(map(self._matches, names))

    def _matches(self, name: str) -> bool:
        if self._pattern and self._pattern.match(name):
            return True
        parts = name.split(".")
        spans = itertools.combinations(range(len(parts) + 1), 2) if self._plain else ()
        return any(".".join(parts[start:end]) in self._plain for start, end in spans)


@functools.cache
def _spellings(module: str) -> list[str]:
    choices = [(part, *_PARTS.get(part, ())) for part in module.split(".")]
    return [".".join(parts) for parts in itertools.product(*choices)]

"""Lays out the model that drafts for a speculating one: from its record, or else from what its method fixes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from harness.analysis.roofline.architecture import read_layout
from harness.analysis.roofline.config import Config, table
from harness.analysis.roofline.layout import DraftModel, Layer, Layout, Matrix, UnknownArchitecture
from harness.analysis.roofline.precision import StatedPrecision, with_precision
from harness.analysis.roofline.tensors import with_tensors
from harness.analysis.runfolder.manifest import ModelInfo, SpeculationInfo
from harness.analysis.runfolder.speculation import METHODS_WITHOUT_MODEL
from harness.analysis.runfolder.tensors import TensorRow, layers_of

_ALL_AT_ONCE = ("pard_token", "ptd_token_id")  # in the config of a draft that gives all its tokens in one pass
_EAGLE3_STATES = 3  # of the target's layers, unless the draft's config lists them
_BESIDE_LAYER = re.compile(r"embed_tokens|eh_proj|shared_head")  # what an MTP module keeps under its layer's name


@dataclass(frozen=True)
class Target:
    """The model that verifies."""

    layout: Layout
    config: Config
    stated: StatedPrecision
    cached_layers: int | None  # as the engine counts them: with the draft's


def read_draft(speculation: SpeculationInfo, target: Target) -> DraftModel | None:
    """None if no model drafts."""
    method, passes = speculation["method"] or "", speculation["draft_tokens"] or 0
    if method in METHODS_WITHOUT_MODEL:
        return None
    try:
        known = _of_method(method, passes, speculation["draft"], target) if passes else None
    except UnknownArchitecture:
        known = None
    return known or DraftModel(passes, None)


def _of_method(method: str, passes: int, loaded: ModelInfo | None, target: Target) -> DraftModel | None:
    if method.endswith("mtp"):
        return _mtp(passes, loaded, target)
    if loaded and loaded["config"] and method in ("eagle", "eagle3", "draft_model"):
        return _recorded(method, passes, loaded, target)
    if method == "eagle":  # EAGLE-3 has a vocabulary of its own, which nothing else gives away
        return _eagle_like_target(passes, target)
    return None


def _recorded(method: str, passes: int, loaded: ModelInfo, target: Target) -> DraftModel | None:
    config = _config_of(loaded)
    if any(config.get(key) is not None for key in _ALL_AT_ONCE):
        return None
    model = read_layout(config)
    if method == "eagle3":
        head = replace(model.head, rows=config.size("draft_vocab_size", model.head.rows))
        model = replace(model, layers=(_with_two_inputs(model.layers[0]), *model.layers[1:]), head=head)
    stated = StatedPrecision(loaded["dtype"], loaded["quantization"], target.stated.cache_dtype)
    model = _by_tensors(with_precision(model, config, stated), loaded)
    if method == "eagle3":
        states = len(table(config.get("eagle_config")).get("eagle_aux_hidden_state_layer_ids") or ()) or _EAGLE3_STATES
        return DraftModel(passes, model, (_merger(model, states * target.layout.head.columns),))
    return DraftModel(passes, _with_merger(model) if method == "eagle" else model)


def _config_of(loaded: ModelInfo) -> Config:
    """vLLM wraps an EAGLE draft's own config in one of its own."""
    given = loaded["config"] or {}
    return Config.of_text_model({**given, **table(given.get("model"))})


def _mtp(passes: int, loaded: ModelInfo | None, target: Target) -> DraftModel | None:
    """Each pass runs one more layer of the target's kind, which its checkpoint holds, and the target's head."""
    hidden = target.layout.head.columns
    if loaded and _config_of(loaded).size("hidden_size", hidden) != hidden:  # a model of its own, as Gemma 4 has
        return None
    shapes = replace(target.layout, layers=_last_block(target.layout))
    model = with_precision(shapes, target.config, target.stated, first_layer=len(target.layout.layers))
    if loaded:
        model = _by_tensors(model, loaded)
    model = _with_merger(replace(model, head=target.layout.head))
    return DraftModel(passes, model, estimated=not loaded)


def _eagle_like_target(passes: int, target: Target) -> DraftModel | None:
    """An EAGLE draft has layers of the target's width, unquantized as a rule, and the target's head."""
    block = _last_block(target.layout)
    if any(matrix.copies > 1 for layer in block for matrix in layer.matrices):  # its draft may have experts or not
        return None
    count = max((target.cached_layers or 0) - len(target.layout.layers), 1)
    stated = StatedPrecision(target.stated.dtype, cache_dtype=target.stated.cache_dtype)
    model = with_precision(replace(target.layout, layers=block * count), Config({}), stated)
    return DraftModel(passes, _with_merger(replace(model, head=target.layout.head)), estimated=True)


def _last_block(model: Layout) -> tuple[Layer, ...]:
    """The last layer with the fullest attention, and its feed-forward block where that is a layer of its own."""
    attending = [(layer, layer.attention) for layer in reversed(model.layers) if layer.attention]
    if not attending:
        raise UnknownArchitecture("it has no attention")
    layer, _ = max(attending, key=lambda each: (not each[1].window_tokens, each[1].owns_cache, bool(each[1].indexer)))
    return (layer,) if layer.matrices[-1].operator != "o_proj" else (layer, model.layers[-1])


def _by_tensors(model: Layout, loaded: ModelInfo) -> Layout:
    return with_tensors(model, _renumbered(loaded.get("tensors") or [])) or model


def _renumbered(tensors: Sequence[TensorRow]) -> list[TensorRow]:
    """As those of a model of its own: a draft's layers may be numbered on from the target's."""
    first = min((number for row in tensors for number in layers_of(row)), default=0)
    return [
        {
            **row,
            "name": re.sub(r"\w*(mtp|draft)\w*\.", "", row["name"]),
            "layers": ",".join(str(number - first) for number in layers_of(row)),
        }
        for row in tensors
        if not _BESIDE_LAYER.search(row["name"])
    ]


def _merger(model: Layout, inputs: int) -> Matrix:
    return Matrix("other", "fc", model.head.columns, inputs, max_ranks=1, bits=model.value_bits)


def _with_merger(model: Layout) -> Layout:
    """One product merges a token's embedding with the hidden state before it."""
    first = model.layers[0]
    first = replace(first, matrices=(_merger(model, 2 * model.head.columns), *first.matrices))
    return replace(model, layers=(first, *model.layers[1:]))


def _with_two_inputs(layer: Layer) -> Layer:
    """EAGLE-3's first attention takes the embedding and the hidden state side by side."""
    hidden = layer.matrices[0].columns
    matrices = [
        replace(matrix, columns=2 * hidden) if (matrix.operator, matrix.columns) == ("qkv_proj", hidden) else matrix
        for matrix in layer.matrices
    ]
    return replace(layer, matrices=tuple(matrices))

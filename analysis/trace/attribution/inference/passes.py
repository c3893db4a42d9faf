"""Cuts a process's kernels into forward passes: runs of layers between an embedding and the choice of a token."""

from dataclasses import dataclass

import numpy as np

from harness.analysis.trace.arrays import Bools, Ints, firsts, pick, running_total, take
from harness.analysis.trace.attribution.inference.kernels import Kernels
from harness.analysis.trace.kernel_traits import Role

_FEWEST_LAYERS = 2
_REGULAR_SHARE = 0.5  # of the layers must be in passes of one length
_ODD_JOBS = 0.25  # more work than this share of a pass, between two passes, belongs to neither


class NotInferenceError(Exception):
    """Says what the kernels lack."""


@dataclass(frozen=True)
class Passes:
    """Indexes of kernels. A stretch holds both its ends."""

    first: Ints
    first_layer: Ints  # the attention of the first and the last layer
    last_layer: Ints
    last: Ints


def find_passes(kernels: Kernels) -> Passes:
    # Attention kernels with no product between them are one layer's.
    stretch = np.cumsum(kernels.play(Role.PRODUCT), dtype=np.int32)
    attention = np.flatnonzero(kernels.play(Role.ATTENTION))
    layers = attention[firsts(stretch[attention])]
    if len(layers) < _FEWEST_LAYERS:
        raise NotInferenceError(
            "it has no attention kernels that repeat between matrix products, as a model's layers do"
        )
    choices, embeddings = (_once_a_pass(kernels, role, layers) for role in (Role.CHOICE, Role.EMBEDDING))
    marks = np.union1d(choices, embeddings)
    layers = layers[~np.isin(stretch[layers], stretch[choices])]  # a sampler's softmax
    if not len(marks) or not len(layers):
        raise NotInferenceError("no kernel looks up embeddings or chooses a token between its runs of layers")

    cuts = [_cut(layers, some) for some in (choices, embeddings, marks) if len(some)]
    heads, whole, share = max(cuts, key=lambda cut: cut[2])
    if share < _REGULAR_SHARE:
        raise NotInferenceError("its layers do not come in passes of one length")
    tails = np.append(heads[1:], len(layers)) - 1
    passes = _cores(kernels, stretch, layers[heads], layers[tails], tails - heads, choices, embeddings)

    # A backward pass or an optimizer, before the next forward pass, makes it a training step.
    training = running_total(kernels.play(Role.TRAINING))
    trains = training[np.append(passes.first[1:], len(stretch))] > training[passes.first]
    if not (whole & ~trains).any():
        raise NotInferenceError("its passes have backward or optimizer kernels, so it is training")
    return take(_with_odd_jobs(kernels, passes), whole & ~trains)


def _once_a_pass(kernels: Kernels, role: Role, layers: Ints) -> Ints:
    """The kernels of this role, less those that recur from layer to layer, as a router's or an expert's do."""
    index = np.flatnonzero(kernels.play(role))
    key = kernels.name[index].astype(np.int64) * (len(layers) + 2) + np.searchsorted(layers, index)
    return index[~np.isin(key - 1, key) & ~np.isin(key + 1, key)]


def _cut(layers: Ints, marks: Ints) -> tuple[Ints, Bools, float]:
    """Each pass's first layer, whether the pass is whole, and the share of layers in passes of the usual length."""
    heads = np.flatnonzero(firsts(np.searchsorted(marks, layers)))
    length = np.diff(heads, append=len(layers))
    usual = int(np.bincount(length, length).argmax())
    # Prefill and decode may differ in their attention kernels. A draft model's passes are far shorter.
    whole = (2 * length > usual) & (length <= 2 * usual)
    whole[[0, -1]] &= length[[0, -1]] >= usual  # else the capture cut it
    return heads, whole, float(length[length == usual].sum() / len(layers)) * (usual >= _FEWEST_LAYERS)


def _cores(
    kernels: Kernels, stretch: Ints, first_layer: Ints, last_layer: Ints, gaps: Ints, choices: Ints, embeddings: Ints
) -> Passes:
    """From each pass's embedding to its choice. One that lacks either begins or ends with a product."""
    products = np.flatnonzero(kernels.play(Role.PRODUCT))
    layer_length = (last_layer - first_layer) // np.maximum(gaps, 1)
    following = np.append(first_layer[1:], len(stretch))

    choice = pick(choices, np.searchsorted(choices, last_layer), len(stretch))
    chooses = choice < following
    # A sampler may choose in several kernels.
    choice[chooses] = choices[np.searchsorted(stretch[choices], stretch[choice[chooses]], "right") - 1]
    settled = np.where(chooses, np.minimum(choice, following - 1), last_layer)
    before = np.append(-1, settled[:-1])
    embedding = _latest(embeddings, first_layer)
    first = np.where(embedding > before, embedding, np.maximum(first_layer - layer_length // 2, before + 1))
    head = _latest(products, np.minimum(np.append(first[1:], len(stretch)), last_layer + 2 * layer_length))
    return Passes(first, first_layer, last_layer, np.where(chooses, settled, np.maximum(head, last_layer)))


def _latest(indexes: Ints, before: Ints) -> Ints:
    return pick(indexes, np.searchsorted(indexes, before) - 1, -1)


def _with_odd_jobs(kernels: Kernels, passes: Passes) -> Passes:
    """Adds the small kernels that prepare a step or finish one. The host's longest pause parts two steps."""
    first, last, size = passes.first.copy(), passes.last.copy(), len(kernels.ns)
    total_ns = running_total(kernels.ns)
    allowed_ns = _ODD_JOBS * (total_ns[last + 1] - total_ns[first])
    span_ns = kernels.start[last] + kernels.ns[last] - kernels.launched[first]
    pauses_ns = np.diff(kernels.launched)  # element i comes after kernel i
    for later in range(len(first) + 1):
        earlier, ends, opens = later - 1, later > 0, later < len(first)
        low, high = int(last[earlier]) if ends else 0, int(first[later]) if opens else size - 1
        near = slice(max(earlier, 0), later + 1)
        if high <= low or total_ns[high + (not opens)] - total_ns[low + ends] > allowed_ns[near].min():
            continue
        if 2 * (high - low) > (passes.last[near] - passes.first[near]).min():  # such as a model's initialization
            continue
        # What a pause as long as a whole step parts from it is no part of it.
        breaks = low + np.flatnonzero(pauses_ns[low:high] > span_ns[near].min())
        if ends and opens and not len(breaks):
            breaks = np.array([low + pauses_ns[low:high].argmax()])
        if ends:
            last[earlier] = breaks[0] if len(breaks) else high
        if opens:
            first[later] = breaks[-1] + 1 if len(breaks) else low
    return Passes(first, passes.first_layer, passes.last_layer, last)

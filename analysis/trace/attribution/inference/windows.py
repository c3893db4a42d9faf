"""Turns each process's passes into windows of host time, which attribution reads as it reads ranges."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from harness.analysis.runfolder.records import PHASES
from harness.analysis.trace.arrays import Ints, firsts, stack, take
from harness.analysis.trace.attribution.inference.kernels import Kernels, read_kernels
from harness.analysis.trace.attribution.inference.passes import NotInferenceError, find_passes
from harness.analysis.trace.attribution.inference.phases import find_decodes
from harness.analysis.trace.attribution.launches import Launches
from harness.analysis.trace.attribution.ranges import process_of
from harness.analysis.trace.attribution.steps import DECODE, UNKNOWN, HostSteps
from harness.analysis.trace.read.export import GRAPHS, OPERATORS, Export

_NO_THREAD = 2**24 - 1  # a thread of the process that launches nothing, so that rule 3 marks all its work as inferred
_OPAQUE = "its CUDA graphs were traced whole, which hides their kernels (record with --cuda-graph-trace=node)"


@dataclass(frozen=True)
class InferredSteps:
    steps: HostSteps
    refusals: list[str]  # why a process has none


@dataclass(frozen=True)
class _Lookups:
    """Embedding operators whose recorded input is sequences by tokens, in order of time."""

    end: Ints
    sequences: Ints
    new_tokens: Ints


def infer_steps(export: Export, launches: Launches, classify: Callable[[str], str]) -> InferredSteps:
    found, refusals = [HostSteps(*np.zeros((9, 0), np.int64))], []
    if export.capacity(GRAPHS):
        return InferredSteps(found[0], [_OPAQUE])
    lookups = _read_lookups(export)
    for process, kernels in read_kernels(export, launches, classify):
        try:
            found.append(_windows(process, kernels, lookups.get(process)))
        except NotInferenceError as lack:
            refusals.append(str(lack))
    if not found[1:] and not refusals:
        refusals.append("it has no kernel with a launch call")
    return InferredSteps(stack(found), list(dict.fromkeys(refusals)))


def _windows(process: int, kernels: Kernels, lookups: _Lookups | None) -> HostSteps:
    passes = find_passes(kernels)
    start, end = kernels.launched[passes.first], kernels.launched[passes.last] + 1
    sequences, new_tokens, unknown = np.full((3, len(start)), UNKNOWN)
    if lookups:
        which = np.minimum(np.searchsorted(lookups.end, start), len(lookups.end) - 1)
        own = (start <= lookups.end[which]) & (lookups.end[which] <= kernels.launched[passes.first_layer])
        sequences[own], new_tokens[own] = lookups.sequences[which[own]], lookups.new_tokens[which[own]]
    decodes = find_decodes(kernels, passes, new_tokens)
    tokens = np.where(new_tokens > 0, sequences * new_tokens, UNKNOWN)
    steps = HostSteps(
        np.full(len(start), (process << 24) + _NO_THREAD),
        start,
        end,
        np.where(decodes, DECODE, PHASES.index("prefill")),
        np.where(decodes, 0, tokens),
        np.where(decodes, tokens, 0),
        unknown,
        sequences,
        np.ones(len(start), np.int64),
    )
    # One graph may replay several steps. They share a launch, and so a window.
    heads = np.flatnonzero(firsts(start))
    steps = take(steps, heads)
    steps.count[:] = np.diff(heads, append=len(start))
    steps.end[:] = end[heads + steps.count - 1]
    return steps


def _read_lookups(export: Export) -> dict[int, _Lookups]:
    if not export.columns(OPERATORS):
        return {}
    rows: dict[int, list[tuple[int, int, int]]] = {}
    named = "nameId IN (SELECT id FROM StringIds WHERE value = 'aten::embedding') ORDER BY [end]"
    operators = export.select(OPERATORS, "globalTid", "end", "shapesId", where=named)
    texts = export.strings(shapes for _, _, shapes in operators)
    for thread, end, shapes in operators:
        match json.loads(texts[shapes] or "null"):
            case [_, [int(sequences), int(tokens)], *_] if 0 < math.prod((sequences, tokens)) < 2**40:
                rows.setdefault(int(process_of(thread)), []).append((end, sequences, tokens))
    return {process: _Lookups(*np.array(found).T) for process, found in rows.items()}

"""A step's kernels, read into forward passes. A draft model's ranges set its kernels apart."""

import itertools
from dataclasses import dataclass

import numpy as np

from harness.analysis.operators.passes import ForwardPass, read_passes, simplified
from harness.analysis.schema.operators import OperatorBasis
from harness.analysis.trace.arrays import Ints, factorize, firsts
from harness.analysis.trace.results import KernelSequence


@dataclass(frozen=True)
class DraftKernels:
    """Kernels that propose tokens, from their preparation to the last choice."""

    start: int
    end: int
    basis: OperatorBasis


@dataclass(frozen=True)
class ReadSequence:
    """Each kernel is in one of its passes or drafts."""

    sequence: KernelSequence
    kinds: str
    passes: list[ForwardPass]
    drafts: list[DraftKernels]

    @property
    def is_one_step(self) -> bool:
        """As far as its range says."""
        return 0 < round(self.sequence.steps * self.sequence.ranks) <= self.sequence.runs


def read_sequence(sequence: KernelSequence, letters: Ints) -> ReadSequence:
    """`letters` has the kind of each kernel name."""
    kinds = simplified(letters[sequence.name].tobytes().decode())
    streams = factorize(sequence.stream)[1].astype(np.uint8).tobytes().decode("latin-1")
    if sequence.in_draft is None:
        return ReadSequence(sequence, kinds, list(read_passes(kinds, streams, 0, len(kinds))), [])
    read = ReadSequence(sequence, kinds, [], [])
    edges = np.flatnonzero(firsts(sequence.in_draft.astype(np.int64))).tolist()
    for start, end in itertools.pairwise([*edges, len(kinds)]):
        if sequence.in_draft[start]:
            read.drafts.append(DraftKernels(start, end, "ranges"))
        else:
            read.passes.extend(read_passes(kinds, streams, start, end))
    return read

"""Sums each row's kernels by operator."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import get_args

import numpy as np

from harness.analysis.operators.fit import PROJECTIONS, ModelOrder, hidden_sizes, is_borne_out, projections
from harness.analysis.operators.kinds import BY_NAME
from harness.analysis.operators.passes import ForwardPass, read_passes, simplified
from harness.analysis.roofline.layout import Layout
from harness.analysis.roofline.module_operators import module_operator
from harness.analysis.schema.operators import Operator, OperatorBasis
from harness.analysis.schema.trace import TracePhase
from harness.analysis.trace.arrays import Ints, factorize, sum_by
from harness.analysis.trace.classes import kind_of
from harness.analysis.trace.counters import CounterSums, nothing_counted
from harness.analysis.trace.kernel_traits import KernelKind
from harness.analysis.trace.results import Attribution, KernelSequence, LaunchRecord, Product

_OPERATORS: tuple[Operator, ...] = get_args(Operator)
_NUMBERS = {operator: number for number, operator in enumerate(_OPERATORS)}


@dataclass
class OperatorTime:
    kernels: int = 0
    basis_ns: Counter[OperatorBasis] = field(default_factory=Counter)
    products: Counter[Product] = field(default_factory=Counter)  # of the passes that have shapes for all of its own
    shaped_passes: float = 0.0
    odd_passes: float = 0.0  # its work in the odd layers of matched passes, whose time is `unknown`, in whole passes
    counted: CounterSums = field(default_factory=lambda: nothing_counted(1)[0])

    @property
    def kernel_ns(self) -> int:
        return self.basis_ns.total()


@dataclass
class RowTimes:
    """A pass that several ranks share counts once."""

    operators: defaultdict[Operator, OperatorTime] = field(default_factory=lambda: defaultdict(OperatorTime))
    passes: float = 0.0  # that were matched
    modelled: bool = True  # the model tells the work of each one's operators
    ranks: int = 1
    lacks_ranks: bool = False  # its layers communicate with GPUs that are not in the trace
    steps: float = 0.0  # in which the passes lie, and their tokens
    tokens: float | None = 0.0
    draft_passes: float = 0.0  # that follow the matched ones, and are counted like them
    draft_head_ns: int = 0  # the part of `draft` that is in the draft's own LM heads
    layer_counts: Counter[int] = field(default_factory=Counter)  # of the passes that did not fit

    def add(self, operator: Operator, basis: OperatorBasis, kernels: int, kernel_ns: int) -> None:
        self.operators[operator].kernels += kernels
        self.operators[operator].basis_ns[basis] += kernel_ns


@dataclass(frozen=True)
class _ReadSequence:
    sequence: KernelSequence
    kinds: str
    passes: list[ForwardPass]

    def products(self, seen: ForwardPass) -> list[tuple[Operator, LaunchRecord]]:
        return projections(seen, self.kinds, self.sequence.recorded) if self.sequence.recorded else []


@dataclass(frozen=True)
class TraceTimes:
    rows: list[RowTimes]  # for each of the attribution's phases
    recorded_hidden: int | None  # the width that the recorded shapes show, if it is not the model's


def operator_times(attribution: Attribution, model: Layout | None) -> TraceTimes:
    classes = {kernel["name"]: kernel["kernel_class"] for row in attribution.phases for kernel in row["top_kernels"]}
    kinds = {name: kind_of(name, kernel_class) for name, kernel_class in classes.items()}
    letters = np.array([ord(kinds[name]) for name in attribution.kernel_names], np.uint8)
    by_row: defaultdict[int, list[_ReadSequence]] = defaultdict(list)
    for sequence in attribution.sequences:
        by_row[sequence.row].append(_read(sequence, letters))
    order = ModelOrder(model) if model else None
    widths = _recorded_widths([read for reads in by_row.values() for read in reads])
    other_width = min(widths) if order and widths and order.hidden not in widths else None
    rows = []
    for number, row in enumerate(attribution.phases):
        reads = by_row[number]
        whole = sum(read.sequence.runs * len(read.kinds) for read in reads) == row["kernels"]  # else no order was kept
        times = _matched(reads, None if other_width else order) if whole else _by_name(row, kinds)
        if whole and not times.passes:
            times.operators.clear()
            _by_module(times, reads, names_too=order is None or not row["steps"])
        rows.append(times)
    return TraceTimes(rows, other_width)


def _read(sequence: KernelSequence, letters: Ints) -> _ReadSequence:
    kinds = simplified(letters[sequence.name].tobytes().decode())
    streams = factorize(sequence.stream)[1].astype(np.uint8).tobytes().decode("latin-1")
    return _ReadSequence(sequence, kinds, list(read_passes(kinds, streams)))


def _recorded_widths(reads: Sequence[_ReadSequence]) -> set[int]:
    sizes = (hidden_sizes(read.products(seen)) for read in reads for seen in read.passes)
    return {min(one) for one in sizes if len(one) == 1}


def _matched(reads: Sequence[_ReadSequence], order: ModelOrder | None) -> RowTimes:
    times = RowTimes()
    for read in reads:
        sequence, matched = read.sequence, 0
        for seen in read.passes:
            products = read.products(seen)
            fits = bool(seen.labels and order and order.fits(seen))
            if len(hidden_sizes(products)) < 2 and (fits or (products and is_borne_out(seen, products))):
                _add_pass(times, read, seen)
                times.modelled &= bool(fits and order and not order.hides_shared_experts(seen))
                matched += 1
            else:
                kernel_ns = int(sequence.kernel_ns[seen.start : seen.end].sum())
                times.add("unknown", "order", (seen.end - seen.start) * sequence.runs, kernel_ns)
                times.layer_counts[len(seen.layers)] += sequence.runs
        if matched:
            times.passes += matched * sequence.runs / sequence.ranks
            times.ranks = max(times.ranks, sequence.ranks)
            times.steps += sequence.steps
            times.tokens = None if times.tokens is None or sequence.tokens is None else times.tokens + sequence.tokens
    return times


def _add_pass(times: RowTimes, read: _ReadSequence, seen: ForwardPass) -> None:
    sequence = read.sequence
    kernel_ns = sequence.kernel_ns[seen.start : seen.end]
    times.lacks_ranks |= sequence.ranks == 1 and seen.labels.count("communication") >= len(seen.layers)
    if sequence.counted is not None:
        for at, label in enumerate(seen.labels, seen.start):
            named = _by_its_module(read.kinds[at], sequence.recorded[at]) if sequence.recorded else None
            times.operators[named or label].counted += sequence.counted[at]
    if not sequence.recorded:
        numbers = np.array([_NUMBERS[label] for label in seen.labels])
        counts, sums = np.bincount(numbers), sum_by(numbers, kernel_ns, len(_OPERATORS))
        for number in np.flatnonzero(counts).tolist():
            times.add(_OPERATORS[number], "order", int(counts[number]) * sequence.runs, int(sums[number]))
        return
    for at, (label, time_ns) in enumerate(zip(seen.labels, kernel_ns.tolist(), strict=True), seen.start):
        record = sequence.recorded[at]
        if named := _by_its_module(read.kinds[at], record):
            times.add(named, "ranges", sequence.runs, time_ns)
        else:
            times.add(label, "shapes" if record.product and label in PROJECTIONS else "order", sequence.runs, time_ns)
    products = read.products(seen)
    for operator in PROJECTIONS:
        shapes = [record.product for label, record in products if label == operator]
        if shapes and all(shapes):
            times.operators[operator].shaped_passes += sequence.runs / sequence.ranks
            for shape in filter(None, shapes):
                times.operators[operator].products[shape] += sequence.runs


def _by_its_module(kind: str, record: LaunchRecord) -> Operator | None:
    """A linear module also quantizes its inputs and gathers its outputs."""
    return module_operator(record.module) if record.module and kind not in "QCF" else None


def _by_module(times: RowTimes, reads: Sequence[_ReadSequence], names_too: bool) -> None:
    """For a row in which no pass was matched. Names are not used in steps that the model does not fit."""
    basis: OperatorBasis = "name" if names_too else "order"
    for read in reads:
        sequence = read.sequence
        if sequence.recorded:
            for kind, record, time_ns in zip(read.kinds, sequence.recorded, sequence.kernel_ns.tolist(), strict=True):
                named = _by_its_module(kind, record)
                fallback = BY_NAME.get(kind, "unknown") if names_too else "unknown"
                times.add(named or fallback, "ranges" if named else basis, sequence.runs, time_ns)
            continue
        letters, which = factorize(np.frombuffer(read.kinds.encode(), np.uint8))
        sums = zip(letters, np.bincount(which), sum_by(which, sequence.kernel_ns, len(letters)), strict=True)
        for letter, count, time_ns in sums:
            operator = BY_NAME.get(chr(letter), "unknown") if names_too else "unknown"
            times.add(operator, basis, int(count) * sequence.runs, int(time_ns))


def _by_name(row: TracePhase, kinds: dict[str, KernelKind]) -> RowTimes:
    times = RowTimes()
    for kernel in row["top_kernels"]:
        times.add(BY_NAME.get(kinds[kernel["name"]], "unknown"), "name", kernel["kernels"], kernel["kernel_ns"])
    return times

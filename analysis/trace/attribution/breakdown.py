"""Each row's kernel time by kernel name and by class, with how much it varies from step to step."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from harness.analysis.schema.trace import ClassRow, KernelRow
from harness.analysis.trace.arrays import Ints, factorize_pairs, pick, stack, sum_by
from harness.analysis.trace.attribution.ranks import Merged
from harness.analysis.trace.attribution.tally import NameSums, Tally
from harness.analysis.trace.attribution.work import KernelNames


def break_down(
    tallies: Sequence[Tally], merged: Merged, names: KernelNames, classes: Sequence[str]
) -> tuple[dict[int, list[KernelRow]], dict[int, list[ClassRow]]]:
    """By row, longest first. `classes` has an entry for each kernel name."""
    sums = stack(
        [
            replace(tally.names, step=pick(number, tally.names.step, -1))
            for tally, number in zip(tallies, merged.number, strict=True)
        ]
    )
    full_names, class_names = list(names.numbers), sorted(set(classes))
    kernel_rows: dict[int, list[KernelRow]] = defaultdict(list)
    for row, name, kernels, kernel_ns, sd_ns in _totals(sums, sums.name, merged):
        kernel_rows[row].append(
            KernelRow(
                name=full_names[name],
                short_name=names.short[name],
                kernel_class=classes[name],
                kernels=kernels,
                kernel_ns=kernel_ns,
                step_sd_ns=sd_ns,
            )
        )
    class_of_name = np.array([class_names.index(name) for name in classes], np.int64)
    class_rows: dict[int, list[ClassRow]] = defaultdict(list)
    for row, name, kernels, kernel_ns, sd_ns in _totals(sums, class_of_name[sums.name], merged):
        class_rows[row].append(
            ClassRow(kernel_class=class_names[name], kernels=kernels, kernel_ns=kernel_ns, step_sd_ns=sd_ns)
        )
    return kernel_rows, class_rows


def _totals(sums: NameSums, label: Ints, merged: Merged) -> Iterator[tuple[int, int, int, int, float | None]]:
    """For each row and label: kernels, their time, and its standard deviation between the row's steps."""
    rows, labels, group = factorize_pairs(sums.row, label)
    kernels, kernel_ns = sum_by(group, sums.kernels, len(rows)), sum_by(group, sums.kernel_ns, len(rows))
    stepped = pick(merged.steps.row, sums.step, -1) == sums.row
    _, owner, cell = factorize_pairs(sums.step[stepped], group[stepped])
    step_ns = sum_by(cell, sums.kernel_ns[stepped], len(owner))

    size = int(rows.max(initial=0)) + 1
    steps = np.bincount(merged.steps.row, minlength=size)[rows]
    windows = np.bincount(merged.steps.row[merged.steps.count > 1], minlength=size)[rows]
    mean = sum_by(owner, step_ns, len(rows)) / np.maximum(steps, 1)
    # A step without this kernel counts as 0 ns.
    squares = np.bincount(owner, (step_ns - mean[owner]) ** 2, len(rows))
    squares = squares + (steps - np.bincount(owner, minlength=len(rows))) * mean**2
    sd_ns = np.sqrt(squares / np.maximum(steps - 1, 1))
    known = (steps > 1) & (windows == 0) & (mean > 0)
    for i in np.argsort(-kernel_ns, kind="stable").tolist():
        yield int(rows[i]), int(labels[i]), int(kernels[i]), int(kernel_ns[i]), float(sd_ns[i]) if known[i] else None

"""Each process's kernels in order of launch, with the roles that their names give them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from harness.analysis.trace.arrays import Bools, Buffer, Ints, is_sorted, slices, take
from harness.analysis.trace.attribution.launches import Launches
from harness.analysis.trace.attribution.work import KernelNames, work_chunks
from harness.analysis.trace.classes import roles_of
from harness.analysis.trace.kernel_traits import Role
from harness.analysis.trace.read.export import KERNELS, Export, SqlColumn

_GRID = [SqlColumn(f"grid{axis}", 0, optional=True) for axis in "XYZ"]


@dataclass(frozen=True)
class Kernels:
    launched: Ints  # when its launch call began; a graph's kernels share one
    start: Ints
    ns: Ints
    name: Ints
    role: Ints
    columns: Ints  # the grid's first dimension, and all its blocks; 0 if unknown
    blocks: Ints

    def play(self, role: Role) -> Bools:
        return np.asarray(self.role & role.value != 0)


def read_kernels(export: Export, launches: Launches, classify: Callable[[str], str]) -> Iterator[tuple[int, Kernels]]:
    """Each process with its kernels. Those without a launch call are left out."""
    names = KernelNames()
    buffer = Buffer(export.capacity(KERNELS), np.int32, np.int64, np.int64, np.int32, np.int32, np.int32)
    for chunk in work_chunks(export, KERNELS, launches, _GRID):
        x, y, z = (np.clip(chunk[column.name], 0, 2**20) for column in _GRID)
        name, blocks = names.number(export, chunk), np.minimum(x * y * z, 2**31 - 1)
        columns = chunk["launch"], chunk["start"], chunk["end"] - chunk["start"], name, x, blocks
        buffer.append(*(column[chunk["launch"] < len(launches.start) - 1] for column in columns))
    launch, start, ns, name, x, blocks = buffer.release()
    roles = np.array([roles_of(name, classify(name)) for name in names.numbers], np.int16)
    kernels = Kernels(launches.start[launch], start, ns, name, roles[name], x, blocks)
    process = launches.thread[launch] >> 24
    if not all(map(is_sorted, (process, kernels.launched, start))):
        order = np.lexsort((start, kernels.launched, process))
        process, kernels = process[order], take(kernels, order)
    for number, part in slices(process).items():
        yield number, take(kernels, part)

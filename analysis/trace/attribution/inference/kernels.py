"""Each process's kernels in order of launch, and what their names say about their part in a forward pass."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import IntFlag, auto

import numpy as np

from harness.analysis.trace.arrays import Bools, Buffer, Ints, is_sorted, slices, take
from harness.analysis.trace.attribution.launches import Launches
from harness.analysis.trace.attribution.work import KernelNames, work_chunks
from harness.analysis.trace.read.export import KERNELS, Export, SqlColumn


class Role(IntFlag):
    PRODUCT = auto()
    ATTENTION = auto()
    DECODE_ATTENTION = auto()  # written for one new token of each sequence
    NORM = auto()
    PER_TOKEN = auto()  # its grid grows with the step's tokens, and not with their context
    CACHE_WRITE = auto()
    EMBEDDING = auto()
    CHOICE = auto()  # picks each sequence's next token, with a column of blocks for each sequence
    TRAINING = auto()


_BY_CLASS = {
    "gemm": Role.PRODUCT,
    "moe": Role.PRODUCT,
    "attention": Role.ATTENTION,
    "normalization": Role.NORM | Role.PER_TOKEN,
    "rope": Role.PER_TOKEN,
}
_BY_NAME = {
    Role.PER_TOKEN: r"silu|gelu|swiglu|relu|act_and_mul|clamp_scalar",
    Role.CACHE_WRITE: r"cache|catarray|kv_buffer|store_kv|pagedkv|index_copy|set_rows|cpy_",
    Role.EMBEDDING: r"embedding|indexselect|vectorized_gather|get_rows",
    Role.CHOICE: r"argmax|multinomial|gumbel|samplingfrom|sampling_kernel|topksampling|toppsampling",
    Role.TRAINING: r"backward|bwd|bprop|wgrad|dgrad|adam|multi_tensor_apply",
}
_DECODE_ATTENTION = re.compile(
    r"decode|paged_attention|splitkv|xqa|masked_multihead|attn_(?:ext_)?vec|kernel_stage1|lean_reduction"
    r"|state_update|conv1d_update|fused_recurrent"
)
_PLANS_ATTENTION = re.compile(r"^[^<(]*(?:prepare|metadata|plan)")  # once a step, before the layers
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
    roles = np.array(list(_roles(names.numbers, classify)), np.int16)
    kernels = Kernels(launches.start[launch], start, ns, name, roles[name], x, blocks)
    process = launches.thread[launch] >> 24
    if not all(map(is_sorted, (process, kernels.launched, start))):
        order = np.lexsort((start, kernels.launched, process))
        process, kernels = process[order], take(kernels, order)
    for number, part in slices(process).items():
        yield number, take(kernels, part)


def _roles(names: Iterable[str], classify: Callable[[str], str]) -> Iterator[Role]:
    for name in names:
        role, name = _BY_CLASS.get(classify(name), Role(0)), name.lower()
        if role == Role.ATTENTION:
            if _PLANS_ATTENTION.search(name):
                role = Role(0)
            elif _DECODE_ATTENTION.search(name):
                role |= Role.DECODE_ATTENTION
        # A product's or an attention kernel's template arguments name much that it does not do.
        heavy = role & (Role.PRODUCT | Role.ATTENTION)
        for other, pattern in _BY_NAME.items():
            if (not heavy or other == Role.TRAINING) and re.search(pattern, name):
                role |= other
        yield role

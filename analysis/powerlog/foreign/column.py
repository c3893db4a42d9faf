"""A column's cells as text. They are kept packed and read a block at a time, since a day's log has millions."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_SAMPLE_CELLS = 2_000
_REMEMBERED_CELLS = 2**17  # more than the readings that a GPU can give to two decimals


def pack(cells: Iterable[str]) -> bytes:
    return zlib.compress("\n".join(cells).encode(), 1)


def _unpack(block: bytes) -> list[str]:
    return zlib.decompress(block).decode().split("\n")


@dataclass(frozen=True)
class TextColumn:
    name: str
    packed: Sequence[bytes]  # all columns of a log break into blocks at the same rows
    line_numbers: NDArray[np.int32]

    def blocks(self) -> Iterator[list[str]]:
        return map(_unpack, self.packed)

    def cells(self) -> Iterator[str]:
        return chain.from_iterable(self.blocks())

    @cached_property
    def sample(self) -> list[str]:
        """The first cells, which show how the column is written."""
        return list(islice(self.cells(), _SAMPLE_CELLS))

    def last_cells(self, count: int) -> list[str]:
        return [cell for block in self.packed[-2:] for cell in _unpack(block)][-count:]

    def with_last_cell_blank(self) -> "TextColumn":
        return replace(self, packed=[*self.packed[:-1], pack([*_unpack(self.packed[-1])[:-1], ""])])

    def each(self, read: Callable[[str], Any], dtype: DTypeLike) -> NDArray[Any]:
        """What `read` makes of every cell. It is not asked again about a cell that it has just seen."""
        return np.fromiter(map(lru_cache(_REMEMBERED_CELLS)(read), self.cells()), dtype, len(self.line_numbers))

    def quote(self, row: int) -> str:
        cell = next(islice(self.cells(), row, None))
        return f"{cell.strip()[:40]!r} in column {self.name!r} on line {self.line_numbers[row]}"

"""The one rule by which every CSV file of a run is read, whichever release wrote it.

Each field of a record is a column, found by its name. A field with a default may be absent from a file, and then has
that default. A column that is no field is ignored.
"""

import inspect
import typing
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from harness.analysis.base.text import unguard_cell

_NO_DEFAULT = inspect.Parameter.empty


@dataclass(frozen=True)
class RecordColumn:
    name: str
    kind: Any  # the field's type, less None
    nullable: bool = False
    default: Any = _NO_DEFAULT

    @property
    def is_required(self) -> bool:
        return self.default is _NO_DEFAULT

    @property
    def is_text(self) -> bool:
        return self.kind not in (int, float, bool)

    @property
    def choices(self) -> tuple[str, ...]:
        """Empty unless its type lists its values."""
        return typing.get_args(self.kind) if typing.get_origin(self.kind) is Literal else ()

    @property
    def bits(self) -> int:
        """Of a whole number in an array. Times and sizes outgrow 32; counts do not, and there are millions."""
        return 64 if self.name.endswith(("_ns", "_bytes")) else 32

    def cell_parser(self) -> Callable[[str], object]:
        parse: Callable[[str], object] = self.kind
        if self.is_text:
            parse = unguard_cell
        elif self.kind is bool:
            parse = _parse_flag
        if self.nullable:
            return lambda text: parse(text) if text else None
        return parse


def columns_of(record: type) -> list[RecordColumn]:
    """Of a dataclass or a named tuple, in the order of its fields."""
    hints = typing.get_type_hints(record)
    columns = []
    for name, parameter in inspect.signature(record).parameters.items():
        alternatives = typing.get_args(hints[name])
        nullable = type(None) in alternatives
        kind = alternatives[0] if nullable else hints[name]
        columns.append(RecordColumn(name, kind, nullable, parameter.default))
    return columns


def find_columns(columns: Iterable[RecordColumn], header: Sequence[str]) -> dict[RecordColumn, int]:
    """The place of each column that a file has. Raises ValueError if it lacks one that has no default."""
    places = {}
    for column in columns:
        if column.name in header:
            places[column] = header.index(column.name)
        elif column.is_required:
            raise ValueError(f"it has no column {column.name}")
    return places


def _parse_flag(text: str) -> bool:
    return bool(int(text))

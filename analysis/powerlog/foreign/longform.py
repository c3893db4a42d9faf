"""Turns a log with a row for each field and time into one with a row for each reading of power."""

from dataclasses import replace
from itertools import compress

import numpy as np

from harness.analysis.base.errors import HarnessError
from harness.analysis.base.text import listed
from harness.analysis.powerlog.foreign import names
from harness.analysis.powerlog.foreign.column import TextColumn, pack
from harness.analysis.powerlog.foreign.grid import Grid
from harness.analysis.powerlog.model import LogOptions

_MAX_FIELDS = 1_000


def power_rows(grid: Grid, options: LogOptions) -> tuple[Grid, LogOptions]:
    """The column of values takes the name of the field that is kept, which may give its unit. Other logs pass as is."""
    chosen = options.power_columns
    value = next((column for column in grid.columns if column.name in chosen), None)
    if not value and not any(names.role_name(column.name) == "power" for column in grid.columns):
        value = next((column for column in grid.columns if names.is_value(column.name)), None)
    if not value or names.role_name(value.name) == "power" or not (field := _field_column(grid, value)):
        return grid, options
    fields = _fields(field)
    kept = [name for name in fields if name in chosen] or _best_draws(fields)
    if not kept and len(fields) == 1 and value.name in chosen:
        return grid, options
    numbers = {names.gpu_number(name) for name in kept} - {None}
    if not kept or (len(kept) > 1 and len(numbers) < len(kept)):
        raise HarnessError(
            f"column {value.name!r} mixes the fields in {field.name!r}, and no one of them is clearly the GPU's draw: "
            f"{listed(kept or fields, 8)}.",
            "Name the field with --power-column.",
        )
    columns = [replace(value, name=kept[0]) if one is value else one for one in grid.columns if one is not field]
    if len(kept) > 1:  # a field for each GPU
        columns = [replace(one, name="host") if names.role_name(one.name) == "gpu" else one for one in columns]
        labels = [pack(names.gpu_number(cell) or "" for cell in block) for block in field.blocks()]
        columns.append(replace(field, name="gpu", packed=labels))
    return _only_rows(replace(grid, columns=columns), field, kept), replace(options, power_column=kept[0])


def _field_column(grid: Grid, value: TextColumn) -> TextColumn | None:
    """The column that says what each row's value is: by its cells, or else by its name."""
    others = [column for column in grid.columns if column is not value]
    by_cells = (one for one in others if any(map(_names_a_draw, set(one.sample))))
    return next(by_cells, None) or next((one for one in others if names.is_field(one.name)), None)


def _names_a_draw(cell: str) -> bool:
    """A unit alone is no name, nor is a reading such as `30 W`."""
    return names.role_name(cell) == "power" and any(
        len(word) > 2 and word.isalpha() and word not in names.ALL_UNITS for word in names.words(cell)
    )


def _fields(column: TextColumn) -> list[str]:
    found: set[str] = set()
    for block in column.blocks():
        found.update(map(str.strip, set(block)))
        if len(found) > _MAX_FIELDS:
            raise HarnessError(f"column {column.name!r} names over {_MAX_FIELDS} fields.", "Keep only rows of power.")
    return sorted(found - {""})


def _best_draws(fields: list[str]) -> list[str]:
    ranks = {name: found[1] for name in fields if (found := names.role(name)) and found[0] == "power"}
    return [name for name, rank in ranks.items() if rank == min(ranks.values())]


def _only_rows(grid: Grid, field: TextColumn, kept: list[str]) -> Grid:
    masks = [np.array([cell.strip() in kept for cell in block]) for block in field.blocks()]
    line_numbers = field.line_numbers[np.concatenate(masks)]
    columns = []
    for column in grid.columns:
        blocks = zip(column.blocks(), masks, strict=True)
        packed = [pack(compress(block, mask)) for block, mask in blocks if mask.any()]
        columns.append(TextColumn(column.name, packed, line_numbers))
    return replace(grid, columns=columns, ends_inside_row=grid.ends_inside_row and bool(masks[-1][-1]))

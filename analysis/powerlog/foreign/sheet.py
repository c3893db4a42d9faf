"""A log's columns by role, as numbers in our units."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from harness.analysis.base.decimals import evident_mark
from harness.analysis.base.errors import HarnessError, Notice
from harness.analysis.powerlog.foreign import names
from harness.analysis.powerlog.foreign.column import TextColumn, pack
from harness.analysis.powerlog.foreign.grid import Grid
from harness.analysis.powerlog.foreign.names import ColumnRole
from harness.analysis.powerlog.foreign.notation import Notation, read_numbers
from harness.analysis.powerlog.foreign.times import TimeColumn, read_times
from harness.analysis.powerlog.format import THROTTLE_MASK
from harness.analysis.powerlog.model import DRAW_W, MOST_GPU_W, Floats, LogOptions, RowNumbers

_SURELY_MILLIWATTS = (15_000.0, 1_000 * MOST_GPU_W)  # the draw of one GPU
_MOST_OF_LIMIT = 2  # bursts pass a power limit, but not by this factor
_MOST_UNREADABLE = 0.2
_MOMENT = re.compile(r"(.*[^\d:])?\d\d?:\d\d.*|[12]\d{9}(\d{3}){0,3}([.,]\d*)?|[12][.,]\d+[eE]\+(09|12|15|18)")
_GIVE_UNIT = "Give --power-unit W, mW, uW or kW."


@dataclass(frozen=True)
class PowerColumn:
    name: str
    rank: int
    watts: Floats


class Sheet:
    """Reading a column adds to `warnings` and `skipped_lines`."""

    def __init__(self, grid: Grid, options: LogOptions) -> None:
        self.warnings: list[Notice] = []
        self.skipped_lines = set(grid.skipped_lines)
        self.line_numbers = grid.columns[0].line_numbers
        self.options = options
        header = [column.name for column in grid.columns]
        roles = _roles(header, [column.sample[len(column.sample) // 2] for column in grid.columns], options)
        self.unknown_columns = [column for at, column in enumerate(grid.columns) if at not in roles]
        self._ranked: dict[ColumnRole, list[tuple[int, TextColumn]]] = defaultdict(list)
        for at, (role, rank) in sorted(roles.items(), key=lambda item: item[1][1]):
            column = grid.columns[at]
            at_cut = grid.ends_inside_row and at == len(header) - 1 and role in ("power", "time", "energy")
            if at_cut and _last_cell_is_cut(column):
                column = column.with_last_cell_blank()
                self.skipped_lines.add(int(self.line_numbers[-1]))
            self._ranked[role].append((rank, column))
        numeric = [column for role in ("power", "time", "energy", "interval") for column in self.columns(role)]
        mark = evident_mark(cell for column in numeric for cell in column.sample)
        self._notation = Notation(options.decimal_mark, mark, grid.delimiter)

    def columns(self, role: ColumnRole) -> list[TextColumn]:
        """Best first."""
        return [column for _, column in self._ranked[role]]

    def warn(self, code: str, message: str) -> None:
        if (notice := Notice(code=code, message=message)) not in self.warnings:
            self.warnings.append(notice)

    def skip(self, rows: RowNumbers) -> None:
        self.skipped_lines.update(self.line_numbers[rows].tolist())

    def times(self) -> TimeColumn | None:
        columns, days = self.columns("time"), self.columns("date")
        day_text = "".join(days[0].sample) if days else ""
        if columns and days and re.match(r"\W*\d\d?:", " ".join(columns[0].sample)):
            blocks = zip(days[0].blocks(), columns[0].blocks(), strict=True)
            columns[0] = replace(columns[0], packed=[pack(map(" ".join, zip(*both, strict=True))) for both in blocks])
        elif ":" in day_text or (not columns and "." in day_text):
            columns.insert(0, days[0])
        if not columns:
            return None
        times = read_times(columns, self._notation, self.options, self.warnings)
        self._skip(times.column, np.isnan(times.seconds), "a time, such as 1735732801.25 or 2025-01-01 12:00:01.25")
        return times

    def powers(self) -> list[PowerColumn]:
        return [PowerColumn(column.name, rank, self._watts(column)) for rank, column in self._ranked["power"]]

    def numbers(self, column: TextColumn, sizes: Mapping[str, float]) -> tuple[Floats, float | None]:
        """The values of a column that a log can do without, and the size of their unit if it is named."""
        try:
            numbers = read_numbers(column, self._notation, sizes)
        except HarnessError:
            return np.full(len(self.line_numbers), np.nan), None
        return numbers.values, 1.0 if numbers.has_unit else names.unit(column.name, sizes)

    def reading(self, role: ColumnRole, sizes: Mapping[str, float], usual_size: float = 1.0) -> Floats | None:
        for column in self.columns(role):
            values, size = self.numbers(column, sizes)
            if np.isfinite(values).any():
                return values * (size or usual_size)
        return None

    def throttle_reasons(self) -> NDArray[np.uint8] | None:
        for column in self.columns("throttle_mask"):
            masks = column.each(_throttle_bits, np.int16)
            if (masks >= 0).any():
                return masks.clip(0).astype(np.uint8)
        bits = [
            one.each(lambda cell: cell.strip().lower() == "active", np.uint8) * np.uint8(names.throttle_bit(one.name))
            for one in self.columns("throttle_flag")
        ]
        return np.asarray(np.bitwise_or.reduce(bits)) if bits else None

    def drop_over_limit(self, power: PowerColumn) -> None:
        """A few such readings are a sensor's glitches. If most are, the limit is as likely to be what is wrong."""
        column, watts = next(one for one in self.columns("power") if one.name == power.name), power.watts
        limit_w: Floats | float = np.nan
        for limit in self.columns("limit"):
            values, size_w = self.numbers(limit, names.POWER_UNITS)
            values *= size_w or (1e-3 if (values > _SURELY_MILLIWATTS[0]).any() else 1.0)
            values[values <= DRAW_W[0]] = np.nan  # a flag, or a card's way to say that it has none
            limit_w = np.fmax(limit_w, values, out=values)
        over = np.flatnonzero(watts > _MOST_OF_LIMIT * limit_w)
        if not len(over):
            return
        few = 2 * len(over) < np.isfinite(watts).sum()
        self.warn(
            "power_implausible",
            f"{len(over):,} of the power log's readings are over {_MOST_OF_LIMIT} times the power limit beside them, "
            f"such as {column.quote(int(over[0]))}. "
            + ("No GPU draws that, so they were left out." if few else "They were used: check both columns' units."),
        )
        if few:
            watts[over] = np.nan

    def _watts(self, column: TextColumn) -> Floats:
        numbers = read_numbers(column, self._notation, names.POWER_UNITS)
        drawn = numbers.values[numbers.values > 0]
        if not len(drawn):  # some cards report 0 for a reading that they lack
            self._skip(column, numbers.unreadable, "a power reading")
            return np.full(len(numbers.values), np.nan)
        size_w = self._power_unit(column, drawn, numbers.has_unit)
        watts = numbers.values
        watts *= size_w
        impossible = (watts < 0) | (watts > max(DRAW_W[1], 100 * float(np.median(drawn)) * size_w))
        self._skip(column, numbers.unreadable | impossible, "a power reading")
        watts[impossible] = np.nan
        return watts

    def _power_unit(self, column: TextColumn, drawn: Floats, has_unit: bool) -> float:
        if self.options.power_unit and not has_unit:
            return names.POWER_UNITS[names.spelled(self.options.power_unit)]
        typical, high = float(np.median(drawn)), float(np.quantile(drawn, 0.99, method="lower"))
        if named_w := 1.0 if has_unit else names.unit(column.name, names.POWER_UNITS):
            if DRAW_W[0] <= high * named_w and typical * named_w <= DRAW_W[1]:
                return named_w
            raise HarnessError(
                f"column {column.name!r} has values near {typical:g}, which in its unit is no GPU's draw.",
                f"{_GIVE_UNIT} If a separator of thousands was misread, give --decimal-mark.",
            )
        if 2 * DRAW_W[0] <= high <= MOST_GPU_W:
            return 1.0
        if _SURELY_MILLIWATTS[0] <= typical <= _SURELY_MILLIWATTS[1]:
            message = (
                f"The power log's column {column.name!r} names no unit. Values near {typical:g} fit a GPU only as "
                "milliwatts, and were read so. If that is wrong, give --power-unit."
            )
            self.warnings.append(Notice(code="power_unit_assumed", message=message))
            return 1e-3
        raise HarnessError(
            f"the power unit is unclear: column {column.name!r} names none, and has values near {typical:g}.",
            _GIVE_UNIT,
        )

    def _skip(self, column: TextColumn, unreadable: NDArray[np.bool_], what: str) -> None:
        rows = np.flatnonzero(unreadable)
        if len(rows) > max(3, _MOST_UNREADABLE * len(unreadable)) or unreadable.all():
            raise HarnessError(
                f"{column.quote(int(rows[0]))} is not {what}, and {len(rows)} of {len(unreadable)} rows are like it.",
                "Mend the column, or name another with --power-column or --time-column.",
            )
        self.skip(rows)


def _roles(header: list[str], row: list[str], options: LogOptions) -> dict[int, tuple[ColumnRole, int]]:
    roles = {at: found for at, name in enumerate(header) if (found := names.role(name))}
    # A column of dates or Unix times beats one that only has `time` in its name, and needs no such name.
    has_time = any(role == "time" for role, _ in roles.values())
    for at in (at for at, cell in enumerate(row) if _MOMENT.fullmatch(cell.strip()[:100])):
        role, rank = roles.get(at, (None, 0))
        likely = at == 0 or ":" in row[at] or "time" in header[at].lower()
        if role == "time" or (not has_time and role in ("date", None) and likely):
            roles[at] = "time", rank - 2
    chosen: dict[ColumnRole, tuple[str, ...]] = {"power": options.power_columns}
    chosen["time"] = (options.time_column,) if options.time_column else ()
    for role, wanted in chosen.items():
        if wanted:
            roles = {at: found for at, found in roles.items() if found[0] != role}
            roles |= {_place(name, header): (role, 0) for name in wanted}
    return roles


def _place(name: str, header: list[str]) -> int:
    for at, label in enumerate(header):
        if label == name or label.startswith(f"{name} ["):
            return at
    raise HarnessError(f"it has no column {name!r}.", f"Its columns are: {', '.join(header)[:500]}.")


def _throttle_bits(cell: str) -> int:
    """Negative for a cell that is no mask."""
    return int(cell, 16) & THROTTLE_MASK if re.fullmatch(r" *0[xX][0-9a-fA-F]{1,16} *", cell) else -1


def _last_cell_is_cut(column: TextColumn) -> bool:
    """Whether the cell lacks what all the cells before it have: a unit, their decimals, or a digit of their size."""
    *earlier, last = (cell.strip() for cell in column.last_cells(30))
    endings = {re.sub(r"\d", "0", re.sub(r"^\d+", "", cell)) for cell in earlier if cell[:1].isdigit()}
    if len(earlier) < 2 or not endings or not last[:1].isdigit():
        return False
    ending = re.sub(r"\d", "0", re.sub(r"^\d+", "", last))
    sizes = [float(found[0]) for cell in earlier if (found := re.match(r"[0-9]+", cell))]
    far_smaller = last.isdigit() and last.isascii() and 4 * float(last) < min(sizes, default=0)
    if len(endings) == 1 and (usual := min(endings)) != ending:
        return usual.startswith(ending) and (len(earlier) > 3 or not last.isdigit() or far_smaller)
    return len(earlier) > 3 and far_smaller

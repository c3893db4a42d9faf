"""Finds which rows and which power column belong to each GPU."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from harness.analysis.base.errors import HarnessError, Notice
from harness.analysis.powerlog.foreign import names
from harness.analysis.powerlog.foreign.grid import TextColumn
from harness.analysis.powerlog.foreign.notation import is_absent
from harness.analysis.powerlog.foreign.order import gpus_per_reading
from harness.analysis.powerlog.foreign.sheet import PowerColumn, Sheet
from harness.analysis.powerlog.foreign.times import TimeColumn
from harness.analysis.powerlog.model import Rows

_MAX_GPUS = 1024
_NUMBERED = re.compile(r"""[='"]*(?:gpu|cuda|nvidia)?[ :_]?([0-9]{1,4})(?:[.,]0+)?"?""", re.IGNORECASE)
_VAGUE_NAMES = ("index", "idx", "id")  # which may as well number the rows


@dataclass(frozen=True)
class GpuRows:
    gpu: str
    uuid: str | None
    rows: Rows
    power: PowerColumn | None = None  # None if the GPU has no reading
    shares_rows: bool = False  # each GPU has its own power column, so the other columns are of no one GPU


def find_gpus(sheet: Sheet, times: TimeColumn | None) -> list[GpuRows]:
    powers = sheet.powers()
    rows = np.arange(len(sheet.line_numbers)) if times is None else np.flatnonzero(np.isfinite(times.seconds))
    numbers = [names.gpu_number(power.name) for power in powers]
    if len(set(numbers) - {None}) > 1:
        by_gpu = {gpu: [one for one, own in zip(powers, numbers, strict=True) if own == gpu] for gpu in numbers if gpu}
        return [GpuRows(gpu, None, rows, _best(own, rows), shares_rows=True) for gpu, own in by_gpu.items()]
    groups = _by_label(sheet, rows) or _by_turn(sheet, rows, times, powers)
    return [replace(one, power=_best(powers, one.rows)) for one in groups]


def _best(powers: Sequence[PowerColumn], rows: Rows) -> PowerColumn | None:
    """The best kind of reading among the columns that are mostly filled in."""
    counts = [int(np.isfinite(power.watts[rows]).sum()) for power in powers]
    filled = [power for power, count in zip(powers, counts, strict=True) if count * 2 > max(counts)]
    if not filled:
        return None
    for other in filled[1:]:
        if other.rank == filled[0].rank and not np.allclose(other.watts[rows], filled[0].watts[rows], 0.01, 0, True):
            raise HarnessError(
                f"both {filled[0].name!r} and {other.name!r} could be the GPU's draw.", "Choose with --power-column."
            )
    return filled[0]


def _by_label(sheet: Sheet, rows: Rows) -> list[GpuRows]:
    number, uuid, host = (
        next((labels for column in sheet.columns(role) if (labels := _labels(column))), None)
        for role in ("gpu", "uuid", "host")
    )
    present = [labels for labels in (host, number, uuid) if labels]
    if not present:
        return []
    groups: dict[tuple[str, ...], list[int]] = defaultdict(list)
    row_list = rows.tolist()
    for row, key in zip(row_list, zip(*(map(own.__getitem__, row_list) for own in present), strict=True), strict=True):
        groups[key].append(row)
    if len(groups) > _MAX_GPUS:
        raise HarnessError(f"it names over {_MAX_GPUS} GPUs.", "Check the column that tells the GPUs apart.")
    _fill_blank_labels(groups, sheet)
    several_hosts = host is not None and len({key[0] for key in groups}) > 1
    found = []
    for position, own in enumerate(groups.values()):
        name = number[own[0]] if number else str(position)
        full_id = uuid[own[0]] if uuid else name
        name = f"{host[own[0]]}:{name}" if host and several_hosts else name
        if not name.startswith(("GPU-I", "GPU-CI")):  # DCGM repeats a board's power for its MIG instances
            found.append(GpuRows(name, full_id if full_id.startswith("GPU-") else None, np.array(sorted(own))))
    return sorted(found, key=lambda one: (len(one.gpu), one.gpu))


def _fill_blank_labels(groups: dict[tuple[str, ...], list[int]], sheet: Sheet) -> None:
    """Rows with a blank or damaged label join the one GPU that they fit, or are skipped."""
    largest = max(map(len, groups.values()), default=0)
    whole = [key for key, own in groups.items() if all(key) and (len(own) > 1 or largest < 4)]
    for key in [key for key in groups if whole and key not in whole]:
        fits = [one for one in whole if all(part in ("", own) for part, own in zip(key, one, strict=True))]
        if len(fits) == 1:
            groups[fits[0]] += groups.pop(key)
        else:
            sheet.skipped_lines.update(sheet.line_numbers[row] for row in groups.pop(key))


def _labels(column: TextColumn) -> list[str] | None:
    """None if the column does not tell GPUs apart."""
    cells = column.cells()
    distinct = set(cells)
    if len(distinct) == len(cells) > 1 and names.words(column.name)[0] in _VAGUE_NAMES:
        return None
    labels = {}
    for cell in distinct:
        text = " ".join(cell.split())
        labels[cell] = "" if is_absent(text) else str(int(found[1])) if (found := _NUMBERED.fullmatch(text)) else text
    return [labels[cell] for cell in cells] if any(labels.values()) else None


def _by_turn(sheet: Sheet, rows: Rows, times: TimeColumn | None, powers: Sequence[PowerColumn]) -> list[GpuRows]:
    power = _best(powers, rows)
    count = gpus_per_reading(times.seconds[rows], power.watts[rows]) if times and power else 1
    if power and count > 1:
        cause = f"its rows come {count} at a time, as if from {count} GPUs, and no column tells them apart."
        if not power.name.lower().startswith("power.draw"):  # nvidia-smi is known to list every GPU in turn
            raise HarnessError(cause, "Add a column named gpu.")
        message = f"In the power log, {cause} They were taken in turn. Add index to --query-gpu to be sure."
        sheet.warnings.append(Notice(code="power_gpus_assumed", message=message))
    return [GpuRows(str(position), None, rows[position::count]) for position in range(count)]

"""Finds each GPU's rows and power column, puts them in order of time, and refuses times that would mislead."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from harness.analysis.base.errors import HarnessError, Notice
from harness.analysis.powerlog.foreign import names
from harness.analysis.powerlog.foreign.column import TextColumn
from harness.analysis.powerlog.foreign.notation import is_absent
from harness.analysis.powerlog.foreign.sheet import PowerColumn, Sheet
from harness.analysis.powerlog.foreign.times import TimeColumn
from harness.analysis.powerlog.model import Floats, RowNumbers

_MAX_GPUS = 1024
_NUMBERED = re.compile(r"""[='"]*(?:gpu|cuda|nvidia)?[ :_]?([0-9]{1,4})(?:[.,]0+)?"?""", re.IGNORECASE)
_VAGUE_NAMES = ("index", "idx", "id", "rank")  # which may as well number the rows
_ENOUGH = 20  # of ticks, or of samples between whole ticks, for an estimate of the sampling rate
MOST_GPUS = 16  # in one machine


@dataclass(frozen=True)
class GpuRows:
    gpu: str
    uuid: str | None
    rows: RowNumbers
    power: PowerColumn | None = None  # None if the GPU has no reading
    shares_rows: bool = False  # each GPU has its own power column, so the other columns are of no one GPU
    passed_over: Sequence[PowerColumn] = ()


@dataclass(frozen=True)
class _Labels:
    texts: list[str]
    which: NDArray[np.int16]  # for each row

    def __getitem__(self, row: int) -> str:
        return self.texts[int(self.which[row])]


def find_gpus(sheet: Sheet, times: TimeColumn | None) -> list[GpuRows]:
    powers = sheet.powers()
    rows = np.arange(len(sheet.line_numbers)) if times is None else np.flatnonzero(np.isfinite(times.seconds))
    labelled = _by_label(sheet, rows)
    if len(by_gpu := _by_column(sheet, powers)) > 1:
        machines = [(f"{one.gpu}:", one.rows) for one in labelled] if len(labelled) > 1 else [("", rows)]
        return [
            _with_power(GpuRows(prefix + gpu, None, own_rows, shares_rows=True), own)
            for prefix, own_rows in machines
            for gpu, own in by_gpu.items()
        ]
    return [_with_power(one, powers) for one in labelled or _by_turn(sheet, rows, times, powers)]


def _by_column(sheet: Sheet, powers: Sequence[PowerColumn]) -> dict[str, list[PowerColumn]]:
    """Each GPU's columns, where their names number the GPUs or the user has named several."""
    chosen = len(sheet.options.power_columns) > 1
    whole = [power for power in powers if chosen or not names.is_part(power.name)] or powers
    numbers = [names.gpu_number(power.name) for power in whole]
    if chosen and len(set(numbers) - {None}) < len(whole):
        sheet.warn("power_gpus_assumed", "Each --power-column was taken for a GPU of its own, and they were added up.")
        return {power.name: [power] for power in whole}
    return {gpu: [one for one, own in zip(whole, numbers, strict=True) if own == gpu] for gpu in numbers if gpu}


def _with_power(gpu: GpuRows, powers: Sequence[PowerColumn]) -> GpuRows:
    best = _best(powers, gpu.rows)
    return replace(gpu, power=best, passed_over=[power for power in powers if power is not best])


def _best(powers: Sequence[PowerColumn], rows: RowNumbers) -> PowerColumn | None:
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


def _by_label(sheet: Sheet, rows: RowNumbers) -> list[GpuRows]:
    number, uuid, host = (
        next((labels for column in sheet.columns(role) if (labels := _labels(column))), None)
        for role in ("gpu", "uuid", "host")
    )
    present = [labels for labels in (host, number, uuid) if labels]
    if not present or not len(rows):
        return []
    keys = np.ravel_multi_index([one.which[rows] for one in present], [len(one.texts) for one in present])
    order = np.argsort(keys, kind="stable")
    keys = keys[order]
    starts = np.flatnonzero(keys[1:] != keys[:-1]) + 1
    if len(starts) >= _MAX_GPUS:
        raise _too_many_gpus()
    parts = sorted(np.split(rows[order], starts), key=lambda own: own[0])
    groups = {tuple(labels[own[0]] for labels in present): own for own in parts}
    _fill_blank_labels(groups, sheet)
    several_hosts = host is not None and len({key[0] for key in groups}) > 1
    found = []
    for position, own in enumerate(groups.values()):
        name = number[own[0]] if number else str(position)
        full_id = uuid[own[0]] if uuid else name
        name = f"{host[own[0]]}:{name}" if host and several_hosts else name
        if not name.startswith(("GPU-I", "GPU-CI")):  # DCGM repeats a board's power for its MIG instances
            found.append(GpuRows(name, full_id if full_id.startswith("GPU-") else None, np.sort(own)))
    return sorted(found, key=lambda one: (len(one.gpu), one.gpu))


def _fill_blank_labels(groups: dict[tuple[str, ...], RowNumbers], sheet: Sheet) -> None:
    """Rows with a blank or damaged label join the one GPU that they fit, or are skipped."""
    largest = max(map(len, groups.values()), default=0)
    whole = [key for key, own in groups.items() if all(key) and (len(own) > 1 or largest < 4)]
    for key in [key for key in groups if whole and key not in whole]:
        fits = [one for one in whole if all(part in ("", own) for part, own in zip(key, one, strict=True))]
        if len(fits) == 1:
            groups[fits[0]] = np.append(groups[fits[0]], groups.pop(key))
        else:
            sheet.skip(groups.pop(key))


def _labels(column: TextColumn) -> _Labels | None:
    """None if the column does not tell GPUs apart."""
    if len(set(column.sample)) == len(column.sample) > 1 and names.words(column.name)[0] in _VAGUE_NAMES:
        return None
    places: dict[str, int] = {}

    def place(cell: str) -> int:
        text = " ".join(cell.split())
        label = "" if is_absent(text) else str(int(found[1])) if (found := _NUMBERED.fullmatch(text)) else text
        if len(places) > _MAX_GPUS:
            raise _too_many_gpus()
        return places.setdefault(label, len(places))

    which = column.each(place, np.int16)
    return _Labels(list(places), which) if any(places) else None


def _too_many_gpus() -> HarnessError:
    return HarnessError(f"it names over {_MAX_GPUS} GPUs.", "Check the column that tells the GPUs apart.")


def _by_turn(sheet: Sheet, rows: RowNumbers, times: TimeColumn | None, powers: Sequence[PowerColumn]) -> list[GpuRows]:
    power = _best(powers, rows)
    count = gpus_per_reading(times.seconds[rows], power.watts[rows]) if times and power else 1
    if power and count > 1:
        cause = f"its rows come {count} at a time, as if from {count} GPUs, and no column tells them apart."
        if not power.name.lower().startswith("power.draw"):  # nvidia-smi is known to list every GPU in turn
            raise HarnessError(cause, "Add a column named gpu.")
        message = f"In the power log, {cause} They were taken in turn. Add index to --query-gpu to be sure."
        sheet.warnings.append(Notice(code="power_gpus_assumed", message=message))
    return [GpuRows(str(position), None, rows[position::count]) for position in range(count)]


@dataclass(frozen=True)
class OrderedRows:
    rows: RowNumbers
    time_s: Floats | None  # None if the stamps are too coarse to use
    strays: Sequence[int] = ()  # rows whose time is far from both of its neighbours'
    tick_s: float | None = None  # if several samples shared each stamp and were spread out: the step of the stamps


def in_order(rows: RowNumbers, times: TimeColumn, power_w: Floats) -> OrderedRows:
    if times.rounded:
        return OrderedRows(rows, None)
    steps = np.diff(times.seconds[rows])
    if (steps < 0).sum() > (steps > 0).sum():
        rows, steps = rows[::-1], -steps[::-1]
    strays = rows[:0]
    if 0 < (steps < 0).sum() <= 0.2 * len(steps):  # with more, the rows were sorted by something else
        stray = _strays(times.seconds[rows])
        rows, strays = rows[~stray], rows[stray]
        _refuse_restart(rows, times, power_w)
    rows = rows[np.argsort(times.seconds[rows], kind="stable")]
    stamps, first, counts = np.unique(times.seconds[rows], return_index=True, return_counts=True)
    repeats = (np.repeat(power_w[rows[first]], counts) == power_w[rows]).all() and len(stamps) > 2
    pasted_twice = repeats and np.diff(stamps).max() < 10 and (counts.max() == 2 or (stamps % 1).any())
    if len(stamps) >= 0.9 * len(rows) or pasted_twice:
        return OrderedRows(rows[first], stamps, strays.tolist())
    spread = _spread(stamps, first, counts)
    return OrderedRows(rows, spread, strays.tolist(), None if spread is None else _usual_step(stamps))


def gpus_per_reading(time_s: Floats, power_w: Floats) -> int:
    """How many GPUs take turns in a log that has no column to tell them apart."""
    steps = np.diff(time_s)
    if len(steps) < 3 or steps.max() <= 0 or (steps < 0).any():
        return 1
    for count in range(2, min(MOST_GPUS, len(time_s) // 2) + 1):
        between = np.arange(len(steps)) % count == count - 1
        pause_s, within_s = np.median(steps[between]), steps[~between]
        if pause_s <= 0 or np.mean(within_s < 0.6 * pause_s) < 0.98 or np.mean(steps[between] > 0.3 * pause_s) < 0.98:
            continue
        # Rows that share a stamp may instead be one GPU's, under a coarse clock. Then neighbours are the most alike.
        change = [np.nansum(np.abs(power_w[lag:] - power_w[:-lag])) / (len(power_w) - lag) for lag in (1, count)]
        fine_clock = np.median(within_s) > 0 or (np.round(time_s * 1000) % 100).any()
        if (fine_clock and np.mean(within_s < 0.2 * pause_s) >= 0.98) or change[1] < change[0] / 2:
            return count
    return 1


def _usual_step(time_s: Floats) -> float:
    steps = np.abs(np.diff(time_s))
    return float(np.median(steps[steps > 0])) if steps.any() else 0.0


def _strays(time_s: Floats) -> NDArray[np.bool_]:
    reach = 10 * _usual_step(time_s)
    before, here, after = time_s[:-2], time_s[1:-1], time_s[2:]
    stray = (np.abs(after - before) <= reach) & (np.abs(here - before) > reach) & (np.abs(here - after) > reach)
    return np.concatenate([[time_s[0] - time_s[1] > reach], stray, [time_s[-2] - time_s[-1] > reach]])


def _refuse_restart(rows: RowNumbers, times: TimeColumn, power_w: Floats) -> None:
    """Sorting would fold two stretches of a log into one."""
    time_s = times.seconds[rows]
    if times.clock == "unix" or len(np.unique(time_s + 1j * power_w[rows])) == len(np.unique(time_s)) < 0.9 * len(rows):
        return  # the order is certain, or some rows were merely pasted twice
    step_s = _usual_step(time_s)
    for at in np.flatnonzero(np.diff(time_s) < 0)[:100]:
        back_s, where = time_s[at] - time_s[at + 1], times.column.quote(int(rows[at + 1]))
        if times.clock == "local" and abs(back_s - 3600) <= 2 * step_s:
            raise HarnessError(f"time goes back an hour at {where}.", "If summer time ended, give --power-zone.")
        if times.clock == "relative" and back_s > 1.5 * step_s and abs(time_s[at + 1] - time_s[0]) <= step_s:
            raise HarnessError(
                f"time starts again at {where}.", "Split the file into one for each run, or add a column named gpu."
            )


def _spread(stamps: Floats, first: RowNumbers, counts: RowNumbers) -> Floats | None:
    """Times for samples that share their stamps, if the log shows how often they were taken."""
    if len(stamps) < 3:
        return None
    tick_s, inner = _usual_step(stamps), counts[1:-1]  # the first and last ticks are seldom full
    steady = np.ptp(inner) <= max(1, 0.1 * inner.mean()) and np.ptp(np.diff(stamps)) < tick_s / 2
    if len(stamps) < _ENOUGH and not (steady and (inner.sum() >= _ENOUGH or np.ptp(counts) == 0)):
        return None
    period_s = np.minimum(np.append(np.diff(stamps), tick_s), 1.5 * tick_s) / counts
    period_s[[0, -1]] = np.minimum(period_s[[0, -1]], tick_s / inner.mean())
    starts = np.concatenate([[min(stamps[1], stamps[0] + tick_s) - counts[0] * period_s[0]], stamps[1:]])
    within = np.arange(counts.sum()) - np.repeat(first, counts)
    return np.asarray(np.repeat(starts, counts) + within * np.repeat(period_s, counts), np.float64)

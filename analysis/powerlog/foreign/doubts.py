"""Signs that a table of times and watts is not what it seems: one GPU's samples."""

import numpy as np

from harness.analysis.base.errors import HarnessError, Notice
from harness.analysis.powerlog.foreign import names
from harness.analysis.powerlog.foreign.gpus import MOST_GPUS, GpuRows
from harness.analysis.powerlog.foreign.sheet import PowerColumn, Sheet
from harness.analysis.powerlog.foreign.times import TimeColumn
from harness.analysis.powerlog.joules import trapezoids_j
from harness.analysis.powerlog.model import Floats, GpuLog

_SAMPLE_ROWS = 5_000
_SLOW_SAMPLING_S = 5.0
_FEWEST_TURNS = 4


def refuse_summaries(sheet: Sheet, times: TimeColumn | None) -> None:
    """A row that states its own duration may sum up a run. Nothing is known of the time between two such rows."""
    durations_s = sheet.reading("duration", names.TIME_UNITS)
    if durations_s is None or sheet.options.interval_s:
        return
    runs = next((column.sample for column in sheet.columns("run")), [])
    whole_runs = len(set(runs)) * 2 > len(runs) and float(np.nanmedian(durations_s)) >= 1
    if times and len(steps_s := np.diff(np.unique(times.seconds[np.isfinite(times.seconds)]))):
        step_s = float(np.median(steps_s))
        lengths_s = durations_s[np.isfinite(durations_s)]
        rises_s = np.diff(np.unique(lengths_s))
        # Among samples, a duration is the time since the row before, or since the start.
        since_start = (np.diff(lengths_s) >= 0).all() and len(rises_s) and 0.8 < np.median(rises_s) / step_s < 1.25
        of_samples = len(set(runs)) < 2 and (since_start or 0.8 < np.median(lengths_s) / step_s < 1.25)
        whole_runs |= step_s > _SLOW_SAMPLING_S and float(np.median(lengths_s)) >= 1 and not of_samples
    if whole_runs:
        energy = next((column.name for column in sheet.columns("energy") if "gpu" in names.words(column.name)), None)
        raise HarnessError(
            f"it has one row per run, each with its {sheet.columns('duration')[0].name!r}, and not samples of power. "
            "An integral would count the time between the runs.",
            f"Each run's energy is {f'in column {energy!r}' if energy else 'its mean power times its duration'}. "
            "For a log of samples, record with `harness power -- COMMAND`.",
        )


def sampling_notices(gpu: GpuLog) -> list[Notice]:
    """Where the total is an integral, whether the rows look like one GPU's samples."""
    time_s, power_w = (values[:_SAMPLE_ROWS] for values in gpu.timed_readings())
    if len(time_s) < 3 or gpu.energy_j is not None or gpu.counter_j is not None:
        return []
    steps_s = np.diff(time_s)
    step_s = float(np.median(steps_s))
    if step_s > 6 * _SLOW_SAMPLING_S and np.median(np.abs(steps_s - step_s)) > max(1, 0.02 * step_s):
        message = (
            f"GPU {gpu.gpu}'s readings are about {step_s:,.0f} s apart, and unevenly so. If each row sums up a run, "
            "the total is too high, since it counts the time between the rows."
        )
        return [Notice(code="power_sparse", message=message)]
    swings = np.median(np.abs(np.diff(power_w))) > 0.2 * np.median(power_w)
    bunches = np.quantile(steps_s, 0.25) < 0.45 * np.quantile(steps_s, 0.95)
    if count := (swings and _period(power_w)) or (bunches and _period(steps_s)):
        return [_mixed_notice(f"GPU {gpu.gpu}'s rows repeat a pattern every {count} rows", "add a column named gpu")]
    return []


def turn_notices(sheet: Sheet, gpus: list[GpuRows]) -> list[Notice]:
    """A column of an unknown name whose few numbered labels take turns may be what tells the GPUs apart."""
    for column in sheet.unknown_columns if len(gpus) == 1 else ():
        cells = [cell.strip() for cell in column.sample]
        labels = set(cells)
        count = len(labels)
        if not 1 < count <= min(MOST_GPUS, len(cells) / _FEWEST_TURNS):
            continue
        numbered = {names.gpu_number(label) for label in labels} == set(map(str, range(count)))
        if numbered and np.mean([one == other for one, other in zip(cells, cells[count:], strict=False)]) > 0.9:
            cause = f"The power log's column {column.name!r} takes {count} values in turn"
            return [_mixed_notice(cause, "name that column gpu")]
    # GPUs of like power still differ in the memory that they hold, which on one GPU does not go to and fro.
    memory_bytes = sheet.reading("memory", names.MEMORY_UNITS) if len(gpus) == 1 else None
    if memory_bytes is not None and (turns := _period(memory_bytes[:_SAMPLE_ROWS])):
        return [_mixed_notice(f"The power log's memory in use repeats every {turns} rows", "add a column named gpu")]
    return []


def choice_notices(sheet: Sheet, gpu_rows: GpuRows, used: PowerColumn) -> list[Notice]:
    """Whether the column that was taken for the GPU's draw may be the wrong one."""
    if sheet.options.power_columns:
        return []
    if names.is_part(used.name):
        message = f"The power log's column {used.name!r} is a part of the board's power, so the total is too low."
        return [Notice(code="power_column_assumed", message=message)]
    used_w = np.nanmean(used.watts[gpu_rows.rows])
    for other in gpu_rows.passed_over:
        readings_w = other.watts[gpu_rows.rows]
        differs = np.isfinite(readings_w).any() and abs(np.nanmean(readings_w) - used_w) > 0.1 * used_w
        if differs and names.are_rivals(used.name, other.name):
            message = (
                f"The power log's column {used.name!r} was taken for the GPU's draw, and {other.name!r} says "
                "otherwise. To use that one, give --power-column."
            )
            return [Notice(code="power_column_assumed", message=message)]
    return []


def row_energy_notices(gpu: GpuLog, name: str, energy_j: Floats) -> list[Notice]:
    """A column of joules that was not used should still bear the integral out, by its sum or by its rise."""
    time_s, power_w = gpu.timed_readings()
    known_j = energy_j[np.isfinite(energy_j)]
    if len(time_s) < 2 or not known_j.any() or gpu.energy_j is not None or gpu.counter_j is not None:
        return []
    drawn_j = float(trapezoids_j(time_s, power_w).sum())
    rises_j = np.diff(known_j)
    if any(drawn_j / 2.5 < own_j < drawn_j * 2.5 for own_j in (known_j.sum(), rises_j[rises_j > 0].sum())):
        return []
    message = (
        f"GPU {gpu.gpu}'s power gives {drawn_j:,.0f} J, but its column {name!r} sums to {known_j.sum():,.0f} J. "
        "If rows were removed that is expected; if each row sums up a run, use that sum."
    )
    return [Notice(code="power_counter", message=message)]


def _period(values: Floats) -> int | None:
    """The fewest rows after which the values are far more alike than neighbours are."""
    neighbours = np.mean(np.abs(np.diff(values))) if len(values) > 1 else 0
    counts = range(2, min(MOST_GPUS, len(values) // _FEWEST_TURNS) + 1)
    return next((n for n in counts if np.mean(np.abs(values[n:] - values[:-n])) < neighbours / 3), None)


def _mixed_notice(cause: str, remedy: str) -> Notice:
    message = f"{cause}, as if from several GPUs. They were read as one; if they are several, the total is too low: "
    return Notice(code="power_gpus_assumed", message=f"{message}{remedy}.")

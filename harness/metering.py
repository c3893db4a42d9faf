"""Energy figures that a sweep needs while it runs."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from harness.analysis.energy import cell_energy
from harness.analysis.powerlog import read_power_log
from harness.analysis.powerlog.model import PowerLog
from harness.analysis.records import Generation, Key
from harness.power.iolog import IoRow, append_io_rows
from harness.recorder import Recorder


def widest_interval_pct(recorder: Recorder, repeats: Sequence[Generation]) -> float | None:
    """The half-width of the widest phase's energy interval, in percent of its joules. None without power readings."""
    if not (log := _log_so_far(recorder)):
        return None
    widths = []
    for phase, energy in cell_energy(repeats, log).phases.items():
        joules, low, high = energy["energy_j"], energy["energy_low_j"], energy["energy_high_j"]
        if phase == "other":
            continue
        if joules and low is not None and high is not None:
            widths.append(100 * max(high - joules, joules - low) / joules)
        else:
            widths.append(math.inf)
    return max(widths, default=None)


def write_io_log(recorder: Recorder, generations: Mapping[Key, Generation]) -> None:
    """A row per timed request. The requests of a batch share its joules by their output tokens."""
    cells: dict[tuple[str, int], list[Generation]] = defaultdict(list)
    for key, generation in generations.items():
        if key.run_pass == "timed":
            cells[key.scenario, key.batch_size].append(generation)
    log = _log_so_far(recorder) if cells else None
    rows = []
    for repeats in cells.values():
        joules: Sequence[float | None] = cell_energy(repeats, log).per_repeat_j if log else []
        for generation, total_j in zip(
            repeats, joules if len(joules) == len(repeats) else [None] * len(repeats), strict=True
        ):
            tokens = sum(request.output_tokens or 0 for request in generation.requests)
            for request in generation.requests:
                share_j = total_j * (request.output_tokens or 0) / tokens if total_j and tokens else None
                rows.append(IoRow(request.input_text, request.output_text, request.output_tokens, share_j))
    path = recorder.folder.io_log(recorder.manifest)
    path.unlink(missing_ok=True)
    append_io_rows(path, rows)


def _log_so_far(recorder: Recorder) -> PowerLog | None:
    if recorder.sampler:
        recorder.sampler.flush()
    path = recorder.folder.power_log(recorder.manifest)
    return read_power_log(path) if path.exists() else None

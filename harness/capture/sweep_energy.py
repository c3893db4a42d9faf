"""Energy figures that a sweep needs while it runs."""

import math
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence

from harness.analysis.base.errors import Notice
from harness.analysis.base.stats import total
from harness.analysis.energy.cells import cell_energy, request_joules
from harness.analysis.powerlog import read_power_log
from harness.analysis.powerlog.model import PowerLog
from harness.analysis.runfolder.cell import CellId
from harness.analysis.runfolder.profile import Profile
from harness.analysis.runfolder.records import Generation, Key
from harness.capture.recording import Recorder
from harness.power.iolog import IoRow, append_io_rows

_TRAILING_S = 0.2  # a lagging sensor, and the counter, describe a repeat's end only after it


class IntervalTarget:
    """Decides whether one cell needs more repeats to narrow its energy intervals."""

    def __init__(self, profile: Profile, recorder: Recorder, label: str) -> None:
        self._power, self._round = profile.power, profile.repeats
        self._recorder, self._label = recorder, label
        self._widths: dict[int, float] = {}  # by the number of repeats

    def needs_more(self, repeats: Sequence[Generation]) -> bool:
        target, count = self._power.target_interval_pct, len(repeats)
        if target is None:
            return False
        allowed = count < self._power.max_repeats
        if allowed and count % self._round:  # looking leaves the GPU idle, so it happens once a round
            return True
        widest = _widest_interval_pct(self._recorder, repeats)
        if widest is None:
            return self._give_up("there are no power readings for it.")
        if widest <= target:
            return False
        self._widths[count] = widest
        earlier = [width for n, width in self._widths.items() if n <= count / 4]
        reached = f"it is ±{widest:.0f}% after {count} repeats"
        if earlier and widest > 0.9 * earlier[-1]:  # noise alone would have halved
            return self._give_up(f"{reached}, and the sensor limits it. Use a longer phase or a larger batch.")
        return allowed or self._give_up(f"{reached}. Raise power.max_repeats, or use a longer phase.")

    def _give_up(self, why: str) -> bool:
        message = f"{self._label} did not reach an energy interval of ±{self._power.target_interval_pct:g}%: {why}"
        self._recorder.warn([Notice(code="interval_not_reached", message=message)])
        return False


def _widest_interval_pct(recorder: Recorder, repeats: Sequence[Generation]) -> float | None:
    """The half-width of the widest phase's energy interval, in percent of its joules. None without power readings."""
    if not (log := _log_so_far(recorder)):
        return None
    widths = []
    for phase, energy in cell_energy(repeats, log, idle_w=_idle_w(recorder)).phases.items():
        joules, low, high = energy["energy_j"], energy["energy_low_j"], energy["energy_high_j"]
        if phase == "other":
            continue
        if joules and low is not None and high is not None:
            widths.append(100 * max(high - joules, joules - low) / joules)
        else:
            widths.append(math.inf)
    return max(widths, default=None)


def write_io_log(recorder: Recorder, generations: Mapping[Key, Generation]) -> None:
    """A row per timed request."""
    cells: dict[CellId, list[Generation]] = defaultdict(list)
    for key, generation in generations.items():
        if key.run_pass == "timed":
            cells[key.cell].append(generation)
    log = _log_so_far(recorder) if cells else None
    rows = []
    for cell, repeats in cells.items():
        energy = cell_energy(repeats, log, idle_w=_idle_w(recorder)) if log else None
        for generation, joules in zip(repeats, request_joules(repeats, energy, cell.batch_size), strict=True):
            for request, energy_j in zip(generation.requests, joules, strict=True):
                rows.append(IoRow(request.input_text, request.output_text, request.output_tokens, energy_j))
    path = recorder.folder.io_log(recorder.manifest)
    path.unlink(missing_ok=True)
    append_io_rows(path, rows)


def _log_so_far(recorder: Recorder) -> PowerLog | None:
    if recorder.sampler:
        time.sleep(_TRAILING_S)
        recorder.sampler.flush()
    path = recorder.folder.power_log(recorder.manifest)
    return read_power_log(path) if path.exists() else None


def _idle_w(recorder: Recorder) -> float | None:
    return total(gpu["idle_w"] for gpu in recorder.manifest["gpus"])

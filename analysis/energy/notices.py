"""Warnings about energy figures: why one is wide or unknown, and what would fix it."""

from collections.abc import Sequence

from harness.analysis.base.errors import Notice
from harness.analysis.base.text import listed
from harness.analysis.energy.estimator.measure import RESOLVED_WITHIN, Measured
from harness.analysis.energy.estimator.readings import GpuReadings
from harness.analysis.runfolder.records import PHASES

_MOST_NAMED = 4
_MOSTLY = 0.7  # of an error, for its cause to be the one that is named
_FINER = " A finer source helps: `harness power -- COMMAND` logs 20 ms samples, marked `buffered`, on most cards."
_MESSAGES = {
    "power_gap": "The power log does not cover all of {names}, so that energy is unknown. Log the whole run.",
    "power_gap_repeats": "The power log does not cover {names}, so energy comes from the others alone.",
    "power_averaged": "Energy is not resolved for {names}: the log's power is averaged, or of unknown kind, which "
    "smears a phase over about 1 s. Make each phase last 10 s.{finer}",
    "energy_short_phase": "Energy is not resolved for {names}: the phase is too short for a reading every "
    "{update_ms:.0f} ms. Make it last {long_ms:.0f} ms, with a longer input or a larger batch; more repeats "
    "(--target-interval) help less.{finer}",
    "energy_pauses": "Energy is not resolved for {names}: the GPU pauses between steps, too briefly for the sensor to "
    "show whether it falls to idle. Those joules may be the phase's or `other`'s. Use the sum of the two, or lessen "
    "the host's work between steps.",
    "energy_few_repeats": "Energy is not resolved for {names}: there are too few repeats for a reading every "
    "{update_ms:.0f} ms. Add some: `harness profile --target-interval {percent:.0f}` repeats a cell until each phase "
    "is within ±{percent:.0f}%.{finer}",
}


class Doubts:
    """Collects the phases that share a cause, so that each cause gives one warning."""

    def __init__(self, gpus: Sequence[GpuReadings]) -> None:
        self._gpus = gpus
        self._named: dict[str, list[str]] = {}

    def add(self, code: str, name: str) -> None:
        self._named.setdefault(code, []).append(name)

    def check(self, measured: Measured | None, of_cell: str = "") -> None:
        """Note the unresolved phases. Gaps are left out: they are nearly always too short, and hold few joules."""
        for result, phase in enumerate(PHASES[:3]):
            if measured is None or not measured.joules[result] > 0 or measured.resolved(result):
                continue
            joules = measured.joules[result]
            if any(gpu.source == "average" for gpu in self._gpus):
                code = "power_averaged"
            elif measured.pause_j[result] > _MOSTLY * measured.error_j(result):
                code = "energy_pauses"
            elif measured.bias_j[result] > RESOLVED_WITHIN * joules:
                code = "energy_short_phase"
            else:
                code = "energy_few_repeats"
            self.add(code, f"{phase}{of_cell} (±{measured.error_j(result) / joules:.0%})")

    def notices(self) -> list[Notice]:
        updates_s = [gpu.sensors.update_s for gpu in self._gpus if gpu.period_s]
        update_ms = 1e3 * max(updates_s, default=0)
        facts = {
            "update_ms": update_ms,
            "long_ms": 5 * update_ms,
            "percent": 100 * RESOLVED_WITHIN,
            "finer": _FINER if update_ms > 50 else "",
        }
        return [
            Notice(code=code, message=_MESSAGES[code].format(names=listed(names, _MOST_NAMED), **facts))
            for code, names in self._named.items()
        ]

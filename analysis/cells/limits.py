"""What the GPU's limits did to a figure: throttling, and power above the limit."""

from collections.abc import Iterable, Sequence

from harness.analysis.base import numbers
from harness.analysis.base.errors import Notice
from harness.analysis.base.stats import known, total
from harness.analysis.runfolder.cell import CellId
from harness.analysis.runfolder.manifest import Manifest
from harness.analysis.schema.energy import Energy
from harness.analysis.schema.summary import Cell

ABOVE_LIMIT, LONG_ABOVE_LIMIT = "power_above_limit", "power_long_above_limit"
_BURST = (
    "A GPU lowers its clocks only after it has passed the limit, so bursts exceed it, and its sensor may be 5% off. "
    "Under a sustained load, expect less power and slower steps."
)
_NO_BURST = "That is too long for a burst: check that the log has only this run's GPUs, and that the limit held."
_LONGEST_BURST_MS = 2000
_SENSOR_ERROR = 1.05  # NVML states ±5%


def throttling(rows: Iterable[Energy]) -> str:
    """As in "throttled (power cap) for 4% to 92% of the time", or nothing."""
    held = [row for row in rows if row["throttled"]]
    if not held:
        return ""
    text = f"throttled ({_reasons(held)})"
    shares = known(row["throttled_share"] for row in held)
    if not shares:
        return text
    least, most = numbers.share(min(shares)).text, numbers.share(max(shares)).text
    if least == most:
        return f"{text} for {least} of the time"
    return f"{text} for {least} to {most} of the time"


def _reasons(rows: Iterable[Energy]) -> str:
    names = []
    for row in rows:
        if row["throttle_reasons"]:
            names += row["throttle_reasons"].split(", ")
    if not names:
        return "power or heat"
    return ", ".join(dict.fromkeys(names))


def if_throttled(row: Energy) -> str:
    """What follows a figure that a sentence quotes from this row."""
    return f", {text}" if (text := throttling([row])) else ""


def above_limit(manifest: Manifest, cells: Sequence[Cell]) -> list[Notice]:
    """Explains the highest mean that is above the GPUs' power limit, or doubts one that lasts too long for a burst."""
    if not (limit_w := total(gpu["power_limit_w"] for gpu in manifest["gpus"])):
        return []
    above = [(cell, row) for cell in cells for row in cell["phases"] if _watts(row) > limit_w]
    if not above:
        return []

    lasting = [(cell, row) for cell, row in above if _lasts(row, limit_w)]
    if lasting:
        candidates, code, cause = lasting, LONG_ABOVE_LIMIT, _NO_BURST
    else:
        candidates, code, cause = above, ABOVE_LIMIT, _BURST
    cell, row = max(candidates, key=lambda candidate: _watts(candidate[1]))
    message = (
        f"Mean power is above the limit of {limit_w:,.0f} W: {row['mean_w']:,.0f} W for "
        f"{numbers.milliseconds(row['energy_time_ms']).text} in {row['phase']} of {CellId.of(cell).label}. {cause}"
    )
    return [Notice(code=code, message=message)]


def _watts(row: Energy) -> float:
    return row["mean_w"] or 0


def _lasts(row: Energy, limit_w: float) -> bool:
    """Whether it stays above the limit for longer than a burst does, and by more than the sensor's error."""
    time_ms = row["energy_time_ms"] or 0
    return time_ms > _LONGEST_BURST_MS and _watts(row) > _SENSOR_ERROR * limit_w

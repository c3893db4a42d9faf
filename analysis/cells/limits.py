"""What the GPU's limits did to a figure: throttling, and power above the limit."""

from collections.abc import Iterable, Sequence

from harness.analysis.base import numbers
from harness.analysis.base.errors import Notice
from harness.analysis.base.stats import known, total
from harness.analysis.runfolder.cell import CellId
from harness.analysis.runfolder.manifest import Manifest
from harness.analysis.schema.energy import Energy
from harness.analysis.schema.summary import Cell

ABOVE_LIMIT = "power_above_limit"
BURST = (
    "A GPU lowers its clocks only after it has passed the limit, so bursts exceed it, and its sensor may be 5% off. "
    "Under a sustained load, expect less power and slower steps."
)
_LONGEST_BURST_MS = 2000
_SENSOR_ERROR = 1.05  # NVML states ±5%


def throttling(rows: Iterable[Energy]) -> str:
    """As in "throttled (power cap) for 4% to 92% of the time", or nothing. Older saved summaries have only the flag."""
    held = [row for row in rows if row["throttled"]]
    if not held:
        return ""
    reasons = dict.fromkeys(name for row in held for name in (row.get("throttle_reasons") or "").split(", ") if name)
    text = f"throttled ({', '.join(reasons) or 'power or heat'})"
    if not (shares := sorted(known(row.get("throttled_share") for row in held))):
        return text
    ends = dict.fromkeys(numbers.share(share).text for share in (shares[0], shares[-1]))
    return f"{text} for {' to '.join(ends)} of the time"


def if_throttled(row: Energy) -> str:
    """What follows a figure that a sentence quotes from this row."""
    return f", {text}" if (text := throttling([row])) else ""


def above_limit(manifest: Manifest, cells: Sequence[Cell]) -> list[Notice]:
    """Explains the highest mean that is above the GPUs' power limit, or doubts one that lasts too long for a burst."""
    if not (limit_w := total(gpu["power_limit_w"] for gpu in manifest["gpus"])):
        return []
    rows = [(cell, row) for cell in cells for row in cell["phases"] if (row["mean_w"] or 0) > limit_w]
    if not rows:
        return []

    def lasts(row: Energy) -> bool:
        return (row["energy_time_ms"] or 0) > _LONGEST_BURST_MS and (row["mean_w"] or 0) > _SENSOR_ERROR * limit_w

    cell, row = max(rows, key=lambda pair: (lasts(pair[1]), pair[1]["mean_w"]))
    cause = (
        "That is too long for a burst: check that the log has only this run's GPUs, and that the limit held."
        if lasts(row)
        else BURST
    )
    message = (
        f"Mean power is above the limit of {limit_w:,.0f} W: {row['mean_w']:,.0f} W for "
        f"{numbers.milliseconds(row['energy_time_ms']).text} in {row['phase']} of {CellId.of(cell).label}. {cause}"
    )
    return [Notice(code=ABOVE_LIMIT, message=message)]

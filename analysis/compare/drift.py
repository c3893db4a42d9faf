"""Allowances for how two runs of one set-up differ by chance, as half-widths of a 95% interval.

Repeats share one process, clock state and temperature, so they cannot show it.
"""

from collections.abc import Iterable

from harness.analysis.schema.summary import Cell, Summary

BUSY_DRIFT = 0.02
IDLE_DRIFT = 0.04  # a step that waits for the CPU wanders more
CPU_DRIFT = 0.10


def drift_of_runs(a: Summary, b: Summary, given: float | None) -> float | None:
    """The allowance for all latency and energy of two runs; None if it depends on how idle the GPU was."""
    if given is not None:
        return given
    if _ran_on_cpu(a) or _ran_on_cpu(b):
        return CPU_DRIFT
    return None


def drift_of_cells(cells: Iterable[Cell]) -> float:
    """It rises with the idle share of their idlest phase."""
    diagnoses = [phase["diagnosis"] for cell in cells for phase in cell["phases"] if phase["diagnosis"]]
    shares = [diagnosis["idle_share"] for diagnosis in diagnoses]
    # Where the share is unknown, the GPU may have been idle throughout.
    idlest = max((1.0 if share is None else share for share in shares), default=1.0)
    return BUSY_DRIFT + (IDLE_DRIFT - BUSY_DRIFT) * idlest


def _ran_on_cpu(summary: Summary) -> bool:
    run = summary["run"]
    if not run or not run["engine"]:
        return False
    return run["engine"]["device"] == "cpu"

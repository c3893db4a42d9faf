"""Gives each phase its joules, from a power log and the times at which the steps ran on the GPU."""

from harness.analysis.energy.align import clock_ahead_s, gpus_in_use, require_overlap
from harness.analysis.energy.cells import CellEnergy, cell_energy
from harness.analysis.energy.figures import power_info, unknown_energy
from harness.analysis.energy.traces import TraceEnergy, trace_energy

__all__ = [
    "CellEnergy",
    "TraceEnergy",
    "cell_energy",
    "clock_ahead_s",
    "gpus_in_use",
    "power_info",
    "require_overlap",
    "trace_energy",
    "unknown_energy",
]

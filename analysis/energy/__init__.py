"""Gives each phase its joules, from a power log and the times at which the steps ran on the GPU.

Read `align` (the log's GPUs and clock), `cells` (a cell's timed repeats) and `traces` (a trace's phase rows), then
`sharing` (mixed steps and requests), `figures` and `notices`. `estimator/` does the fitting, and may be skipped.
A server's loads use `meter` and `costmodel`; `money` applies the user's prices.
"""

from harness.analysis.energy.align import clock_ahead_s, gpus_in_use, require_overlap
from harness.analysis.energy.cells import CellEnergy, cell_energy, request_joules
from harness.analysis.energy.figures import power_info, unknown_energy
from harness.analysis.energy.traces import TraceEnergy, trace_energy

__all__ = [
    "CellEnergy",
    "TraceEnergy",
    "cell_energy",
    "clock_ahead_s",
    "gpus_in_use",
    "power_info",
    "request_joules",
    "require_overlap",
    "trace_energy",
    "unknown_energy",
]

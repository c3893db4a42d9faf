"""Reads power logs: ours, nvidia-smi's, DCGM's and plain tables of time and watts."""

from harness.analysis.powerlog.foreign.reader import read_power_log
from harness.analysis.powerlog.model import GpuLog, LogOptions, PowerLog

__all__ = ["GpuLog", "LogOptions", "PowerLog", "read_power_log"]

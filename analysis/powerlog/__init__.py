"""Reads power logs: ours, nvidia-smi's, DCGM's and plain tables of time and watts."""

from harness.analysis.powerlog.model import GpuLog, LogOptions, PowerLog
from harness.analysis.powerlog.reader import read_power_log

__all__ = ["GpuLog", "LogOptions", "PowerLog", "read_power_log"]

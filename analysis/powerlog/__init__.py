"""Reads power logs: ours, nvidia-smi's, DCGM's and plain tables of time and watts.

Read in this order:

    model     PowerLog, which every kind of log becomes, and LogOptions
    format    the log that we write, and its strict reader
    joules    which of a log's accounts of energy can be trusted, whoever wrote it
    totals    the figures that `harness power` prints
    foreign/  every other log, and ours once someone has edited it; a reader may skip it
"""

from pathlib import Path

from harness.analysis.powerlog.format import read_own_log
from harness.analysis.powerlog.model import LogOptions, PowerLog


def read_power_log(path: Path | str, options: LogOptions = LogOptions()) -> PowerLog:  # noqa: B008 (it is frozen)
    """Read a log of any known kind. What cannot be read with confidence raises HarnessError."""
    # Options overrule what a log says of itself, and the strict reader takes a log at its word.
    if options == LogOptions() and (log := read_own_log(Path(path))):
        return log
    from harness.analysis.powerlog.foreign.reader import read_foreign_log  # a run folder's analysis does without it

    return read_foreign_log(Path(path), options)

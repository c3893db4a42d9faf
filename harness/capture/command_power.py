"""Runs a command under the power monitor, with no profiler and no run folder."""

import shutil
import warnings
from collections.abc import Sequence

from harness.analysis.base.errors import HarnessError
from harness.launch.processes import Child, describe_exit
from harness.launch.signals import signals_interrupt
from harness.power.monitor import PowerMonitor


def meter_command(command: Sequence[str], monitor: PowerMonitor) -> None:
    """The figures and their warnings are in `monitor.result`, also if the command fails or is interrupted."""
    if not shutil.which(command[0]):
        raise HarnessError(f"Cannot run {command[0]}: no such program, or it is not executable.", "Check the command.")
    child = None
    with signals_interrupt():
        monitor.start()
        try:
            child = Child(command, stdin=True)
            status = child.process.wait()
        finally:
            try:
                with warnings.catch_warnings(action="ignore"):
                    totals = monitor.stop()
            finally:
                if child:
                    child.kill_all()
    if status:
        raise HarnessError(f"{command[0]} {describe_exit(status)}.", "The figures cover the time that it ran.")
    if any(notice["code"] == "power_log_incomplete" for notice in totals["warnings"]):
        raise HarnessError("The power log is incomplete.", "Check the free space and the GPU, and run it again.")
    if any(notice["code"] == "not_written" for notice in totals["warnings"]):
        raise HarnessError("The figures are whole, but the logs could not be written in full.", "Free some space.")

"""What the manifest records about the machine, and the host's memory during a run."""

import contextlib
import os
import platform
import re
from pathlib import Path

import psutil

from harness import __version__
from harness.analysis.base.versions import installed
from harness.analysis.runfolder.manifest import MachineInfo


def describe_machine() -> MachineInfo:
    return MachineInfo(
        os=platform.platform(),
        cpu=_cpu_name(),
        cpu_count=psutil.cpu_count(),
        memory_total_bytes=psutil.virtual_memory().total,
        cuda_visible_devices=os.environ.get("CUDA_VISIBLE_DEVICES"),
    )


def versions() -> dict[str, str]:
    return {"harness": __version__, "python": platform.python_version(), **installed("nvtx", "nvidia-ml-py", "numpy")}


def family_rss_bytes(pid: int) -> int | None:
    """The resident memory of a process and its children."""
    try:
        process = psutil.Process(pid)
        return sum(member.memory_info().rss for member in [process, *process.children(recursive=True)])
    except psutil.Error:
        return None


def _cpu_name() -> str | None:
    with contextlib.suppress(OSError):
        if match := re.search(r"^model name\s*:\s*(.+)", Path("/proc/cpuinfo").read_text("utf-8"), re.MULTILINE):
            return match[1]
    return platform.processor() or platform.machine() or None

"""Finds other people's processes on our GPUs. Power is the whole board's, so their work counts as ours."""

import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from harness.analysis.base.errors import Notice
from harness.power.nvml import Device

_EXIT_GRACE_S = 0.2  # the driver still lists a process of ours for a moment after it ends


def tenant_warnings(devices: Sequence[Device]) -> list[Notice]:
    suspects = [device for device in devices if _strangers(device)]
    if suspects:
        time.sleep(_EXIT_GRACE_S)
    return [
        Notice(
            code="other_gpu_process",
            message=f"Another process is using GPU {device.index}, and its power and memory count in these figures. "
            "Unless it is the one that you mean to measure, find it with nvidia-smi and stop it, or use another GPU.",
        )
        for device in suspects
        if _strangers(device)
    ]


def _strangers(device: Device) -> bool:
    listed = device.process_ids()
    if not listed:
        return False
    me = psutil.Process()
    ours = {process.pid for process in (me, *me.children(recursive=True))}
    if ours.intersection(listed):
        return not ours.issuperset(listed)
    # In a container the numbers may be the host's. Then only a count above our own CUDA processes proves a stranger.
    return len(listed) > sum(map(_has_cuda, ours))


def _has_cuda(pid: int) -> bool:
    try:
        return b"libcuda.so" in Path(f"/proc/{pid}/maps").read_bytes()
    except PermissionError:
        return True
    except OSError:
        return False

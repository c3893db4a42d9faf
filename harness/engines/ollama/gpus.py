"""Which GPUs a local server uses. Its API does not say, and it need not share our CUDA_VISIBLE_DEVICES."""

import psutil

from harness.analysis.base.errors import HarnessError
from harness.power.nvml import devices


def gpus_with_ollama() -> list[str] | None:
    """Their UUIDs. None if NVML cannot tell, as in a container, where it gives the host's process ids."""
    pids = {p.pid for p in psutil.process_iter(["name"]) if (p.info["name"] or "").lower().startswith("ollama")}
    try:
        return [device.uuid for device in devices() if pids.intersection(device.process_ids())] or None
    except HarnessError:
        return None

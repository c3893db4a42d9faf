"""Which GPUs a local Ollama server uses. Its API does not say, and it need not share our CUDA_VISIBLE_DEVICES."""

import psutil

from harness.analysis.base.errors import HarnessError
from harness.power.nvml import devices


def gpus_with_ollama() -> list[str] | None:
    """Their UUIDs. None if NVML cannot tell, as in a container, where it gives the host's process ids."""
    processes = [process.info for process in psutil.process_iter(["pid", "ppid", "name"])]
    pids = {one["pid"] for one in processes if (one["name"] or "").lower().startswith("ollama")}
    # From 0.30 on the runner is a `llama-server`. That name alone may be someone else's server.
    pids |= {one["pid"] for one in processes if one["ppid"] in pids}
    try:
        return [device.uuid for device in devices() if pids.intersection(device.process_ids())] or None
    except HarnessError:
        return None


def has_several_gpus() -> bool:
    try:
        return len(devices()) > 1
    except HarnessError:
        return False

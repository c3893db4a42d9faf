"""What the GPU's own counters measured, as it appears in the JSON output, where unknown is None."""

from typing import TypedDict


class Counters(TypedDict):
    """Bytes are summed over the steps and GPUs. Activity is a share of the unit's peak while the GPU was busy."""

    dram_read_bytes: float | None
    dram_write_bytes: float | None
    dram_active: float | None  # reads and writes together
    tensor_active: float | None
    sm_active: float | None

"""The power log that we write. The sampler and the reader both take its columns from here."""

# Existing scripts read the first ten, in this order. Add new columns only at the end.
COLUMNS = (
    "timestamp",
    "time_offset",
    "power_w",
    "gpu_clock_mhz",
    "mem_clock_mhz",
    "util_gpu_pct",
    "util_mem_pct",
    "util_pct",
    "time_interval",
    "energy_j",
    "gpu",
    "uuid",
    "source",
    "counter_j",
    "temperature_c",
    "memory_used_mib",
    "throttle_reasons",
)

# NVML's reasons that mean power or heat: power cap, slowdown, software and hardware thermal slowdown, power brake.
THROTTLE_MASK = 0x04 | 0x08 | 0x20 | 0x40 | 0x80

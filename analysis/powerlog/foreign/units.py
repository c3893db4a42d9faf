"""The units that a log may name, in lower case, each with its size in watts, seconds, joules or bytes."""

POWER = {"w": 1.0, "watt": 1.0, "watts": 1.0, "kw": 1e3, "kilowatts": 1e3, "mw": 1e-3, "milliwatt": 1e-3}
POWER |= {"milliwatts": 1e-3, "uw": 1e-6, "microwatts": 1e-6}

TIME = dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0)
TIME |= dict.fromkeys(("ms", "msec", "millis", "millisecond", "milliseconds"), 1e-3)
TIME |= dict.fromkeys(("us", "usec", "micros", "microsecond", "microseconds"), 1e-6)
TIME |= dict.fromkeys(("ns", "nsec", "nanos", "nanosecond", "nanoseconds"), 1e-9)
TIME |= {"min": 60.0, "minutes": 60.0, "h": 3600.0, "hours": 3600.0, "d": 86400.0, "days": 86400.0}

ENERGY = {"j": 1.0, "joules": 1.0, "mj": 1e-3, "millijoules": 1e-3, "uj": 1e-6, "kj": 1e3, "wh": 3.6e3, "kwh": 3.6e6}

# NVIDIA's tools print MB for MiB.
MEMORY = {"b": 1.0, "bytes": 1.0, "mib": 2.0**20, "mb": 2.0**20, "gib": 2.0**30, "gb": 2.0**30}

CLOCK = {"mhz": 1.0, "ghz": 1e3}  # in MHz

ALL = {*POWER, *TIME, *ENERGY, *MEMORY, *CLOCK}


def spelled(unit: str) -> str:
    """The key for a unit as someone wrote it."""
    return unit.casefold().replace("μ", "u")

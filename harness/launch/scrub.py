"""Keeps the environment's tokens out of a trace.

An nsys report stores the environment that each process on the machine started with, as far as nsys may read it. So nsys
and its target start without the tokens, the target receives them over a socket, and the launcher blanks its own.
"""

import contextlib
import ctypes
import os
from pathlib import Path

from harness.analysis.base.secrets import split_environment


def hide_from_nsys() -> None:
    """Blank the tokens in the environment that Linux shows for this process. `os.environ` keeps them."""
    secret = split_environment()[1]
    with contextlib.suppress(OSError, ValueError):  # the export is scrubbed all the same
        start, end = map(int, Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[47:49])
        for entry in ctypes.string_at(start, end - start).split(b"\0") if 0 < start < end else ():
            name, _, value = entry.partition(b"=")
            if (key := os.fsdecode(name)) in secret:
                os.putenv(key, secret[key])  # C code now finds a copy
                ctypes.memset(start + len(name) + 1, 0, len(value))
            start += len(entry) + 1

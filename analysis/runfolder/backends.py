"""Which back ends an engine chose for its matrix products, from its own log."""

import contextlib
import re
from pathlib import Path
from typing import NamedTuple

from harness.analysis.runfolder.files import WORKLOAD_LOG

_START_BYTES = 2**20  # it chooses as it loads the model, and then logs a line for every request
# As in "Selected CutlassFp8BlockScaledMMKernel for Fp8LinearMethod" and "Using TRITON Fp8 MoE backend out of ...".
_LINEAR = re.compile(rb"\] (?:Selected|Using) (\w{1,80}Kernel) for ")
_EXPERTS = re.compile(rb"\] Using '?(\w{1,80}(?: [A-Z]{1,20})?)'? (?:\w{1,20} )?MoE backend")


class Backends(NamedTuple):
    """Each in the order of the log. It names none for plain 16-bit products."""

    linear: tuple[str, ...] = ()
    experts: tuple[str, ...] = ()


def read_backends(folder: Path) -> Backends:
    start = b""
    with contextlib.suppress(OSError), (folder / WORKLOAD_LOG).open("rb") as file:
        start = file.read(_START_BYTES)
    return Backends(_names(_LINEAR, start), _names(_EXPERTS, start))


def _names(pattern: re.Pattern[bytes], text: bytes) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name.decode() for name in pattern.findall(text)))

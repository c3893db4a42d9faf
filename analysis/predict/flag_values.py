"""The values of an engine's flags as people type them, and the ways in which a change of them fails."""

import re
from collections.abc import Callable

from harness.analysis.base.errors import UsageError
from harness.analysis.predict.settings import MEASURE_IT, CannotSimulate
from harness.analysis.runfolder.vllm_command import count_of

GivenValue = str | int | float | bool
Reader = Callable[[str], GivenValue]  # raises ValueError, with what it takes

DRAFT_TOKENS = "num-speculative-tokens"  # 0 is no speculation

_SWITCHES = {"true": True, "1": True, "yes": True, "on": True, "false": False, "0": False, "no": False, "off": False}
_MOST_STEP_TOKENS = 2**21  # a simulation keeps a table with a row for each size of step


class UnknownSetting(UsageError):
    """The simulation has no setting of this name. The engine may have."""


class RefusedSettings(UsageError):
    """The engine would not start with these."""


def read_count(text: str) -> int:
    if (count := count_of(text)) is None:
        raise ValueError("a whole number, such as 2048 or 2K")
    return count


def read_positive_count(text: str) -> int:
    if not (count := read_count(text)):
        raise ValueError("a number from 1 up")
    return count


def read_step_tokens(text: str) -> int:
    if (count := read_positive_count(text)) > _MOST_STEP_TOKENS:
        raise ValueError(f"a number from 1 to {_MOST_STEP_TOKENS:,}")
    return count


def read_share(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+", text) or not 0 < float(text) <= 1:
        raise ValueError("a share above 0 and up to 1, such as 0.9")
    return float(text)


def read_switch(text: str) -> bool:
    if text.lower() not in _SWITCHES:
        raise ValueError("true or false")
    return _SWITCHES[text.lower()]


def known_bytes(size_bytes: int | None, what: str) -> int:
    if not size_bytes:
        raise CannotSimulate(f"The run does not tell {what}, so the new cache's size is unknown.", MEASURE_IT)
    return size_bytes

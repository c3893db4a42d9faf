"""Keeps harness's frames from moving vLLM's on Python's stack, which would change how long a step takes.

CPython keeps frames in chunks of 16 KiB. A call that does not fit maps a new chunk, and its return unmaps it
(https://github.com/python/cpython/issues/142183). A compiled forward pass has large frames, so one more below it
can make many of its calls cross. A forked engine keeps all the frames from which `LLM` was called.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

_Result = TypeVar("_Result")

_CHUNK_SLOTS = 2048
_UNUSED_SLOTS = 1  # at the start of a thread's first chunk
_SCRIPT_SLOTS = 7  # what the top level of a short script takes


def call_as_script(function: Callable[..., _Result], arguments: Mapping[str, Any]) -> _Result:
    """Leave `function` as much room as a script's top level would, however deep the caller is.

    This frame is a whole chunk larger than a script's. So it starts a chunk of twice the size, and fills one half.
    """
    return function(**arguments)


call_as_script.__code__ = call_as_script.__code__.replace(
    co_stacksize=_CHUNK_SLOTS + _UNUSED_SLOTS + _SCRIPT_SLOTS - call_as_script.__code__.co_nlocals
)

"""Finds the client's id of a request, which vLLM's front ends wrap in their own."""

import contextlib
import functools
import os
import re
from typing import Any

import psutil

from harness.environment import CLIENT_ID_ARGUMENT

# Around the client's X-Request-Id go a prefix and 8 random digits, and before all that an answer's number if `n` is
# above 1. The Python front end numbers a completion's prompts, and the Rust one only if there are several.
_FROM_PYTHON = re.compile(r"(?:\d+_)?(?:cmpl-(.+?)(?:-0)?|chatcmpl-(.+?))(?:-[0-9a-f]{8})?")
_FROM_RUST = re.compile(r"(?:\d+_)?(?:cmpl-(.+?)|chatcmpl-(.+?))(?:-[0-9a-f]{8})?")


def has_rust_front_end() -> bool:
    return os.environ.get("VLLM_USE_RUST_FRONTEND", "0").strip() not in ("", "0") or _was_started_by_it()


@functools.cache
def _was_started_by_it() -> bool:
    """`vllm-rs serve` starts the engine itself, and sets no variable."""
    with contextlib.suppress(psutil.Error):
        return any(parent.name() == "vllm-rs" for parent in psutil.Process().parents())
    return False


def client_id(request: Any) -> str:
    """Of a `NewRequestData`. Our own client also names it in the body, since a router may replace the header."""
    arguments = getattr(getattr(request, "sampling_params", None), "extra_args", None)
    if arguments and CLIENT_ID_ARGUMENT in arguments:
        return str(arguments[CLIENT_ID_ARGUMENT])
    match = (_FROM_RUST if has_rust_front_end() else _FROM_PYTHON).fullmatch(request.req_id)
    return match[1] or match[2] if match else str(request.req_id)

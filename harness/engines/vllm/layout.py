"""Which vLLM releases the hook understands."""

from collections.abc import Mapping, Sequence
from typing import Any

from harness.engines.layout import KnownLayout

_VLLM = KnownLayout(
    "vLLM",
    oldest=(0, 26),
    newest=(0, 36),
    remedy="Install a release from 0.26 to 0.36 (pip install 'vllm>=0.26,<0.37'), or upgrade harness.",
)
unknown_layout, require = _VLLM.unknown, _VLLM.require
check_version, doubt_about = _VLLM.check_version, _VLLM.doubt_about


def first_argument(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Of a call that we wrap, whatever a release names it. None if it has none."""
    return args[0] if args else next(iter(kwargs.values()), None)

"""Which vLLM releases the hook understands. Another layout is refused, since it could give wrong phases."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from harness.analysis.base.errors import HarnessError

_OLDEST, _NEWEST = (0, 26), (0, 36)
_REMEDY = "Install a release from 0.26 to 0.36 (pip install 'vllm>=0.26,<0.37'), or upgrade harness."


def unknown_layout(detail: object) -> HarnessError:
    return HarnessError(f"This vLLM has a layout that harness does not know: {detail}.", _REMEDY)


def _release(version: str) -> tuple[int, int] | None:
    """A build from source without tags calls itself 0.1.dev..., and is judged by its layout alone."""
    found = re.match(r"(\d+)\.(\d+)\.\d", version)
    return (int(found[1]), int(found[2])) if found else None


def check_version(version: str) -> None:
    if (_release(version) or _OLDEST) < _OLDEST:
        raise HarnessError(f"vLLM {version} is too old: harness needs 0.26 or newer.", _REMEDY)


def doubt_about(version: str) -> str | None:
    """A later release may keep every name that the hook uses, and still mean something else by one."""
    if (_release(version) or _NEWEST) <= _NEWEST:
        return None
    return f"vLLM {version} is newer than any that harness knows, so its recorded steps may be wrong. {_REMEDY}"


def first_argument(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Of a call that we wrap, whatever a release names it. None if it has none."""
    return args[0] if args else next(iter(kwargs.values()), None)


def require(thing: object, *attributes: str) -> None:
    if absent := [name for name in attributes if not hasattr(thing, name)]:
        owner = thing if isinstance(thing, type) else type(thing)
        raise unknown_layout(f"{owner.__name__} has no {', '.join(absent)}")

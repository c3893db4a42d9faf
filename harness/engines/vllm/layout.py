"""Which vLLM releases the hook understands. Another layout is refused, since it could give wrong phases."""

import re

from harness.analysis.base.errors import HarnessError

_OLDEST = (0, 26)
_REMEDY = "Install a release from 0.26 to 0.36 (pip install 'vllm>=0.26,<0.37'), or upgrade harness."


def unknown_layout(detail: object) -> HarnessError:
    return HarnessError(f"This vLLM has a layout that harness does not know: {detail}.", _REMEDY)


def check_version(version: str) -> None:
    """A build from source without tags calls itself 0.1.dev..., and is judged by its layout alone."""
    release = re.match(r"(\d+)\.(\d+)\.\d", version)
    if release and (int(release[1]), int(release[2])) < _OLDEST:
        raise HarnessError(f"vLLM {version} is too old: harness needs 0.26 or newer.", _REMEDY)


def require(thing: object, *attributes: str) -> None:
    if absent := [name for name in attributes if not hasattr(thing, name)]:
        owner = thing if isinstance(thing, type) else type(thing)
        raise unknown_layout(f"{owner.__name__} has no {', '.join(absent)}")

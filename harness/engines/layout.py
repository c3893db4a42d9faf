"""Which releases of an engine our hook understands. Another layout is refused, since it could give wrong phases."""

import re
from typing import NamedTuple

from harness.analysis.base.errors import HarnessError
from harness.steplog.faults import complain


class KnownLayout(NamedTuple):
    engine: str  # as its makers write it
    oldest: tuple[int, ...]
    newest: tuple[int, int]  # with all of its patches
    remedy: str

    def unknown(self, detail: object) -> HarnessError:
        return HarnessError(f"This {self.engine} has a layout that harness does not know: {detail}.", self.remedy)

    def check_version(self, version: str) -> None:
        if (_release(version) or self.oldest) < self.oldest:
            oldest = ".".join(map(str, self.oldest))
            raise HarnessError(f"{self.engine} {version} is too old: harness needs {oldest} or newer.", self.remedy)

    def doubt_about(self, version: str) -> str | None:
        """A later release may keep every name that the hook uses, and still mean something else by one."""
        if _release(version)[:2] <= self.newest:
            return None
        newer = f"{self.engine} {version} is newer than any that harness knows"
        return f"{newer}, so its recorded steps may be wrong. {self.remedy}"

    def require(self, thing: object, *attributes: str) -> None:
        if absent := [name for name in attributes if not hasattr(thing, name)]:
            owner = thing if isinstance(thing, type) else type(thing)
            raise self.unknown(f"{owner.__name__} has no {', '.join(absent)}")


def _release(version: str) -> tuple[int, ...]:
    """Empty for a build from source without tags, 0.1.dev... or 0.0.0..., which is judged by its layout alone."""
    found = re.match(r"(?!0\.0\.0)(\d+)\.(\d+)\.(\d+)", version)
    return tuple(map(int, found.groups())) if found else ()


def report(error: HarnessError) -> None:
    complain(f"{error.cause} It runs on, but its steps are not recorded and get no phases. {error.remedy}")

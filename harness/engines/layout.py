"""Which releases of an engine our hook understands. Another layout is refused, since it could give wrong phases."""

import re
from typing import NamedTuple

from harness.analysis.base.errors import HarnessError
from harness.steplog.faults import complain

LAYOUT_ERRORS = (AttributeError, LookupError, TypeError, ValueError)  # of reading an object that has changed


class KnownLayout(NamedTuple):
    engine: str  # as its makers write it
    oldest: tuple[int, ...]
    remedy: str

    def unknown(self, detail: object) -> HarnessError:
        return HarnessError(f"This {self.engine} has a layout that harness does not know: {detail}.", self.remedy)

    def check_version(self, version: str) -> None:
        """A build from source without tags calls itself 0.1.dev... or 0.0.0..., and is judged by its layout alone."""
        release = re.match(r"(\d+)\.(\d+)\.(\d+)", version)
        if release and (0, 0, 0) < tuple(map(int, release.groups())) < self.oldest:
            oldest = ".".join(map(str, self.oldest))
            raise HarnessError(f"{self.engine} {version} is too old: harness needs {oldest} or newer.", self.remedy)

    def require(self, thing: object, *attributes: str) -> None:
        if absent := [name for name in attributes if not hasattr(thing, name)]:
            owner = thing if isinstance(thing, type) else type(thing)
            raise self.unknown(f"{owner.__name__} has no {', '.join(absent)}")


def report(error: HarnessError) -> None:
    complain(f"{error.cause} Its steps get no phases. {error.remedy}")

"""The protocol that every engine follows, and the table of engines. An engine lives in a worker process."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Protocol, cast

from harness.analysis.base.errors import Notice
from harness.analysis.runfolder.engines import ENGINES

if TYPE_CHECKING:  # vLLM imports this package in each of its processes to find our plugin, so it stays light
    from harness.analysis.runfolder.manifest import EngineInfo
    from harness.analysis.runfolder.profile import Profile
    from harness.analysis.runfolder.records import Generation
    from harness.config.jobs import Job


class Engine(Protocol):
    """Loads its model when it is made. Opens one range per step; the caller opens the scenario's."""

    info: EngineInfo
    warnings: list[Notice]  # appended to as they arise

    def generate(self, job: Job) -> Generation:
        """Run the job, and return once the device has finished it."""

    def capture(self, on: bool) -> None:
        """Call cudaProfilerStart or cudaProfilerStop in the processes that launch kernels."""

    def close(self) -> None: ...


def load_engine(profile: Profile, *, traced: bool) -> Engine:
    """`traced` says that this process and its children run under a profiler."""
    return cast(Engine, importlib.import_module(ENGINES[profile.engine].package).load(profile, traced))

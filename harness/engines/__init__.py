"""The engines: a package each, and a row in `harness.analysis.runfolder.engines`.

Read the protocols here, then `worker` (the process that hosts an engine), then `hf`, the plainest one.
`vllm`, `sglang` and `ollama` are the others. The first two share `plugins` (what a hook is asked for), `layout` (which
releases it understands), `loaded` (what a process says of its model), `sizes` (sums over workers) and `scheduled` (a
generation's window and records).
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Protocol, cast, runtime_checkable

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


@runtime_checkable
class PreparesTracing(Protocol):
    """An engine that works differently in the traced pass."""

    def begin_traced_pass(self) -> None: ...


class EnginePackage(Protocol):
    """An engine's `__init__`. Only an outside server needs the last two, which raise if it cannot be used."""

    def load(self, profile: Profile, traced: bool) -> Engine:
        """Heavy libraries are imported only here."""

    def check_settings(self, profile: Profile) -> None:
        """Raise what can be refused with nothing imported, loaded or contacted."""

    def check(self, profile: Profile, traced: bool) -> str: ...

    def describe_server(self) -> str: ...


def engine_package(name: str) -> EnginePackage:
    return cast(EnginePackage, importlib.import_module(ENGINES[name].package))

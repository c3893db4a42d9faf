"""The protocol that every engine follows, and the table of engines. An engine lives in a worker process."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, cast

from harness.analysis.errors import HarnessError, Notice

if TYPE_CHECKING:  # vLLM imports this package in each of its processes to find our plugin, so it stays light
    from harness.analysis.manifest import EngineInfo
    from harness.analysis.records import Generation
    from harness.settings import Profile, Scenario


class OutOfMemory(HarnessError):
    """One generation did not fit. The engine can still run smaller ones."""


class CellFailed(HarnessError):
    """One cell cannot run (its prompt is too long for the model, say). The engine can still run others."""


@dataclass(frozen=True)
class Job:
    """One generation of one batch."""

    scenario: Scenario
    batch_size: int
    draw: int  # seeds generated prompts; differs between all generations of a run
    turn: int = 0  # which batch of a prompt file this is: the repeat, from 0
    warmup: bool = False
    # A traced window. It starts `skip_tokens` into the output: the prompts are longer by that much, and steps that
    # prefill them are set-up (`Step.setup`, inside a WARMUP range). It may stop after `decode_steps` pure decode steps.
    skip_tokens: int = 0
    decode_steps: int | None = None


class Engine(Protocol):
    """Loads its model when it is made. Opens one range per step; the caller opens the scenario's."""

    info: EngineInfo
    warnings: list[Notice]  # appended to as they arise

    def generate(self, job: Job) -> Generation:
        """Run the job, and return once the device has finished it."""

    def capture(self, on: bool) -> None:
        """Call cudaProfilerStart or cudaProfilerStop in the processes that launch kernels."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class EngineKind:
    module: str  # has `load(profile: Profile, traced: bool) -> Engine`, and imports its libraries only then
    libraries: tuple[str, ...]  # what must be importable
    extra: str | None  # the pip extra that brings them
    windows: bool  # it can start and stop a capture, and run part of a generation


ENGINES = {
    "hf": EngineKind("harness.engines.hf", ("torch", "transformers"), "hf", windows=True),
    "vllm": EngineKind("harness.engines.vllm", ("vllm",), "vllm", windows=True),
    "ollama": EngineKind("harness.engines.ollama", (), None, windows=False),
}


def load_engine(profile: Profile, *, traced: bool) -> Engine:
    """`traced` says that this process and its children run under a profiler."""
    return cast(Engine, importlib.import_module(ENGINES[profile.engine].module).load(profile, traced))

"""What the worker that hosts an engine is asked, what it answers, and the ways in which a job can fail alone."""

from dataclasses import dataclass
from typing import Any

from harness.analysis.base.errors import HarnessError, Notice
from harness.analysis.runfolder.cell import CellId
from harness.analysis.runfolder.profile import Profile, Scenario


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

    @property
    def cell(self) -> CellId:
        return CellId(self.scenario.name, self.batch_size)


@dataclass(frozen=True)
class LoadEngine:
    profile: Profile
    traced: bool  # the worker and its children run under a profiler


class StartCapture:
    """Open nsys's capture window. It closes as the worker ends."""


class BeginTracedPass:
    """An engine that was loaded for the timed pass goes on to the traced one."""


WorkerRequest = LoadEngine | BeginTracedPass | StartCapture | Job


@dataclass(frozen=True)
class WorkerReply:
    result: Any  # an EngineInfo for LoadEngine and a Generation for a Job, or the HarnessError
    warnings: list[Notice]  # all that the engine has raised so far

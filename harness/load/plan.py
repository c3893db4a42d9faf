"""The loads that a run's settings call for, and what their requests are made from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from harness.analysis.runfolder.load import LoadEntry
from harness.analysis.runfolder.manifest import Manifest
from harness.analysis.traffic.entries import add_load, first_loads
from harness.analysis.traffic.source import Calibrating, TrafficSource, traffic_source
from harness.config.promptentry import Prompt
from harness.config.promptfile import PromptFile
from harness.load.inputs import read_inputs
from harness.load.settings import LoadSettings


@dataclass(frozen=True)
class Plan:
    settings: LoadSettings
    prompt_file: PromptFile | None
    traffic: TrafficSource

    @classmethod
    def of(cls, settings: LoadSettings) -> Self:
        """Reads the user's files, so that a bad one is refused before a server is started."""
        return cls(*read_inputs(settings))

    @property
    def prompts(self) -> Sequence[Prompt]:
        return self.prompt_file.prompts if self.prompt_file else ()

    @property
    def has_turns(self) -> bool:
        if self.prompts:
            return any(prompt.later for prompt in self.prompts)
        if replay := self.traffic.replay:
            return replay.traffic.requests > len(replay.traffic.numbers)
        return bool(self.settings.turns and self.settings.turns.most > 1)

    def first_loads(self) -> list[LoadEntry]:
        loads = first_loads(self.settings)
        if isinstance(self.traffic, Calibrating):
            for name, traffic in self.traffic.loads:
                add_load(loads, concurrency=traffic.concurrency)["name"] = name
        for load in loads:
            load["traced"] = "pending" if self.settings.nsys else None
        return loads

    def fitted_to(self, run: Manifest) -> Self:
        """A calibration follows the limits of the run's engine, which are known once it has started."""
        if not self.settings.calibrate:
            return self
        fitted = replace(self, traffic=traffic_source(self.settings, run))
        for load in run["load"]["loads"]:
            load["concurrency"] = fitted.traffic.timed(load).concurrency
        return fitted

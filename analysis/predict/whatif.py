"""The short way in: fit a run, then get the rows and the capacity that other settings and traffic would have."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from harness.analysis.evidence.inputs import find_inputs
from harness.analysis.evidence.options import Options
from harness.analysis.evidence.reading import Evidence, read_evidence
from harness.analysis.predict.changes import GivenValue, with_changes
from harness.analysis.predict.coverage import UnseenKind
from harness.analysis.predict.loadrun import SimulatedLoad, as_evidence, timed_requests
from harness.analysis.predict.model import ServerModel, fit_model
from harness.analysis.predict.plan import TrafficPlan
from harness.analysis.predict.router import Router
from harness.analysis.predict.samples import RunSamples
from harness.analysis.predict.settings import CannotSimulate, EngineSettings
from harness.analysis.predict.simulation import simulate
from harness.analysis.predict.traced_draft import TracedDraft
from harness.analysis.runfolder.folder import RunFolder
from harness.analysis.runfolder.load import LoadEntry
from harness.analysis.runfolder.manifest import run_kind
from harness.analysis.schema.serving import Capacity, Load, Slo
from harness.analysis.serving.capacity_search import MOST_PROBES, CapacitySearch, Tried
from harness.analysis.serving.results import ServingAnalysis
from harness.analysis.serving.run import analyze_loads
from harness.analysis.traffic.arrivals import Traffic

KEPT_REQUESTS = 5_000  # a load of up to this many has all its steps analyzed


@dataclass(frozen=True)
class FittedRun:
    samples: RunSamples
    serving: ServingAnalysis  # as measured
    model: ServerModel

    @classmethod
    def of(cls, evidence: Evidence, serving: ServingAnalysis | None, traced: TracedDraft | None = None) -> Self:
        """Raises CannotSimulate. For several runs, give `fit_model` the `samples` of each."""
        samples = replace(RunSamples.of(evidence, serving), traced_draft=traced)
        assert serving
        return cls(samples, serving, fit_model([samples]))

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls.of(*read_loads(folder))


def read_loads(
    folder: Path, options: Options | None = None, *, brief: bool = False
) -> tuple[Evidence, ServingAnalysis | None]:
    """A run without its traces, which no prediction needs. The analysis is None unless it is of a server."""
    if not RunFolder(folder).exists():
        raise CannotSimulate(f"{folder} is not a run folder.", "Give a folder that `harness load` wrote.")
    evidence = read_evidence(replace(find_inputs([folder], options or Options()), traces=()))
    run = evidence.inputs.manifest
    return evidence, analyze_loads(evidence, run, brief=brief) if run and run_kind(run) == "load" else None


@dataclass(frozen=True)
class PredictedRows:
    """Without causes, and with intervals that leave the model's error out."""

    loads: list[Load]
    capacity: Capacity | None
    unseen: tuple[UnseenKind, ...]  # kinds of step that no fitted run showed. With any, there are no loads


@dataclass(frozen=True)
class WhatIf:
    """A server that may never have run."""

    model: ServerModel
    changes: Mapping[str, GivenValue] = field(default_factory=dict)  # to `model.settings`, by its engine's flags
    slo: Slo | None = None  # None is that of the model's run
    replicas: int = 1
    router: Router = "round-robin"
    keeps_steps: bool = False  # of the loads that are small enough

    @property
    def settings(self) -> EngineSettings:
        """Raises UnknownSetting, RefusedSettings or CannotSimulate."""
        return with_changes(self.model.settings, self.changes)

    @property
    def judged_by(self) -> Slo | None:
        recorded = self.model.run["load"]["settings"]["slo"]
        return self.slo or (Slo.from_recorded(recorded) if recorded else None)

    def rows(self, plan: TrafficPlan) -> PredictedRows:
        loads = self.simulate(plan)
        if unseen := unseen_kinds(loads):
            return PredictedRows([], None, unseen)
        evidence = self.evidence(plan, loads)
        assert evidence.inputs.manifest
        serving = analyze_loads(evidence, evidence.inputs.manifest).for_summary()
        return PredictedRows(serving["loads"], serving["capacity"], ())

    def simulate(self, plan: TrafficPlan) -> list[SimulatedLoad]:
        """The plan's loads, then the probes of its search for the capacity."""
        loads = [self.simulate_load(plan, entry) for entry in plan.loads]
        if not plan.settings.find_capacity:
            return loads
        entries = list(plan.loads)
        tried = [self.tried(plan, load) for load in loads if load.entry["rate"]]
        while len(entries) < len(plan.loads) + MOST_PROBES:
            if not (probe := CapacitySearch(tried, plan.settings, plan.replay_rate).next_probe()):
                break
            loads.append(self.simulate_load(plan, probe.add_to(entries)))
            tried.append(self.tried(plan, loads[-1]))
        return loads

    def simulate_load(self, plan: TrafficPlan, entry: LoadEntry) -> SimulatedLoad:
        traffic = plan.traffic(entry)
        keep_steps = self.keeps_steps and self.replicas == 1 and _is_short(traffic)
        model = self.model.for_load(entry["start_ns"])
        simulation = simulate(
            model, traffic, self.settings, replicas=self.replicas, router=self.router, keep_steps=keep_steps
        )
        return SimulatedLoad(entry, simulation)

    def tried(self, plan: TrafficPlan, load: SimulatedLoad) -> Tried:
        """As the analysis will judge it."""
        assert self.judged_by
        return Tried.of(timed_requests(load), self.judged_by, plan.settings.seed)

    def evidence(self, plan: TrafficPlan, loads: Sequence[SimulatedLoad], label: str = "predicted") -> Evidence:
        run = self.model.run
        evidence = as_evidence(loads, label, plan.recorded(run["load"]["settings"], self.judged_by))
        assert evidence.inputs.manifest
        evidence.inputs.manifest["predicted_from"] = run["label"] or run["name"]
        return evidence


def _is_short(traffic: Traffic) -> bool:
    """By a guess, where its conversations differ in their turns."""
    return len(traffic.numbers) * (1 + len(traffic.shape(0).later)) <= KEPT_REQUESTS


def unseen_kinds(loads: Sequence[SimulatedLoad]) -> tuple[UnseenKind, ...]:
    return tuple(dict.fromkeys(kind for load in loads for kind in load.simulation.coverage.unseen))

"""A measured server of several replicas, as a model sees it: so many alike, each a sample of one, behind a router."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from harness.analysis.base.stats import total
from harness.analysis.evidence.reading import Evidence
from harness.analysis.powerlog.model import PowerLog
from harness.analysis.predict.router import Router
from harness.analysis.predict.settings import CannotSimulate
from harness.analysis.runfolder.manifest import EngineInfo, Manifest, limits_of
from harness.analysis.runfolder.replicas import replicas_at
from harness.analysis.serving.replica_joules import log_of_gpus, sharers_by_gpus
from harness.analysis.serving.replicas import ServedSteps
from harness.analysis.serving.results import LoadAnalysis, ServingAnalysis

_LOAD_ONE = "Load one replica, and predict more with --replicas."
_IN_TURN = 0.9  # of the requests, which went where the one a round before them did
_FEWEST_TURNS = 10


@dataclass(frozen=True)
class Fleet:
    evidence: Evidence
    run: Manifest
    engines: dict[int, EngineInfo | None]  # by replica

    @classmethod
    def of(cls, evidence: Evidence, run: Manifest, serving: ServingAnalysis) -> Self:
        """Raises CannotSimulate unless the replicas are alike."""
        for load in serving.loads:
            _refuse_handovers(load)
        engines = replicas_at(run, evidence.inputs.folder, max(load.requests.origin_ns for load in serving.loads))
        if len({(limits.slots, limits.token_budget) for limits in map(limits_of, engines.values())}) > 1:
            raise CannotSimulate("The replicas differ in their slots or token budgets.", _LOAD_ONE)
        return cls(evidence, run, engines)

    @property
    def one_replica(self) -> Manifest:
        """The run as if it had only its first."""
        if len(self.engines) == 1:
            return self.run
        engine, gpus = next(iter(self.engines.values())), self.run["gpus"]
        own = [gpu for gpu in gpus if engine and gpu["uuid"] in (engine["gpu_uuids"] or ())]
        return {**self.run, "engine": engine, "gpus": own or gpus[: -(-len(gpus) // len(self.engines))], "replicas": []}

    @property
    def idle_w(self) -> float | None:
        if len(self.engines) == 1:
            return self.evidence.idle_w
        if (given_w := self.evidence.inputs.options.idle_w) is not None:
            return given_w / len(self.engines)
        return total(gpu["idle_w"] for gpu in self.one_replica["gpus"])

    def log_of(self, load: LoadAnalysis, replica: int) -> PowerLog | None:
        """The power of its GPUs, if it has them to itself."""
        log = self.evidence.log
        if not log or len(self.engines) == 1:
            return log
        engines = replicas_at(self.run, self.evidence.inputs.folder, load.requests.origin_ns)
        own = next((uuids for uuids, sharers in sharers_by_gpus(engines).items() if sharers == [replica]), None)
        return log_of_gpus(log, own, self.run["gpus"]) if own else None


def _refuse_handovers(load: LoadAnalysis) -> None:
    if load.steps and load.steps.hands_over:
        raise CannotSimulate("Separate servers for prefill and decode are not simulated.", _LOAD_ONE)


def replicas_of(load: LoadAnalysis) -> int:
    return len(load.row["replicas"] or ()) or 1


def router_of(load: LoadAnalysis) -> Router:
    """The simulated router that is most like the one that served it. Raises CannotSimulate."""
    _refuse_handovers(load)
    replicas = replicas_of(load)
    if not load.steps or not 1 < replicas < len(load.steps.replica):
        return "round-robin"
    if _is_sticky(load.steps):
        return "sticky"
    went_to = load.steps.replica
    return "round-robin" if np.mean(went_to[replicas:] == went_to[:-replicas]) >= _IN_TURN else "least-loaded"


def _is_sticky(steps: ServedSteps) -> bool:
    """Whether later turns went where the turns before them did."""
    turns = stayed = 0
    for timed in (one.requests for one in steps.replicas):
        before = timed.numbers("request")[timed.numbers("turn") > 1] - 1
        turns, stayed = turns + len(before), stayed + int(np.isin(before, timed.numbers("request")).sum())
    return turns >= _FEWEST_TURNS and stayed >= _IN_TURN * turns

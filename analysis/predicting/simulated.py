"""A prediction before its analysis, which simulates each piece of its advice."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from harness.analysis.diagnosis.advice.effect import Baseline, EffectPredictor
from harness.analysis.diagnosis.payoff import guarded
from harness.analysis.diagnosis.run import Simulator
from harness.analysis.evidence.reading import Evidence
from harness.analysis.pipeline import AnalysisResult, analyze_evidence
from harness.analysis.predict.payoff import requests_to_weigh, weigh
from harness.analysis.predict.stretch import StudiedLoad
from harness.analysis.predict.whatif import WhatIf
from harness.analysis.schema.diagnosis import Advice, SettingValue
from harness.analysis.schema.payoff import Payoff
from harness.analysis.schema.prediction import KeptEffect, PredictionRecord


@dataclass(frozen=True)
class SimulatedAnswer:
    evidence: Evidence
    server: WhatIf
    loads: Sequence[StudiedLoad]

    @property
    def record(self) -> PredictionRecord:
        assert self.evidence.prediction
        return self.evidence.prediction

    def analyzed(self) -> AnalysisResult:
        """The effects and payoffs go into the record, so that a saved prediction opens with the same findings."""
        predictor = EffectPredictor(self._baseline, self.server.judged_by)

        def with_effect(advice: Advice, load_name: str, wanted: Mapping[str, SettingValue]) -> Advice:
            advice = predictor.with_effect(advice, load_name, wanted)
            predicted, why_not = advice["predicted"], advice["why_not_predicted"]
            kept = KeptEffect(load=load_name, settings=dict(wanted), predicted=predicted, why_not_predicted=why_not)
            self.record["effects"].append(kept)
            return advice

        def payoff_of(load_name: str) -> Payoff:
            return self.record.setdefault("payoffs", {}).setdefault(load_name, guarded(self._payoff, load_name))

        return analyze_evidence(self.evidence, lambda _: Simulator(with_effect, payoff_of))

    def _payoff(self, load_name: str) -> Payoff:
        baseline = self._baseline(load_name)
        whole, traffic = baseline.simulation, baseline.traffic
        count = requests_to_weigh(whole.latencies, whole.duration_s, float(whole.requests.output_tokens.mean()))
        numbers = traffic.numbers[: min(math.ceil(count / whole.requests.turns.mean()), len(whole.requests.openings_s))]
        start = replace(traffic, numbers=numbers, duration_s=math.inf)
        return weigh(whole.model, whole.settings, start)

    def _baseline(self, load_name: str) -> Baseline:
        """The requests that the load's causes are from."""
        [load] = [load for load in self.loads if load.whole.entry["name"] == load_name]
        simulation = load.simulation
        server = replace(self.server, model=simulation.model, replicas=len(simulation.replicas))
        return Baseline(server, load.traffic, simulation, simulation.latencies)

"""Answers a question: fits its run, searches, simulates, and analyzes the simulation as a load run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from harness.analysis.base.errors import HarnessError, UsageError
from harness.analysis.base.text import listed
from harness.analysis.energy.money import run_prices
from harness.analysis.evidence.options import Options
from harness.analysis.evidence.reading import Evidence, Progress
from harness.analysis.pipeline import AnalysisResult, analyze_evidence, traced_phases
from harness.analysis.predict.beyond import beyond_measured
from harness.analysis.predict.changes import GivenValue, RefusedSettings, by_name, own_name, read_setting
from harness.analysis.predict.client import RequestTooLong
from harness.analysis.predict.coverage import UnseenKind
from harness.analysis.predict.engines import settings_of
from harness.analysis.predict.fleet import Fleet, replicas_of, router_of
from harness.analysis.predict.heldout import HeldOutError
from harness.analysis.predict.loadrun import SimulatedLoad, as_evidence
from harness.analysis.predict.model import subject_of
from harness.analysis.predict.plan import TrafficPlan, source_of
from harness.analysis.predict.prefill_price import prefill_price
from harness.analysis.predict.searches import NeverEnough, capacity_bounds, capacity_of, fewest_replicas, replica_bounds
from harness.analysis.predict.settings import CannotSimulate
from harness.analysis.predict.stretch import StudiedLoad
from harness.analysis.predict.traced_draft import traced_draft
from harness.analysis.predict.whatif import FittedRun, WhatIf, read_loads, unseen_kinds
from harness.analysis.predicting import grid
from harness.analysis.predicting.check import check
from harness.analysis.predicting.limits import (
    UnseenSteps,
    changed_command,
    check_model_length,
    check_not_overridden,
    differing,
)
from harness.analysis.predicting.question import Question
from harness.analysis.predicting.simulated import SimulatedAnswer
from harness.analysis.predicting.traffic import asked_traffic
from harness.analysis.runfolder.manifest import is_predicted
from harness.analysis.schema.prediction import GridSetting, Prediction, PredictionRecord
from harness.analysis.schema.serving import Slo
from harness.analysis.serving.results import ServingAnalysis

_MOST_NAMED = 4


class AnsweredQuestion(NamedTuple):
    result: AnalysisResult
    failure: HarnessError | None = None  # of a part of the question, which has no figure


def answer(question: Question, progress: Progress | None = None) -> AnsweredQuestion:
    """Raises HarnessError where it can give no figure at all."""
    say = progress or (lambda *_: None)
    say("Fitting", 0.0)
    options = Options(slo=question.slo, slo_share=question.slo_share)
    evidence, serving = read_loads(question.run, Options() if question.check else options, brief=True)
    fitted = _fitted(question.run, evidence, serving)
    source = source_of(fitted.model.run, question.run)
    name = evidence.inputs.label
    if question.check:
        return _Predictor(question, name, fitted, HeldOutError.of(fitted, source)).check(options)
    slo = _slo(question, fitted)
    plan = asked_traffic(question, fitted, source)
    names = [own_name(fitted.model.settings, name) for name in (*question.changes, *question.vary)]
    changes = dict(read_setting(*change) for change in question.changes.items())
    check_not_overridden(names, fitted.model.settings)
    measured = max(fitted.serving.loads, key=replicas_of)
    replicas, router = question.replicas or replicas_of(measured), question.router or router_of(measured)
    server = WhatIf(fitted.model, changes, slo, replicas, router)
    predictor = _Predictor(question, name, fitted, HeldOutError.of(fitted, source))
    if question.vary:
        return AnsweredQuestion(predictor.best_of_grid(server, plan, say).analyzed())
    say("Simulating", 0.0)
    return AnsweredQuestion(predictor.predict(server, plan).analyzed())


def _fitted(folder: Path, evidence: Evidence, serving: ServingAnalysis | None) -> FittedRun:
    """Traces are read only for the cost of a draft that the steps do not show."""
    fitted = FittedRun.of(evidence, serving)
    drafting = fitted.model.drafting
    if not (drafting and drafting.basis in ("counted", "assumed") and fitted.model.run["traces"]):
        return fitted
    try:
        return FittedRun.of(evidence, serving, traced_draft(traced_phases([folder])))
    except HarnessError:  # a damaged trace costs only that
        return fitted


def _slo(question: Question, fitted: FittedRun) -> Slo | None:
    if not fitted.serving.slo and (question.find_capacity or question.find_replicas):
        flag = "--find-capacity" if question.find_capacity else "--find-replicas"
        raise UsageError(f"{flag} needs an SLO, and the run has none.", "Add --slo ttft=200,tpot=20.")
    return fitted.serving.slo


@dataclass(frozen=True)
class _Predictor:
    question: Question
    run_name: str
    fitted: FittedRun
    error: HeldOutError

    def predict(self, server: WhatIf, plan: TrafficPlan, *, with_bounds: bool = True) -> SimulatedAnswer:
        """Raises UnseenSteps. `with_bounds` adds the searches at either end of the model's error."""
        check_model_length(server.model, server.settings)
        if self.question.find_replicas:
            server = replace(server, replicas=self._fewest_replicas(server, plan))
        loads = replace(server, keeps_steps=True).simulate(plan)
        self._require_seen(server, loads)
        simulated = self._simulated(server, plan, loads)
        sizes = (self.error.size.for_steps_of(load.simulation) for load in loads)
        size = max(sizes, key=lambda one: one.times)
        if with_bounds and self.question.find_replicas:
            simulated.record["replicas"] = replica_bounds(server, plan, size)
        if with_bounds and self.question.find_capacity:
            simulated.record["capacity"] = capacity_bounds(server, plan, capacity_of(server, plan, loads), size)
        return simulated

    def best_of_grid(self, server: WhatIf, plan: TrafficPlan, progress: Progress) -> SimulatedAnswer:
        def varied(settings: Mapping[str, GivenValue]) -> WhatIf:
            return replace(server, changes={**server.changes, **settings})

        every = grid.grid_settings(self.question.vary)
        rows, failures = list[GridSetting](), list[HarnessError]()
        for number, settings in enumerate(every):
            progress("Simulating", number / len(every))
            try:
                summary = analyze_evidence(self.predict(varied(settings), plan, with_bounds=False).evidence).summary
                rows.append(grid.predicted_setting(settings, summary, of_search=self.question.find_capacity))
            except (UnseenSteps, RefusedSettings, CannotSimulate, NeverEnough, RequestTooLong) as error:
                rows.append(grid.without_figure(settings, str(error)))
                failures.append(error)
        if len(failures) == len(every):
            raise failures[0]
        order = sorted(range(len(rows)), key=lambda at: grid.best_first(rows[at]))
        best = self.predict(varied(every[order[0]]), plan)
        best.record["prediction"]["grid"] = [rows[at] for at in order]
        return best

    def check(self, options: Options) -> AnsweredQuestion:
        """The loads that need an unseen kind of step are left out, and named in the failure."""
        folder, model = self.question.check, self.fitted.model
        assert folder
        evidence, measured = read_loads(folder, options)
        other = evidence.inputs.manifest
        if not (other and measured and any(load.row["completed"] for load in measured.loads)) or is_predicted(other):
            raise HarnessError(f"{folder} has no measured load.", "Give --check a folder that `harness load` wrote.")
        settings = settings_of(other)
        one_replica = Fleet.of(evidence, other, measured).one_replica
        if subject_of(one_replica) != subject_of(model.run):
            raise UsageError(f"{folder} is of another model, engine or GPU.", "Check against a run of the same ones.")
        widest = max(measured.loads, key=replicas_of)
        of_other = replace(model, run=one_replica, settings=settings)
        server = WhatIf(of_other, {}, measured.slo, replicas_of(widest), router_of(widest), keeps_steps=True)
        plan = TrafficPlan.of_run(other, measured, folder=folder)
        loads = server.simulate(plan)
        seen = [load for load in loads if not load.simulation.coverage.unseen]
        failure: HarnessError | None = None
        if kinds := unseen_kinds(loads):
            failure = self._unseen(server, kinds)
            if not seen:
                raise failure
            names = listed([load.entry["name"] for load in loads if load.simulation.coverage.unseen], _MOST_NAMED)
            failure = HarnessError(f"{names}: {failure.cause}", failure.remedy)
        predicted = self._simulated(server, plan, seen)
        rows = analyze_evidence(predicted.evidence).summary["loads"]
        predicted.record["prediction"]["check"] = check(str(folder), rows, [load.row for load in measured.loads])
        return AnsweredQuestion(predicted.analyzed(), failure)

    def _fewest_replicas(self, server: WhatIf, plan: TrafficPlan) -> int:
        try:
            return fewest_replicas(server, plan)
        except NeverEnough as error:
            self._require_seen(server, [error.missed])
            raise

    def _require_seen(self, server: WhatIf, loads: Sequence[SimulatedLoad]) -> None:
        if kinds := unseen_kinds(loads):
            raise self._unseen(server, kinds)

    def _unseen(self, server: WhatIf, kinds: Sequence[UnseenKind]) -> UnseenSteps:
        model = self.fitted.model
        return UnseenSteps(kinds, model, server.settings, server.changes or differing(server.settings, model.settings))

    def _simulated(self, server: WhatIf, plan: TrafficPlan, loads: Sequence[SimulatedLoad]) -> SimulatedAnswer:
        question = self.question
        studied = [StudiedLoad.of(load, plan.traffic(load.entry), server, self.error.size) for load in loads]
        wholes = [load.whole if load.is_whole else load.without_steps for load in studied]
        evidence = server.evidence(plan, wholes, question.label or f"predicted from {self.run_name}")
        run = evidence.inputs.manifest
        assert run
        run["command_line"], run["predicted_from"] = list(question.command_line), self.run_name
        prices, settings = run_prices(question.prices, run), run["load"]["settings"]
        settings["gpu_hour_price"], settings["kwh_price"] = prices["gpu_hour_price"], prices["kwh_price"]
        if settings["command"]:
            settings["command"] = changed_command(server.model.run, server.changes)
        if not evidence.step_logs:
            stretches = as_evidence([load.with_steps for load in studied], evidence.inputs.label, settings)
            evidence.stretches = replace(stretches, log=None)
        evidence.prediction = PredictionRecord(
            prediction=self._described(server, studied),
            margins={load.whole.entry["name"]: load.margins for load in studied},
            requests_given=plan.is_given,
            replicas_given=question.replicas is not None,
            capacity=None,
            replicas=None,
            effects=[],
            prefill_price=prefill_price(server.model),
        )
        return SimulatedAnswer(evidence, server, studied)

    def _described(self, server: WhatIf, loads: Sequence[StudiedLoad]) -> Prediction:
        return {
            "from": str(self.question.run),
            "settings": dict(by_name(server.settings)),
            "changed": differing(server.settings, self.fitted.model.settings),
            "replicas": server.replicas,
            "router": server.router if server.replicas > 1 else None,
            "held_out_error": self.error.mean,
            "held_out_loads": self.error.loads,
            "beyond_measured": beyond_measured(load.whole.simulation.coverage for load in loads),
            "causes_from_stretch": [load.whole.entry["name"] for load in loads if not load.is_whole],
            "stalls_left_out": sum(len(load.row["stalls"] or ()) for load in self.fitted.serving.loads),
            "grid": [],
            "check": None,
        }

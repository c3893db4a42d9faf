"""Settings that differ only in what can be simulated, and one model that is fitted to the trials among them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from harness.analysis.base.errors import UsageError
from harness.analysis.predict.changes import RefusedSettings
from harness.analysis.predict.model import fit_model
from harness.analysis.predict.plan import TrafficPlan
from harness.analysis.predict.settings import MEASURE_IT, CannotSimulate, EngineSettings
from harness.analysis.predict.whatif import FittedRun
from harness.analysis.schema.tuning import TuneGoal
from harness.analysis.tuning.forecast import Forecaster
from harness.analysis.tuning.goals import GOALS
from harness.analysis.tuning.outlook import Outlook
from harness.analysis.tuning.prospects import Anchor, Odds, Prospect
from harness.tune.flags import SplitCommand
from harness.tune.subjects import ServerSubject

_FELL_SHORT = 1.05  # the least strain of a trial that fell short in a fresh run


@dataclass(frozen=True)
class FittedTrial:
    name: str
    command: SplitCommand
    run: FittedRun
    predicted: float | None  # before it ran
    is_whole: bool  # it was not dropped


class Family:
    def __init__(
        self, subject: ServerSubject, goal: TuneGoal, trials: Sequence[FittedTrial], *, queue_counts: bool
    ) -> None:
        """The trials are in the order in which they ran. Raises HarnessError if they cannot be simulated."""
        self._trials, self._goal = trials, goal
        model = fit_model([trial.run.samples for trial in trials])
        plan = _traffic_plan(subject, trials)
        self._forecaster = Forecaster(model, plan, subject.slo, subject.prices, queue_counts=queue_counts)
        self._outlooks: dict[EngineSettings, Outlook] = {}
        self.anchors = {
            trial.name: Anchor(
                trial.name,
                Outlook.of(trial.run.serving, queue_counts=queue_counts),
                self._outlook(trial.run.samples.settings),
                trial.predicted,
            )
            for trial in trials
        }
        for anchor in self.anchors.values():
            if anchor.simulated.score.figures[goal] is None or anchor.measured.score.figures[goal] is None:
                raise CannotSimulate(f"{anchor.name} has no figure for {GOALS[goal].name}.", MEASURE_IT)

    def prospect(self, command: SplitCommand, fell_short: Collection[str]) -> Prospect | None:
        """None if only a run can tell. Raises RefusedSettings. `fell_short` names trials, by their fresh runs."""
        if not (settings := self._engine_settings(command)):
            return None
        alike = [trial for trial in self._trials if trial.run.samples.settings.enforce_eager == settings.enforce_eager]
        # enforce-eager also turns off torch.compile, whose gain is not modelled. On a GPU, losing it only costs.
        if not alike and not (settings.enforce_eager and settings.on_gpu):
            return None
        try:
            outlook = self._outlook(settings)
        except UsageError as error:  # of a request that is too long, as the trials' own settings took them all
            raise RefusedSettings(error.cause, error.remedy) from error
        anchors = [self.anchors[trial.name] for trial in alike or self._trials]
        anchors = [_as_short(anchor) if anchor.name in fell_short else anchor for anchor in anchors]
        return Odds(self._goal).prospect(outlook, anchors)

    def _outlook(self, settings: EngineSettings) -> Outlook:
        if settings not in self._outlooks:
            self._outlooks[settings] = self._forecaster.outlook(settings)
        return self._outlooks[settings]

    def _engine_settings(self, command: SplitCommand) -> EngineSettings | None:
        for trial in self._trials:
            try:
                return command.engine_settings(trial.command, trial.run.samples.settings)
            except RefusedSettings:
                raise
            except (CannotSimulate, UsageError):  # the engine may read a value that we cannot
                continue
        return None


def _as_short(anchor: Anchor) -> Anchor:
    measured = anchor.measured
    if measured.slo_strain:
        return replace(anchor, measured=replace(measured, slo_strain=max(measured.slo_strain, _FELL_SHORT)))
    return replace(anchor, measured=replace(measured, overload=max(measured.overload, _FELL_SHORT)))


def _traffic_plan(subject: ServerSubject, trials: Sequence[FittedTrial]) -> TrafficPlan:
    """Only a run tells the lengths of a file's prompts, and the loads of a calibration."""
    load = subject.load
    if not (load.prompt_file or load.calibrate):
        return TrafficPlan.of(load)
    whole = next((trial.run for trial in trials if trial.is_whole), None)
    if load.find_capacity or not whole:
        raise CannotSimulate("No run has sent this file's prompts at the rates that are needed.", MEASURE_IT)
    return TrafficPlan.of_run(whole.samples.run, whole.serving)

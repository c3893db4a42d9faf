"""Ranks the settings that have not run, by models of the trials that have, and says which to run next."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from harness.analysis.base.errors import HarnessError, UsageError
from harness.analysis.predict.changes import RefusedSettings
from harness.analysis.predict.whatif import FittedRun
from harness.analysis.runfolder.files import SERVER_STEPS
from harness.analysis.schema.tuning import Predicted, RuledOut, RuledOutCause, Trial, TuneGoal
from harness.analysis.tuning import choice
from harness.analysis.tuning.prospects import Bar, Odds, Prospect, strain_of
from harness.tune.family import Family, FittedTrial
from harness.tune.flags import PREFIX_CACHING, SplitCommand
from harness.tune.journal import Journal
from harness.tune.space import Setting, grid
from harness.tune.subjects import ServerSubject, Subject

_FamilyKey = tuple[str, ...]


@dataclass
class Ranking:
    """Of the settings that have not run, by name."""

    to_run: list[str] = field(default_factory=list)  # before the rest are ranked again
    ruled_out: dict[str, RuledOut] = field(default_factory=dict)
    values: dict[str, float] = field(default_factory=dict)  # the goal's, where one can be predicted
    has_model: bool = False


def fewest_trials(subject: Subject) -> int:
    """Each family of the grid needs one, and nothing of a profile can be predicted."""
    candidates = grid(subject.axes)
    if not isinstance(subject, ServerSubject):
        return len(candidates)
    return len({_split(subject, one.setting).family for one in candidates})


def _split(subject: ServerSubject, setting: Setting) -> SplitCommand:
    """A run without a prefix cache does not show what a file's prompts have in common."""
    unsimulated = PREFIX_CACHING if subject.load.prompt_file or subject.load.calibrate else ()
    return SplitCommand.of(subject.command(setting), unsimulated)


class Ranker:
    def __init__(self, subject: ServerSubject, goal: TuneGoal, journal: Journal) -> None:
        self._subject, self._goal, self._journal, self._odds = subject, goal, journal, Odds(goal)
        self.obstacle: str | None = None  # why the baseline's steps gave no model
        self._runs: dict[str, FittedRun] = {}
        self._families: dict[tuple[str, ...], Family | HarnessError] = {}  # by their trials' names
        self._strains: dict[str, float] = {}  # measured, by trial

    def rank(
        self,
        trials: Sequence[Trial],
        settings: Mapping[str, Setting],
        waiting: Sequence[str],
        fell_short: Collection[str],
    ) -> Ranking:
        """`waiting` has the least change from the baseline first. `fell_short` names trials, by their fresh runs."""
        if not (reference := choice.reference_trial(trials)):
            return Ranking(list(waiting[:1]))
        if not (self._journal.folder / reference["run"] / SERVER_STEPS).exists():
            return Ranking(list(waiting))
        commands = {name: _split(self._subject, setting) for name, setting in settings.items()}
        families = self._fit(trials, reference, commands, waiting)
        contenders = [trial for trial in trials if trial["ranked"] and trial["name"] not in fell_short]
        bar, ranking = (
            self._bar(contenders),
            Ranking(has_model=any(isinstance(one, Family) for one in families.values())),
        )
        hopeful: dict[str, Prospect] = {}
        unknown: dict[_FamilyKey, list[str]] = {}
        for name in waiting:
            setting, command = settings[name], commands[name]
            try:
                prospect = self._prospect(command, families.get(command.family), reference, fell_short)
            except RefusedSettings as refusal:
                ranking.ruled_out[name] = self._row(setting, "refused", error=refusal.cause)
                continue
            if prospect and not prospect.is_guess:
                ranking.values[name] = prospect.value
            if prospect and (cause := self._odds.ruled_out(prospect, bar)):
                ranking.ruled_out[name] = self._row(setting, cause, ranking.values.get(name), prospect.twin)
            elif prospect:
                hopeful[name] = prospect
            else:
                unknown.setdefault(command.family, []).append(name)

        if hopeful:
            ranking.to_run = [self._odds.likeliest(hopeful)]
        else:
            leading = commands[(choice.leader(contenders, self._goal) or reference)["name"]]
            needed = {
                name for key, names in unknown.items() for name in _needed(names, families.get(key), commands, leading)
            }
            ranking.to_run = [name for name in waiting if name in needed]
        if isinstance(failure := families.get(commands[reference["name"]].family), HarnessError):
            self.obstacle = failure.cause
        return ranking

    def _fit(
        self, trials: Sequence[Trial], reference: Trial, commands: Mapping[str, SplitCommand], waiting: Collection[str]
    ) -> dict[_FamilyKey, Family | HarnessError]:
        """Each family that has run and has settings left. On the way, each trial without a prediction gets one."""
        turns = list(self._journal.ends)
        members: dict[_FamilyKey, list[Trial]] = {}
        for trial in sorted(trials, key=lambda trial: turns.index(trial["run"])):
            is_whole_work = trial["status"] in ("done", "dropped") and trial["flaw"] != "less_work"
            if is_whole_work and choice.same_hardware(trial, reference) and trial["value"] is not None:
                members.setdefault(commands[trial["name"]].family, []).append(trial)
        unfinished = {commands[name].family for name in waiting}
        families = {}
        for key, own in members.items():
            unpredicted = [trial for trial in own if trial["name"] not in self._journal.predictions]
            if key in unfinished:
                families[key] = self._family(own, reference, commands)
                self._note_fits(unpredicted, families[key])
                continue
            for trial in unpredicted:  # one at a time, as a run's steps take much memory
                self._note_fits([trial], self._family([trial], reference, commands))
                self._forget([trial], reference)
            self._forget(own, reference)
        return families

    def _forget(self, trials: Sequence[Trial], reference: Trial) -> None:
        self._families.pop(tuple(trial["name"] for trial in trials), None)
        for trial in trials:
            if trial is not reference:
                self._runs.pop(trial["name"], None)

    def _family(
        self, trials: Sequence[Trial], reference: Trial, commands: Mapping[str, SplitCommand]
    ) -> Family | HarnessError:
        names = tuple(trial["name"] for trial in trials)
        if names not in self._families:
            self._families.pop(names[:-1], None)
            queue_counts = any(part["fixed_rate"] or part["sustained"] for part in reference.get("work", []))
            try:
                fitted = [self._fitted(trial, commands[trial["name"]]) for trial in trials]
                family = Family(self._subject, self._goal, fitted, queue_counts=queue_counts)
            except HarnessError as error:
                self._families[names] = error
            else:
                self._families[names] = family
                self._strains |= {name: strain_of(anchor.measured) for name, anchor in family.anchors.items()}
        return self._families[names]

    def _fitted(self, trial: Trial, command: SplitCommand) -> FittedTrial:
        name = trial["name"]
        if name not in self._runs:
            self._runs[name] = FittedRun.read(self._journal.folder / trial["run"])
        before = trial["predicted"] if trial["predicted_from"] == "earlier_trials" else None
        return FittedTrial(name, command, self._runs[name], before, trial["status"] == "done")

    def _note_fits(self, trials: Sequence[Trial], family: Family | HarnessError) -> None:
        """Nothing could predict these trials, so they get what the model makes of them once it has seen them."""
        for name in (trial["name"] for trial in trials):
            predicted = Predicted(predicted=None, predicted_from=None)
            if isinstance(family, Family) and not (outlook := family.anchors[name].simulated).unseen:
                predicted = Predicted(predicted=outlook.score.figures[self._goal], predicted_from="own_run")
            self._journal.predictions[name] = predicted

    def _bar(self, contenders: Sequence[Trial]) -> Bar:
        winner = choice.winner(contenders, self._goal)
        return Bar(winner["value"] if winner else None, min(self._strains.values(), default=math.inf))

    def _prospect(
        self, command: SplitCommand, family: Family | HarnessError | None, reference: Trial, fell_short: Collection[str]
    ) -> Prospect | None:
        """Raises RefusedSettings."""
        if isinstance(family, Family):
            return family.prospect(command, fell_short)
        if run := self._runs.get(reference["name"]):
            try:
                command.check_limits(run.samples.settings)
            except RefusedSettings:
                raise
            except UsageError:  # the engine may read a value that we cannot
                pass
        return None

    def _row(
        self,
        setting: Setting,
        cause: RuledOutCause,
        predicted: float | None = None,
        twin: str | None = None,
        error: str | None = None,
    ) -> RuledOut:
        return RuledOut(
            settings=self._subject.shown(setting), cause=cause, predicted=predicted, same_as=twin, error=error
        )


def _needed(
    names: Sequence[str],
    family: Family | HarnessError | None,
    commands: Mapping[str, SplitCommand],
    leading: SplitCommand,
) -> Sequence[str]:
    """Of a family's settings that cannot be predicted. The one most like the leader may show the others."""
    if isinstance(family, HarnessError):
        return names
    return [min(names, key=lambda name: len(commands[name].flags.items() ^ leading.flags.items()))]

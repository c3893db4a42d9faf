"""The answer of a tuning, in a few sentences."""

from collections import Counter
from collections.abc import Iterator, Sequence

from harness.analysis.base import numbers
from harness.analysis.base.text import listed, shortened
from harness.analysis.schema.serving import wanted_share
from harness.analysis.schema.tuning import (
    Best,
    Drift,
    Gain,
    Measurement,
    RuledOut,
    RuledOutCause,
    Trial,
    TuneGoal,
    Tuning,
)
from harness.analysis.tuning import choice, work
from harness.analysis.tuning.confirmation import unequal_work
from harness.analysis.tuning.goals import GOALS

RULED_OUT: dict[RuledOutCause, str] = {
    "no_better": "no clear gain",
    "same_steps": "same steps as a trial",
    "misses_slo": "would miss the SLO",
    "queue_grows": "queue would grow",
    "refused": "the engine would refuse",
}
_MOST_NAMED = 3


def setting_name(trial: Trial | Best | RuledOut, length: int = 80) -> str:
    return shortened(" ".join(f"{key}={value}" for key, value in trial["settings"].items()), length) or "the baseline"


def headlines(tuning: Tuning, standings: Sequence[Trial], rounds: int) -> list[str]:
    """`standings` are the ranked trials with what their retests showed, and `rounds` those that were asked for."""
    trials, best = tuning["trials"], tuning["best"]
    remarks = [*_not_ranked(tuning), *_undecided(tuning)]
    if not best:
        moved = [f"The host was not steady: the {drift_words(tuning['drift'])}."] if tuning["drift"] else []
        return [_no_winner(tuning, standings), *moved, *remarks, *_ruled_out(tuning)]
    return [
        _answer(tuning, best, rounds),
        *_kept_up(tuning, best),
        *_second_tries(tuning, best),
        *remarks,
        *(_passed_over(other, tuning["goal"]) for other in tuning["passed_over"]),
        *_other_figures(best),
        *_outputs(trials[0], best),
        *_ruled_out(tuning),
    ]


def drift_words(drift: Drift) -> str:
    aim = GOALS[drift["figure"]]
    return (
        f"baseline's own {aim.name} moved from {aim.shown(drift['earlier']).text} to {aim.shown(drift['later']).text}"
    )


def _no_winner(tuning: Tuning, standings: Sequence[Trial]) -> str:
    trials, goal = tuning["trials"], tuning["goal"]
    if not standings:
        when = " before --max-time ran out" if tuning["stopped_by"] == "max_time" else ""
        return f"No trial finished{when}, so there is nothing to rank."
    if not (nearest := choice.leader(standings, goal)):
        if any(trial["value"] is not None for trial in trials if trial["ranked"]):
            return "No setting finished when it ran again, so there is nothing to rank."
        return f"No trial has a figure for {GOALS[goal].name}, which needs {GOALS[goal].needs}."
    setting = "setting that ran" if tuning["ruled_out"] else "setting"
    if nearest["flaw"] == "queue_grows":
        return (
            f"No {setting} sustains the load{' within the SLO' if tuning['slo'] else ''}: even with "
            f"{setting_name(nearest)} the queue grows. Lower the load, or try other settings."
        )
    if nearest["flaw"] == "tpot_unknown":
        return f"No {setting} is known to meet the SLO."
    meets = "is known to meet" if any(trial["flaw"] == "tpot_unknown" for trial in standings) else "meets"
    within = numbers.share_against(nearest["slo_share"], wanted_share(tuning["slo"]))
    whole = " that was not dropped" if any(trial["status"] == "dropped" for trial in trials) else ""
    return (
        f"No {setting} {meets} the SLO. The nearest{whole} is {setting_name(nearest)}, where "
        f"{within.text} of requests met it. Lower the load, or try other settings."
    )


def _answer(tuning: Tuning, best: Best, rounds: int) -> str:
    trials, goal = choice.as_judged(tuning["trials"]), tuning["goal"]
    name, aim = setting_name(best), GOALS[goal]
    value = aim.shown(next(trial["value"] for trial in trials if trial["name"] == best["name"])).text
    fresh = f"{aim.name} went {_moved(best, goal)} in {len(best['rounds'])} fresh runs of each"
    match best["verdict"]:
        case "confirmed":
            return f"Use {name}. The gain over the baseline is confirmed: {fresh}."
        case "baseline" if len(trials) == 1 and tuning["ruled_out"] and not tuning["untried"]:
            return f"No setting is predicted to beat the baseline, so only that ran. Its {aim.name} is {value}."
        case "baseline" if len(trials) == 1:
            return f"Only the baseline ran. Its {aim.name} is {value}."
        case "baseline":
            within = " within the SLO" if trials[0]["meets_slo"] else ""
            nothing = "Nothing" if tuning["complete"] else "Nothing so far"
            nothing += " that ran" if tuning["complete"] and tuning["ruled_out"] else ""
            return f"{nothing} beats the baseline{within}, so keep it. Its {aim.name} is {value}."
        case "within_noise":
            return (
                f"Nothing beats the baseline beyond noise. {name} led the trials, but {fresh}. "
                "More --rounds or longer runs narrow that."
            )
        case "worse":
            return f"Nothing beats the baseline in {aim.name}. With {name}, which led the trials, {fresh}."
        case "drifted":
            moved = f"the {drift_words(tuning['drift'])}" if tuning["drift"] else "the baseline slowed too"
            remedy = " Tune on a quieter host, or with more --rounds." if tuning["complete"] else ""
            return f"No setting is confirmed, as the host was not steady: {moved}. {name} led the trials.{remedy}"
        case "unchecked":
            why = _why_unchecked(tuning, best, rounds)
            return f"{name} led the trials, with {aim.name} at {value}. That is not confirmed: {why}."
    return f"No setting is confirmed. {name} led the trials, but {_shortcoming(best, goal)}."


def _why_unchecked(tuning: Tuning, best: Best, rounds: int) -> str:
    baseline = tuning["trials"][0]
    runs = [run for one in best["rounds"] for run in (one["winner"], one["baseline"])]
    if baseline["status"] != "done":
        return "the baseline gave no figures to compare with"
    if not rounds:
        return "--rounds 0 asks for no fresh runs"
    if failed := [run for run in runs if run["status"] != "done"]:
        return f"the fresh run {failed[0]['run']} did not finish"
    if tuning["stopped_by"] == "max_time":
        return "--max-time ran out before enough fresh runs had finished"
    if tuning["stopped_by"]:
        return "the tuning was stopped before enough fresh runs had finished"
    if any(not choice.same_hardware(run, baseline) for run in runs):
        return "too few fresh runs finished on the baseline's kind of hardware"
    return f"a fresh run has no figure for {GOALS[tuning['goal']].name}"


def _shortcoming(finalist: Best, goal: TuneGoal) -> str:
    match finalist["verdict"]:
        case "missed_slo":
            return "missed the SLO in a fresh run"
        case "queue_grows":
            return "its queue grew in a fresh run"
        case "tpot_unknown":
            return "its TPOT is unknown in a fresh run, and so cannot meet the SLO's limit"
        case "different_work":
            return f"in a fresh run {unequal_work(finalist['rounds'], goal)}"
    if finalist["change"] is None:
        return "its fresh runs did not finish"
    return f"its {GOALS[goal].name} changed by {numbers.change(finalist['change']).text} in fresh runs"


def _passed_over(finalist: Best, goal: TuneGoal) -> str:
    return f"{setting_name(finalist, 40)} did well in its trial too, but {_shortcoming(finalist, goal)}."


def _kept_up(tuning: Tuning, best: Best) -> Iterator[str]:
    runs = len(best["rounds"])
    is_needed = tuning["use"] == best["name"] and best["verdict"] not in ("confirmed", "unchecked")
    if runs and tuning["slo"]:
        ours = sum(bool(one["winner"]["meets_slo"]) for one in best["rounds"])
        theirs = sum(bool(one["baseline"]["meets_slo"]) for one in best["rounds"])
        advice = " So use it to keep the SLO." if is_needed else ""
        yield f"It met the SLO in {ours} of {runs} fresh runs, and the baseline in {theirs}.{advice}"
    elif runs and is_needed:
        yield "The baseline cannot sustain the load, so use it all the same."


def _second_tries(tuning: Tuning, best: Best) -> Iterator[str]:
    """A second try must not hide that a setting is unreliable."""
    runs: list[Measurement] = [run for run in tuning["trials"] if run["name"] == best["name"]]
    runs += [run for run in tuning["retests"] if run["name"] == best["name"]]
    runs += [one["winner"] for one in best["rounds"]]
    if errors := [error for run in runs if (error := run.get("first_error"))]:
        yield f"It needed a second try in {len(errors)} of its {len(runs)} runs: {shortened(errors[-1], 160)}"


def _undecided(tuning: Tuning) -> Iterator[str]:
    trials = choice.as_judged(tuning["trials"])
    if names := [setting_name(trial, 40) for trial in trials if trial["flaw"] == "tpot_unknown"]:
        yield (
            f"{listed(names, _MOST_NAMED)} cannot win: the SLO limits TPOT, which is unknown there, as the streams do "
            "not show when the tokens were made. Turn off any buffering, or limit e2e instead."
        )


def _not_ranked(tuning: Tuning) -> Iterator[str]:
    """The best figure in the table needs a word if it cannot win."""
    trials, best, aim = tuning["trials"], tuning["best"], GOALS[tuning["goal"]]
    judged = [trial for trial in choice.as_judged(trials) if not choice.is_outdated(trial, trials)]
    measured = [trial for trial in judged if trial["status"] == "done" and trial["value"] is not None]
    top = max(measured, key=lambda trial: aim.merit(trial["value"] or 0), default=None)
    if not top or not (reference := choice.reference_trial(trials)):
        return
    if less := work.saving(top, reference):
        yield f"{setting_name(top, 40)} has the best {aim.name}, but does less work: {less.words}."
    elif best and top["flaw"] == "queue_grows" and top["name"] != best["name"]:
        yield f"{setting_name(top, 40)} has the best {aim.name}, but cannot sustain the load: its queue grows."


def _ruled_out(tuning: Tuning) -> Iterator[str]:
    counts = Counter(row["cause"] for row in tuning["ruled_out"])
    if total := counts.total():
        causes = ", ".join(f"{words} ({counts[cause]:,})" for cause, words in RULED_OUT.items() if counts[cause])
        were = "setting was" if total == 1 else "settings were"
        yield f"{total:,} {were} only predicted, not run: {causes}. --resume --run-all runs them."


def _other_figures(best: Best) -> Iterator[str]:
    groups: dict[str, list[str]] = {"It costs": [], "Also better": [], "Within noise": []}
    for goal, gain in best["others"].items():
        low, high, aim = gain["low"], gain["high"], GOALS[goal]
        if low is not None and high is not None:
            group = "Within noise" if low <= 0 <= high else "Also better" if aim.merit(low) > 0 else "It costs"
            groups[group].append(f"{aim.name} {numbers.change(gain['change']).text}")
    if best["verdict"] not in ("within_noise", "drifted") and any(groups.values()):
        yield " ".join(f"{group}: {', '.join(figures)}." for group, figures in groups.items() if figures)


def _outputs(baseline: Trial, best: Best) -> Iterator[str]:
    changes = [f"{key}={value}" for key, value in best["settings"].items() - baseline["settings"].items()]
    if (share := best["greedy_agreement"]) == 1:
        yield "Its greedy tokens agree with the baseline's."
    elif share is not None:
        same = numbers.share(share).text
        yield f"Its greedy tokens differ from the baseline's: {same} of the answers agree. Check their quality."
    elif any(map(choice.ALTERS_OUTPUTS.search, changes)):
        yield "It may alter the outputs. That is unchecked: it and the baseline answered no prompt in common greedily."


def _moved(gain: Gain, goal: TuneGoal) -> str:
    shown = GOALS[goal].shown
    values = f"from {shown(gain['baseline']).text} to {shown(gain['winner']).text}"
    change, low, high = (numbers.change(value).text for value in (gain["change"], gain["low"], gain["high"]))
    return values if gain["change"] is None else f"{values} ({change}; 95% interval {low} to {high})"

"""The answer of a tuning, in a few sentences."""

from collections.abc import Iterator, Sequence

from harness.analysis.base import numbers
from harness.analysis.base.text import shortened
from harness.analysis.schema.tuning import Best, Gain, Trial, TuneGoal
from harness.analysis.tuning import choice
from harness.analysis.tuning.goals import GOALS


def setting_name(trial: Trial | Best, length: int = 80) -> str:
    return shortened(" ".join(f"{key}={value}" for key, value in trial["settings"].items()), length) or "the baseline"


def headlines(trials: Sequence[Trial], best: Best | None, goal: TuneGoal) -> list[str]:
    if not best:
        return [_no_winner(trials, goal)]
    return [_answer(trials, best, goal), *_slo(trials[0], best), *_other_figures(best), *_outputs(trials[0], best)]


def _no_winner(trials: Sequence[Trial], goal: TuneGoal) -> str:
    ranked = [trial for trial in trials if trial["ranked"]]
    if not ranked:
        return "No trial finished, so there is nothing to rank."
    if not (nearest := choice.leader(ranked, goal)):
        return f"No trial has a figure for {GOALS[goal].name}, which needs {GOALS[goal].needs}."
    whole = " that was not dropped" if any(trial["status"] == "dropped" for trial in trials) else ""
    return (
        f"No setting meets the SLO. The nearest{whole} is {setting_name(nearest)}, where "
        f"{numbers.share(nearest['slo_share']).text} of requests met it. Lower the load, or try other settings."
    )


def _answer(trials: Sequence[Trial], best: Best, goal: TuneGoal) -> str:
    name, aim = setting_name(best), GOALS[goal]
    value = aim.shown(next(trial["value"] for trial in trials if trial["name"] == best["name"])).text
    fresh = f"{aim.name} went {_moved(best, goal)} in {len(best['rounds'])} fresh runs of each"
    match best["verdict"]:
        case "confirmed":
            return f"Use {name}. The gain over the baseline is confirmed: {fresh}."
        case "baseline" if len(trials) == 1:
            return f"Only the baseline ran. Its {aim.name} is {value}."
        case "baseline":
            within = " within the SLO" if trials[0]["meets_slo"] else ""
            return f"Nothing beats the baseline{within}, so keep it. Its {aim.name} is {value}."
        case "within_noise":
            return (
                f"Nothing beats the baseline beyond noise. {name} led the trials, but {fresh}. "
                "More --rounds or longer runs narrow that."
            )
        case "worse":
            return f"Nothing beats the baseline in {aim.name}. With {name}, which led the trials, {fresh}."
        case "missed_slo":
            return f"No setting is confirmed. {name} led the trials, but missed the SLO in a fresh run."
    failed = [run for one in best["rounds"] for run in (one["winner"], one["baseline"]) if run["status"] != "done"]
    why = "too few fresh runs finished on that hardware"
    if trials[0]["status"] != "done":
        why = "the baseline gave no figures to compare with"
    elif failed:
        why = f"the fresh run {failed[0]['run']} did not finish"
    return f"{name} led the trials, with {aim.name} at {value}. That is not confirmed: {why}."


def _slo(baseline: Trial, best: Best) -> Iterator[str]:
    runs = len(best["rounds"])
    if runs and baseline["meets_slo"] is not None:
        ours = sum(bool(one["winner"]["meets_slo"]) for one in best["rounds"])
        theirs = sum(bool(one["baseline"]["meets_slo"]) for one in best["rounds"])
        advice = " So use it to keep the SLO." if ours == runs and not theirs and not best["confirmed"] else ""
        yield f"It met the SLO in {ours} of {runs} fresh runs, and the baseline in {theirs}.{advice}"


def _other_figures(best: Best) -> Iterator[str]:
    groups: dict[str, list[str]] = {"It costs": [], "Also better": [], "Within noise": []}
    for goal, gain in best["others"].items():
        low, high, aim = gain["low"], gain["high"], GOALS[goal]
        if low is not None and high is not None:
            group = "Within noise" if low <= 0 <= high else "Also better" if aim.merit(low) > 0 else "It costs"
            groups[group].append(f"{aim.name} {numbers.change(gain['change']).text}")
    if best["verdict"] != "within_noise" and any(groups.values()):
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

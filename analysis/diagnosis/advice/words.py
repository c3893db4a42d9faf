"""A piece of advice in words."""

import shlex

from harness.analysis.base.text import abridged
from harness.analysis.diagnosis.advice.setting import profile_keys
from harness.analysis.runfolder.cell import CellId
from harness.analysis.runfolder.command import FlagValue, value_text
from harness.analysis.schema.diagnosis import Advice, Goal, PredictedEffect, SettingValue

_LONGEST_NAME = 60
_GAINS: dict[Goal, str] = {
    "ttft": "cut mean TTFT",
    "tpot": "cut mean TPOT",
    "j_per_token": "cut joules per token",
    "tokens_per_s": "raise throughput",
    "goodput": "raise goodput",
}


def as_typed(advice: Advice, *, in_profile: bool) -> str:
    """What follows "Try": options of `harness profile`, or those of the engine's own command."""
    if in_profile and advice["key"] and advice["settings"]:
        return " ".join(_assignment(key, value) for key, value in profile_keys(advice).items())
    if in_profile and advice["key"]:
        return _profile_option(advice["key"], advice["value"])
    name = advice["flag"] or advice["key"] or ""
    if advice["value"] is False:
        return f"without {name} in {advice['merge_into']}" if advice["merge_into"] else f"without {name}"
    if advice["merge_into"]:
        return f"{shlex.join(advice['arguments'])}, merged into the graph settings of {advice['merge_into']}"
    return shlex.join(advice["arguments"] or FlagValue(name, advice["value"]).words)


def _profile_option(key: str, value: SettingValue) -> str:
    if isinstance(value, list):
        return f"--{key.replace('_', '-')} {','.join(map(str, value))}"
    return _assignment(key, value)


def _assignment(key: str, value: SettingValue) -> str:
    return shlex.join(["--set", f"{key}={value_text(value)}"])


def as_sentences(advice: Advice, *, in_profile: bool, where: str = "") -> str:
    """The reason, the setting and its predicted or most possible gain."""
    typed, effect = as_typed(advice, in_profile=in_profile), advice["predicted"]
    it = f"{where} it" if where else "it"
    if effect and not effect["is_gain"]:
        figures = ", ".join([f"mean end-to-end latency {_signed(effect['e2e_change'])}", *_other_changes(effect)])
        return (
            f"{advice['reason']} But a run {_changed(advice, typed)} is predicted to be no better {where}: {figures}."
        )
    line = f"{advice['reason']} Try {typed}"
    if effect:
        line += f": {it} is predicted to {_predicted(effect, advice['max_end_to_end_gain'])}"
    elif gains := _gains(advice):
        line += f": {it} could {gains}"
    return line + (". It changes the outputs." if advice["alters_outputs"] else ".")


def _changed(advice: Advice, typed: str) -> str:
    return typed if advice["value"] is False else f"with {typed}"


def _predicted(effect: PredictedEffect, bound: float | None) -> str:
    """The bound is left out where it does not hold: a queue that drains gives back more than its cause took."""
    change = effect["e2e_change"]
    whole = f"{'cut' if change <= 0 else 'raise'} mean end-to-end latency by {abs(change):.0%}"
    if bound and 0 < -change <= bound:
        whole += f" ({at_most(bound)})"
    return f"{whole}: {', '.join(_other_changes(effect))}"


def _other_changes(effect: PredictedEffect) -> list[str]:
    shares = {"TTFT": effect["ttft_change"], "TPOT": effect["tpot_change"], "joules": effect["energy_change"]}
    changes = [f"{name} {_signed(share)}" for name, share in shares.items() if share is not None]
    if points := round(100 * (effect["slo_share_change"] or 0)):
        changes.append(f"within the SLO {points:+} {'point' if abs(points) == 1 else 'points'}")
    return changes


def _signed(share: float) -> str:
    percent = round(100 * share)
    return f"{percent:+}%" if percent else "0%"


def _gains(advice: Advice) -> str:
    """A part of the latency comes after the whole. Throughput is itself of the whole."""
    if advice["max_gain"] is None:
        return ""
    goal, whole = advice["helps"][0], advice["max_end_to_end_gain"]
    own = f"{_GAINS[goal]} by {at_most(advice['max_gain'])}"
    if whole is None or goal not in ("ttft", "tpot"):
        return own
    return f"cut mean end-to-end latency by {at_most(whole)}, and {own}"


def at_most(gain: float) -> str:
    return "under 1%" if gain < 0.01 else f"at most {gain:.0%}"


def scenario_name(scenario: str | None) -> str:
    return abridged(scenario or "the trace", _LONGEST_NAME)


def cell_name(cell: CellId) -> str:
    name = scenario_name(cell.scenario)
    return f"{name} at batch size {cell.batch_size}" if cell.batch_size else name

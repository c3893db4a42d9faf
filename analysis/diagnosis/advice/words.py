"""A piece of advice in words."""

import json

from harness.analysis.schema.diagnosis import Advice, Goal, SettingValue

_GAINS: dict[Goal, str] = {
    "ttft": "cut mean TTFT",
    "tpot": "cut mean TPOT",
    "j_per_token": "cut joules per token",
    "tokens_per_s": "raise throughput",
    "goodput": "raise goodput",
}


def as_typed(advice: Advice, *, in_profile: bool) -> str:
    """What follows "Try": an option of `harness profile`, or one of the engine's own command."""
    if in_profile and advice["key"]:
        return _profile_option(advice["key"], advice["value"])
    name = advice["flag"] or advice["key"] or ""
    if advice["value"] is True:
        return name
    if advice["value"] is False:
        return f"without {name}"
    return f"{name} {advice['value']}"


def _profile_option(key: str, value: SettingValue) -> str:
    if isinstance(value, list):
        return f"--{key.replace('_', '-')} {','.join(map(str, value))}"
    return f"--set {key}={value if isinstance(value, str) else json.dumps(value)}"


def as_sentences(advice: Advice, *, in_profile: bool, where: str = "") -> str:
    """The reason, the setting and its most possible gain."""
    line = f"{advice['reason']} Try {as_typed(advice, in_profile=in_profile)}"
    if advice["max_gain"] is not None:
        line += f": {where} it" if where else ": it"
        line += f" could {_GAINS[advice['helps'][0]]} by at most {advice['max_gain']:.0%}"
    return line + (". It changes the outputs." if advice["alters_outputs"] else ".")

"""How a setting is named to each engine, and how a piece of advice is put into words."""

import json
from collections.abc import Sequence

from harness.analysis.schema.diagnosis import Advice, Goal, SettingValue

WORTH_TRYING = 0.05
MOST_MEMORY = 0.95  # of the GPU's, for vLLM
# vLLM captures a graph for every 16 tokens up to the largest, and each takes memory and time at the start.
_LARGEST_FIRST_GRAPH = 2048
_GAINS: dict[Goal, str] = {
    "ttft": "cut mean TTFT",
    "tpot": "cut mean TPOT",
    "j_per_token": "cut joules per token",
    "tokens_per_s": "raise throughput",
    "goodput": "raise goodput",
}


def vllm_advice(
    code: str, argument: str, value: SettingValue, reason: str, helps: Sequence[Goal], max_gain: float | None
) -> Advice:
    """`argument` is one of `vllm.LLM`. A key under `vllm.args` overrules a profile's own key of that name."""
    name, dot, field = argument.partition(".")
    return Advice(
        code=code,
        flag=f"--{name.replace('_', '-')}{dot}{field}",
        key=f"vllm.args.{argument}",
        value=value,
        reason=reason,
        helps=list(helps),
        max_gain=max_gain,
        alters_outputs=argument in ("quantization", "kv_cache_dtype"),
    )


def graph_size(tokens: int, largest: int, token_budget: int | None) -> int:
    """The largest graph to ask vLLM for, so that steps of this many tokens fit one. It may fall short of them."""
    size = min(1 << (tokens - 1).bit_length(), max(_LARGEST_FIRST_GRAPH, 2 * largest))
    return min(size, token_budget or size)


def as_typed(advice: Advice, *, in_profile: bool) -> str:
    """What follows "Try": an option of `harness profile`, or one of the engine's own command."""
    setting, value = advice["flag"] or advice["key"] or "", advice["value"]
    if in_profile and advice["key"]:
        if isinstance(value, list):
            return f"--{advice['key'].replace('_', '-')} {','.join(map(str, value))}"
        return f"--set {advice['key']}={value if isinstance(value, str) else json.dumps(value)}"
    return f"without {setting}" if value is False else setting if value is True else f"{setting} {value}"


def as_sentences(advice: Advice, *, in_profile: bool, where: str = "") -> str:
    """The reason, the setting and its most possible gain."""
    line = f"{advice['reason']} Try {as_typed(advice, in_profile=in_profile)}"
    if advice["max_gain"] is not None:
        line += f": {where} it" if where else ": it"
        line += f" could {_GAINS[advice['helps'][0]]} by at most {advice['max_gain']:.0%}"
    return line + (". It changes the outputs." if advice["alters_outputs"] else ".")

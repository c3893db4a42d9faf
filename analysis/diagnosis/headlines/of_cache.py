"""What a load's prefix cache was worth, and how its conversations went."""

from typing import cast

from harness.analysis.base import numbers
from harness.analysis.diagnosis.headlines.slo_answer import opening_at
from harness.analysis.schema.cache import NEEDED_SHARE, LoadCache, MissCause, misses_by_cause
from harness.analysis.schema.serving import Load, TurnRow
from harness.analysis.serving.cache.notable import is_notable, shares_text

_CAUSES: dict[MissCause, str] = {
    "evicted": "had been evicted",
    "other_replica": "were on another replica",
    "not_computed": "were not yet computed",
    "retokenized": "were answers that came back as other tokens",
    "rounding": "did not fill a block",
    "caching_off": "were lost since prefix caching is off",
    "unexplained": "have no known cause",
}
_WORTH_NAMING = 0.1  # of the missed tokens, or of a conversation's time
_MOST_CAUSES = 2


def cache_headline(load: Load, *, size_is_advised: bool) -> str:
    """Empty where its prompts share nothing."""
    if not ((cache := load["cache"]) and shares_text(load)):
        return ""
    return " ".join(filter(None, [_hits(load, cache), _worth(load, cache), *_misses(load, cache, size_is_advised)]))


def _misses(load: Load, cache: LoadCache, size_is_advised: bool) -> list[str]:
    """Their causes and remedies."""
    if not is_notable(cache["missed_tokens"], load):
        return []
    if cache["hit_tokens"] == 0 and cache["caching_off_tokens"] is None:
        return ["With no hit at all, check that the server has prefix caching on."]
    sentences = [_why_missed(cache)]
    if is_notable(cache["other_replica_tokens"], load):
        regained = "only those that its cache can hold" if is_notable(cache["evicted_tokens"], load) else "those hits"
        sentences.append(f"A router that keeps a conversation on one replica would get back {regained}.")
    if is_notable(cache["unexplained_tokens"], load) and cache["other_replica_tokens"] is None:
        sentences.append("Behind a router, those may have been on another replica.")
    if not size_is_advised and is_notable((cache["evicted_tokens"] or 0) + (cache["unexplained_tokens"] or 0), load):
        sentences.append(_needed(cache))
    return sentences


def conversations_headline(load: Load) -> str:
    if not (conversations := load["conversations"]):
        return ""
    parts = []
    if (whole := conversations["duration_ms"]) and (answering := conversations["answering_ms"]):
        parts.append(f"a whole conversation takes a median of {numbers.milliseconds(whole['median']).text}")
        if answering["median"] < (1 - _WORTH_NAMING) * whole["median"]:
            parts[-1] += f", or {numbers.milliseconds(answering['median']).text} without think time"
    turns = [turn for turn in conversations["turns"] if turn["ttft_ms"]]
    if len(turns) > 1:
        parts.append(f"median TTFT is {_ttft(turns[0])}, and {_ttft(turns[-1])}")
    sentences = [f"{opening_at(load)} {'; '.join(parts)}."] if parts else []
    if ended := conversations["started"] - conversations["completed"]:
        sentences.append(
            f"Of {conversations['started']:,} conversations, {ended:,} did not complete; turns not sent: "
            f"{conversations['not_sent']:,}."
        )
    return " ".join(sentences)


def _ttft(turn: TurnRow) -> str:
    which = f"in turn {turn['turn']}" if turn["last_turn"] == turn["turn"] else f"from turn {turn['turn']} on"
    return f"{numbers.milliseconds(cast(dict[str, float], turn['ttft_ms'])['median']).text} {which}"


def _hits(load: Load, cache: LoadCache) -> str:
    hit, possible = load["cached_share"], cache["reusable_share"]
    if hit is None:
        return f"{opening_at(load)} a prefix cache could hit {possible:.0%} of prompt tokens; the server told no hits."
    line = f"{opening_at(load)} the prefix cache hit {hit:.0%} of prompt tokens"
    return f"{line}." if possible is None else f"{line}, where {possible:.0%} was possible."


def _worth(load: Load, cache: LoadCache) -> str:
    parts = []
    if saved := _prefill(cache["saved_ms"], cache["saved_j"]):
        parts.append(f"hits saved about {saved} of prefill")
    if is_notable(cache["missed_tokens"], load) and (lost := _prefill(cache["lost_ms"], cache["lost_j"])):
        parts.append(f"misses cost {lost}" if parts else f"misses cost about {lost} of prefill")
    return f"The {', and the '.join(parts)}." if parts else ""


def _prefill(time_ms: float | None, energy_j: float | None) -> str:
    figures = numbers.milliseconds(time_ms), numbers.plain(energy_j, "J")
    return " and ".join(figure.text for figure in figures if figure.value)


def _why_missed(cache: LoadCache) -> str:
    shares = {cause: tokens / (cache["missed_tokens"] or 1) for cause, tokens in misses_by_cause(cache).items()}
    largest = sorted(shares, key=shares.__getitem__, reverse=True)[:_MOST_CAUSES]
    named = [f"{shares[cause]:.0%} {_CAUSES[cause]}" for cause in largest if shares[cause] >= _WORTH_NAMING]
    return f"Of the missed tokens, {' and '.join(named)}."


def _needed(cache: LoadCache) -> str:
    if not (needed := cache["needed_tokens"]) or needed <= (cache["capacity_tokens"] or 0):
        return ""
    return f"A cache of {needed:,} tokens would get {NEEDED_SHARE:.0%} of the possible hits."

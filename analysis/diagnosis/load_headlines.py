"""The few sentences to read first about a load run. After the answer, they follow the one load that tells most."""

from collections.abc import Sequence
from typing import cast

from harness.analysis.base import numbers
from harness.analysis.diagnosis.settings import as_sentences
from harness.analysis.runfolder.load import RecordedSlo
from harness.analysis.schema.diagnosis import Advice
from harness.analysis.schema.serving import TIME_CAUSES, Load, Slo, TimeCause
from harness.analysis.schema.summary import Summary
from harness.analysis.serving.featured import intensity
from harness.analysis.serving.notices import FAILURE_WORDS

_MOST = 5
_NAMES = {"ttft": "TTFT", "tpot": "TPOT", "e2e": "end-to-end time"}
_CAUSES: dict[TimeCause, str] = {
    "waiting": "waiting in the queue",
    "own_prefill": "the prefill of their own prompts",
    "others_prefill": "other requests' prompts in their steps",
    "decode": "the decode steps themselves",
    "preemption": "preemption, since the KV cache was short",
    "outside": "time outside the engine (handovers with it, the server's front end, the network or the client)",
}


def load_headlines(summary: Summary, load: Load, advice: Sequence[Advice], traced: Sequence[str] = ()) -> list[str]:
    """`traced` are sentences on what limits this load's steps, from its window under nsys."""
    lines = [
        _answer(summary, load),
        _client(summary["loads"]) if load["client_limited"] else _why(load),
        *(_try(each, load) for each in advice[:1]),
        *traced[:1],
        _cost(summary, load),
        "" if load["client_limited"] else _client(summary["loads"]) or _slowest(load),
        *(_try(each, load) for each in advice[1:2] if each["reason"] != advice[0]["reason"]),
        *traced[1:],
    ]
    return [line for line in lines if line][:_MOST]


def _at(load: Load) -> str:
    if load["rate"] is not None:
        return f"at {_rate(load['rate'])}"
    return f"at concurrency {load['concurrency']}" if load["concurrency"] else "in the replay"


def _rate(rate: float) -> str:
    return f"{rate:g} request{'' if rate == 1 else 's'}/s"


def _capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def _ms(value_ms: float | None) -> str:
    return numbers.milliseconds(value_ms).text


def slo_words(slo: RecordedSlo) -> str:
    limits = " and ".join(f"{_NAMES[name]} within {limit:,g} ms" for name, limit in Slo(**slo).limits_ms.items())
    return f"{limits} for {100 * slo['share']:g}% of requests"


def _answer(summary: Summary, load: Load) -> str:
    slo, capacity, met = summary["slo"], summary["capacity"], numbers.share(load["slo_share"]).text
    if not load["completed"] and not (capacity and capacity["rate"]):
        return f"No request completed {_at(load)}."
    if not slo or load["meets_slo"] is None:
        return _latency(load)
    target = f"the SLO ({slo_words(slo)})"
    if capacity and (rate := capacity["rate"]):
        growing = any(each["queue_growing"] for each in summary["loads"] if each["rate"] == rate)
        doubt = f" At {rate:g} the queue was still growing, so a longer load may miss it." if growing else ""
        if capacity["next_rate"] is None:
            return f"Capacity is at least {_rate(rate)}: that met {target}, and no higher rate has failed it.{doubt}"
        return f"Capacity is {_rate(rate)}: that met {target}, and at {capacity['next_rate']:g} only {met} did.{doubt}"
    if load["meets_slo"]:
        return f"The server met {target} {_at(load)}: {met} of requests were within it."
    if load["client_limited"]:
        return f"Whether the server meets {target} is unknown."
    kept = [each for each in summary["loads"] if each["meets_slo"] and intensity(each) < intensity(load)]
    before = f" It held {_at(max(kept, key=intensity))}." if kept else ""
    lower = " Its capacity is below that." if capacity and capacity["next_rate"] else ""
    return f"The server missed {target} {_at(load)}: {met} of requests were within it.{before}{lower}"


def _latency(load: Load) -> str:
    ttft, tpot = load["ttft_ms"], load["tpot_ms"]
    about = "about " if load["tokens_estimated"] else ""
    line = f"{_capital(_at(load))} the server gave {about}{numbers.plain(load['tokens_per_s']).text} output tokens/s"
    if ttft:
        line += f", with a median TTFT of {_ms(ttft['median'])} (p90 {_ms(ttft['p90'])})"
    if tpot:
        line += f" and TPOT of {about}{_ms(tpot['median'])}"
    growing = load["queue_growing"] and not load["client_limited"]
    return line + (". It could not keep up: its queue was still growing." if growing else ".")


def _client(loads: Sequence[Load]) -> str:
    if not (load := next((load for load in loads if load["client_limited"]), None)):
        return ""
    late = f" (p99 send lag {_ms(load['send_lag_ms']['p99'])})" if load["send_lag_ms"] else ""
    return (
        f"{_capital(_at(load))} the client was the limit{late}, so that load says little about the server. Give the "
        "client free cores, or run it on another machine."
    )


def _why(load: Load) -> str:
    """What most misses have in common or, with none, where the time to the first token goes."""
    misses, at = load["misses"], _capital(_at(load))
    if load["failures"] and 2 * load["failed"] >= (misses["requests"] if misses else load["sent"] / 50):
        top = load["failures"][0]
        if top["cause"] != "cancelled":
            rest = load["failed"] - top["requests"]
            more = f", and {rest:,} more failed in other ways" if rest else ""
            return f"{at}, {top['requests']:,} of {load['sent']:,} requests were {FAILURE_WORDS[top['cause']]}{more}."
    if not misses or misses["requests"] == misses["failed"]:
        return _first_token(load)
    counts = {"ttft": misses["ttft"], "tpot": misses["tpot"], "e2e": misses["e2e"]}
    limit = max(counts, key=counts.__getitem__)
    missed, over = misses["requests"], counts[limit]
    line = f"{at}, {missed:,} {'request' if missed == 1 else 'requests'} missed the SLO, "
    line += f"{'' if missed == 1 else 'all ' if over == missed else f'{over:,} of them '}on {_NAMES[limit]}."
    if misses["cause"]:
        some = "The" if misses["with_cause"] == missed else f"For {misses['with_cause']:,}, the"
        line += f" {some} main cause was {_CAUSES[misses['cause']]}."
    elif (server := load["server"]) and (server["waiting_mean"] or 0) >= 1:
        line += (
            f" The server's own metrics show {numbers.plain(server['waiting_mean']).text} requests waiting on average."
        )
    typical, theirs = (load["prompt_tokens"] or 0) / load["completed"], misses["median_prompt_tokens"] or 0
    if theirs > 1.5 * typical > 0:
        line += f" Their prompts are long: a median of {theirs:,.0f} tokens, where the load's mean is {typical:,.0f}."
    return line + (" The queue was still growing." if load["queue_growing"] else "")


def _first_token(load: Load) -> str:
    if not (split := cast(dict[str, float] | None, load["ttft_split"])) or not sum(split.values()):
        return ""
    part = {cause: split[f"{cause}_ms"] / sum(split.values()) for cause in TIME_CAUSES}
    first, second = sorted(part, key=part.__getitem__, reverse=True)[:2]
    return (
        f"{_capital(_at(load))}, {part[first]:.0%} of requests' time to their first token goes to {_CAUSES[first]}, "
        f"and {part[second]:.0%} to {_CAUSES[second]}."
    )


def _try(advice: Advice, load: Load) -> str:
    return as_sentences(advice, in_profile=False, where=_at(load))


def _cost(summary: Summary, load: Load) -> str:
    """At the capacity, which is where a server would be run."""
    rate = summary["capacity"] and summary["capacity"]["rate"]
    load = next((each for each in summary["loads"] if rate and each["rate"] == rate), load)
    parts = []
    if load["j_per_request"] and load["energy_j"]:
        idle = "" if load["idle_j"] is None else f", {load['idle_j'] / load['energy_j']:.0%} of it idle power"
        parts.append(f"a request takes {numbers.plain(load['j_per_request'], 'J').text}{idle}")
    if (price := load["cost_per_million_tokens"]) is not None:
        parts.append(f"a million output tokens cost {numbers.plain(price).text}")
    return f"{_capital(_at(load))} {', and '.join(parts)}." if parts else ""


def _slowest(load: Load) -> str:
    if not load["slowest"]:
        return ""
    worst = load["slowest"][0]
    return f"The slowest {_at(load)}, request {worst['request']}, {worst['explanation']}."

"""The headlines of a server that was watched through its metrics alone."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from harness.analysis.base import numbers
from harness.analysis.base.bounds import between, in_bucket
from harness.analysis.base.text import times
from harness.analysis.diagnosis.advice.of_watch import without_advice
from harness.analysis.diagnosis.advice.words import as_sentences
from harness.analysis.diagnosis.context import RunContext
from harness.analysis.diagnosis.headlines.slo_answer import slo_words
from harness.analysis.runfolder.load import RecordedSlo
from harness.analysis.schema.diagnosis import Advice
from harness.analysis.schema.serving import LATENCY_NAMES, Load
from harness.analysis.schema.summary import Summary
from harness.analysis.schema.watch import Period, UndecidedLimit, WatchFacts
from harness.analysis.serving.required_slo import shown_share
from harness.analysis.serving.watched.notices import BALANCER
from harness.analysis.serving.watched.periods import last_outage

_DAY = timedelta(days=1)
_LONG_QUEUE = 0.2  # of requests' time
_UNEVEN = 1.5  # times the mean engine's requests


def watch_headlines(summary: Summary, load: Load, advice: Sequence[Advice], context: RunContext) -> list[str]:
    facts = summary["watch"]
    assert facts, "a load from metrics was watched"
    if facts["balancer"]:
        return [BALANCER]
    if not load["duration_s"]:
        return ["The watch has no two readings of one process of the server, so it shows nothing. Watch for longer."]
    if facts["idle_share"] == 1:
        draw = f" It drew {numbers.plain(load['mean_w'], 'W').text}." if load["mean_w"] else ""
        return [f"The server was idle for all {length_words(load['duration_s'])}: it had no request.{draw}"]
    lines = [
        _joined(_against_slo(summary, load, facts), _served(load, facts)),
        _joined(_where_time_goes(facts), _limit(summary, load, facts, advice, context)),
        _joined(worst_period_words(summary), _course(facts)),
        _joined(_hits_and_drafts(load), _cost(load)),
    ]
    return list(filter(None, lines))


def _joined(*sentences: str) -> str:
    return " ".join(filter(None, sentences))


def length_words(seconds: float) -> str:
    for unit_s, unit in ((3600, "h"), (60, "min")):
        if seconds >= 2 * unit_s:
            return f"{seconds / unit_s:,.3g} {unit}"
    return f"{seconds:.0f} s" if seconds >= 1 else "under 1 s"


def clock_time(summary: Summary, unix_ns: int) -> str:
    """In the watcher's zone, with the date where the watch is long enough to need it."""
    try:
        zone = datetime.fromisoformat(summary["run"]["started"] if summary["run"] else "").tzinfo
    except ValueError:
        zone = UTC
    periods = summary["periods"]
    is_long = periods[-1]["end_ns"] - periods[0]["start_ns"] > _DAY.total_seconds() * 1e9 / 2
    return datetime.fromtimestamp(unix_ns / 1e9, zone).strftime("%b %d %H:%M" if is_long else "%H:%M:%S")


def _against_slo(summary: Summary, load: Load, facts: WatchFacts) -> str:
    if not summary["slo"]:
        return ""
    target = f"the SLO ({slo_words(summary['slo'])})"
    if load["slo_share_low"] is None:
        has_latencies = facts["decode_token_ms"] is None and load["completed"] is not None
        why = "no request was timed" if has_latencies else "its metrics have no latencies"
        return f"Whether the server met {target} is unknown: {why}."
    within = f"{shown_share(load, summary['slo']).text} of requests were within it"
    if load["meets_slo"] is not None:
        return f"The server {'met' if load['meets_slo'] else 'missed'} {target}: {within}."
    if load["slo_share_low"] >= summary["slo"]["share"]:
        if last_outage(summary["periods"]):
            return f"Whether it met {target} is undecided: until then, {within}."
        return f"Whether the server met {target} is undecided: it stalled, and holds requests that it has not timed."
    why = "; ".join(map(_why_undecided, facts["undecided"])) or "the same requests may or may not be over its limits"
    return f"Whether the server met {target} is undecided: {within}, since {why}."


def _why_undecided(limit: UndecidedLimit) -> str:
    name = LATENCY_NAMES[limit["latency"]]
    if not limit["measured"]:
        return f"its metrics do not show each request's {name}"
    return f"the limit on {name} lies inside the bucket {between(limit['low_ms'] or 0, limit['high_ms'], 'ms').text}"


def _served(load: Load, facts: WatchFacts) -> str:
    opening = f"In {length_words(load['duration_s'] or 0)}"
    if not (load["completed"] or load["output_tokens"]):
        running = numbers.count(load["server"]["running_mean"] if load["server"] else None).text
        return f"{opening} no request finished, while a mean of {running} were running."
    rates = {"requests/s": load["requests_per_s"], "output tokens/s": load["tokens_per_s"]}
    served = " and ".join(numbers.plain(rate, unit).text for unit, rate in rates.items() if rate is not None)
    medians = {"TTFT": load["ttft_ms"], "TPOT" if load["tpot_ms"] else "ITL": load["tpot_ms"] or load["itl_ms"]}
    latencies = [f"{name} of {in_bucket(stats, 'median', 'ms').text}" for name, stats in medians.items() if stats]
    line = f"{opening} the server gave {served}"
    if latencies:
        line += f", with a median {' and '.join(latencies)}"
    elif token_ms := facts["decode_token_ms"]:
        line += f", at a mean of {numbers.milliseconds(token_ms).text} a token; it counts no requests or latencies"
    return f"{line}. Its queue was still growing." if load["queue_growing"] else f"{line}."


def _where_time_goes(facts: WatchFacts) -> str:
    if not (shares := facts["time_shares"]):
        return ""
    parts = {"the queue": shares["queue"], "prefill": shares["prefill"], "decode": shares["decode"]}
    first, second, third = sorted(parts, key=parts.__getitem__, reverse=True)
    return (
        f"{parts[first]:.0%} of requests' time goes to {first}, {parts[second]:.0%} to {second} and "
        f"{parts[third]:.0%} to {third}."
    )


def _limit(summary: Summary, load: Load, facts: WatchFacts, advice: Sequence[Advice], context: RunContext) -> str:
    if advice:
        return as_sentences(advice[0], in_profile=False)
    if facts["limit"]:
        return without_advice(summary, load, facts["limit"], context)
    if not (shares := facts["time_shares"]):
        return ""
    if shares["queue"] >= _LONG_QUEUE:
        return "Too few readings caught the queue to tell its cause: watch for longer, or with --steps."
    is_known = load["server"] and load["server"]["waiting_mean"] is not None
    return "No limit was seen to keep requests waiting for long." if is_known else ""


def outage_words(summary: Summary) -> str:
    if not (summary["periods"] and (outage := last_outage(summary["periods"]))):
        return ""
    since, length_s = clock_time(summary, outage["start_ns"]), (outage["end_ns"] - outage["start_ns"]) / 1e9
    return f"The server stopped answering after {since}, for the watch's last {length_words(length_s)}."


def worst_period_words(summary: Summary) -> str:
    """Nothing where even that one met the SLO, or where no other was better."""
    periods, slo = summary["periods"], summary["slo"]
    worst = next((period for period in periods if period["worst"]), None)
    if not worst or worst["meets_slo"] or not (signs := _signs(worst, slo)):
        return ""
    if worst["state"] != "stalled" and all(_signs(period, slo) == signs for period in periods if period["duration_s"]):
        return ""
    when = f"{clock_time(summary, worst['start_ns'])} to {clock_time(summary, worst['end_ns'])}"
    return f"The worst period was {when}: {', '.join(signs)}."


def _signs(period: Period, slo: RecordedSlo | None) -> list[str]:
    within = shown_share(period, slo)
    ttft_ms = period["ttft_ms"]["mean"] if period["ttft_ms"] else None
    signs = {
        "the server held requests and took no step": period["state"] == "stalled",
        f"{within.text} within the SLO": within.value is not None,
        f"a mean TTFT of {numbers.milliseconds(ttft_ms).text}": ttft_ms is not None,
        f"a mean queue of {numbers.count(period['waiting_mean']).text}": period["waiting_mean"],
    }
    return [sign for sign, applies in signs.items() if applies]


def _course(facts: WatchFacts) -> str:
    running = {engine["name"]: engine["running_mean"] + engine["waiting_mean"] for engine in facts["engines"]}
    busiest = max(running, key=running.__getitem__, default="")
    share = running[busiest] / sum(running.values()) if any(running.values()) else 0
    idle_share = facts["idle_share"] or 0
    sentences = {
        f"The server restarted {times(facts['restarts'])}.": facts["restarts"],
        f"The server was idle for {idle_share:.0%} of the time.": idle_share >= 0.01,
        f"Of {len(running)} engines, [{busiest}] held {share:.0%} of the requests.": share * len(running) > _UNEVEN,
    }
    return _joined(*(sentence for sentence, applies in sentences.items() if applies))


def _hits_and_drafts(load: Load) -> str:
    preemptions = load["server"]["preemptions"] if load["server"] else None
    parts = []
    if load["cached_share"] is not None:
        parts.append(f"{numbers.share(load['cached_share']).text} of prompt tokens were cache hits")
    if preemptions is not None:
        parts.append(
            f"requests were preempted {times(round(preemptions))}" if preemptions else "no request was preempted"
        )
    if (drafts := load["speculation"]) and drafts["acceptance"] is not None:
        parts.append(f"{numbers.share(drafts['acceptance']).text} of drafted tokens were accepted")
    elif drafts and drafts["tokens_per_step"]:
        parts.append(f"speculation gave {numbers.plain(drafts['tokens_per_step']).text} tokens a step")
    return _sentence(parts)


def _cost(load: Load) -> str:
    figures = {
        "the GPUs drew {} W": load["mean_w"],
        "an output token took {} J": load["j_per_output_token"],
        "a million output tokens cost {}": load["cost_per_million_tokens"],
    }
    return _sentence([form.format(numbers.plain(value).text) for form, value in figures.items() if value is not None])


def _sentence(parts: Sequence[str]) -> str:
    text = ", and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))
    return f"{text[0].upper()}{text[1:]}." if text else ""

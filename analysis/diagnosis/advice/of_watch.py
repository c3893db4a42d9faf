"""The setting to try for a server that was watched through its metrics alone."""

from dataclasses import replace

from harness.analysis.diagnosis.advice.engines import levers_of
from harness.analysis.diagnosis.advice.levers import Levers, Lift
from harness.analysis.diagnosis.advice.merge.own_form import in_own_form
from harness.analysis.diagnosis.context import RunContext
from harness.analysis.runfolder.manifest import CacheInfo
from harness.analysis.runfolder.watch_record import WatchRecord
from harness.analysis.schema.diagnosis import Advice
from harness.analysis.schema.serving import Load
from harness.analysis.schema.summary import Summary
from harness.analysis.schema.watch import BindingLimit


def advise_watch(summary: Summary, load: Load, context: RunContext) -> list[Advice]:
    """Its gain is unknown: metrics do not show how much longer fuller steps would take."""
    if not (summary["run"] and summary["watch"] and (limit := summary["watch"]["limit"])):
        return []
    if _would_slow_tokens(summary, load, limit):
        return []
    told = _as_told(context, summary["run"]["watch"])
    return [
        in_own_form(lift.setting.advised(_limit_words(limit) + lift.note, ["ttft", "goodput"], None), told)
        for lift in _lifts(limit, levers_of(told), speculates=bool(load["speculation"]))
    ]


def without_advice(summary: Summary, load: Load, limit: BindingLimit, context: RunContext) -> str:
    """The limit in words, where no value of a setting can be advised."""
    words = _limit_words(limit)
    if _would_slow_tokens(summary, load, limit):
        return f"{words} But fuller steps would lengthen a TPOT that is already over its limit. Add a replica."
    if limit["kind"] == "kv_cache":
        return f"{words} Give the cache more memory, or add a replica."
    lift = levers_of(context).more_tokens(1, speculates=False) if limit["kind"] == "token_budget" else None
    return f"{words} Try a higher {lift.setting.flag}." if lift else words


def _would_slow_tokens(summary: Summary, load: Load, limit: BindingLimit) -> bool:
    limit_ms, tpot = summary["slo"] and summary["slo"]["tpot_ms"], load["tpot_ms"]
    return limit["kind"] != "kv_cache" and bool(limit_ms and tpot and (tpot["median_low"] or 0) >= limit_ms)


def _as_told(context: RunContext, record: WatchRecord) -> RunContext:
    """A server that does not say where it runs is taken to be on a GPU."""
    tokens = record["cache"]["cache_tokens"]
    cache = CacheInfo(capacity_tokens=tokens) if tokens else CacheInfo()
    return replace(context, engine=record["engine"], engine_options=record["options"], cache=cache, device="cuda")


def _lifts(limit: BindingLimit, levers: Levers, *, speculates: bool) -> list[Lift]:
    if limit["kind"] == "kv_cache":
        return [Lift(setting) for setting in levers.for_full_cache()]
    lift = None
    if slots := limit["slots"]:
        lift = levers.more_slots(slots, 2 * slots)
    elif budget := levers.context.limits.token_budget:
        lift = levers.more_tokens(budget, speculates=speculates)
    return [lift] if lift else []


def _limit_words(limit: BindingLimit) -> str:
    how_long = f"for {limit['time_share']:.0%} of the time"
    if limit["kind"] == "kv_cache":
        return f"The KV cache is short: it was full {how_long}."
    if limit["kind"] == "token_budget":
        return f"Prompts seem to queue for room in a step: {how_long} some waited, with slots and cache to spare."
    if limit["inferred"]:
        return f"Requests seem to queue for a slot: {how_long} some waited while {limit['slots']:,} ran, never more."
    taken = "the only one was" if limit["slots"] == 1 else f"all {limit['slots']:,} were"
    return f"Requests queue for a slot: {how_long} some waited while {taken} taken."

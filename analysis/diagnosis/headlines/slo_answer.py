"""The first sentence about a load run: its capacity, whether it met the SLO, or else how fast it was."""

from collections.abc import Sequence

from harness.analysis.base import numbers
from harness.analysis.base.text import listed
from harness.analysis.diagnosis.headlines.capacity_answer import of_one_workload, of_several_workloads, rate_words
from harness.analysis.runfolder.load import RecordedSlo
from harness.analysis.schema.serving import LATENCY_NAMES, Load, Slo
from harness.analysis.schema.summary import Summary
from harness.analysis.serving.featured import heaviest_that_held, missed_loads

_MOST_LOADS = 8


def slo_words(slo: RecordedSlo) -> str:
    limits_ms = Slo.from_recorded(slo).limits_ms
    limits = [f"{LATENCY_NAMES[name]} within {limit:,g} ms" for name, limit in limits_ms.items()]
    return f"{' and '.join(limits)} for {100 * slo['share']:g}% of requests"


def at_load(load: Load) -> str:
    """With its name, where its rate or concurrency may be another load's too."""
    if load["rate"] is not None:
        where = f"at {rate_words(load['rate'], [load])}"
    elif load["concurrency"]:
        where = f"at concurrency {load['concurrency']}"
    elif load["basis"] != "client":
        return "during the watch"
    else:
        return "in the replay"
    is_named_for_it = load["name"] in (f"rate {load['rate'] or 0:g}", f"concurrency {load['concurrency']}")
    return where if is_named_for_it or load["probe"] else f"{where} ({load['name']})"


def opening_at(load: Load) -> str:
    """`at_load`, to begin a sentence."""
    where = at_load(load)
    return where[0].upper() + where[1:]


def answer(summary: Summary, load: Load) -> str:
    """`load` is the featured one. A summary that was narrowed to some loads has no capacity."""
    loads, capacities = summary["loads"], summary["capacities"]
    if not load["completed"] and not any(found["rate"] for found in capacities):
        return f"No request completed {at_load(load)}."
    if not summary["slo"] or load["meets_slo"] is None:
        return _latency(load)
    target = f"the SLO ({slo_words(summary['slo'])})"
    if load["client_limited"] and not load["meets_slo"]:
        return f"Whether the server meets {target} is unknown."
    if len(capacities) > 1:
        return of_several_workloads(capacities, loads, summary["slo"]["share"], target)
    asks_about_one_load = load["predicted"] and len(loads) == 1 and load["sustained"] is not None
    if capacities and not asks_about_one_load:
        return of_one_workload(capacities[0], loads, summary["slo"]["share"], target)
    within = numbers.share_against(load["slo_share"], summary["slo"]["share"]).text
    if not load["meets_slo"]:
        return _missed(load, target, within, loads)
    line = f"The server met {target} {at_load(load)}: {within} of requests were within it."
    if load["queue_growing"]:
        line += " But its queue was still growing, so it cannot sustain that."
    return line


def _missed(load: Load, target: str, within: str, loads: Sequence[Load]) -> str:
    line = f"The server missed {target} {at_load(load)}: {within} of requests were within it."
    if held := heaviest_that_held(loads, below=load):
        line += f" It held {at_load(held)}."
    if others := [each["name"] for each in missed_loads(loads) if each is not load]:
        line += f" It also missed it at {listed(others, _MOST_LOADS)}."
    return line


def _latency(load: Load) -> str:
    about = "about " if load["tokens_estimated"] else ""
    line = f"{opening_at(load)} the server gave {about}{numbers.plain(load['tokens_per_s']).text} output tokens/s"
    if ttft := load["ttft_ms"]:
        line += f", with a median TTFT of {_ms(ttft['median'])} (p90 {_ms(ttft['p90'])})"
    if tpot := load["tpot_ms"]:
        line += f" and TPOT of {about}{_ms(tpot['median'])}"
    if load["queue_growing"] and not load["client_limited"]:
        return f"{line}. It could not keep up: its queue was still growing."
    return f"{line}."


def _ms(value_ms: float | None) -> str:
    return numbers.milliseconds(value_ms).text

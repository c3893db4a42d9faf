"""What a reader must know about a load before trusting its figures."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from harness.analysis.base.errors import Notice
from harness.analysis.base.text import listed, shortened
from harness.analysis.cells.caveats import because
from harness.analysis.runfolder.load import Failure
from harness.analysis.schema.serving import HELD_OUT_TOLERANCE, CostModel, Load
from harness.analysis.serving.cache.notable import shares_text
from harness.analysis.serving.percentiles import FEWEST_FOR_P99
from harness.analysis.serving.stream_words import stream_notices

FAILURE_WORDS: dict[Failure, str] = {
    "refused": "refused",
    "rate_limited": "rate-limited (HTTP 429)",
    "http_error": "answered with an HTTP error",
    "stream_error": "ended by an error in the stream",
    "cut": "cut off",
    "timeout": "ended by the timeout",
    "empty": "answered with no token",
    "client": "not sent, for lack of sockets on the client",
    "cancelled": "cancelled when the load was cut short",
}
_WARM_CACHE = 0.1
_MOST_NAMED = 4


class _Caveat(NamedTuple):
    code: str
    message: str


_CLIENT_LIMITED = _Caveat(
    "client_limited",
    "the client fell behind, so the latencies are not the server's alone. Give the client free cores, or run it on "
    "another machine.",
)
_QUEUE_GROWING = _Caveat(
    "queue_growing",
    "the queue was still growing at the end. The server cannot sustain this, and a longer load would show longer "
    "waits.",
)
_TOKENS_ESTIMATED = _Caveat(
    "tokens_estimated",
    "the server sent no token counts, or too low ones, so tokens, TPOT and all figures per token are the "
    "client's estimates.",
)
_PREFIX_CACHE_HITS = _Caveat(
    "prefix_cache_hits",
    f"over {_WARM_CACHE:.0%} of the prompt tokens came from the prefix cache, which shortens TTFT. Use more varied "
    "prompts, unless real ones repeat as much.",
)
_SHARING_UNKNOWN = _Caveat(
    "sharing_unknown",
    "this older run does not record what its prompts share, so the possible hits are unknown. Put its replay file, "
    "unchanged, into the run's folder.",
)
_SHORT_LOAD = _Caveat(
    "short_load",
    f"too short for a p99, which takes {FEWEST_FOR_P99} completed requests to bound. Raise --duration or --requests.",
)
_STEPS_MISSING = _Caveat(
    "steps_missing", "the server's recorded steps lack these requests, so the causes of their times are unknown."
)
_POWER_GAP = _Caveat("power_gap", "the power log has a gap, so the joules are unknown.")
_ENERGY_SHORT_LOAD = _Caveat(
    "energy_short_load",
    "too short for the power sensor to tell what steps and tokens cost, so each request's joules are unknown. Raise "
    "--duration or --requests.",
)


def load_notices(loads: Sequence[Load], model: CostModel | None, *, metered: bool, hooked: bool) -> Iterator[Notice]:
    """The gravest first. Loads that share a warning are named in it together."""
    for load in loads:
        yield from _cut_or_failed(load)
    yield from _naming(loads, _CLIENT_LIMITED, lambda load: load["client_limited"])
    done = [load for load in loads if load["completed"]]
    yield from _other_clients(done)
    yield from stream_notices(done)
    yield from _naming(done, _QUEUE_GROWING, lambda load: load["queue_growing"] and not load["client_limited"])
    yield from _naming(done, _TOKENS_ESTIMATED, lambda load: load["tokens_estimated"])
    yield from _naming(done, _PREFIX_CACHE_HITS, _has_unmeant_hits)
    yield from _naming(done, _SHARING_UNKNOWN, _lacks_its_replay)
    yield from _naming(done, _SHORT_LOAD, lambda load: load["completed"] < FEWEST_FOR_P99 and not load["error"])
    if hooked:
        yield from _naming(done, _STEPS_MISSING, lambda load: not load["steps"])
    if metered:
        yield from _naming(done, _POWER_GAP, lambda load: load["energy_j"] is None)
    if not model:
        yield from _naming(done, _ENERGY_SHORT_LOAD, lambda load: load["energy_j"] is not None)
    yield from _cost_model_misses(done)


def _cut_or_failed(load: Load) -> Iterator[Notice]:
    if load["status"] == "cut":
        yield Notice(code="load_cut", message=f"{load['name']} ended early{because(load['error'])}.")
    if failures := [each for each in load["failures"] if each["cause"] != "cancelled"]:
        causes = ", ".join(f"{each['requests']:,} {FAILURE_WORDS[each['cause']]}" for each in failures)
        message = f"{load['name']}: of {load['sent']:,} requests, {causes}. Latencies leave them out."
        if examples := [each["example"] for each in failures if each["example"]]:
            message += f" For example: {shortened(examples[0], 200)}"
        yield Notice(code="requests_failed", message=message)


def _other_clients(loads: Sequence[Load]) -> Iterator[Notice]:
    amounts = [
        f"{load['name']} ({other['prompt_tokens']:,} prompt and {other['output_tokens']:,} output tokens, "
        f"{other['share']:.0%} of all)"
        for load in loads
        if (other := load["other_traffic"])
    ]
    if amounts:
        message = (
            f"The server also served other clients during {listed(amounts, _MOST_NAMED)}. Their work is in the "
            "latencies, the joules and any capacity. Load a server that nobody else uses."
        )
        yield Notice(code="other_traffic", message=message)


def _naming(loads: Sequence[Load], caveat: _Caveat, applies: Callable[[Load], object]) -> Iterator[Notice]:
    if names := [load["name"] for load in loads if applies(load)]:
        yield Notice(code=caveat.code, message=f"{listed(names, _MOST_NAMED)}: {caveat.message}")


def _has_unmeant_hits(load: Load) -> bool:
    """Those of a replay, of conversations and of a shared prefix are part of the traffic, as are a watched server's."""
    cache = load["cache"]
    plans_sharing = cache and (cache["reusable_tokens"] or 0) > (cache["other_hit_tokens"] or 0)
    if plans_sharing or load["conversations"] or load["speed"] is not None or load["basis"] != "client":
        return False
    return (load["cached_share"] or 0) > _WARM_CACHE


def _lacks_its_replay(load: Load) -> bool:
    if load["speed"] is None or load["predicted"] or not (cache := load["cache"]):
        return False
    return cache["reusable_share"] is None and shares_text(load)


def _cost_model_misses(loads: Sequence[Load]) -> Iterator[Notice]:
    errors = {load["name"]: load["held_out_error"] or 0 for load in loads}
    if missed := [f"{name} by {error:+.1%}" for name, error in errors.items() if abs(error) > HELD_OUT_TOLERANCE]:
        message = (
            f"Fitted to the other loads, the cost model misses the joules of {listed(missed, _MOST_NAMED)}. Each "
            "load's total is metered, but its split among requests is rough, and the costs may not hold for other "
            "work. Run longer loads, with more mixes of lengths."
        )
        yield Notice(code="cost_model_misses", message=message)

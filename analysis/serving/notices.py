"""What a reader must know about a load before trusting its figures."""

from collections.abc import Iterator, Sequence

from harness.analysis.base.errors import Notice
from harness.analysis.base.text import listed, shortened
from harness.analysis.cells.caveats import because
from harness.analysis.runfolder.load import Failure
from harness.analysis.schema.serving import HELD_OUT_TOLERANCE, CostModel, Load
from harness.analysis.serving.percentiles import FEWEST_FOR_P99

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


def load_notices(loads: Sequence[Load], model: CostModel | None, *, metered: bool, hooked: bool) -> Iterator[Notice]:
    """The gravest first. Loads that share a warning are named in it together."""
    for load in loads:
        if load["status"] == "cut":
            yield Notice(code="load_cut", message=f"{load['name']} ended early{because(load['error'])}.")
        if failures := [each for each in load["failures"] if each["cause"] != "cancelled"]:
            causes = ", ".join(f"{each['requests']:,} {FAILURE_WORDS[each['cause']]}" for each in failures)
            example = next((f" For example: {shortened(e['example'], 200)}" for e in failures if e["example"]), "")
            message = f"{load['name']}: of {load['sent']:,} requests, {causes}. Latencies leave them out.{example}"
            yield Notice(code="requests_failed", message=message)
    done = [load for load in loads if load["completed"]]
    for code, affected, message in (
        (
            "client_limited",
            [load for load in loads if load["client_limited"]],
            "the client fell behind, so the latencies are not the server's alone. Give the client free cores, or run "
            "it on another machine.",
        ),
        (
            "queue_growing",
            [load for load in done if load["queue_growing"] and not load["client_limited"]],
            "the queue was still growing at the end. The server cannot sustain this, and a longer load would show "
            "longer waits.",
        ),
        (
            "tokens_estimated",
            [load for load in done if load["tokens_estimated"]],
            "the server sent no token counts, so tokens, TPOT and all figures per token are the client's estimates.",
        ),
        (
            "prefix_cache_hits",
            [load for load in done if (load["cached_share"] or 0) > _WARM_CACHE and load["speed"] is None],
            f"over {_WARM_CACHE:.0%} of the prompt tokens came from the prefix "
            "cache, which shortens TTFT. Use more varied prompts, unless real ones repeat as much.",
        ),
        (
            "short_load",
            [load for load in done if load["completed"] < FEWEST_FOR_P99 and not load["error"]],
            f"too short for a p99, which takes {FEWEST_FOR_P99} completed requests to bound. Raise --duration or "
            "--requests.",
        ),
        (
            "steps_missing",
            [load for load in done if hooked and not load["steps"]],
            "the server's recorded steps lack these requests, so the causes of their times are unknown.",
        ),
        (
            "power_gap",
            [load for load in done if metered and load["energy_j"] is None],
            "the power log has a gap, so the joules are unknown.",
        ),
        (
            "energy_short_load",
            [load for load in done if not model and load["energy_j"] is not None],
            "too short for the power sensor to tell what steps and tokens cost, so each request's joules are unknown. "
            "Raise --duration or --requests.",
        ),
    ):
        if affected:
            yield Notice(code=code, message=f"{listed([load['name'] for load in affected], 4)}: {message}")
    errors = [(load["name"], load["held_out_error"] or 0) for load in done]
    if missed := [f"{name} by {error:+.1%}" for name, error in errors if abs(error) > HELD_OUT_TOLERANCE]:
        message = (
            f"Fitted to the other loads, the cost model misses the joules of {listed(missed, 4)}. Each load's total is "
            "metered, but its split among requests is rough, and the costs may not hold for other work. Run longer "
            "loads, with more mixes of lengths."
        )
        yield Notice(code="cost_model_misses", message=message)

"""What a reader must know about a watch before trusting its figures."""

from collections.abc import Iterator, Sequence

from harness.analysis.base.errors import Notice
from harness.analysis.base.text import listed, times
from harness.analysis.schema.serving import Load
from harness.analysis.schema.watch import Period, WatchFacts

BALANCER = (
    "The server's counters ran backwards and came back, so a load balancer is in front of several servers, and no "
    "figure can be told. Watch each server at its own address."
)
_MOST_NAMED = 4


def watch_notices(facts: WatchFacts, periods: Sequence[Period], row: Load, *, metered: bool) -> Iterator[Notice]:
    if facts["balancer"]:
        yield Notice(code="balancer", message=BALANCER)
        return
    if facts["restarts"]:
        message = (
            f"The server restarted {times(facts['restarts'])}: its counters ran backwards, or its process changed. The "
            f"figures leave out the {facts['unread_s']:,.0f} s that they do not cover. If it did not restart, a load "
            "balancer is in front: watch each server at its own address."
        )
        yield Notice(code="server_restarted", message=message)
    if missed := facts["missed_readings"]:
        effect = "Counters cover that time unless the server restarted, and the queue's length in it is unknown."
        if periods[-1]["state"] == "unread" and periods[-1]["missed_readings"]:
            effect = "It had not come back by the end, so the figures stop at its last answer."
        message = f"A reading was missed {times(missed)}, as the server did not give its metrics. {effect}"
        yield Notice(code="readings_missed", message=message)
    if facts["idle_share"] == 1:
        message = "The server was idle for the whole watch, so it shows no latency. Watch it while it is in use."
        yield Notice(code="server_idle", message=message)
    if engines := [engine["name"] for engine in facts["engines"]]:
        message = (
            f"The server's page has {len(engines)} engines ({listed([f'[{name}]' for name in engines], _MOST_NAMED)}), "
            "and the figures are of them all. --details shows each; of several models, --model watches one."
        )
        yield Notice(code="engines_summed", message=message)
    if row["failed"]:
        message = f"The server failed or turned away {row['failed']:,} requests. They count as misses of an SLO."
        yield Notice(code="requests_failed", message=message)
    if metered and row["duration_s"] and row["energy_j"] is None:
        yield Notice(code="power_gap", message="The power log does not cover the watch, so its joules are unknown.")

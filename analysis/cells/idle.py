"""A cell's idle causes: those of its trace, without what tracing added."""

from collections.abc import Sequence

from harness.analysis.schema.trace import IDLE_CAUSES, IdleCause, IdleRow


def untraced_causes(traced: Sequence[IdleRow], factor: float, idle_ns: float) -> list[IdleRow]:
    """`factor` times the `traced` causes, cut down to the `idle_ns` of the timed pass. The longest comes first.

    Tracing a graph by node slows its launch many times over, so any excess is taken from that first, and then evenly
    from the rest. Idle time that the trace does not show is unknown.
    """
    times: dict[IdleCause, float] = dict.fromkeys(IDLE_CAUSES, 0.0)
    times |= {row["cause"]: row["idle_ns"] * factor for row in traced}
    excess_ns = sum(times.values()) - idle_ns
    if excess_ns <= 0:
        times["unknown"] -= excess_ns
    else:
        times["graph_launch"] -= min(excess_ns, times["graph_launch"])
        if total_ns := sum(times.values()):
            times = {cause: time_ns * idle_ns / total_ns for cause, time_ns in times.items()}
    rows = [IdleRow(cause=cause, idle_ns=time_ns) for cause, time_ns in times.items() if time_ns > 0]
    return sorted(rows, key=lambda row: -row["idle_ns"])

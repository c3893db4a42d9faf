"""The one load that the findings, the first screen and the page follow."""

from collections.abc import Sequence

from harness.analysis.schema.serving import Load


def intensity(load: Load) -> float:
    """What orders a run's loads from light to heavy."""
    return load["rate"] or load["concurrency"] or load["speed"] or 0


def featured_load(loads: Sequence[Load]) -> Load | None:
    """The lightest load that missed the SLO, which is the next above the capacity; else the heaviest.

    A load that the client limited says little about the server, so it is featured only if all are such.
    """
    sent = sorted((load for load in loads if load["sent"]), key=intensity)
    if not sent:
        return None
    candidates = [load for load in sent if not load["client_limited"]] or sent
    for load in candidates:
        if load["meets_slo"] is False:
            return load
    return candidates[-1]


def heaviest_that_held(loads: Sequence[Load], *, below: Load) -> Load | None:
    """Of the lighter loads that met the SLO."""
    held = [load for load in loads if load["meets_slo"] and intensity(load) < intensity(below)]
    return max(held, key=intensity, default=None)

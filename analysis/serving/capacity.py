"""The one rule for a server's capacity. The search chooses its rates by it, and the analysis reports by it."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from harness.analysis.schema.serving import Capacity, Load


class RateOutcome(NamedTuple):
    """How one load at a fixed rate fared."""

    rate: float
    meets_slo: bool | None
    client_limited: bool

    @property
    def server_missed(self) -> bool:
        """A miss that was the client's own says nothing of the server."""
        return self.meets_slo is False and not self.client_limited


def rate_outcomes(loads: Iterable[Load]) -> list[RateOutcome]:
    return [
        RateOutcome(load["rate"], load["meets_slo"], load["client_limited"])
        for load in loads
        if load["rate"] is not None
    ]


def capacity(outcomes: list[RateOutcome]) -> Capacity:
    """The highest rate that met the SLO below the lowest that missed it.

    A rate that met it above a miss, or missed it in another try, cannot be relied on.
    """
    lowest_missed = min((each.rate for each in outcomes if each.server_missed), default=None)
    ceiling = lowest_missed or math.inf
    highest_met = max((each.rate for each in outcomes if each.meets_slo and each.rate < ceiling), default=None)
    return Capacity(rate=highest_met, next_rate=lowest_missed)


def discounted_rates(outcomes: list[RateOutcome]) -> list[float]:
    """The rates that met the SLO at or above one that missed it, from the lowest."""
    ceiling = capacity(outcomes)["next_rate"] or math.inf
    return sorted({each.rate for each in outcomes if each.meets_slo and each.rate >= ceiling})

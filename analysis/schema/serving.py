"""A live server's loads as they appear in the JSON output, where unknown is None."""

import math
from dataclasses import dataclass

from harness.analysis.base.errors import UsageError

SLO_SHARE = 0.99


@dataclass(frozen=True)
class Slo:
    """Limits on each request, and the share of requests that must meet them all. None is no limit."""

    ttft_ms: float | None = None
    tpot_ms: float | None = None
    e2e_ms: float | None = None
    share: float = SLO_SHARE

    def __post_init__(self) -> None:
        for name, limit_ms in self.limits_ms.items():
            if not 0 < limit_ms < math.inf:
                raise UsageError(f"The SLO's {name} cannot be {limit_ms:g} ms.", "Give a finite number above 0.")
        if not 0 < self.share <= 1:
            raise UsageError(f"--slo-share cannot be {self.share:g}.", "Give a fraction up to 1, such as 0.99.")

    @property
    def limits_ms(self) -> dict[str, float]:
        """Those that are set, by their names in `--slo`."""
        limits = {"ttft": self.ttft_ms, "tpot": self.tpot_ms, "e2e": self.e2e_ms}
        return {name: limit for name, limit in limits.items() if limit is not None}

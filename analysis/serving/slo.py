"""A request's latencies, and the one rule for meeting an SLO. The capacity search and the analysis both judge by it."""

import re
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from harness.analysis.base.errors import UsageError
from harness.analysis.base.stats import Z95
from harness.analysis.schema.serving import SLO_SHARE, Slo

_LIMIT = re.compile(r"\s*(ttft|tpot|e2e)(?:_ms)?\s*[=:]\s*(\d*\.?\d+(?:e[+-]?\d+)?)\s*(ms|s)?\s*", re.IGNORECASE)
_EXAMPLE = "Give limits in ms on ttft, tpot or e2e, such as --slo ttft=200,tpot=20."


@dataclass(frozen=True)
class Latencies:
    """One entry per request. A failed request's are NaN, and so is a TPOT that is unknown or of a single token."""

    completed: NDArray[np.bool_]
    ttft_ms: NDArray[np.float64]
    tpot_ms: NDArray[np.float64]
    e2e_ms: NDArray[np.float64]
    tpot_unknown: NDArray[np.bool_] | np.bool_ = np.False_  # it has one, which its stream does not show

    @classmethod
    def of(
        cls,
        completed: ArrayLike,
        planned_s: ArrayLike,
        first_s: ArrayLike,
        last_s: ArrayLike,
        output_tokens: ArrayLike,
        *,
        first_tokens: ArrayLike = 1,
        tpot_unknown: ArrayLike = False,
    ) -> Self:
        """Time runs from when a request was planned, so that a late sender cannot hide a slow server.

        `first_tokens` had been made by `first_s`, so TPOT is over the rest.
        """
        done, unknown = np.asarray(completed, bool), np.asarray(tpot_unknown, bool)
        planned, first, last, tokens = (
            np.where(done, np.asarray(column, float), np.nan) for column in (planned_s, first_s, last_s, output_tokens)
        )
        later_tokens = tokens - np.asarray(first_tokens)
        tpot_s = (last - first) / np.where((later_tokens > 0) & ~unknown, later_tokens, np.nan)
        return cls(done, 1e3 * (first - planned), 1e3 * tpot_s, 1e3 * (last - planned), unknown)


def parse_slo(text: str, share: float = SLO_SHARE) -> Slo:
    """Read `ttft=200,tpot=20,e2e=5000`. A limit is in ms unless it ends in `s`."""
    limits_ms: dict[str, float] = {}
    for part in filter(str.strip, text.split(",")):
        if not (match := _LIMIT.fullmatch(part)):
            raise UsageError(f"Cannot read {part.strip()!r} in --slo.", _EXAMPLE)
        name, number, unit = (group.lower() for group in match.groups("ms"))
        if f"{name}_ms" in limits_ms:
            raise UsageError(f"--slo limits {name} twice.", _EXAMPLE)
        limits_ms[f"{name}_ms"] = float(number) * (1e3 if unit == "s" else 1)
    if not limits_ms:
        raise UsageError("--slo names no limit.", _EXAMPLE)
    return Slo(**limits_ms, share=share)


def over_limits(slo: Slo, latencies: Latencies) -> dict[str, NDArray[np.bool_]]:
    """For each of the SLO's limits, the completed requests that exceed it."""
    return {name: getattr(latencies, f"{name}_ms") > limit_ms for name, limit_ms in slo.limits_ms.items()}


def missed(slo: Slo, latencies: Latencies) -> NDArray[np.bool_]:
    """The requests that failed, or are known to be over a limit."""
    found = ~latencies.completed
    for over in over_limits(slo, latencies).values():
        found |= over
    return found


def undecided(slo: Slo, latencies: Latencies) -> NDArray[np.bool_]:
    """The requests that neither met nor missed the SLO, since it turns on a TPOT that is unknown."""
    return ~missed(slo, latencies) & latencies.tpot_unknown & (slo.tpot_ms is not None)


def met(slo: Slo, latencies: Latencies) -> NDArray[np.bool_]:
    """The requests that completed within every limit."""
    return ~missed(slo, latencies) & ~undecided(slo, latencies)


def held(slo: Slo, within: NDArray[np.bool_]) -> bool:
    """Whether a load kept the SLO, given `met` of all the requests that it sent."""
    return len(within) > 0 and int(within.sum()) / len(within) >= slo.share


def is_narrow(share: float, error: float, wanted_share: float) -> bool:
    """Whether chance could explain the gap between a share of requests within the SLO and the share it asks for."""
    return abs(share - wanted_share) < Z95 * error

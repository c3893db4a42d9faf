"""How many tokens a decode drafts and how many of them hold: as measured, and drawn for a simulation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from harness.analysis.powerlog.model import Floats

Ints = NDArray[np.int64]

_DRAWS, _STRATUM = 2**14, 256
_STRIDE = 7_919  # between two requests' first draws: a prime, so that none begin at the same
_SURE = 1e-3  # no chance is nearer to 0 or 1, where a power would not move it
_HALVINGS = 40


@dataclass(frozen=True)
class Acceptance:
    """Of one request in one step. Steps and requests are taken to be independent."""

    offered: tuple[float, ...]  # the share of decodes with no drafted token, with one, and so on
    held: tuple[float, ...]  # the chance that the first drafted token holds, that the first two do, and so on

    @classmethod
    def of(cls, decodes: Floats, accepted_share: float, by_position: Sequence[float] | None = None) -> Self:
        """`decodes` are counted by their drafted tokens. Without `by_position`, every token is as likely to hold."""
        offered = decodes / decodes.sum()
        reaching = _reaching(offered)
        held = 0.5 ** np.arange(1.0, len(offered))
        if by_position and len(by_position) >= len(held) and reaching.all():
            held = np.minimum.accumulate(np.array(by_position[: len(held)]) * reaching[:1] / reaching)
        return cls(tuple(offered.tolist()), tuple(held.tolist())).at_share(accepted_share)

    @property
    def drafted_tokens(self) -> float:
        return float(_reaching(self.offered).sum())

    @property
    def accepted_tokens(self) -> float:
        return float(_reaching(self.offered) @ self.held)

    @property
    def accepted_share(self) -> float:
        return self.accepted_tokens / (self.drafted_tokens or 1)

    def at_share(self, accepted_share: float) -> Self:
        """With every chance raised to the one power that gives this share."""
        reaching, held = _reaching(self.offered), np.clip(self.held, _SURE, 1 - _SURE)
        low, high = -20.0, 20.0
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            is_above = reaching @ held ** np.exp(middle) > accepted_share * reaching.sum()
            low, high = (middle, high) if is_above else (low, middle)
        return replace(self, held=tuple((held ** np.exp(low)).tolist()))

    def cut_to(self, draft_tokens: int) -> Self:
        offered = (*self.offered[:draft_tokens], sum(self.offered[draft_tokens:]))
        return type(self)(offered, self.held[: len(offered) - 1])


def _reaching(offered: Sequence[float] | Floats) -> Floats:
    """The share of decodes that have a first drafted token, a second, and so on."""
    return np.cumsum(offered[:0:-1])[::-1]


class Outcomes(NamedTuple):
    """Of a request's decode steps, one after another."""

    positions: Ints
    gained_tokens: Ints


@dataclass(frozen=True)
class DrawnOutcomes:
    """Requests read them from places of their own, so each fares alike whatever the settings and the other requests."""

    cycle: Outcomes

    def of(self, request: int, first: int, steps: int) -> Outcomes:
        start = (request * _STRIDE + first) % _DRAWS
        at = slice(start, start + steps) if start + steps <= _DRAWS else np.arange(start, start + steps) % _DRAWS
        return Outcomes(self.cycle.positions[at], self.cycle.gained_tokens[at])


@lru_cache(maxsize=16)
def drawn_outcomes(acceptance: Acceptance, seed: int) -> DrawnOutcomes:
    for_length, for_verdict = _even_draws(seed)
    drafted = (for_length[:, None] < _reaching(acceptance.offered)).sum(axis=1)
    holding = (for_verdict[:, None] < np.array(acceptance.held)).sum(axis=1)
    return DrawnOutcomes(Outcomes(1 + drafted, 1 + np.minimum(holding, drafted)))


@lru_cache(maxsize=4)
def _even_draws(seed: int) -> Floats:
    """Two rows, from 0 to 1. Each stratum covers that range evenly, which keeps a short simulation near the mean."""
    draws, shape = np.random.default_rng(seed), (2, _DRAWS // _STRATUM, _STRATUM)
    ranks = draws.permuted(np.broadcast_to(np.arange(_STRATUM), shape), axis=2)
    return np.asarray((ranks + draws.random(shape)) / _STRATUM).reshape(2, _DRAWS)

"""How many tokens a decode drafts and how many of them hold: as measured, and drawn for a simulation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np

from harness.analysis.powerlog.model import Floats
from harness.analysis.trace.arrays import Ints

_DRAWS, _STRATUM = 2**14, 256
_STRIDE = 7_919  # between two requests' first draws: a prime, so that none begin at the same
_SURE = 1e-3  # no chance is nearer to 0 or 1, where a power would not move it
_HALVINGS = 30
_PARTS = 10
_FEWEST_REQUESTS, _FEWEST_STEPS = 20, 5
_OFTEN = 0.1  # where this share of decodes has no draft, requests differ in how often they have one
_GOLDEN = (5**0.5 - 1) / 2  # its multiples fall evenly, also those of every second or third number


@dataclass(frozen=True)
class Acceptance:
    """Of one request in one step. A request's steps are taken to be independent."""

    offered: tuple[float, ...]  # the share of decodes with no drafted token, with one, and so on
    held: tuple[float, ...]  # the chance that the first drafted token holds, that the first two do, and so on
    spread: tuple[float, ...] = ()  # the accepted tokens of equal parts of the requests, in proportion; empty if alike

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
        root = _solved(accepted_share * reaching.sum(), lambda root: float(reaching @ held ** (1 / root)))
        return replace(self, held=tuple((held ** (1 / root)).tolist()))

    def cut_to(self, draft_tokens: int) -> Self:
        offered = (*self.offered[:draft_tokens], sum(self.offered[draft_tokens:]))
        return replace(self, offered=offered, held=self.held[: len(offered) - 1])

    def with_spread(self, produced_tokens: Floats, steps: Floats) -> Self:
        """From each request's decodes. What chance alone explains of their differences is taken out."""
        telling = steps >= _FEWEST_STEPS
        if np.count_nonzero(telling) < _FEWEST_REQUESTS:
            return self
        each = produced_tokens[telling] / steps[telling]
        reached = _reaching(self.offered) * self.held
        in_a_step = reached @ (2 * np.arange(len(reached)) + 1) - self.accepted_tokens**2
        by_chance = in_a_step * np.mean(1 / steps[telling])
        if each.var() <= by_chance * (1 + 2 * (2 / len(each)) ** 0.5) or each.mean() <= 1:
            return self
        parts = np.quantile(each, (np.arange(_PARTS) + 0.5) / _PARTS)
        own = each.mean() + (parts - each.mean()) * (1 - by_chance / each.var()) ** 0.5
        return replace(self, spread=tuple(np.maximum((own - 1) / (each.mean() - 1), _SURE).tolist()))

    def of_parts(self) -> list[Self]:
        """Together they keep the mean, in which a request that gains less has more steps."""
        if not (self.spread and self.accepted_tokens):
            return [self]
        spread, by_frequency = np.array(self.spread), self.offered[0] > _OFTEN
        most_often = 1 / (1 - self.offered[0]) if by_frequency else 1.0  # times as often as in the mean

        def tokens_at(scale: float) -> Floats:
            return np.asarray(np.minimum(scale * spread, most_often * self.drafted_tokens))

        tokens = tokens_at(_solved(self.accepted_tokens, lambda scale: _by_steps(tokens_at(scale), tokens_at(scale))))

        def often_at(scale: float) -> Floats:
            return np.asarray(np.minimum(scale * tokens, most_often))

        often = np.ones(len(tokens))
        if by_frequency:
            often = often_at(_solved(1, lambda scale: _by_steps(often_at(scale), tokens)))
        parts = map(self._drafting, often.tolist())
        return [part.at_share(each / part.drafted_tokens) for part, each in zip(parts, tokens.tolist(), strict=True)]

    def _drafting(self, times_as_often: float) -> Self:
        with_draft = [times_as_often * share for share in self.offered[1:]]
        return replace(self, offered=(1 - sum(with_draft), *with_draft))


def _by_steps(values: Floats, accepted_tokens: Floats) -> float:
    """The mean over the steps of requests that have like answers."""
    steps = 1 / (1 + accepted_tokens)
    return float(values @ steps / steps.sum())


def _solved(target: float, rising: Callable[[float], float]) -> float:
    """The number above 0 for which this function gives the target, or comes nearest."""
    low, high = 1e-9, 1e9
    for _ in range(_HALVINGS):
        middle = (low * high) ** 0.5
        low, high = (middle, high) if rising(middle) < target else (low, middle)
    return high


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

    cycles: Sequence[Outcomes]  # of each part of the requests

    def of(self, request: int, first: int, steps: int) -> Outcomes:
        start = (request * _STRIDE + first) % _DRAWS
        at = slice(start, start + steps) if start + steps <= _DRAWS else np.arange(start, start + steps) % _DRAWS
        cycle = self.cycles[int(request * _GOLDEN % 1 * len(self.cycles))]
        return Outcomes(cycle.positions[at], cycle.gained_tokens[at])


@lru_cache(maxsize=16)
def drawn_outcomes(acceptance: Acceptance, seed: int) -> DrawnOutcomes:
    return DrawnOutcomes([_cycle(part, seed) for part in acceptance.of_parts()])


def _cycle(acceptance: Acceptance, seed: int) -> Outcomes:
    for_length, for_verdict = _even_draws(seed)
    drafted = (for_length < _reaching(acceptance.offered)[:, None]).sum(axis=0)
    holding = (for_verdict < np.array(acceptance.held)[:, None]).sum(axis=0)
    return Outcomes(1 + drafted, 1 + np.minimum(holding, drafted))


@lru_cache(maxsize=4)
def _even_draws(seed: int) -> Floats:
    """Two rows, from 0 to 1. Each stratum covers that range evenly, which keeps a short simulation near the mean."""
    draws, shape = np.random.default_rng(seed), (2, _DRAWS // _STRATUM, _STRATUM)
    ranks = draws.permuted(np.broadcast_to(np.arange(_STRATUM), shape), axis=2)
    return np.asarray((ranks + draws.random(shape)) / _STRATUM).reshape(2, _DRAWS)

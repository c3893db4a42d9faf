"""The count of a stage's requests, kept up while it runs."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from harness.analysis.runfolder.load import ClientHealth, Failure, LoadRequest
from harness.analysis.schema.serving import Slo
from harness.analysis.serving.slo import Latencies, missed


@dataclass
class StageTally:
    """The requests that have ended."""

    ended: int = 0
    missed: int = 0  # the SLO; with none, those that failed
    failures: Counter[Failure] = field(default_factory=Counter)
    last_error: str | None = None
    not_sent: int = 0  # the turns after one that failed
    last_planned_ns: int = 0  # of a first turn
    last_end_ns: int = 0
    healths: list[ClientHealth] = field(default_factory=list)

    @property
    def completed(self) -> int:
        return self.ended - self.failures.total()

    @property
    def health(self) -> ClientHealth | None:
        if not self.healths:
            return None
        return ClientHealth(
            processes=len(self.healths),
            cpu_share=max(one["cpu_share"] for one in self.healths),
            loop_lag_p99_ms=max(one["loop_lag_p99_ms"] or 0.0 for one in self.healths),
            loop_lag_max_ms=max(one["loop_lag_max_ms"] or 0.0 for one in self.healths),
        )

    def add(self, requests: list[LoadRequest], slo: Slo) -> None:
        self.ended += len(requests)
        self.missed += int(missed(slo, _latencies(requests)).sum())
        for request in requests:
            if request.failure:
                self.failures[request.failure] += 1
                self.not_sent += (request.turns or 0) - (request.turn or 0)
            if request.error:
                self.last_error = request.error
        begun_ns = (request.planned_ns for request in requests if request.turn in (None, 1))
        self.last_planned_ns = max((self.last_planned_ns, *begun_ns))
        self.last_end_ns = max(self.last_end_ns, *(request.end_ns for request in requests))


def _latencies(requests: list[LoadRequest]) -> Latencies:
    completed = [not request.failure for request in requests]
    first_s = [_since_planned_s(request, request.first_ns) for request in requests]
    last_s = [_since_planned_s(request, request.last_ns) for request in requests]
    tokens = [request.output_tokens for request in requests]
    first_tokens = [request.first_tokens or 1 for request in requests]
    hidden_tokens = [request.hidden_tokens for request in requests]
    return Latencies.of(completed, 0.0, first_s, last_s, tokens, first_tokens=first_tokens, tpot_unknown=hidden_tokens)


def _since_planned_s(request: LoadRequest, time_ns: int | None) -> float:
    if request.failure or time_ns is None:
        return np.nan
    return (time_ns - request.planned_ns) / 1e9

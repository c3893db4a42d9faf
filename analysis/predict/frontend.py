"""The server's front end: a request's way to the engine, and a token's way back to the client.

One event loop does both, so requests are prepared more slowly the more tokens it streams. Under fast decode steps they
pile up, and reach the engine in a bunch during the next slow step.
"""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator, MutableSequence, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Self

import numpy as np
from numpy.typing import NDArray

from harness.analysis.powerlog.model import Floats
from harness.analysis.predict.samples import LoadSamples
from harness.analysis.predict.scheduler import EngineRequest
from harness.analysis.steptime.leastsquares import columns, fit_times, scatter_of

# For a run that cannot tell. In recorded runs of vLLM 0.26 a token cost the loop 1.5 to 2.4 times what it added to the
# way back, and 0.35 to 0.6 of a request's preparation kept the next one waiting.
_USUAL_STREAMING, _USUAL_SERIAL_SHARE = 2.0, 0.5
_USUAL_STREAM_S = 65e-6  # a watch does not see the way back. In those runs a token added 50 to 120 µs to it
_TELLING_BUSY_SHARE = 0.5  # of the loop's time: less streaming than this delays requests too little to be measured
_LEAST_SPEED = 0.02  # a loop that falls behind merges a stream's tokens into one chunk, so it never stops altogether
_QUIET_SHARE = 0.3  # of the requests: those that met the fewest tokens show the time with nothing else to do
_FEWEST = 10


@dataclass(frozen=True)
class WayBack:
    """From when the engine has a token until the client does."""

    base_s: float
    stream_s: float  # for each request in the token's step
    prompt_token_s: float = 0.0  # a first token's: the detokenizer starts from the prompt


@dataclass(frozen=True)
class FrontEndTime:
    network_s: float  # from a request's planned time until the server has it
    request_s: float  # to prepare one, with nothing else to do
    prompt_token_s: float
    scatter: Floats  # evenly spaced quantiles of that time over its mean
    serial_share: float  # of that time, in which no other request is prepared
    streamed_token_s: float
    first_token: WayBack
    last_token: WayBack

    @classmethod
    def fit(cls, loads: Sequence[LoadSamples]) -> Self:
        def pooled(name: str) -> Floats:
            return np.concatenate([getattr(load.requests, name) for load in loads])

        prompt_tokens, preparing_s = pooled("prompt_tokens"), pooled("queued_s") - pooled("received_s")
        first = WayBack(*fit_times(columns(1, pooled("first_streams"), prompt_tokens), pooled("first_back_s")).tolist())
        last = WayBack(*fit_times(columns(1, pooled("last_streams")), pooled("last_back_s")).tolist())
        if not len(prompt_tokens):
            return cls(0, 0, 0, np.ones(1), 0, 0, first, last)
        met, is_first = map(np.concatenate, zip(*map(_streaming_met, loads), strict=True))
        # Only a request that is first in line shows its own time. Any other waits for the one before it.
        quiet = is_first & (met <= np.quantile(met[is_first], _QUIET_SHARE))
        design = columns(1, prompt_tokens)
        work_s = np.maximum(design @ fit_times(design[quiet], preparing_s[quiet]), 1e-6)
        slowdowns = np.minimum(preparing_s / work_s, 2 / _LEAST_SPEED)  # any more is a stall
        usual_s = _USUAL_STREAMING * (last.stream_s or _USUAL_STREAM_S)
        token_s = _streamed_token_s(met[is_first], slowdowns[is_first], usual_s)
        # Even the quiet requests met some tokens, which would otherwise count twice.
        alone_s = preparing_s[quiet] * [_speed(token_s, tokens_per_s) for tokens_per_s in met[quiet].tolist()]
        fit = fit_times(design[quiet], alone_s)
        return cls(
            network_s=float(np.median((pooled("received_s") - pooled("planned_s"))[is_first])),
            request_s=float(fit[0]),
            prompt_token_s=float(fit[1]),
            scatter=scatter_of(alone_s, design[quiet] @ fit),
            serial_share=_serial_share(pooled("received_s"), pooled("queued_s"), work_s),
            streamed_token_s=token_s,
            first_token=first,
            last_token=last,
        )

    @property
    def speed_at(self) -> Callable[[float], float]:
        return partial(_speed, self.streamed_token_s)


def _speed(token_s: float, tokens_per_s: float) -> float:
    """At which requests are prepared while this many tokens are streamed. It is 1 with none."""
    return _LEAST_SPEED + (1 - _LEAST_SPEED) * math.exp(-((token_s * tokens_per_s) ** 2))


def _streaming_met(load: LoadSamples) -> tuple[Floats, NDArray[np.bool_]]:
    """For each request, the tokens a second while it was prepared, and whether it was sent with no other on its way."""
    received_s, queued_s = load.requests.received_s, load.requests.queued_s
    streamed = np.interp([received_s, queued_s], load.host_start_s, np.cumsum(load.work.requests) - load.work.requests)
    others_done_s = np.maximum.accumulate(np.append(-np.inf, queued_s))[:-1]
    is_first = load.requests.planned_s >= others_done_s
    return (streamed[1] - streamed[0]) / np.maximum(queued_s - received_s, 1e-6), is_first


def _streamed_token_s(met: Floats, slowdowns: Floats, usual_s: float) -> float:
    """From the tokens a second that requests met, and their times over those of quiet ones."""
    busy, quiet = usual_s * met > _TELLING_BUSY_SHARE, met <= np.quantile(met, _QUIET_SHARE)
    if busy.sum() < _FEWEST or (busy & quiet).any():
        return usual_s

    def explains_it(token_s: float) -> bool:
        """Whether the mean slowdown is as it would be. That of a typical request would leave out the long waits."""
        busy_mean, quiet_mean = (fmean(1 / _speed(token_s, one) for one in met[at].tolist()) for at in (busy, quiet))
        return bool(busy_mean / quiet_mean >= slowdowns[busy].mean() / np.median(slowdowns[quiet]))

    costs_s = np.linspace(0, 2 * usual_s, 128).tolist()
    return float(costs_s[bisect_left(costs_s, True, hi=len(costs_s) - 1, key=explains_it)])


def _serial_share(received_s: Floats, queued_s: Floats, work_s: Floats) -> float:
    """From how closely requests follow one another to the engine when they are prepared at the same time."""
    together = (received_s[:-1] < received_s[1:]) & (received_s[1:] < queued_s[:-1])
    if together.sum() < _FEWEST:
        return _USUAL_SERIAL_SHARE
    return min(float(np.median((np.abs(np.diff(queued_s)) / work_s[1:])[together])), 1)


class FrontEndQueue:
    """The requests that are on their way to one engine, in a simulation. They reach it in order."""

    def __init__(
        self,
        model: FrontEndTime,
        scatter: Iterator[float],
        waiting: deque[EngineRequest],
        queued_s: MutableSequence[float],
    ) -> None:
        """Each one goes into `waiting`, and its time into `queued_s`, by its number."""
        self.begins_s = math.inf  # until then it has nothing to do
        self._model, self._scatter, self._waiting, self._queued_s = model, scatter, waiting, queued_s
        self._coming: deque[tuple[float, float, EngineRequest]] = deque()  # when it is received, and its work
        self._received: deque[tuple[float, float, EngineRequest]] = deque()  # `_done_s` when it is ready, and its work
        self._done_s = 0.0  # the work that each received request has had by `begins_s`, from any origin
        self._handed_s = -math.inf

    def send(self, request: EngineRequest, sent_s: float) -> None:
        model = self._model
        work_s = next(self._scatter) * (model.request_s + model.prompt_token_s * request.known_tokens)
        if self.begins_s == math.inf:
            self.begins_s = sent_s + model.network_s
        self._coming.append((sent_s + model.network_s, work_s, request))

    def ready_s(self, speed: float) -> float:
        """When the next request will reach the engine, at this speed."""
        if self._received:
            due_s, work_s, _ = self._received[0]
            alone_s = self.begins_s + (due_s - self._done_s) / speed
        elif self._coming:
            received_s, work_s, _ = self._coming[0]
            alone_s = received_s + work_s / speed
        else:
            return math.inf
        in_turn_s = self._handed_s + self._model.serial_share * work_s
        return alone_s if alone_s > in_turn_s else in_turn_s

    def work_until(self, until_s: float, speed: float) -> bool:
        """Hands the engine those that are ready by then. Returns whether there were any."""
        coming, received, handed = self._coming, self._received, False
        while coming and coming[0][0] <= until_s:
            received_s, work_s, request = coming.popleft()
            received.append((self._done_s + (received_s - self.begins_s) * speed + work_s, work_s, request))
        while received and (ready_s := self.ready_s(speed)) <= until_s:
            request, handed = received.popleft()[2], True
            self._waiting.append(request)
            self._queued_s[request.number] = self._handed_s = ready_s
        if received:
            self._done_s += (until_s - self.begins_s) * speed
            self.begins_s = until_s
        else:
            self._done_s, self.begins_s = 0.0, coming[0][0] if coming else math.inf
        return handed

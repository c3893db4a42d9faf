"""Sends a load's traffic to simulated replicas, through a router, as the client would."""

import heapq
import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.analysis.base.errors import UsageError
from harness.analysis.powerlog.model import Floats
from harness.analysis.predict.model import ServerModel
from harness.analysis.predict.replica import SimulatedReplica, SimulatedServer
from harness.analysis.predict.router import RoundRobin
from harness.analysis.predict.scheduler import EngineRequest
from harness.analysis.predict.settings import EngineSettings
from harness.analysis.predict.stepcost import StepCosts
from harness.analysis.traffic.arrivals import Traffic
from harness.analysis.traffic.conversations import Piece, PlannedTurn, planned_turns
from harness.analysis.traffic.reuse import PrefixTree

NO_REQUEST = -1
_SENT_AHEAD = 1_000  # requests whose times and replicas depend on no answer are sent this many at once
_COUNTS, _REPLICA = 8, 2  # the last fields of SimulatedRequests, known when a request is sent; and where that one is


class RequestTooLong(UsageError):
    """The server would refuse it."""


@dataclass(frozen=True)
class SimulatedRequests:
    """In order of arrival. Times are seconds from the load's start; the first two tokens' times are the client's."""

    first_s: Floats
    last_s: Floats
    planned_s: Floats
    queued_s: Floats  # it reached its engine
    cached_tokens: NDArray[np.int32]
    prompt_tokens: NDArray[np.int32]
    output_tokens: NDArray[np.int32]
    replica: NDArray[np.int32]
    conversation: NDArray[np.int32]  # its place in the traffic. An independent request is a conversation of one turn
    turn: NDArray[np.int32]  # from 1
    turns: NDArray[np.int32]
    reusable_tokens: NDArray[np.int32]
    reuses: NDArray[np.int32]  # a place among all of the load's requests, or NO_REQUEST

    @property
    def has_conversations(self) -> bool:
        return bool(self.turns.max() > 1)

    @property
    def openings_s(self) -> Floats:
        """When each conversation began."""
        return np.asarray(self.planned_s[self.turn == 1])


class _Conversation(NamedTuple):
    place: int  # in the traffic
    start_s: float
    turns: Sequence[PlannedTurn]


class SimulatedClient:
    """Keeps the replicas' clocks in order: none gets ahead of a request that may yet be sent to it."""

    def __init__(self, model: ServerModel, traffic: Traffic, settings: EngineSettings, router: RoundRobin) -> None:
        self._traffic, self._router, self._longest = traffic, router, settings.longest_request_tokens
        self._planned_s, self._queued_s, self._first_s, self._last_s = (array("d") for _ in range(4))
        self._cached, self._counts = array("i"), array("i")
        self._opened = 0  # conversations
        # A heap: when each stream may open its next one.
        self._free_streams_s = np.linspace(0, traffic.ramp_s, traffic.concurrency or 0, endpoint=False).tolist()
        self._answering: dict[int, tuple[_Conversation, int]] = {}  # by request, with the turn that follows it
        self._thinking: list[tuple[float, int, _Conversation, int]] = []  # a heap: when, after which request, and what
        self._tree, self._branches = PrefixTree[int](), set[tuple[int, int]]()
        self._lost_answer_share = 1 - model.reused_answer_share
        self._current: SimulatedReplica
        self.server = SimulatedServer(
            model, settings, StepCosts(model, settings), self._queued_s, self._on_first_token, self._on_last_token
        )

    def send_all(self, engines: Sequence[SimulatedReplica]) -> None:
        is_closed = bool(self._traffic.concurrency)
        at_once = 1 if is_closed or self._router.follows_answers else _SENT_AHEAD * len(engines)
        courses, wakes_s = [engine.run() for engine in engines], [math.inf] * len(engines)
        while True:
            send_s, wake_s = self._next_send_s(), min(wakes_s)
            if send_s < wake_s:
                for _ in range(at_once):
                    number = self._send_next(engines, send_s)
                    wakes_s[number] = min(wakes_s[number], send_s)
                    if at_once > 1 and (self._answering or (send_s := self._next_send_s()) == math.inf):
                        break
            elif wake_s < math.inf:
                number = wakes_s.index(wake_s)
                wakes_s[number], self._current = math.inf, engines[number]
                # Another replica's next answer may bring a request too.
                self._current.known_until_s = min(send_s, *wakes_s) if is_closed or self._answering else send_s
                wakes_s[number] = next(courses[number])
            else:
                return

    def requests(self) -> SimulatedRequests:
        if not self._planned_s:
            raise UsageError("The traffic has no request.", "Give it a longer duration.")
        columns = (self._first_s, self._last_s, self._planned_s, self._queued_s, self._cached)
        return SimulatedRequests(*map(np.asarray, columns), *np.asarray(self._counts).reshape(-1, _COUNTS).T)

    def _next_send_s(self) -> float:
        traffic, opening_s = self._traffic, math.inf
        if self._opened < len(traffic.numbers):
            if not traffic.concurrency:
                opening_s = traffic.times_s[self._opened]
            elif self._free_streams_s and self._free_streams_s[0] < traffic.duration_s:
                opening_s = self._free_streams_s[0]
        return min(opening_s, self._thinking[0][0]) if self._thinking else opening_s

    def _send_next(self, engines: Sequence[SimulatedReplica], sent_s: float) -> int:
        """Returns the replica that got it."""
        if self._thinking and self._thinking[0][0] == sent_s:
            _, before, conversation, at = heapq.heappop(self._thinking)
            return self._send_turn(engines, sent_s, conversation, at, before)
        place, shape = self._opened, self._traffic.shape(self._opened)
        self._opened += 1
        if self._traffic.concurrency:
            heapq.heappop(self._free_streams_s)
        if shape.later or shape.blocks:
            conversation = _Conversation(place, sent_s, tuple(planned_turns(shape, place)))
            return self._send_turn(engines, sent_s, conversation, 0, NO_REQUEST)
        number = self._router.choose(sent_s, None)
        self._send(engines[number], sent_s, shape.prompt_tokens or 0, shape.output_tokens, ())
        self._counts.extend((number, place, 1, 1, 0, NO_REQUEST))
        return number

    def _send_turn(
        self, engines: Sequence[SimulatedReplica], sent_s: float, conversation: _Conversation, at: int, before: int
    ) -> int:
        place, turn, turns = len(self._planned_s), conversation.turns[at], len(conversation.turns)
        reusable_tokens, reuses = self._tree.add(place, turn.pieces, turn.prompt_tokens)
        if reuses is not None and turns == 1 and self._is_first_branch(reuses, reusable_tokens):
            before = reuses
        number = self._router.choose(sent_s, None if before == NO_REQUEST else self._replica_of(before))
        pieces = self._as_cached(turn) if self._lost_answer_share else turn.pieces
        self._send(engines[number], sent_s, turn.prompt_tokens, turn.output_tokens, pieces, turn.turn)
        self._counts.extend((number, conversation.place, turn.turn, turns))
        self._counts.extend((reusable_tokens, NO_REQUEST if reuses is None else reuses))
        if turn.turn < turns:
            self._answering[place] = conversation, at + 1
        return number

    def _send(
        self, engine: SimulatedReplica, sent_s: float, prompt: int, output: int, text: Sequence[Piece], turn: int = 1
    ) -> None:
        """It records the first two of the request's counts."""
        if not prompt or prompt + output > self._longest:
            raise self._refusal(prompt, output, turn)
        engine.front_end.send(engine.scheduler.request(len(self._planned_s), prompt, output, text), sent_s)
        self._planned_s.append(sent_s)
        self._queued_s.append(0)
        self._first_s.append(0)
        self._last_s.append(0)
        self._cached.append(0)
        self._counts.append(prompt)
        self._counts.append(output)

    def _replica_of(self, place: int) -> int:
        return self._counts[_COUNTS * place + _REPLICA]

    def _is_first_branch(self, reuses: int, reusable_tokens: int) -> bool:
        """Where a file names no conversations, this tells a next turn from one more prompt with a common start."""
        known = len(self._branches)
        self._branches.add((reuses, reusable_tokens))
        return len(self._branches) > known

    def _as_cached(self, turn: PlannedTurn) -> Sequence[Piece]:
        """Without the end of its answer, which comes back in the next prompt as other tokens."""
        end = turn.prompt_tokens + round((1 - self._lost_answer_share) * turn.output_tokens)
        return [piece if piece.end <= end else Piece(piece.name, end) for piece in turn.pieces]

    def _refusal(self, prompt_tokens: int, output_tokens: int, turn: int) -> UsageError:
        if not prompt_tokens:
            return UsageError("Only a server can count the tokens of a file's prompts.", "Give --prompt-tokens.")
        what = f"Turn {turn} of a conversation" if turn > 1 else "A request"
        return RequestTooLong(
            f"{what} has {prompt_tokens + output_tokens:,} tokens, and the server takes {self._longest:,}.",
            f"Ask for shorter ones, or raise {self.server.settings.length_flag} with --set.",
        )

    def _on_first_token(self, request: EngineRequest, time_s: float) -> None:
        if not self._first_s[request.number]:  # it may have been preempted since its real first
            self._first_s[request.number], self._cached[request.number] = time_s, request.cached_tokens

    def _on_last_token(self, request: EngineRequest, time_s: float) -> None:
        place = request.number
        if time_s < self._first_s[place] or request.final_tokens == request.prompt_tokens:
            time_s = self._first_s[place]
        self._last_s[place] = time_s
        if self._router.follows_answers:
            self._router.note_answer(self._replica_of(place), time_s)
        if place in self._answering:
            conversation, at = self._answering.pop(place)
            turn = conversation.turns[at]
            due_s = max(time_s + turn.think_s, conversation.start_s + turn.due_s)
            heapq.heappush(self._thinking, (due_s, place, conversation, at))
        elif self._traffic.concurrency:
            heapq.heappush(self._free_streams_s, time_s)
        else:
            return
        self._current.known_until_s = min(self._current.known_until_s, self._next_send_s())

"""Keeps the steps of one generation in an engine's process, with the times at which they ran on the device."""

import time
from typing import NamedTuple, TypedDict

from harness import ranges
from harness.steplog.clock import ClockMark, DeviceClock, device_span
from harness.steplog.step import ScheduledTokens


class WorkerOrders(TypedDict):
    """What a worker needs to know of the next generation."""

    # The worker opens the scenario's range too: its trace may be apart from the caller's, as under Ray, and one rank
    # must not take another's set-up range for its own.
    scenario_range: str
    setup_range: str  # goes around each step that is no part of a traced window
    prefill_is_setup: bool
    decode_steps: int | None  # decode steps after this many are set-up


class WorkerStep(NamedTuple):
    """A step as one worker saw it. It is flat, since an engine carries only plain data back."""

    prefill_tokens: int
    decode_tokens: int
    requests: int
    context_tokens: int
    start_ns: int
    end_ns: int
    setup: bool
    drafted_tokens: int = 0  # they are among its decode tokens, since the worker does not learn which held


class GenerationRecorder:
    """It adds one mark to a step, and never waits for the device."""

    def __init__(self, clock: DeviceClock, orders: WorkerOrders) -> None:
        self.drafted = 0  # of the next step's decode tokens
        self._clock, self._orders = clock, orders
        self._steps: list[tuple[ScheduledTokens, bool, int, int]] = []
        self._marks: list[ClockMark] = []
        self._decode_steps = 0
        clock.begin_generation()
        ranges.push(orders["scenario_range"])

    def step_began(self, tokens: ScheduledTokens, began_ns: int, *, is_spare: bool = False) -> None:
        """A spare step is one whose tokens nobody will get."""
        if tokens.prefill:
            setup = self._orders["prefill_is_setup"]
        else:
            self._decode_steps += 1
            wanted = self._orders["decode_steps"]
            setup = is_spare or (wanted is not None and self._decode_steps > wanted)
        self._steps.append((tokens, setup, began_ns, self.drafted))
        if setup:
            ranges.push(self._orders["setup_range"])

    def step_ended(self) -> None:
        self._marks.append(self._clock.mark(time.time_ns()))
        if self._steps[-1][1]:
            ranges.pop()

    def finish(self) -> list[WorkerStep]:
        """Waits for the device."""
        marks_ns = self._clock.read_generation_ns(self._marks)
        ranges.pop()
        steps = []
        free_ns = 0
        for (tokens, setup, began_ns, drafted), marked_ns in zip(self._steps, marks_ns, strict=True):
            span = device_span(began_ns, marked_ns, free_ns)
            free_ns = span.end_ns
            steps.append(WorkerStep(*tokens, *span, setup, drafted))
        return steps

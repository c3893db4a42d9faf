"""Keeps the steps of one generation in a worker, with the times at which they ran on the device."""

from collections.abc import Set
from typing import Any, TypedDict

from harness import ranges
from harness.engines.clock import StepClock
from harness.engines.vllm.inside.schedule import BlockCounter, StepTokens


class WorkerOrders(TypedDict):
    """What a worker needs to know of the next generation."""

    # The worker opens the scenario's range too: its trace may be apart from the caller's, as under Ray, and one rank
    # must not take another's set-up range for its own.
    scenario_range: str
    setup_range: str  # goes around each step that is no part of a traced window
    prefill_is_setup: bool
    decode_steps: int | None  # decode steps after this many are set-up


class StepRecorder:
    """Listens to the hook. It adds one event record to a step, and never waits for the device.

    A step starts when the host begins it, or when the step before it ends on the device if that is later. An event
    would say the same, and cost the step more.
    """

    def __init__(self, clock: StepClock, orders: WorkerOrders) -> None:
        self.blocks = BlockCounter()
        self._clock, self._orders = clock, orders
        self._steps: list[tuple[StepTokens, bool, int]] = []
        self._decode_steps = 0
        clock.reset()
        ranges.push(orders["scenario_range"])

    def scheduled(self, schedule: Any, prefilling: Set[str]) -> None:
        self.blocks.update(schedule)

    def step_began(self, tokens: StepTokens, began_ns: int) -> None:
        if tokens.prefill:
            setup = self._orders["prefill_is_setup"]
        else:
            self._decode_steps += 1
            setup = self._orders["decode_steps"] is not None and self._decode_steps > self._orders["decode_steps"]
        self._steps.append((tokens, setup, began_ns))
        if setup:
            ranges.push(self._orders["setup_range"])

    def step_ended(self) -> None:
        self._clock.mark()
        if self._steps[-1][1]:
            ranges.pop()

    def finish(self) -> list[tuple[int, ...]]:
        """Wait for the device. Each row is a step's `StepTokens`, then its set-up flag, start_ns and end_ns."""
        ends_ns = self._clock.read_ns()
        ranges.pop()
        rows: list[tuple[int, ...]] = []
        free_ns = 0
        for (tokens, setup, began_ns), end_ns in zip(self._steps, ends_ns, strict=True):
            rows.append((*tokens, setup, min(max(began_ns, free_ns), end_ns), end_ns))  # the host's clock can be set
            free_ns = end_ns
        return rows

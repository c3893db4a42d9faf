"""Keeps the steps of one generation in a worker, and the most cache blocks that they held."""

from collections.abc import Set
from typing import Any

from harness.engines.vllm.inside.schedule import BlockCounter, drafted_positions
from harness.steplog.clock import DeviceClock
from harness.steplog.generation import GenerationRecorder, WorkerOrders


class StepRecorder(GenerationRecorder):
    """Listens to the hook."""

    def __init__(self, clock: DeviceClock, orders: WorkerOrders) -> None:
        super().__init__(clock, orders)
        self.blocks = BlockCounter()

    def scheduled(self, schedule: Any, prefilling: Set[str]) -> None:
        self.blocks.update(schedule)
        self.drafted = drafted_positions(schedule)

"""What engines' schedulers share. They say which tokens of which request each step computes, and know nothing of time.

The requests that decode do so together, so they are kept as sums: a step costs the same however many there are.
"""

import heapq
import itertools
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right, insort
from collections import deque
from collections.abc import Sequence

from harness.analysis.predict.prefixes import BlockHold, TextPiece, in_blocks
from harness.analysis.predict.settings import EngineSettings
from harness.analysis.runfolder.steplog import HeldBy
from harness.analysis.traffic.conversations import Piece


class EngineRequest:
    __slots__ = (
        "blocks",
        "cached_tokens",
        "chunk_tokens",
        "computed_tokens",
        "decodes_from",
        "final_tokens",
        "holds",
        "known_tokens",
        "number",
        "pieces",
        "prompt_tokens",
        "was_preempted",
    )

    def __init__(self, number: int, prompt_tokens: int, output_tokens: int, pieces: list[TextPiece]) -> None:
        self.number, self.prompt_tokens = number, prompt_tokens
        self.known_tokens = prompt_tokens  # to compute before it gives a token: after a preemption, its answer too
        self.final_tokens = prompt_tokens + output_tokens - 1  # its last token is never computed
        self.pieces = pieces
        self.holds: list[BlockHold] = []
        self.computed_tokens = 0  # this and `blocks` stand still while it decodes
        self.blocks = 0
        self.chunk_tokens = 0  # of its prompt, in the step that is scheduled
        self.decodes_from = 0  # the step; 0 unless it decodes
        self.cached_tokens = 0  # of its prompt, when it was first admitted
        self.was_preempted = False


class Scheduler(ABC):
    """Call `schedule`, read the step from `prefilling`, `decodes` and `decode_context_tokens`, then `complete` it."""

    def __init__(self, settings: EngineSettings, usable_blocks: int) -> None:
        self.step = 0  # those that the decodes sit out do not count
        self.waiting: deque[EngineRequest] = deque()
        self.running: dict[EngineRequest, int] = {}  # in order of admission, each with its place in that order
        self.prefilling: list[EngineRequest] = []  # each with its `chunk_tokens`
        self.decodes = 0
        self.decode_context_tokens = 0  # their lengths before the step, summed
        self.drafted_tokens = 0  # that they compute beyond one each
        self.preempted: Sequence[EngineRequest] = ()  # to make room for the step
        self.held_by = int(HeldBy.UNKNOWN)  # where it is, analysis infers it from the steps
        self.undone: Sequence[EngineRequest] = ()  # those of them that lose their token of the step before

        self._block_tokens, self._caches_prefixes = settings.block_tokens, settings.enable_prefix_caching
        self._admissions = itertools.count()
        self._leaving: Sequence[EngineRequest] = ()  # done, but the scheduler has not yet seen their last tokens
        self._ends: list[tuple[int, int, EngineRequest]] = []  # a heap of the decodes, by the step after their last
        # A decode's length is its offset plus the step's number. The offsets' whole blocks are taken from
        # `_spare_blocks`, with those of all other requests; their remainders are kept here, in order.
        self._remainders: list[int] = []
        self._spare_blocks = usable_blocks

    def request(self, number: int, prompt_tokens: int, output_tokens: int, text: Sequence[Piece] = ()) -> EngineRequest:
        """It is for the caller to put in `waiting`. `text` is what other requests may have of it."""
        pieces = in_blocks(text, self._block_tokens) if text and self._caches_prefixes else []
        return EngineRequest(number, prompt_tokens, output_tokens, pieces)

    @abstractmethod
    def schedule(self) -> None: ...

    @abstractmethod
    def like_steps(self, most: int) -> int:
        """How many steps, from the scheduled one on, serve the same decodes and nothing else unless a request comes."""

    @abstractmethod
    def complete(self, steps: int) -> tuple[list[EngineRequest], list[EngineRequest]]:
        """Returns the requests whose prompts these steps finished, and those whose answers they did."""

    def _steps_with_room(self, most: int, kept_blocks: int) -> int:
        """Until a decode ends, or the decodes would leave fewer blocks free than these."""
        steps = min(self._ends[0][0] - self.step, most)
        if self._free_blocks(self.step + steps) >= kept_blocks:
            return steps
        later = range(self.step + 1, self.step + steps)
        return bisect_right(later, -kept_blocks, key=lambda step: -self._free_blocks(step))

    def _free_blocks(self, step: int) -> int:
        """With the decodes as long as they are before this step."""
        whole, part = divmod(step - 1, self._block_tokens)
        short = bisect_left(self._remainders, self._block_tokens - part)
        return self._spare_blocks - self.decodes * (whole + 2) + short

    def _forget_end(self, request: EngineRequest) -> None:
        self._ends = [end for end in self._ends if end[2] is not request]
        heapq.heapify(self._ends)

    def _start_decoding(self, request: EngineRequest) -> None:
        request.decodes_from, request.chunk_tokens = self.step, 0
        whole, remainder = divmod(request.computed_tokens - self.step, self._block_tokens)
        insort(self._remainders, remainder)
        self._spare_blocks += request.blocks - whole
        self.decodes += 1
        self.decode_context_tokens += request.computed_tokens
        end_step = self.step + request.final_tokens - request.computed_tokens
        heapq.heappush(self._ends, (end_step, request.number, request))

    def _stop_decoding(self, request: EngineRequest) -> None:
        whole, remainder = divmod(request.computed_tokens - request.decodes_from, self._block_tokens)
        del self._remainders[bisect_left(self._remainders, remainder)]
        request.computed_tokens += self.step - request.decodes_from
        request.blocks = -(-request.computed_tokens // self._block_tokens)
        request.decodes_from = 0
        self._spare_blocks += whole - request.blocks
        self.decodes -= 1
        self.decode_context_tokens -= request.computed_tokens

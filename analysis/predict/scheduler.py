"""vLLM's scheduler: which tokens of which request each step computes. It knows nothing of time.

A request is admitted only with budget that all before it left, and those never ask for more later. So every request
that decodes is in every step, and they are kept as sums: a step costs the same however many there are.
"""

import heapq
import itertools
from bisect import bisect_left, bisect_right, insort
from collections import deque
from collections.abc import Sequence

from harness.analysis.predict.prefixes import BlockHold, PrefixCache, TextPiece, shared_pieces
from harness.analysis.predict.settings import EngineSettings
from harness.analysis.traffic.lengths import Shape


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
        "was_preempted",
    )

    def __init__(self, number: int, prompt_tokens: int, output_tokens: int, pieces: list[TextPiece]) -> None:
        self.number = number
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


class Scheduler:
    """Call `schedule`, read the step from `prefilling`, `decodes` and `decode_context_tokens`, then `complete` it."""

    def __init__(self, settings: EngineSettings) -> None:
        self.step = 0
        self.waiting: deque[EngineRequest] = deque()
        self.running: dict[EngineRequest, int] = {}  # in order of admission, each with its place in that order
        self.prefilling: list[EngineRequest] = []  # each with its `chunk_tokens`
        self.decodes = 0
        self.decode_context_tokens = 0  # their lengths before the step, summed
        self.drafted_tokens = 0  # that they compute beyond one each
        self.preempted: Sequence[EngineRequest] = ()  # to make room for the step

        self._settings, self._block_tokens = settings, settings.block_tokens
        self._slots, self._budget = settings.max_num_seqs, settings.token_budget
        self._lookahead_tokens = settings.drafts.lookahead_tokens if settings.drafts else 0
        self._recomputes_last_hit = bool(settings.drafts and settings.drafts.recomputes_last_hit)
        self._threshold = settings.long_prefill_token_threshold if settings.enable_chunked_prefill else 0
        self._cache, self._admissions = PrefixCache(), itertools.count()
        self._leaving: Sequence[EngineRequest] = ()  # done, but the scheduler has not yet seen their last tokens
        self._ends: list[tuple[int, int, EngineRequest]] = []  # a heap of the decodes, by the step after their last
        # A decode's length is its offset plus the step's number. The offsets' whole blocks are taken from
        # `_spare_blocks`, with those of all other requests; their remainders are kept here, in order.
        self._remainders: list[int] = []
        self._spare_blocks = settings.cache_blocks - 1  # vLLM reserves one

    def request(self, number: int, shape: Shape) -> EngineRequest:
        """It is for the caller to put in `waiting`."""
        shares = shape.blocks and self._settings.enable_prefix_caching
        pieces = shared_pieces(shape, self._block_tokens) if shares else []
        return EngineRequest(number, shape.prompt_tokens or 0, shape.output_tokens, pieces)

    def schedule(self) -> None:
        self.preempted = ()
        free_blocks = self._free_blocks(self.step + 1)
        if free_blocks >= 0 and not (self.prefilling or self.waiting):
            return
        budget = self._budget - self.decodes
        longest_chunk = self._longest_chunk() if self._threshold else budget
        for request in self.prefilling:
            request.chunk_tokens = min(request.known_tokens - request.computed_tokens, longest_chunk, budget)
            budget -= request.chunk_tokens
            free_blocks -= self._new_blocks(request)
        if free_blocks < 0:
            self._make_room()
        for request in self.prefilling:
            self._allocate(request)
        if free_blocks >= 0 and self.waiting:  # a step that preempts admits nobody
            self._admit(budget, longest_chunk, free_blocks)

    def like_steps(self, most: int) -> int:
        """How many steps, from the scheduled one on, serve the same decodes and nothing else unless a request comes."""
        if self.prefilling or self.preempted or (self._leaving and self.waiting):
            return 1
        steps = min(self._ends[0][0] - self.step, most)
        if self._free_blocks(self.step + steps) >= 0:
            return steps
        return bisect_right(range(self.step + 1, self.step + steps), 0, key=lambda step: -self._free_blocks(step))

    def complete(self, steps: int) -> tuple[list[EngineRequest], list[EngineRequest]]:
        """Returns the requests whose prompts these steps finished, and those whose answers they did."""
        if self._leaving:
            self._release_leaving(self.step + 1)
        self.step += steps
        self.decode_context_tokens += steps * self.decodes
        prefilled, finished = [], []
        while self._ends and self._ends[0][0] == self.step:
            request = heapq.heappop(self._ends)[2]
            self._stop_decoding(request)
            finished.append(request)
        if self.prefilling:
            unfinished = []
            for request in self.prefilling:
                request.computed_tokens += request.chunk_tokens
                if request.computed_tokens < request.known_tokens:
                    unfinished.append(request)
                    continue
                prefilled.append(request)
                if request.computed_tokens < request.final_tokens:
                    self._start_decoding(request)
                else:
                    finished.append(request)
            self.prefilling = unfinished
        # The next step is scheduled before this one's output is seen, so a slot frees a step late.
        self._leaving = finished
        if finished and not self._settings.async_scheduling:
            self._release_leaving(self.step)
        return prefilled, finished

    def _release_leaving(self, step: int) -> None:
        """In order of admission, which is then that of their blocks' eviction."""
        for request in sorted(self._leaving, key=self._admission) if len(self._leaving) > 1 else self._leaving:
            if request in self.running:
                self._release(request, request.final_tokens, step)
        self._leaving = ()

    def _admission(self, request: EngineRequest) -> int:
        return self.running.get(request, 0)

    def _longest_chunk(self) -> int:
        is_alone = len(self.running) + len(self.waiting) == 1
        return self._budget if is_alone and not self._settings.cuts_lone_prompts else self._threshold

    def _free_blocks(self, step: int) -> int:
        """With the decodes as long as they are before this step."""
        whole, part = divmod(step - 1, self._block_tokens)
        short = bisect_left(self._remainders, self._block_tokens - part)
        return self._spare_blocks - self.decodes * (whole + 2) + short

    def _new_blocks(self, request: EngineRequest) -> int:
        """What a running request needs for the step."""
        if request.decodes_from:
            return int((request.computed_tokens + self.step - request.decodes_from) % self._block_tokens == 0)
        held_tokens = request.computed_tokens + request.chunk_tokens + self._lookahead_tokens
        return -(-held_tokens // self._block_tokens) - request.blocks

    def _allocate(self, request: EngineRequest) -> int:
        blocks = self._new_blocks(request)
        request.blocks += blocks
        self._spare_blocks -= blocks
        if request.pieces:
            full_blocks = (request.computed_tokens + request.chunk_tokens) // self._block_tokens
            self._cache.publish(request.pieces, request.holds, full_blocks)
        return blocks

    def _admit(self, budget: int, longest_chunk: int, free_blocks: int) -> None:
        """In order, while the blocks of the next one's whole prompt are free."""
        while self.waiting and budget > 0 and len(self.running) < self._slots:
            request = self.waiting[0]
            hits: Sequence[BlockHold] = ()
            hit_blocks = shared_blocks = 0
            if request.pieces:
                self._cache.evict_to(free_blocks)
                hits = self._cache.hits(request.pieces, (request.known_tokens - 1) // self._block_tokens)
                if hits and self._recomputes_last_hit:
                    hits = self._cache.hits(request.pieces, hits[-1].end - 1)
                hit_blocks = hits[-1].end if hits else 0
                shared_blocks = sum(hit.end - hit.start for hit in hits if hit.stretch.holders)
            uncached_tokens = request.known_tokens - hit_blocks * self._block_tokens
            chunk_tokens = min(uncached_tokens, longest_chunk, budget)
            held_tokens = request.known_tokens + max(chunk_tokens + self._lookahead_tokens - uncached_tokens, 0)
            if -(-held_tokens // self._block_tokens) - shared_blocks > free_blocks:
                return
            if uncached_tokens > budget and not self._settings.enable_chunked_prefill:
                return
            if hits:
                request.holds = [self._cache.hold(hit) for hit in hits]
                self._spare_blocks -= hit_blocks - shared_blocks
                free_blocks -= hit_blocks - shared_blocks
            request.blocks, request.computed_tokens = hit_blocks, hit_blocks * self._block_tokens
            if not request.was_preempted:
                request.cached_tokens = request.computed_tokens
            request.chunk_tokens = chunk_tokens
            budget -= chunk_tokens
            free_blocks -= self._allocate(request)
            self.running[self.waiting.popleft()] = next(self._admissions)
            self.prefilling.append(request)

    def _make_room(self) -> None:
        """Requests take their blocks in order. Whenever one finds too few, the newest loses all of its own."""
        victims, taken_blocks = [], 0
        for request in list(self.running):
            if self._is_idle(request) or not (needed_blocks := self._new_blocks(request)):
                continue
            while request in self.running and taken_blocks + needed_blocks > self._free_blocks(self.step):
                self._cache.evict_to(self._free_blocks(self.step) - taken_blocks)
                victims.append(next(reversed(self.running)))
                self._preempt(victims[-1])
            taken_blocks += needed_blocks
        self.preempted = [victim for victim in victims if victim not in self._leaving]

    def _is_idle(self, request: EngineRequest) -> bool:
        """It holds its slot and its blocks, and has no part in the step."""
        return request in self._leaving

    def _forget_end(self, request: EngineRequest) -> None:
        self._ends = [end for end in self._ends if end[2] is not request]
        heapq.heapify(self._ends)

    def _take_out(self, request: EngineRequest) -> int:
        """Of the step. Returns how many of its tokens are cached."""
        if request.decodes_from:
            self._forget_end(request)
            self._stop_decoding(request)
        elif request not in self._leaving:
            self.prefilling.remove(request)
        # A block is cached once its tokens are known, and that of the step under way is not yet.
        is_unknown = request.computed_tokens > request.known_tokens and self._settings.async_scheduling
        return request.computed_tokens - is_unknown

    def _preempt(self, request: EngineRequest) -> None:
        was_decoding = request.decodes_from
        cached_tokens = self._take_out(request)
        if request not in self._leaving:
            if self._settings.enable_prefix_caching:
                self._publish_own(request, cached_tokens)
            request.known_tokens = request.computed_tokens + 1 if was_decoding else request.known_tokens
            request.was_preempted = True
            self.waiting.appendleft(request)
        self._release(request, cached_tokens, self.step)

    def _publish_own(self, request: EngineRequest, cached_tokens: int) -> None:
        """Blocks that no other request shares are of use to this one when it resumes."""
        if not request.was_preempted:
            request.pieces.append(TextPiece(f"request {request.number}", request.final_tokens))
        self._cache.publish(request.pieces, request.holds, cached_tokens // self._block_tokens)

    def _release(self, request: EngineRequest, cached_tokens: int, step: int) -> None:
        del self.running[request]
        if request.holds or self._cache.idle:
            self._cache.evict_to(self._free_blocks(step))
            self._spare_blocks -= self._cache.release(request.holds, cached_tokens // self._block_tokens)
            request.holds = []
        self._spare_blocks += request.blocks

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

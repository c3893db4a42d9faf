"""vLLM's scheduler: decodes come first, and prompts get what is left of a step's token budget.

A request is admitted only with budget that all before it left, and those never ask for more later. So every request
that decodes is in every step.
"""

import heapq
from collections.abc import Sequence

from harness.analysis.predict.prefixes import BlockHold, PrefixCache, TextPiece
from harness.analysis.predict.scheduler import EngineRequest, Scheduler
from harness.analysis.predict.settings import EngineSettings


class VllmScheduler(Scheduler):
    def __init__(self, settings: EngineSettings) -> None:
        super().__init__(settings, settings.cache_blocks - 1)  # vLLM reserves one
        self._settings, self._slots, self._budget = settings, settings.max_num_seqs, settings.token_budget
        self._lookahead_tokens = settings.drafts.lookahead_tokens if settings.drafts else 0
        self._recomputes_last_hit = bool(settings.drafts and settings.drafts.recomputes_last_hit)
        self._threshold = settings.long_prefill_token_threshold if settings.enable_chunked_prefill else 0
        self._cache = PrefixCache()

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
        if self.prefilling or self.preempted or (self._leaving and self.waiting):
            return 1
        return self._steps_with_room(most, 0)

    def complete(self, steps: int) -> tuple[list[EngineRequest], list[EngineRequest]]:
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
                if request.pieces:  # the next turn of its conversation has its answer
                    self._cache.publish(request.pieces, request.holds, request.final_tokens // self._block_tokens)
                self._release(request, request.final_tokens, step)
        self._leaving = ()

    def _admission(self, request: EngineRequest) -> int:
        return self.running.get(request, 0)

    def _longest_chunk(self) -> int:
        is_alone = len(self.running) + len(self.waiting) == 1
        return self._budget if is_alone and not self._settings.cuts_lone_prompts else self._threshold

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

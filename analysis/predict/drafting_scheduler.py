"""vLLM's scheduler for a server that speculates: a decode computes its drafts too, and gains those that hold.

A decode's whole course is drawn when it begins, and added to the sums of the steps to come. So a step still costs the
same however many there are. A course is laid anew only where the token budget cuts it.
"""

import heapq

import numpy as np

from harness.analysis.predict.acceptance import DrawnOutcomes
from harness.analysis.predict.course import BLOCKS, CONTEXT, COURSE_ROWS, DECODES, POSITIONS, CountsByStep, Course
from harness.analysis.predict.draftlog import DraftLog
from harness.analysis.predict.scheduler import EngineRequest
from harness.analysis.predict.settings import EngineSettings
from harness.analysis.predict.vllm_scheduler import VllmScheduler
from harness.analysis.trace.arrays import Ints


class DraftingScheduler(VllmScheduler):
    """A step also has its `drafted_tokens`."""

    def __init__(self, settings: EngineSettings, outcomes: DrawnOutcomes, log: DraftLog | None = None) -> None:
        super().__init__(settings)
        self.courses: dict[EngineRequest, Course] = {}
        self.log, self._outcomes = log, outcomes
        self._sums = CountsByStep(len(COURSE_ROWS))
        self._draws: dict[EngineRequest, int] = {}  # how many a preempted request has used
        self._passed_over: list[EngineRequest] = []  # prompts that are under way, and for which no budget was left
        self._is_tight = False  # not all running requests got what they asked for

    def schedule(self) -> None:
        self.preempted, self._is_tight = (), False
        if self._passed_over:
            self.prefilling, self._passed_over = self.prefilling + self._passed_over, []
        free_blocks = self._read_step()
        budget = self._budget - self.decodes - self.drafted_tokens
        if free_blocks >= 0 and budget >= 0 and not (self.prefilling or self.waiting):
            return
        longest_chunk = self._longest_chunk() if self._threshold else self._budget
        for request in self.prefilling:
            request.chunk_tokens = min(request.known_tokens - request.computed_tokens, longest_chunk)
            budget -= request.chunk_tokens
        if budget < 0:
            budget = self._share_budget()
            free_blocks = self._read_step()
        free_blocks -= sum(map(self._new_blocks, self.prefilling))
        if free_blocks < 0:
            self._make_room()
            self._read_step()
        for request in self.prefilling:
            self._allocate(request)
        if free_blocks >= 0 and self.waiting:
            self._admit(budget, longest_chunk, free_blocks)

    def like_steps(self, most: int) -> int:
        if self.prefilling or self.preempted or self._is_tight or self._leaving:
            return 1
        steps = min(self._ends[0][0] - self.step, most)
        if steps > 1:
            coming = self._steps_from(self.step, steps)
            differs = (coming[POSITIONS] != coming[POSITIONS, 0]) | (coming[BLOCKS] > self._spare_blocks)
            steps = int(differs.argmax()) or steps
        return steps

    def _read_step(self) -> int:
        """Returns the blocks that its decodes leave."""
        self.decodes, positions, self.decode_context_tokens, blocks = self._steps_from(self.step, 1)[:, 0].tolist()
        self.drafted_tokens = positions - self.decodes
        return int(self._spare_blocks - blocks)

    def _steps_from(self, step: int, steps: int) -> Ints:
        return self._sums.between(step, step + steps, kept_from=max(self.step - 2, self._sums.first_step))

    def _share_budget(self) -> int:
        """In order of admission. Returns what is left."""
        budget = self._budget
        last = self.prefilling[-1] if self.prefilling else None
        if last and last is next(reversed(self.running)):  # as usual, only the newest prompt gets less
            left = budget - self.decodes - self.drafted_tokens - sum(one.chunk_tokens for one in self.prefilling[:-1])
            if left > 0:
                last.chunk_tokens = left
                return 0
        self._is_tight = True
        for request in self.running:
            if course := self.courses.get(request):
                wanted = int(course.columns[POSITIONS, 1 + self.step - course.first_step])
                if wanted > budget:
                    self._cut(request, budget)
                budget -= min(wanted, budget)
            elif request not in self._leaving:
                request.chunk_tokens = min(request.chunk_tokens, budget)
                budget -= request.chunk_tokens
        self._passed_over = [request for request in self.prefilling if not request.chunk_tokens]
        self.prefilling = [request for request in self.prefilling if request.chunk_tokens]
        return budget

    def _free_blocks(self, step: int) -> int:
        return self._spare_blocks - int(self._steps_from(step - 1, 1)[BLOCKS, 0])

    def _new_blocks(self, request: EngineRequest) -> int:
        if course := self.courses.get(request):
            at, columns = self.step - course.first_step, course.columns
            return int(columns.item(BLOCKS, at + 1) - columns.item(BLOCKS, at))
        return super()._new_blocks(request) if request.chunk_tokens else 0

    def _is_idle(self, request: EngineRequest) -> bool:
        return request in self._leaving and request not in self.courses

    def _start_decoding(self, request: EngineRequest) -> None:
        request.chunk_tokens = 0
        self._lay_course(request, self._draws.pop(request, 0))

    def _lay_course(
        self, request: EngineRequest, first_draw: int, pending_tokens: int = 0, most_positions: int | None = None
    ) -> None:
        """From the next step on, which may have only `most_positions`."""
        length, final_tokens, overlaps = request.computed_tokens, request.final_tokens, self._settings.async_scheduling
        first_draw -= most_positions == 0  # a step that it sits out uses no draw
        positions, gained = self._outcomes.of(request.number, first_draw, max(final_tokens - length, 0) + 2)
        if most_positions is not None:
            positions, gained = positions.copy(), gained.copy()
            positions[0], gained[0] = most_positions, min(gained[0], most_positions)
        before = gained.cumsum() + (length - gained)
        gaining = int(before.searchsorted(final_tokens))
        # The step after the last is scheduled before the last one's output is seen, unless one token was all it needed.
        steps = gaining + (not gaining or (overlaps and int(before[gaining - 1]) + 1 < final_tokens))
        positions, before = positions[:steps], before[:steps]

        reach = before + positions
        if overlaps:  # for all that the scheduler knows, the drafts of the step before have held
            reach[1:] += positions[:-1] - gained[: steps - 1]
            reach[0] += pending_tokens
        columns = np.zeros((len(COURSE_ROWS), 1 + steps), np.int64)
        columns[DECODES, 1:], columns[POSITIONS, 1:], columns[CONTEXT, 1:] = 1, positions, before
        columns[BLOCKS, 0], columns[BLOCKS, 1:] = request.blocks, self._blocks_for(reach)
        if most_positions == 0:
            columns[:, 1] = columns[:, 0]
        np.maximum.accumulate(columns[BLOCKS], out=columns[BLOCKS])

        self._steps_from(self.step - 1, 1 + steps)[:] += columns
        self._spare_blocks += request.blocks
        self.courses[request] = Course(self.step, columns, gained[:gaining], final_tokens, first_draw, pending_tokens)
        request.decodes_from = self.step
        if gaining:
            heapq.heappush(self._ends, (self.step + gaining, request.number, request))

    def _blocks_for(self, tokens: Ints) -> Ints:
        held_tokens = np.minimum(tokens + self._lookahead_tokens, self._settings.max_model_len)
        return np.asarray((held_tokens + (self._block_tokens - 1)) // self._block_tokens)

    def _cut(self, request: EngineRequest, positions: int) -> None:
        course = self.courses[request]
        ran = self.step - course.first_step
        pending_tokens = course.pending_tokens
        if ran:
            pending_tokens = int(course.columns[POSITIONS, ran] - course.gained_tokens[ran - 1])
        self._forget_end(request)
        self._end_course(request)
        self._lay_course(request, course.first_draw + ran, pending_tokens, positions)

    def _stop_decoding(self, request: EngineRequest) -> None:
        """A request that has one step too many stays until it is released."""
        course = self.courses[request]
        if self.step - course.first_step == course.columns.shape[1] - 1:
            self._end_course(request)

    def _end_course(self, request: EngineRequest) -> None:
        """Takes what is left of it out of the sums."""
        course = self.courses.pop(request)
        ran = self.step - course.first_step
        left = course.columns[:, ran:]
        self._steps_from(self.step - 1, left.shape[1])[:] -= left
        request.blocks, request.decodes_from = int(left[BLOCKS, 0]), 0
        request.computed_tokens += int(course.gained_tokens[:ran].sum())
        self._spare_blocks -= request.blocks
        if self.log:
            self.log.add(request.number, course, ran)

    def _release_leaving(self, step: int) -> None:
        """The scheduled step, which is one too many for some, has run by then."""
        scheduled, self.step = self.step, step
        for request in self._leaving:
            if request in self.courses:
                self._end_course(request)
        super()._release_leaving(step)
        self.step = scheduled

    def _take_out(self, request: EngineRequest) -> int:
        unseen_tokens = 0
        if course := self.courses.get(request):
            ran = self.step - course.first_step
            unseen_tokens = int(course.gained_tokens[ran - 1]) if ran else 0
            self._forget_end(request)
            self._end_course(request)
            self._draws[request] = course.first_draw + ran
        elif request in self._passed_over:
            self._passed_over.remove(request)
        elif request not in self._leaving:
            self.prefilling.remove(request)
        # A block is cached once its tokens are known, and those that the latest step gained were not.
        if self._settings.async_scheduling:
            return request.computed_tokens - unseen_tokens
        return request.computed_tokens - max(unseen_tokens - 1, 0)

"""The decodes of a simulated server that speculates, as a step log has them."""

from array import array
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from harness.analysis.predict.course import CONTEXT, POSITIONS, CountsByStep, Course
from harness.analysis.trace.arrays import Ints

DRAFT_SPAN_COLUMNS = ("request", "first_step", "end_step", "context_tokens", "drafted_tokens", "produced_tokens")
DRAFT_STEP_COLUMNS = ("decode_tokens", "drafts", "drafted_tokens", "accepted_tokens")


class LoggedDrafts(NamedTuple):
    spans: Ints  # a row of DRAFT_SPAN_COLUMNS each
    steps: Ints  # a row for each of DRAFT_STEP_COLUMNS


class DraftLog:
    def __init__(self) -> None:
        self._spans = array("q")
        self._steps = CountsByStep(len(DRAFT_STEP_COLUMNS))

    def add(self, request: int, course: Course, steps: int) -> None:
        """Of the first `steps` of a course. As in vLLM's counts, a step too many has no draft."""
        if not steps:
            return
        positions, before = course.columns[POSITIONS, 1 : 1 + steps], course.columns[CONTEXT, 1 : 1 + steps]
        gained = course.gained_tokens[:steps]
        produced = np.minimum(gained, course.final_tokens - before[: len(gained)])
        drafted, accepted = np.maximum(positions[: len(gained)] - 1, 0), np.maximum(gained - 1, 0)
        sums = self._steps.between(course.first_step, course.first_step + len(gained))
        sums += produced, drafted > 0, drafted, accepted

        edges = [0, *(np.flatnonzero(positions[1:] != positions[:-1]) + 1).tolist(), steps]
        tokens, lengths, sizes = produced.tolist(), before.tolist(), positions.tolist()
        for first, end in pairwise(edges):
            if sizes[first]:
                at = request, course.first_step + first, course.first_step + end
                self._spans.extend((*at, lengths[first], sizes[first] - 1, sum(tokens[first:end])))

    def result(self, steps: int) -> LoggedDrafts:
        return LoggedDrafts(np.array(self._spans).reshape(-1, len(DRAFT_SPAN_COLUMNS)), self._steps.between(0, steps))

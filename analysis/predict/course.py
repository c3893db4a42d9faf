"""The steps that a speculating decode has ahead of it, and the sums of many such."""

from typing import NamedTuple

import numpy as np

from harness.analysis.trace.arrays import Ints

DECODES, POSITIONS, CONTEXT, BLOCKS = COURSE_ROWS = range(4)
_FIRST_STEPS = 1024


class CountsByStep:
    """Rows of counts, with a column for each step from `first_step` on."""

    def __init__(self, rows: int) -> None:
        self.first_step = -1
        self.cells = np.zeros((rows, _FIRST_STEPS), np.int64)

    def between(self, step: int, end_step: int, *, kept_from: int = -1) -> Ints:
        """A view. To make room, the steps before `kept_from` may be forgotten."""
        if end_step - self.first_step > self.cells.shape[1]:
            kept = self.cells[:, kept_from - self.first_step :]
            self.cells = np.zeros((len(kept), max(2 * (end_step - kept_from), kept.shape[1], _FIRST_STEPS)), np.int64)
            self.cells[:, : kept.shape[1]], self.first_step = kept, kept_from
        return self.cells[:, step - self.first_step : end_step - self.first_step]


class Course(NamedTuple):
    """A decode's steps from `first_step` on. The last may be one too many, which gains nothing."""

    first_step: int
    columns: Ints  # for the step before, of which only the blocks count, and then for each step
    gained_tokens: Ints  # in each step but that one too many. The last may pass the answer's end
    final_tokens: int
    first_draw: int  # of the request's outcomes
    pending_tokens: int  # rejected in the step before, which the scheduler had not seen yet

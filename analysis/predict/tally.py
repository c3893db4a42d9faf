"""What is kept of a replica's simulated steps. They come as runs of like ones, and are summed up in batches."""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np
from numpy.typing import NDArray

from harness.analysis.powerlog.model import Floats
from harness.analysis.predict.coverage import StepRange
from harness.analysis.predict.drafting_scheduler import DraftingScheduler
from harness.analysis.predict.draftlog import LoggedDrafts
from harness.analysis.predict.model import ServerModel
from harness.analysis.predict.scheduler import Scheduler
from harness.analysis.predict.settings import EngineSettings
from harness.analysis.predict.spanlog import SpanLog
from harness.analysis.predict.stepcost import StepCost, decode_growth
from harness.analysis.serving.steps import RunningSum
from harness.analysis.steptime.shapes import StepShapes

POWER_BIN_S = 0.5  # the power limit holds for the mean over about this long
_MOST_CELLS = 200_000


@dataclass(frozen=True)
class StepRuns:
    """A row for each run of steps that serve the same tokens of the same requests. Times are on the load's clock."""

    host_start_s: Floats  # of the first
    second_host_start_s: Floats
    pace_s: Floats  # from each later one's start on the host to the next's
    first_end_s: Floats
    last_end_s: Floats
    steps: Floats
    host_s: Floats  # of each
    gpu_s: Floats  # of each, in the mean
    prefill_tokens: Floats
    decodes: Floats
    drafted_tokens: Floats
    requests: Floats
    context_tokens: Floats  # after the first
    attention_pairs: Floats
    held_by: Floats

    @classmethod
    def of(cls, cells: list[float] | Floats) -> Self:
        """From the rows' cells, one after another."""
        return cls(*np.array(cells, float).reshape(-1, len(fields(cls))).T)

    @property
    def have_decodes(self) -> NDArray[np.bool_]:
        """For each step."""
        return np.repeat(self.decodes > 0, self.steps.astype(np.intp))


@dataclass(frozen=True)
class ReplicaResult:
    steps: int
    gpu_busy_s: float
    preemptions: int
    request_steps: int  # decode steps, counted once for each request in them
    step_range: StepRange
    above_idle_j: Floats  # in each POWER_BIN_S from 0, before the power limit; empty where power is unknown
    runs: StepRuns | None  # these two only if steps were kept
    spans: NDArray[np.int32] | None  # a row of SPAN_COLUMNS each. A request is its place in order of arrival
    drafts: LoggedDrafts | None = None  # if it also speculates. They stand for its decodes' `spans`


class StepTally:
    def __init__(self, model: ServerModel, settings: EngineSettings, scheduler: Scheduler, *, keep_steps: bool) -> None:
        self._cells: list[float] = []  # of the StepRuns that are not yet summed up
        self.spans = SpanLog() if keep_steps else None
        self._draft_log = scheduler.log if isinstance(scheduler, DraftingScheduler) else None
        self._preemptions = self._request_steps = 0
        self._growth = decode_growth(model, settings)
        self._power, self._settings = model.power_with(settings), settings
        self._kept_runs: list[Floats] = []
        self._range = StepRange.of(self._mean_work(StepRuns.of([])))
        self._gpu_busy_s = self._end_s = 0.0
        self._bins_j: list[tuple[int, Floats]] = []  # each from its first bin on

    def note_preemptions(self, scheduler: Scheduler) -> None:
        self._preemptions += len(scheduler.preempted)
        if self.spans:
            self.spans.end_decodes(scheduler.preempted, preempted=True)

    def add(self, scheduler: Scheduler, cost: StepCost, times_s: tuple[float, ...]) -> None:
        """The scheduled step and those like it, with the first fields of `StepRuns`."""
        self._cells += times_s
        self._cells += (
            cost.steps,
            cost.host_s,
            cost.gpu_s,
            cost.prefill_tokens,
            scheduler.decodes,
            scheduler.drafted_tokens,
        )
        self._cells += (cost.requests, cost.context_tokens, cost.attention_pairs, scheduler.held_by)
        if self.spans:
            self.spans.note_chunks(scheduler, cost.steps)
        if len(self._cells) > _MOST_CELLS:
            self._fold()

    def _fold(self) -> None:
        cells = np.array(self._cells, float)
        self._cells.clear()
        if self.spans:
            self._kept_runs.append(cells)
        if not len(cells):
            return
        runs = StepRuns.of(cells)
        work = self._mean_work(runs)
        self._range = self._range.with_those_of(StepRange.of(work, runs.steps))
        self._gpu_busy_s += float(runs.steps @ runs.gpu_s)
        self._request_steps += int(runs.steps @ runs.decodes)
        if self._power:
            self._add_joules(runs, runs.steps * self._power.above_idle_j(work, runs.gpu_s))
        self._end_s = float(runs.last_end_s[-1])

    def result(self) -> ReplicaResult:
        self._fold()
        above_idle_j = np.zeros(max((first + len(bins_j) for first, bins_j in self._bins_j), default=0))
        for first, bins_j in self._bins_j:
            above_idle_j[first : first + len(bins_j)] += bins_j
        runs = StepRuns.of(np.concatenate(self._kept_runs)) if self.spans else None
        return ReplicaResult(
            steps=int(self._range.steps.sum()),
            gpu_busy_s=self._gpu_busy_s,
            preemptions=self._preemptions,
            request_steps=self._request_steps,
            step_range=self._range,
            above_idle_j=above_idle_j,
            runs=runs,
            spans=self.spans.result(runs.have_decodes) if self.spans and runs else None,
            drafts=self._draft_log.result(int(self._range.steps.sum())) if self._draft_log else None,
        )

    def _mean_work(self, runs: StepRuns) -> StepShapes:
        positions = runs.decodes + runs.drafted_tokens
        tokens = (runs.prefill_tokens + positions).astype(np.intp)
        kinds = self._settings.kinds_of(runs.prefill_tokens, positions, runs.requests)
        return StepShapes(
            kind=kinds,
            padded_tokens=self._settings.padded_tokens(tokens, kinds),
            prefill_tokens=runs.prefill_tokens,
            requests=runs.requests,
            context_tokens=runs.context_tokens + self._growth * runs.decodes * (runs.steps - 1) / 2,
            attention_pairs=runs.attention_pairs,
        )

    def _add_joules(self, runs: StepRuns, joules: Floats) -> None:
        begin_s = np.maximum(runs.host_start_s, np.append(self._end_s, runs.last_end_s[:-1]))
        first, last = int(begin_s[0] / POWER_BIN_S), int(runs.last_end_s[-1] / POWER_BIN_S)
        drawn = RunningSum(begin_s, runs.last_end_s, np.append(0, np.cumsum(joules)))
        self._bins_j.append((first, np.diff(drawn.until(POWER_BIN_S * np.arange(first, last + 2, dtype=np.float64)))))

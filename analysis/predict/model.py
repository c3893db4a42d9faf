"""A server's model: its GPU's, host's and front end's times and its power, fitted to runs of it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import numpy as np

from harness.analysis.base.errors import UsageError
from harness.analysis.predict.acceptance import Acceptance
from harness.analysis.predict.answers import reused_share
from harness.analysis.predict.coverage import StepRange
from harness.analysis.predict.drafting import Drafting
from harness.analysis.predict.frontend import FrontEndTime, WayBack
from harness.analysis.predict.power import PowerDraw
from harness.analysis.predict.samples import RunSamples, pooled_steps
from harness.analysis.predict.settings import MEASURE_IT, RECORD_STEPS, CannotSimulate, EngineSettings
from harness.analysis.runfolder.manifest import Manifest
from harness.analysis.steptime.gputime import GpuTime, is_gpu_bound
from harness.analysis.steptime.hosttime import HostTime
from harness.analysis.trace.arrays import take

_Part = TypeVar("_Part", GpuTime, HostTime, FrontEndTime, WayBack)


@dataclass(frozen=True)
class ServerModel:
    run: Manifest  # the first of those that it was fitted to
    settings: EngineSettings  # that run's
    gpu: GpuTime
    host: HostTime
    front_end: FrontEndTime
    power: PowerDraw | None  # None without a power log
    seen: StepRange
    seen_on_gpu: StepRange  # of the steps that showed the GPU's own time
    seen_eager: frozenset[bool]  # the values of enforce-eager among its runs
    drafting: Drafting | None = None  # None unless its server speculates
    reused_answer_share: float = 1.0  # of an answer's tokens, that the next turn can hit

    def times_with(self, settings: EngineSettings) -> tuple[GpuTime, HostTime]:
        """Those of a server with these settings' drafts. Raises CannotSimulate."""
        drafts, measured = settings.drafts, self.drafting.measured if self.drafting else None
        if drafts and not (measured and drafts.is_part_of(measured)):
            fitted = measured.words if measured else "does not speculate"
            raise CannotSimulate(f"That server {drafts.words}, and the one that was fitted {fitted}.", MEASURE_IT)
        return self.drafting.with_fewer(drafts, self.gpu, self.host) if self.drafting else (self.gpu, self.host)

    def power_with(self, settings: EngineSettings) -> PowerDraw | None:
        if not (self.power and self.drafting):
            return self.power
        return self.power.with_requests_times(1 - self.drafting.gone_with_positions(settings.drafts))

    def accepting(self, acceptance: Acceptance) -> Self:
        assert self.drafting
        return replace(self, drafting=replace(self.drafting, acceptance=acceptance))

    def for_load(self, began_ns: int | None) -> Self:
        """With that load's own acceptance, if it is one of those that were fitted."""
        own = self.drafting.of_loads.get(began_ns or 0) if self.drafting else None
        return self.accepting(own) if own else self

    def leaning(self, lean: int) -> Self:
        """As `Drafting.lean`."""
        return replace(self, drafting=replace(self.drafting, lean=lean)) if self.drafting else self

    def stretched(self, *, gpu: float, host: float) -> Self:
        """With the GPU's times, and those of the host and its front end, multiplied by these."""
        front_end = _stretched(self.front_end, host)
        first, last = _stretched(front_end.first_token, host), _stretched(front_end.last_token, host)
        return replace(
            self,
            gpu=_stretched(self.gpu, gpu),
            host=_stretched(self.host, host),
            front_end=replace(front_end, first_token=first, last_token=last),
        )


def _stretched(part: _Part, factor: float) -> _Part:
    """Every time in a part of the model has its unit in its name."""
    times_s: dict[str, Any] = {
        name: np.multiply(value, factor) for name, value in vars(part).items() if name.endswith("_s")
    }
    return replace(part, **{name: time_s if name == "size_s" else time_s.tolist() for name, time_s in times_s.items()})


def fit_model(runs: Sequence[RunSamples]) -> ServerModel:
    """The runs are of one model on one kind of GPU, with any settings. Raises CannotSimulate if no load is left."""
    if len({subject_of(run.run) for run in runs}) > 1:
        raise UsageError("These runs differ in their model or their GPUs.", "Fit each of them on its own.")
    if len({run.settings.drafts and run.settings.drafts.drafter for run in runs}) > 1:
        raise UsageError("These runs differ in their speculation.", "Fit each of them on its own.")
    if not (loads := [load for run in runs for load in run.loads]):
        raise CannotSimulate("There is no load with steps to fit a model to.", RECORD_STEPS)
    work, times = pooled_steps(loads)
    gpu = GpuTime.fit(work, times)
    drafting = Drafting.fit(loads, runs[0], gpu)
    if runs[0].settings.drafts and not drafting:
        raise CannotSimulate("No request of the run decoded, so nothing tells what its drafts do.", RECORD_STEPS)
    return ServerModel(
        run=runs[0].run,
        settings=runs[0].settings,
        gpu=gpu,
        host=HostTime.fit(work, times, gpu.of_steps(work), overlaps=any(run.settings.overlaps for run in runs)),
        front_end=FrontEndTime.fit(loads),
        power=PowerDraw.fit(runs, gpu),
        seen=StepRange.of(work),
        seen_on_gpu=StepRange.of(take(work, is_gpu_bound(times))),
        seen_eager=frozenset(run.settings.enforce_eager for run in runs if run.loads),
        drafting=drafting,
        reused_answer_share=reused_share([load.answers for load in loads]),
    )


def subject_of(run: Manifest) -> tuple[object, ...]:
    """What two runs must share for one's steps to tell of the other's."""
    engine = run["engine"]
    assert engine
    model, gpu_names = engine["model"], tuple(gpu["name"] for gpu in run["gpus"])
    return engine["name"], model["name"], model["dtype"], model["quantization"], engine["cache"].get("dtype"), gpu_names

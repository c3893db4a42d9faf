"""The part of a server's model that is its speculation: the acceptance, and what drafting adds to a step.

The step model is fitted to whole steps, drafts and all. For shorter drafts or none, their cost is taken off it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from harness.analysis.powerlog.model import Floats
from harness.analysis.predict.acceptance import Acceptance
from harness.analysis.predict.drafts import DraftSettings
from harness.analysis.predict.samples import LoadSamples, RunSamples
from harness.analysis.predict.traced_draft import TracedDraft
from harness.analysis.roofline.layout import UnknownArchitecture
from harness.analysis.roofline.model import read_model
from harness.analysis.roofline.work import decode_work
from harness.analysis.runfolder.speculation import speculation_of
from harness.analysis.schema.options import DiagnosisOptions
from harness.analysis.schema.payoff import DraftBasis
from harness.analysis.steptime.gputime import GpuTime, is_gpu_bound
from harness.analysis.steptime.hosttime import HostTime
from harness.analysis.steptime.leastsquares import columns, fit_times
from harness.analysis.steptime.shapes import FULL_GRAPH, GRAPH_KINDS
from harness.analysis.trace.arrays import take

_FEWEST_STEPS = 10
_MOST_STEPS = 20_000
# How far the draft's time may be from each source's. The recorded time leaves out the verification.
_RECORDED, _TRACED = (0.95, 1.0, 1.15), (0.85, 1.0, 1.2)
_COUNTED = (0.6, 1.0, 1.6)  # of its bytes over the target's: its kernels may be nearer their peak or further
# With no measurement, a pass of a draft takes from nothing to this share of the target's time.
_LARGEST_PASS, _LARGEST_PASS_OF_A_MODEL = 0.25, 0.5
_VERIFICATION = (0.0, 0.02, 0.06)  # of a decode step, where there is no draft model
_ON_THE_HOST = (0.0, 0.3, 0.65)  # of a decode step's launch. Recorded servers take 2.6 to 4 ms with EAGLE and 2 without
# A decode's positions rise with its requests, so a fit may put any part of their cost to the request.
_OF_POSITIONS = (0.0, 0.5, 1.0)
_HIDDEN_HOST_S = (-1e-3, 0.0, 1.5e-3)  # see `samples.HIDDEN_HOST_S`


class DraftTime(NamedTuple):
    """What speculation adds to a step beyond the target's work on its positions."""

    step_s: float
    position_s: float = 0.0
    request_s: float = 0.0
    context_token_s: float = 0.0

    def times(self, factor: float) -> "DraftTime":
        return DraftTime(*(factor * part_s for part_s in self))


@dataclass(frozen=True)
class Drafting:
    measured: DraftSettings
    acceptance: Acceptance
    of_loads: Mapping[int, Acceptance]  # by when each began, which tells the loads of any runs apart
    gpu: Sequence[DraftTime]  # the least that it may be, the likeliest, and the most
    basis: DraftBasis
    decode_share: float  # the likeliest, of the mean decode step on the GPU
    slower_launch_s: Sequence[float]  # for each kind of graph: what drafting takes beyond its time in a full one
    lean: int = 0  # -1 takes the least off a server with less speculation, and 1 the most

    @classmethod
    def fit(cls, loads: Sequence[LoadSamples], first: RunSamples, gpu: GpuTime) -> Self | None:
        """`first` is the first of their runs. None if it does not speculate, or none of these loads had a decode."""
        if not (drafts := first.settings.drafts):
            return None
        if not (decoding := [load for load in loads if load.decodes is not None and load.decodes.by_drafts.any()]):
            return None
        is_decode = [load.work.prefill_tokens == 0 for load in decoding]
        decodes_s = np.concatenate([gpu.of_steps(one.work)[at] for one, at in zip(decoding, is_decode, strict=True)])
        step_s = float(decodes_s.mean()) if len(decodes_s) else 0.0
        times, basis = _draft_times(decoding, drafts, first, _reading_s(decoding, gpu))
        likeliest_s = np.concatenate([_terms(one)[at] @ times[1] for one, at in zip(decoding, is_decode, strict=True)])
        if any(load.hides_host for load in decoding):
            times = [
                one._replace(step_s=one.step_s + more_s) for one, more_s in zip(times, _HIDDEN_HOST_S, strict=True)
            ]
        of_loads = {load.began_ns: _acceptance([load]) for load in decoding}
        share = float(likeliest_s.mean()) / step_s if step_s else 0.0
        return cls(drafts, _acceptance(decoding), of_loads, times, basis, share, _slower_launch_s(decoding))

    def with_fewer(self, drafts: DraftSettings | None, gpu: GpuTime, host: HostTime) -> tuple[GpuTime, HostTime]:
        """The step model of a server with these drafts, from that of the measured one."""
        whole = self.gpu[1 + self.lean]
        if drafts:  # only the first pass computes all of a step's positions
            gone = 1 - drafts.passes / self.measured.passes if self.measured.passes else 0.0
            saved = whole.times(gone)._replace(position_s=0.0)
        else:
            gone, saved = 1.0, whole
        if drafts and drafts.tokens == self.measured.tokens:
            return gpu, host
        of_positions_s = self.gone_with_positions(drafts) * max(gpu.request_s - whole.request_s, 0)
        saved = saved._replace(request_s=saved.request_s + of_positions_s)
        added_s = _ON_THE_HOST[1 + self.lean] * host.launch_s[FULL_GRAPH] + np.array(self.slower_launch_s)
        launch_s = np.maximum(np.array(host.launch_s) - gone * added_s, 0)
        return gpu.less(*saved), replace(host, launch_s=tuple(launch_s.tolist()))

    def gone_with_positions(self, drafts: DraftSettings | None) -> float:
        """The share of a request's fitted cost that a server with these drafts does not have."""
        kept = self.acceptance.cut_to(drafts.tokens if drafts else 0)
        return _OF_POSITIONS[1 + self.lean] * (1 - (1 + kept.drafted_tokens) / (1 + self.acceptance.drafted_tokens))


def _acceptance(loads: Sequence[LoadSamples]) -> Acceptance:
    counted = [load.decodes for load in loads if load.decodes]
    drafted = np.array([one.by_drafts @ np.arange(len(one.by_drafts)) for one in counted]) + 1e-9
    share = float(np.average([one.accepted_share for one in counted], weights=drafted))
    by_position = None
    if len({len(one.by_position) for one in counted}) == 1:
        by_position = np.average([one.by_position for one in counted], axis=0, weights=drafted).tolist()
    alike = Acceptance.of(np.sum([one.by_drafts for one in counted], axis=0), share, by_position)
    produced_tokens = np.concatenate([one.produced_tokens for one in counted])
    return alike.with_spread(produced_tokens, np.concatenate([one.steps for one in counted]))


def _draft_times(
    loads: Sequence[LoadSamples], drafts: DraftSettings, run: RunSamples, step_s: float
) -> tuple[list[DraftTime], DraftBasis]:
    """From the best source that the run has. `step_s` is as `_reading_s` gives it."""
    if not drafts.has_model:
        return [DraftTime(share * step_s) for share in _VERIFICATION], "no_model"
    if recorded := _recorded(loads):
        return [recorded.times(factor) for factor in _RECORDED], "recorded"
    if traced := run.traced_draft:
        return [_as_traced(traced).times(factor) for factor in _TRACED], "traced"
    if share := _counted_share(loads, run):
        return [DraftTime(step_s * factor * share / (1 - share + factor * share)) for factor in _COUNTED], "counted"
    largest = drafts.passes * (_LARGEST_PASS_OF_A_MODEL if drafts.method == "draft_model" else _LARGEST_PASS)
    return [DraftTime(step_s * part / (1 + part)) for part in (0, largest / 2, largest)], "assumed"


def _reading_s(loads: Sequence[LoadSamples], gpu: GpuTime) -> float:
    """The mean decode step with one position for each request. A draft is a share of that, and not of the verifying."""
    decodes = [take(load.work, load.work.prefill_tokens == 0) for load in loads]
    unverified = [replace(work, padded_tokens=work.requests.astype(np.intp)) for work in decodes]
    steps_s = np.concatenate([gpu.of_steps(work) for work in unverified])
    return float(steps_s.mean()) if len(steps_s) else 0.0


def _counted_share(loads: Sequence[LoadSamples], run: RunSamples) -> float | None:
    """Of the bytes of the mean decode step. None unless the draft's shape is known."""
    engine = run.run["engine"]
    assert engine
    try:
        model = read_model(engine["model"], engine["cache"].get("dtype"), DiagnosisOptions(), speculation_of(run.run))
    except UnknownArchitecture:
        return None
    if not (model and (draft := model.layout.draft)) or draft.estimated:
        return None
    requests = float(np.concatenate([load.work.requests for load in loads]).mean())
    context_tokens = float(np.concatenate([load.work.context_tokens for load in loads]).mean())
    step = requests, context_tokens, run.settings.num_speculative_tokens, run.settings.gpus
    whole, target = decode_work(model.layout, *step), decode_work(replace(model.layout, draft=None), *step)
    return 1 - target.total_bytes / whole.total_bytes if whole and target else None


def _terms(load: LoadSamples) -> Floats:
    return columns(1, load.work.padded_tokens, load.work.requests, load.work.context_tokens)


def _recorded(loads: Sequence[LoadSamples]) -> DraftTime | None:
    """Only from steps that the GPU bounds: in any other, the draft's time has waits for the host in it."""
    telling = [is_gpu_bound(load.times) & ~load.stalled & (load.draft_s > 0) for load in loads]
    draft_s = np.concatenate([load.draft_s[at] for load, at in zip(loads, telling, strict=True)])
    design = np.vstack([_terms(load)[at] for load, at in zip(loads, telling, strict=True)])
    is_decode = np.concatenate([load.work.prefill_tokens[at] == 0 for load, at in zip(loads, telling, strict=True)])
    if np.count_nonzero(is_decode) < _FEWEST_STEPS:
        return None
    if np.count_nonzero(~is_decode) < _FEWEST_STEPS:  # nothing then tells a position's cost from a request's
        design[:, 1] = 0
    thinned = slice(None, None, 1 + len(draft_s) // _MOST_STEPS)
    return DraftTime(*fit_times(design[thinned], draft_s[thinned]).tolist())


def _slower_launch_s(loads: Sequence[LoadSamples]) -> list[float]:
    """In a step that waits for the host, the draft's recorded time is the host's."""
    kinds = np.concatenate([load.work.kind for load in loads])
    draft_s = np.concatenate([np.where(load.stalled, 0, load.draft_s) for load in loads])
    waited = np.concatenate([~is_gpu_bound(load.times) for load in loads])

    def usual_s(among: NDArray[np.bool_]) -> float:
        known_s = draft_s[among & (draft_s > 0)]
        return float(np.median(known_s)) if len(known_s) >= _FEWEST_STEPS else 0.0

    in_one_graph_s = usual_s(kinds == FULL_GRAPH)
    slower_s = [max(usual_s(waited & (kinds == kind)) - in_one_graph_s, 0) for kind in range(len(GRAPH_KINDS))]
    slower_s[FULL_GRAPH] = 0
    return slower_s


def _as_traced(traced: TracedDraft) -> DraftTime:
    """A line through its decode steps and its steps with prompts."""
    position_s = 0.0
    if traced.prompt and traced.prompt.positions > 2 * traced.decode.positions:
        added_s = max(traced.prompt.draft_s - traced.decode.draft_s, 0)
        position_s = added_s / (traced.prompt.positions - traced.decode.positions)
    return DraftTime(max(traced.decode.draft_s - position_s * traced.decode.positions, 0), position_s)

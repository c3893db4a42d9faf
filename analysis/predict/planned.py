"""Predicts the loads of a run that took place, from their planned arrivals, lengths and settings alone."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from harness.analysis.base.errors import HarnessError
from harness.analysis.predict.engines import settings_of
from harness.analysis.predict.fleet import replicas_of, router_of
from harness.analysis.predict.model import ServerModel, fit_model
from harness.analysis.predict.samples import RunSamples, cached_tokens
from harness.analysis.predict.settings import CannotSimulate, EngineSettings
from harness.analysis.predict.simulation import Simulation, simulate
from harness.analysis.runfolder.manifest import Manifest
from harness.analysis.serving.cache.notable import NOTABLE_HITS
from harness.analysis.serving.cache.requests import sharing_of
from harness.analysis.serving.requests import TimedRequests
from harness.analysis.serving.results import LoadAnalysis, ServingAnalysis
from harness.analysis.traffic.arrivals import Traffic
from harness.analysis.traffic.conversations import Opening
from harness.analysis.traffic.lengths import Shape
from harness.analysis.traffic.replay_run import SentRequest, sent_again
from harness.analysis.traffic.replay_watch import shape_with_hit
from harness.analysis.traffic.source import TrafficSource

_RESTORE = "If it was a replay, put its file back as it was, or into the run's folder."


class UnknownSharing(HarnessError):
    """A load's prompts began alike, and nothing tells which."""


@dataclass(frozen=True)
class PredictedLoad:
    measured: LoadAnalysis
    simulation: Simulation


def predict_loads(
    model: ServerModel,
    run: Manifest,
    serving: ServingAnalysis,
    source: TrafficSource | None = None,
    *,
    keep_steps: bool = False,
) -> list[PredictedLoad]:
    """Each load that answered a request. The run may be any of the same model and GPU, and needs no steps."""
    settings = settings_of(run)
    return [
        PredictedLoad(load, simulate_as_served(model, load, source, settings, keep_steps=keep_steps))
        for load in serving.loads
        if load.row["completed"]
    ]


def simulate_as_served(
    model: ServerModel,
    load: LoadAnalysis,
    source: TrafficSource | None,
    settings: EngineSettings | None = None,
    *,
    keep_steps: bool = False,
) -> Simulation:
    """The load's own requests, on as many replicas as it had."""
    traffic, replicas = planned_traffic(load, source), replicas_of(load)
    keep_steps = keep_steps and replicas == 1
    return simulate(model, traffic, settings, replicas=replicas, router=router_of(load), keep_steps=keep_steps)


def hold_out(
    samples: RunSamples,
    serving: ServingAnalysis,
    source: TrafficSource | None = None,
    others: Sequence[RunSamples] = (),
) -> Iterator[PredictedLoad]:
    """Each load of a run that its other loads, with the other runs, can predict."""
    for load in serving.loads:
        rest = [samples.without([load.row["name"]]), *others]
        if not (load.row["completed"] and any(run.loads for run in rest)):
            continue
        try:
            simulation = simulate_as_served(fit_model(rest), load, source)
        except (UnknownSharing, CannotSimulate):
            continue
        if not simulation.coverage.unseen:
            yield PredictedLoad(load, simulation)


def traffic_with_its_hits(load: LoadAnalysis) -> Traffic:
    """As `planned_traffic`. Where nothing tells which prompts began alike, each has a common text as long as its hit.

    That gives the steps their work, but takes too little of the cache.
    """
    try:
        return planned_traffic(load)
    except UnknownSharing:
        return _as_traffic(load, _with_hits(load))


def planned_traffic(load: LoadAnalysis, source: TrafficSource | None = None) -> Traffic:
    """The requests that were answered, with the lengths that the server counted. A closed loop sends as many again.

    `load.requests` may be a part of the load's. An older run does not record which prompts begin alike: only `source`,
    made from its own settings, tells that.
    """
    timed, cached_share = load.requests, load.row["cached_share"] or 0
    if not timed.from_client:
        return _as_traffic(load, _with_hits(load))
    if np.isfinite(timed.numbers("reusable_tokens")).all():
        sent = _as_recorded(load)
        reusable_share = sum(one.reusable_tokens or 0 for one in sent) / sum(one.prompt_tokens for one in sent)
        is_told = cached_share <= NOTABLE_HITS or reusable_share > cached_share / 2
        openings = sent_again(sent) if reusable_share or sent[0].conversation is not None else _independent(load)
    else:
        openings = _independent(load, source)
        is_told = cached_share <= NOTABLE_HITS or any(opening.shape.blocks for opening in openings)
    if not is_told:
        raise UnknownSharing(f"The prompts of {load.row['name']} shared text, and nothing tells which.", _RESTORE)
    return _as_traffic(load, openings)


def _as_traffic(load: LoadAnalysis, openings: Sequence[Opening]) -> Traffic:
    traffic = Traffic(range(len(openings)), [opening.shape for opening in openings])
    if concurrency := load.requests.entry["concurrency"]:
        return replace(traffic, concurrency=concurrency)
    return replace(traffic, times_s=[opening.time_s for opening in openings])


def _counts(timed: TimedRequests, name: str, least: int = 0) -> list[int]:
    """Of the requests that were answered."""
    counts: list[int] = np.fmax(timed.numbers(name), least)[timed.completed].astype(int).tolist()
    return counts


def _independent(load: LoadAnalysis, source: TrafficSource | None = None) -> list[Opening]:
    timed = load.requests
    shapes = list(map(Shape, _counts(timed, "prompt_tokens", 1), _counts(timed, "output_tokens", 1)))
    if source:
        sent, numbers = source.timed(timed.entry), _counts(timed, "request")
        if max(numbers) >= len(sent.numbers):
            raise UnknownSharing(f"{load.row['name']} had more requests than its traffic has now.", _RESTORE)
        shapes = [shape._replace(blocks=sent.shape(at).blocks) for shape, at in zip(shapes, numbers, strict=True)]
    times_s = timed.seconds("planned")[timed.completed]
    return list(map(Opening, (times_s - times_s.min(initial=0)).tolist(), shapes))  # a watch's may begin below 0


def _with_hits(load: LoadAnalysis) -> list[Opening]:
    hits = np.nan_to_num(cached_tokens(load))[load.requests.completed].astype(int).tolist()
    return [
        Opening(time_s, shape_with_hit(shape.prompt_tokens or 1, shape.output_tokens, hit))
        for (time_s, shape), hit in zip(_independent(load), hits, strict=True)
    ]


def _as_recorded(load: LoadAnalysis) -> list[SentRequest]:
    """What most prompts hit though they were to share nothing is a common start, such as a chat template's."""
    timed = load.requests
    hits = np.nan_to_num(cached_tokens(load)).astype(np.int32)
    own_hits = hits[timed.completed & (sharing_of(timed, hits).reusable_tokens == 0)]
    common_tokens = int(np.median(own_hits)) if len(own_hits) else 0
    planned_s, end_s = (timed.seconds(name)[timed.completed].tolist() for name in ("planned", "end"))
    prompts, outputs = _counts(timed, "prompt_tokens", 1), _counts(timed, "output_tokens", 1)
    conversations = [None if number < 0 else number for number in _counts(timed, "conversation", -1)]
    reusable = [tokens or common_tokens for tokens in _counts(timed, "reusable_tokens")]
    columns = planned_s, end_s, prompts, outputs, outputs, conversations, reusable, _counts(timed, "reuses", -1)
    return list(map(SentRequest, itertools.repeat(0), _counts(timed, "request"), *columns))

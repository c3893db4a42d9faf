"""Predicts the loads of a run that took place, from their planned arrivals, lengths and settings alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from harness.analysis.base.errors import HarnessError
from harness.analysis.predict.fleet import replicas_of, router_of
from harness.analysis.predict.model import ServerModel, fit_model
from harness.analysis.predict.samples import RunSamples
from harness.analysis.predict.settings import CannotSimulate, EngineSettings
from harness.analysis.predict.simulation import Simulation, simulate
from harness.analysis.runfolder.manifest import Manifest
from harness.analysis.serving.results import LoadAnalysis, ServingAnalysis
from harness.analysis.traffic.arrivals import Traffic
from harness.analysis.traffic.lengths import Shape
from harness.analysis.traffic.source import TrafficSource

_RESTORE = "If it was a replay, put its file back as it was, or into the run's folder."
_TELLING_HITS = 0.05  # of the prompts' tokens. Fewer come from a chat template or a common first word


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
    settings = EngineSettings.of_run(run)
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
    """As `planned_traffic`, where nothing tells which prompts began alike: each has a common text as long as its hit.

    That gives the steps their work, but takes too little of the cache. `load.requests` may be the load's first ones.
    """
    traffic = planned_traffic(replace(load, row={**load.row, "cached_share": None}))
    if (load.row["cached_share"] or 0) <= _TELLING_HITS or not load.steps:
        return traffic
    hits = np.nan_to_num(load.steps.cached_tokens[np.flatnonzero(load.requests.completed)]).astype(int).tolist()
    return replace(traffic, shapes=[_with_hit(traffic.shape(place), hit) for place, hit in enumerate(hits)])


def _with_hit(shape: Shape, cached_tokens: int) -> Shape:
    """What is cached beyond whole pieces of a prompt's text is left off the prompt."""
    assert shape.prompt_tokens
    pieces, rest = divmod(min(cached_tokens, shape.prompt_tokens - 1), shape.block_tokens)
    return Shape(shape.prompt_tokens - rest, shape.output_tokens, (0,) * pieces)


def planned_traffic(load: LoadAnalysis, source: TrafficSource | None = None) -> Traffic:
    """The requests that were answered, with the lengths that the server counted. A closed loop sends as many again.

    A run does not record which prompts begin alike. Only `source`, made from the run's own settings, tells that.
    """
    timed, answered = load.requests, np.flatnonzero(load.requests.completed)
    prompts = np.fmax(timed.numbers("prompt_tokens"), 1)[answered].astype(int).tolist()
    outputs = np.fmax(timed.numbers("output_tokens"), 1)[answered].astype(int).tolist()
    blocks: list[tuple[int, ...]] = [()] * len(answered)
    if source:
        sent, numbers = source.timed(timed.entry), timed.numbers("request")[answered].astype(int).tolist()
        if max(numbers) >= len(sent.numbers):
            raise UnknownSharing(f"{load.row['name']} had more requests than its traffic has now.", _RESTORE)
        blocks = [sent.shape(number).blocks for number in numbers]
    if (load.row["cached_share"] or 0) > _TELLING_HITS and not any(blocks):
        raise UnknownSharing(f"The prompts of {load.row['name']} shared text, and nothing tells which.", _RESTORE)
    traffic = Traffic(range(len(answered)), list(map(Shape, prompts, outputs, blocks)))
    if concurrency := timed.entry["concurrency"]:
        return replace(traffic, concurrency=concurrency)
    return replace(traffic, times_s=timed.seconds("planned")[answered].tolist())

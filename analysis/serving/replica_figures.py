"""Each replica's share of a load, and how unevenly they were used."""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean

import numpy as np

from harness.analysis.powerlog.model import Floats
from harness.analysis.runfolder.manifest import EngineInfo, GpuInfo
from harness.analysis.schema.replicas import Imbalance, ReplicaLoad, ReplicaRole
from harness.analysis.serving.client import cached_share
from harness.analysis.serving.replica_joules import ReplicaJoules
from harness.analysis.serving.replicas import ReplicaSteps, ServedSteps
from harness.analysis.serving.requests import TimedRequests


def replica_loads(
    timed: TimedRequests,
    served: ServedSteps,
    engines: Mapping[int, EngineInfo | None],
    gpus: Sequence[GpuInfo],
    joules: Mapping[int, ReplicaJoules],
) -> list[ReplicaLoad]:
    rows = {number: _idle(number, _indices(engine, gpus), joules.get(number)) for number, engine in engines.items()}
    for one in served.replicas:
        rows[one.replica] = _with_work(rows[one.replica], timed, served, one)
    return list(rows.values())


def _indices(engine: EngineInfo | None, gpus: Sequence[GpuInfo]) -> str | None:
    own = (engine and engine["gpu_uuids"]) or ()
    return ",".join(str(gpu["index"]) for gpu in gpus if gpu["uuid"] in own) or None


def _idle(number: int, gpus: str | None, joules: ReplicaJoules | None) -> ReplicaLoad:
    return ReplicaLoad(
        replica=number,
        role=None,
        gpus=gpus,
        requests=0,
        prefill_tokens=0,
        decode_tokens=0,
        transferred_tokens=0,
        cached_share=None,
        steps=0,
        busy_share=0.0,
        mean_requests=None,
        preemptions=0,
        median_ttft_ms=None,
        median_tpot_ms=None,
        energy_j=joules.energy_j if joules else None,
        energy_basis=joules.basis if joules else None,
    )


def _with_work(row: ReplicaLoad, timed: TimedRequests, served: ServedSteps, one: ReplicaSteps) -> ReplicaLoad:
    joined, steps = one.joined, one.joined.steps
    own = one.places[np.isfinite(joined.queued_s)]
    return {
        **row,
        "role": _role(served, one) if len(own) else None,
        "requests": len(own),
        "prefill_tokens": int(steps.prefill_tokens.sum()),
        "decode_tokens": int(steps.decode_tokens.sum()),
        "transferred_tokens": joined.transfers.tokens if joined.transfers else 0,
        "cached_share": cached_share(one.requests, joined.cached_tokens) if len(own) else None,
        "steps": len(joined.end_s),
        "busy_share": min(joined.busy_s / timed.duration_s, 1),
        "mean_requests": float(steps.requests.mean()),
        "preemptions": int(joined.spans.preempted.sum()),
        "median_ttft_ms": _median(timed.latencies.ttft_ms[own]),
        "median_tpot_ms": _median(timed.latencies.tpot_ms[own]),
    }


def _role(served: ServedSteps, one: ReplicaSteps) -> ReplicaRole | None:
    """By what it did, since a connector's settings may allow a server both."""
    if not served.hands_over:
        return None
    return "decode" if np.mean(served.replica[one.places] == one.replica) > 1 / 2 else "prefill"


def _median(values: Floats) -> float | None:
    known = values[np.isfinite(values)]
    return float(np.median(known)) if len(known) else None


def tokens_of(row: ReplicaLoad) -> int:
    return row["prefill_tokens"] + row["decode_tokens"]


def peers_of(row: ReplicaLoad, rows: Sequence[ReplicaLoad]) -> list[ReplicaLoad]:
    """The replicas that could have served its requests, itself among them."""
    return [other for other in rows if other["role"] == row["role"]]


def imbalance(rows: Sequence[ReplicaLoad]) -> Imbalance | None:
    """Of the role in which it is largest. None where no replica has a peer."""
    roles = {row["role"]: peers_of(row, rows) for row in rows}
    found = [_among(peers) for peers in roles.values() if len(peers) > 1]
    return max(found, key=lambda one: one["tokens"], default=None)


def _among(peers: Sequence[ReplicaLoad]) -> Imbalance:
    def excess(figure: Callable[[ReplicaLoad], float]) -> float:
        values = list(map(figure, peers))
        return max(values) / fmean(values) - 1 if any(values) else 0.0

    return Imbalance(
        busiest=max(peers, key=tokens_of)["replica"],
        requests=excess(lambda row: row["requests"]),
        tokens=excess(tokens_of),
        busy_share=excess(lambda row: row["busy_share"]),
    )

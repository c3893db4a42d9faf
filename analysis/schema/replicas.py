"""What each replica of a server did during a load, as it appears in the JSON output."""

from typing import Literal, TypedDict

ReplicaRole = Literal["prefill", "decode"]
JoulesBasis = Literal["measured", "estimated", "predicted"]  # estimated where it shares its GPUs with another
UNEVEN = 0.2  # an imbalance of tokens that is worth a word


class ReplicaLoad(TypedDict):
    """The figures from its steps include any other client's work."""

    replica: int
    role: ReplicaRole | None  # None where it serves its requests from prompt to answer
    gpus: str | None  # their indices, such as "0,1"
    requests: int  # of the load's. A prefill server and a decode server both count one that they shared
    prefill_tokens: int
    decode_tokens: int
    transferred_tokens: int  # of prompts, whose KV cache a connector brought
    cached_share: float | None
    steps: int
    busy_share: float  # of the load's time
    mean_requests: float | None  # in a step
    preemptions: int
    median_ttft_ms: float | None  # these two are the client's, of its requests
    median_tpot_ms: float | None
    energy_j: float | None
    energy_basis: JoulesBasis | None


class Imbalance(TypedDict):
    """The largest figure among replicas of one role over their mean, less 1. So 0 is even."""

    busiest: int  # the replica with the most tokens
    requests: float
    tokens: float
    busy_share: float


class ReplicaPair(TypedDict):
    """A load of two compared runs, at least one of which had several replicas. None where a run has no steps."""

    load: str
    a: list[ReplicaLoad] | None
    b: list[ReplicaLoad] | None
    imbalance_a: Imbalance | None
    imbalance_b: Imbalance | None

"""A phase's kernel time by the model's operator, as it appears in the JSON output, where unknown is None."""

from typing import Literal, TypedDict

from harness.analysis.schema.counters import Counters
from harness.analysis.schema.experts import ExpertUse

Operator = Literal[
    "prepare", "embedding", "norm", "qkv_proj", "rope", "kv_write", "attention", "o_proj", "gate_up_proj", "activation",
    "down_proj", "router", "experts", "lm_head", "sampling", "verification", "draft", "quantize", "communication",
    "scheduler", "other", "unknown",
]  # fmt: skip
OperatorBasis = Literal["shapes", "ranges", "order", "name"]


class DraftShare(TypedDict):
    """Of one speculating step on one GPU."""

    share: float  # of its kernel time
    passes: float  # of the draft model; 0 where no model drafts
    step_head_ns: float  # the part of the draft's time that is in its own LM head


class OperatorRow(TypedDict):
    """Sums over the phase's steps and GPUs, but for the `step_` figures, which are of one step on one GPU."""

    operator: Operator
    kernels: float  # whole in a trace's row; scaled to one generation in a cell
    kernel_ns: float
    flops: float | None
    bytes: float | None
    floor_ns: float | None  # the larger of FLOPs over peak and bytes over peak
    bound: Literal["memory", "compute"] | None  # which of the two that is
    basis: OperatorBasis  # how most of its time was recognized
    low_bytes: float | None  # for experts: with the `low` and the `high` of `experts`
    high_bytes: float | None
    roofline_share: float | None  # the floor over the time; never above 1
    headroom_ns: float | None  # its time above that floor
    gain_ns: float | None  # an upper bound: the headroom, or 0 while the host is the limit
    step_ns: float | None
    step_flops: float | None
    step_bytes: float | None
    step_floor_ns: float | None
    step_headroom_ns: float | None
    counters: Counters | None  # measured; None unless its kernels are long enough for the samples
    beats_floor: bool  # it ran faster than its count allows, so its floor is unknown, and so is the impossible count
    experts: ExpertUse | None  # these two are in the row of that name
    draft: DraftShare | None

"""A phase's kernel time by the model's operator, as it appears in the JSON output, where unknown is None."""

from typing import Literal, TypedDict

from harness.analysis.schema.counters import Counters

Operator = Literal[
    "prepare", "embedding", "norm", "qkv_proj", "rope", "kv_write", "attention", "o_proj", "gate_up_proj", "activation",
    "down_proj", "router", "experts", "lm_head", "sampling", "verification", "draft", "quantize", "communication",
    "other", "unknown",
]  # fmt: skip
OperatorBasis = Literal["shapes", "ranges", "order", "name"]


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
    low_bytes: float | None  # for experts: if all tokens go to the same ones, and if to as many as they can
    high_bytes: float | None
    roofline_share: float | None  # the floor over the time
    headroom_ns: float | None  # the most that its time can be above the floor
    gain_ns: float | None  # an upper bound: the headroom, or 0 while the host is the limit
    step_ns: float | None
    step_flops: float | None
    step_bytes: float | None
    step_floor_ns: float | None
    step_headroom_ns: float | None
    counters: Counters | None  # measured; None unless its kernels are long enough for the samples

"""Finds the products that run so far under their roofline that the kernel is the limit, and not the GPU."""

from collections.abc import Sequence

from harness.analysis.diagnosis.context import RunContext
from harness.analysis.diagnosis.observed import NEAR_PEAK, ObservedStep
from harness.analysis.operators.floors import PRODUCTS
from harness.analysis.runfolder.backends import Backends
from harness.analysis.schema.diagnosis import SlowKernel
from harness.analysis.schema.operators import OperatorRow

# Of the roofline. A good kernel reaches 60% of the peak FLOP/s. One that only streams its weights seldom fills the GPU,
# and is still limited by reading them.
_FAR_UNDER = {"compute": 0.3, "memory": NEAR_PEAK}
_START_UP_NS = 10_000  # of each kernel, which is held against none
_MUCH = 1 / 3  # of the kernel time
_AT_PEAK = 0.6  # by the counters; then it is our count that is too low


def find_slow_kernel(
    step: ObservedStep, context: RunContext, rows: Sequence[OperatorRow], backends: Backends
) -> SlowKernel | None:
    if context.shared_gpu or _is_measured_near_peak(step):  # another process's turns stretch every kernel
        return None
    slow = [row for row in rows if _is_slow(row)]
    slow_ns, all_ns = (sum(row["step_ns"] or 0 for row in some) for some in (slow, rows))
    if not slow or slow_ns < _MUCH * all_ns:
        return None
    shares = [row["roofline_share"] or 0 for row in slow]
    of_experts = max(slow, key=lambda row: row["kernel_ns"])["operator"] == "experts"
    return SlowKernel(
        operators=[row["operator"] for row in slow],
        low_share=min(shares),
        high_share=max(shares),
        time_share=slow_ns / all_ns,
        step_headroom_ns=sum(row["step_headroom_ns"] or 0 for row in slow),
        kernel=_longest_kernel(step, "moe" if of_experts else "gemm"),
        backend=_backend(backends, of_experts=of_experts),
    )


def _is_measured_near_peak(step: ObservedStep) -> bool:
    counters = step.counters
    return bool(counters and max(counters["dram_active"] or 0, counters["tensor_active"] or 0) >= _AT_PEAK)


def _is_slow(row: OperatorRow) -> bool:
    """Experts are slow only if they would be with the most bytes that they may have read."""
    if row["operator"] not in PRODUCTS or not (row["floor_ns"] and row["bound"]):
        return False
    floor_ns = row["floor_ns"]
    if row["high_bytes"] and row["bytes"]:
        floor_ns *= row["high_bytes"] / row["bytes"]
    return floor_ns < _FAR_UNDER[row["bound"]] * (row["kernel_ns"] - row["kernels"] * _START_UP_NS)


def _longest_kernel(step: ObservedStep, kernel_class: str) -> str | None:
    kernels = [one for one in step.row["top_kernels"] if one["kernel_class"] == kernel_class] if step.row else []
    return max(kernels, key=lambda one: one["kernel_ns"])["short_name"] if kernels else None


def _backend(backends: Backends, *, of_experts: bool) -> str | None:
    """The log names the experts' back end and then its class. Several linear ones cannot be told apart."""
    if of_experts:
        return backends.experts[0] if backends.experts else None
    return backends.linear[0] if len(backends.linear) == 1 else None

"""Sets each operator's time beside the least time that its work can take."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from harness.analysis.base.stats import ratio
from harness.analysis.operators.times import OperatorTime, RowTimes
from harness.analysis.roofline.layout import Layout
from harness.analysis.roofline.work import MeanStep, StepWork, operator_work
from harness.analysis.schema.diagnosis import Peaks
from harness.analysis.schema.operators import Operator, OperatorRow
from harness.analysis.trace.counters import as_counters, scaled

_ARITHMETIC = {1: "fp8", 2: "half", 4: "float32"}


@dataclass(frozen=True)
class Scale:
    """From a trace's row to a cell's generation."""

    time: float = 1.0
    steps: float = 1.0


def operator_rows(
    times: RowTimes,
    model: Layout | None,
    step: MeanStep | None,
    peaks: Callable[[str], Peaks | None],
    scale: Scale | None = None,
) -> list[OperatorRow]:
    """The most to gain comes first. `peaks` gives those of a kind of arithmetic."""
    counted = {}
    if model and step and times.passes and times.modelled and not times.lacks_ranks:
        counted = _streamed(model, step, times.ranks) | operator_work(model, step, times.ranks)
        if step.context_tokens is None:
            counted.pop("attention", None)
    gpu_steps = times.passes * times.ranks * (scale.steps if scale else 1)
    rows = []
    for operator, time in times.operators.items():
        recorded = _recorded(time, times, model)
        # A cell's steps need not be of the traced ones' size.
        work = counted.get(operator) if recorded is None or (scale and counted) else recorded
        rows.append(_row(operator, time, work, peaks(work.arithmetic) if work else None, gpu_steps, scale))
    return sorted(rows, key=lambda row: (row["headroom_ns"] is None, -(row["headroom_ns"] or 0), -row["kernel_ns"]))


def _streamed(model: Layout, step: MeanStep, ranks: int) -> dict[str, StepWork]:
    """Operators that read their input and write their output once. Their few FLOPs are not on the tensor cores."""
    hidden, attentions = model.head.columns, [layer.attention for layer in model.layers if layer.attention]
    values = {
        "embedding": 2 * hidden,
        "norm": 2 * hidden * sum(matrix.operator in ("o_proj", "down_proj") for matrix in model.matrices),
        "rope": 2 * sum((one.heads + one.kv_heads) * one.head_dim for one in attentions) / ranks,
        "activation": sum(matrix.shard(ranks)[0] for matrix in model.matrices if matrix.operator == "gate_up_proj")
        + sum(matrix.shard(ranks)[1] for matrix in model.matrices if matrix.operator == "down_proj"),
    }
    sizes = {operator: count * step.tokens * model.value_bits / 8 for operator, count in values.items() if count}
    return {operator: StepWork(activation_bytes=size) for operator, size in sizes.items()}


def _recorded(time: OperatorTime, times: RowTimes, model: Layout | None) -> StepWork | None:
    """The mean step's work on one rank, if every one of the operator's products has its shapes and a type."""
    usual = model.value_bits / 8 if model else None
    if not time.products or time.shaped_passes < times.passes - 1e-6:
        return None
    work, runs = StepWork(), times.passes * times.ranks
    for product, count in time.products.items():
        if not (width := product.value_bytes or usual):
            return None
        inputs = (product.tokens + product.rows) * product.columns * width
        work = replace(
            work,
            flops=work.flops + 2 * product.tokens * product.columns * product.rows * count / runs,
            weight_bytes=work.weight_bytes + (inputs + product.tokens * product.rows * max(width, 2)) * count / runs,
            arithmetic=_ARITHMETIC.get(int(width), "half"),
        )
    return work


def _row(
    operator: Operator,
    time: OperatorTime,
    work: StepWork | None,
    peaks: Peaks | None,
    gpu_steps: float,
    scale: Scale | None,
) -> OperatorRow:
    kernel_ns = time.kernel_ns * scale.time if scale else time.kernel_ns
    ranged = work is not None and operator == "experts"
    row = OperatorRow(
        operator=operator,
        kernels=time.kernels * scale.steps if scale else time.kernels,
        kernel_ns=kernel_ns,
        flops=work.flops * gpu_steps if work else None,
        bytes=work.total_bytes * gpu_steps if work else None,
        floor_ns=None,
        bound=None,
        basis=time.basis_ns.most_common(1)[0][0],
        low_bytes=work.low_bytes * gpu_steps if work and ranged else None,
        high_bytes=work.high_bytes * gpu_steps if work and ranged else None,
        roofline_share=None,
        headroom_ns=None,
        gain_ns=None,
        step_ns=None if operator == "unknown" and time.basis_ns["order"] else ratio(kernel_ns, gpu_steps),
        step_flops=work.flops if work else None,
        step_bytes=work.total_bytes if work else None,
        step_floor_ns=None,
        step_headroom_ns=None,
        counters=scaled(as_counters(time.counted, time.kernel_ns), scale.time if scale else 1),
    )
    if work and peaks and peaks["flops_per_s"] and peaks["bytes_per_s"]:
        compute_ns, ns_per_byte = 1e9 * work.flops / peaks["flops_per_s"], 1e9 / peaks["bytes_per_s"]
        floor_ns = max(compute_ns, work.total_bytes * ns_per_byte)
        headroom_ns = max(kernel_ns - max(compute_ns, work.low_bytes * ns_per_byte) * gpu_steps, 0.0)
        row["floor_ns"], row["step_floor_ns"] = floor_ns * gpu_steps, floor_ns
        row["bound"] = "compute" if floor_ns == compute_ns else "memory"
        row["roofline_share"] = ratio(floor_ns * gpu_steps, kernel_ns)
        row["headroom_ns"] = row["gain_ns"] = headroom_ns
        row["step_headroom_ns"] = headroom_ns / gpu_steps
    return row

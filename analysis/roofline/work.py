"""The FLOPs and bytes that a step needs, and the rates that follow from the time it took."""

from dataclasses import dataclass
from typing import Literal

from harness.analysis.roofline.architecture import Architecture
from harness.analysis.roofline.precision import Precision
from harness.analysis.schema.diagnosis import Peaks, Roofline


@dataclass(frozen=True)
class MeanStep:
    """What a phase's mean step puts through the model."""

    tokens: float
    requests: float
    context_tokens: float | None  # the sequence lengths after the step, summed. If unknown, attention is left out


@dataclass(frozen=True)
class StepWork:
    flops: float
    weight_bytes: float
    cache_bytes: float
    activation_bytes: float

    @property
    def total_bytes(self) -> float:
        return self.weight_bytes + self.cache_bytes + self.activation_bytes


def step_work(model: Architecture, precision: Precision, step: MeanStep) -> StepWork:
    """The least work that the step can do. Recomputation and unfused kernels add to it, and so lower the rates."""
    active_weights = model.dense_weights
    weight_bits = model.dense_weights * precision.weight_bits + model.head_weights * precision.head_bits
    if experts := model.experts:
        active_weights += experts.per_token * experts.weights
        touched = experts.count * (1 - (1 - experts.per_token / experts.count) ** step.tokens)
        weight_bits += touched * experts.weights * precision.expert_bits
    pairs, cached_tokens = _attended(model, step)
    return StepWork(
        flops=2 * (active_weights * step.tokens + model.head_weights * step.requests) + pairs * model.pair_flops,
        weight_bytes=weight_bits / 8,
        cache_bytes=cached_tokens * model.cache_values * precision.cache_bits / 8,
        activation_bytes=step.tokens * model.activation_values * precision.value_bits / 8,
    )


def _attended(model: Architecture, step: MeanStep) -> tuple[float, float]:
    """Pairs of a query and a key under a causal mask, and cached tokens read or written; both summed over layers."""
    if step.context_tokens is None:
        return 0.0, model.layers * step.tokens
    new = step.tokens / step.requests
    length = max(step.context_tokens / step.requests, new)
    pairs = tokens = 0.0
    for layers, reach in ((model.layers - model.windowed_layers, length), (model.windowed_layers, model.window_tokens)):
        pairs += layers * (_pairs_up_to(length, reach) - _pairs_up_to(length - new, reach))
        tokens += layers * min(length, reach + new - 1)
    return pairs * step.requests, tokens * step.requests


def _pairs_up_to(length: float, reach: float) -> float:
    growing = min(length, reach)
    return growing * (growing + 1) / 2 + (length - growing) * reach


def roofline(work: StepWork, gpu_seconds: float, basis: Literal["busy", "step"], peaks: Peaks | None) -> Roofline:
    """`gpu_seconds` is summed over the GPUs that share the step, so the rates are those of one."""
    flops_per_s, bytes_per_s = work.flops / gpu_seconds, work.total_bytes / gpu_seconds
    return Roofline(
        flops_per_step=work.flops,
        bytes_per_step=work.total_bytes,
        flops_per_byte=work.flops / work.total_bytes,
        flops_per_s=flops_per_s,
        bytes_per_s=bytes_per_s,
        compute_share=flops_per_s / peaks["flops_per_s"] if peaks and peaks["flops_per_s"] else None,
        bandwidth_share=bytes_per_s / peaks["bytes_per_s"] if peaks and peaks["bytes_per_s"] else None,
        basis=basis,
    )

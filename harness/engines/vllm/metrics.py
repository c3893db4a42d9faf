"""vLLM's own metrics. They are cumulative, so a generation's figures are differences between two readings."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

# Newest name first.
_TTFT = ("vllm:time_to_first_token_seconds",)
_TPOT = ("vllm:inter_token_latency_seconds", "vllm:time_per_output_token_seconds")
_PREEMPTIONS = ("vllm:num_preemptions", "vllm:num_preemptions_total")
_DRAFTED, _ACCEPTED = ("vllm:spec_decode_num_draft_tokens",), ("vllm:spec_decode_num_accepted_tokens",)
_FIELDS = {"sum": "sum", "count": "count", "total": "value"}  # by the suffix of Prometheus's sample

MetricValues = dict[tuple[str, str], float]  # by metric name and field, summed over labels


@dataclass(frozen=True)
class EngineMetrics:
    ttft_ms: float | None
    tpot_ms: float | None
    preemptions: int | None
    drafted_tokens: int | None = None
    accepted_tokens: int | None = None


def wanted_metrics() -> Iterator[Any]:
    """Our part of `LLM.get_metrics`. The whole takes milliseconds, and that pause lengthens the next TTFT."""
    from prometheus_client import REGISTRY

    names = [
        f"{name}_{suffix}" for name in (*_TTFT, *_TPOT, *_PREEMPTIONS, *_DRAFTED, *_ACCEPTED) for suffix in _FIELDS
    ]
    for metric in REGISTRY.restricted_registry(names).collect():
        for sample in metric.samples:
            yield SimpleNamespace(name=metric.name, **{_FIELDS[sample.name.rpartition("_")[2]]: sample.value})


def read_metrics(metrics: Iterable[Any]) -> MetricValues:
    """Take what `wanted_metrics` or `LLM.get_metrics` returns."""
    reading: MetricValues = defaultdict(float)
    for metric in metrics:
        for field in _FIELDS.values():
            if hasattr(metric, field):
                reading[metric.name, field] += getattr(metric, field)
    return dict(reading)


def metrics_between(before: MetricValues, after: MetricValues) -> EngineMetrics:
    def growth(names: tuple[str, ...], field: str) -> float | None:
        keys = [(name, field) for name in names if (name, field) in after]
        return after[keys[0]] - before.get(keys[0], 0) if keys else None

    def mean_ms(names: tuple[str, ...]) -> float | None:
        seconds, count = growth(names, "sum"), growth(names, "count")
        return 1e3 * seconds / count if seconds is not None and count else None

    def count(names: tuple[str, ...]) -> int | None:
        counted = growth(names, "value")
        return None if counted is None else round(counted)

    return EngineMetrics(mean_ms(_TTFT), mean_ms(_TPOT), count(_PREEMPTIONS), count(_DRAFTED), count(_ACCEPTED))

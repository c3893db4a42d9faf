"""The GPU metrics that nsys sampled, if it was asked to. Each value is a whole percent of the unit's peak."""

import re
from dataclasses import dataclass

import numpy as np

from harness.analysis.trace.arrays import Ints, sort_by_first
from harness.analysis.trace.read.export import METRICS, Export, SqlColumn, as_text

# A metric's id is not stable, and its name changes a little between versions and GPUs.
_NAMES = {
    "dram_read": re.compile(r"[DV]RAM Read (Bandwidth|Throughput)( \[Throughput %\])?"),
    "dram_write": re.compile(r"[DV]RAM Write (Bandwidth|Throughput)( \[Throughput %\])?"),
    "tensor": re.compile(r"Tensor Active( / FP16 Active)?( \[Throughput %\])?"),
    "sm": re.compile(r"SMs? Active( \[Throughput %\])?"),
}
_GPU_BITS = 0xFF  # of a typeId
_COLUMNS = tuple(map(SqlColumn, ("timestamp", "typeId", "metricId", "value")))


@dataclass(frozen=True)
class Samples:
    """Each describes the time until the next."""

    time_ns: Ints
    percent: Ints


@dataclass(frozen=True)
class GpuMetrics:
    samples: dict[str, Samples]  # by the keys of _NAMES
    bytes_per_s: int | None  # the memory's bandwidth, of which the DRAM metrics are a share


def read_metrics(export: Export) -> dict[int, GpuMetrics]:
    """By GPU id. Most of the table's rows are of other metrics, and SQLite skips those."""
    listed = export.select("TARGET_INFO_GPU_METRICS", "typeId", "metricId", "metricName")
    wanted = {
        (source & _GPU_BITS, key): (source, metric)
        for source, metric, name in listed
        for key, pattern in _NAMES.items()
        if isinstance(source, int) and isinstance(metric, int) and pattern.fullmatch(as_text(name))
    }
    if not wanted:
        return {}
    parts: dict[tuple[int, str], list[tuple[Ints, Ints]]] = {place: [] for place in wanted}
    ids = ", ".join(map(str, {metric for _, metric in wanted.values()}))
    for chunk in export.chunks(METRICS, _COLUMNS, f"metricId IN ({ids})"):
        for place, (source, metric) in wanted.items():
            own = np.flatnonzero((chunk["metricId"] == metric) & (chunk["typeId"] == source))
            parts[place].append((chunk["timestamp"][own], chunk["value"][own].clip(0, 100).astype(np.uint8)))
    bandwidths = dict(export.select("TARGET_INFO_GPU", "id", "memoryBandwidth"))
    found: dict[int, GpuMetrics] = {}
    for gpu, key in wanted:
        columns = [np.concatenate(column) for column in zip(*parts.pop((gpu, key)), strict=True)]
        if columns and len(columns[0]) > 1:
            sort_by_first(columns)
            bytes_per_s = bandwidth if isinstance(bandwidth := bandwidths.get(gpu), int) and bandwidth > 0 else None
            found.setdefault(gpu, GpuMetrics({}, bytes_per_s)).samples[key] = Samples(*columns)
    return found

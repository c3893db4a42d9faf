"""What attribution hands to the layers above it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.analysis.base.errors import Notice
from harness.analysis.runfolder.records import Phase
from harness.analysis.schema.trace import RangeRow, RankRow, Total, TraceInfo, TracePhase

Int64s = NDArray[np.int64]


@dataclass(frozen=True)
class Steps:
    """Every step, in order of time; ranks of one engine give one step. -1 is unknown.

    A window that is inferred from the requests' timing is one entry, however many steps it stands for.
    """

    row: Int64s  # index into Attribution.phases
    trace: Int64s  # index into Attribution.traces, whose clock the times are on
    start_ns: Int64s  # first to last work on the GPU; a step with none has its host range
    end_ns: Int64s
    prefill_tokens: Int64s
    decode_tokens: Int64s
    kernels: Int64s  # these three are summed over ranks
    kernel_ns: Int64s
    busy_ns: Int64s


@dataclass(frozen=True)
class Span:
    """One scenario range, stretched to the end of the GPU work launched in it."""

    scenario: str
    batch_size: int | None
    warmup: bool
    trace: int
    start_ns: int
    end_ns: int


@dataclass(frozen=True)
class Attribution:
    traces: list[TraceInfo]
    total: Total
    phases: list[TracePhase]
    ranges: list[RangeRow]
    ranks: list[RankRow]
    steps: Steps
    spans: list[Span]
    warnings: list[Notice]


class KernelChunk(NamedTuple):
    """Some kernels of one trace, on its clock."""

    trace: int
    gpu: Int64s  # as TraceGpu's id
    stream: Int64s
    start_ns: Int64s
    end_ns: Int64s
    name: list[str]  # demangled
    phase: list[Phase]

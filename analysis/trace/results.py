"""What attribution hands to the layers above it."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.analysis.base.errors import Notice
from harness.analysis.runfolder.backends import Backends
from harness.analysis.runfolder.records import Phase
from harness.analysis.runfolder.routing import RoutingRow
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
class Product:
    """The recorded shapes of a matrix product."""

    tokens: int
    columns: int  # inputs
    rows: int  # outputs
    value_bytes: int | None


@dataclass(frozen=True)
class LaunchRecord:
    """What a trace says of a kernel's launch, besides its phase."""

    module: str | None
    product: Product | None


@dataclass(frozen=True)
class KernelSequence:
    """The kernels of a step on one rank, in order of launch, for all of a row's steps that ran just these.

    A rank's kernels outside every step are one sequence too.
    """

    row: int  # index into Attribution.phases
    name: Int64s  # index into Attribution.kernel_names
    stream: Int64s
    recorded: list[LaunchRecord] | None
    kernel_ns: Int64s  # summed over the runs
    runs: int
    ranks: int  # that share one of its steps
    steps: float  # a run is one rank's part of its step, and of that step's tokens
    tokens: float | None
    counted: NDArray[np.floating] | None = None  # for each kernel, if GPU metrics were sampled: see `counters`
    in_draft: NDArray[np.bool_] | None = None  # for each kernel, if any was launched in a draft model's range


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
    pipelined: bool = False  # its GPUs take each step one after the other
    kernel_names: list[str] = field(default_factory=list)
    sequences: list[KernelSequence] = field(default_factory=list)  # if asked for, or if shapes or modules are recorded
    # What a run folder has from the engine itself, about these steps and kernels
    routing: list[RoutingRow] = field(default_factory=list)
    backends: Backends = field(default_factory=Backends)


class KernelChunk(NamedTuple):
    """Some kernels of one trace, on its clock."""

    trace: int
    gpu: Int64s  # as TraceGpu's id
    stream: Int64s
    start_ns: Int64s
    end_ns: Int64s
    name: list[str]  # demangled
    phase: list[Phase]

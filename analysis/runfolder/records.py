"""The raw measurements of a run. Each field is a column of `repeats.csv`, `requests.csv` or `steps.csv`.

Times ending in `_ns` are Unix nanoseconds. None means unknown, and is an empty cell in the file.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from harness.analysis.runfolder.cell import CellId

Phase = Literal["prefill", "decode", "mixed", "other"]
Pass = Literal["timed", "traced"]
PHASES: tuple[Phase, ...] = ("prefill", "decode", "mixed", "other")


def phase_of(prefill_tokens: int, decode_tokens: int) -> Phase:
    """The phase of a step that serves these tokens."""
    if prefill_tokens and decode_tokens:
        return "mixed"
    return "prefill" if prefill_tokens else "decode"


@dataclass(frozen=True)
class Key:
    """Names one generation of one batch. These are the first columns of all three files."""

    scenario: str
    batch_size: int
    run_pass: Pass
    repeat: int  # from 1; in a windowed traced pass, the number of the window

    @property
    def cell(self) -> CellId:
        return CellId(self.scenario, self.batch_size)


@dataclass(frozen=True, slots=True)
class Step:
    """One forward pass of the engine, with the time at which it began and ended on the device."""

    phase: Phase
    prefill_tokens: int
    decode_tokens: int  # that it produced
    requests: int  # the step's real batch size
    context_tokens: int  # the sequence lengths after the step, summed over its requests
    start_ns: int
    end_ns: int
    setup: bool = False  # only builds the context for a traced window, and counts as warm-up
    inferred: bool = False  # times come from the requests' timing, not from the device
    count: int = 1  # an inferred row stands for this many steps; its tokens are their sum, its context their mean
    token: str | None = None  # these three only in scenarios with `inspect`: the first request's new token
    cache_bytes: int | None = None
    allocated_bytes: int | None = None
    decode_positions: int | None = None  # only with speculation: one for each request that decodes, and their drafts
    drafted_tokens: int = 0  # those drafts

    @property
    def decodes_computed(self) -> int:
        """The positions that its time and joules follow, with or without speculation."""
        return self.decode_tokens if self.decode_positions is None else self.decode_positions


@dataclass(frozen=True)
class Request:
    """One prompt and its answer."""

    prompt_tokens: int | None
    output_tokens: int | None
    ttft_ms: float | None  # submission to the first token, queueing included
    tpot_ms: float | None  # first to last token, over output_tokens - 1
    e2e_ms: float  # submission to the last token, as the client sees it
    done_reason: str | None = None  # "length", or "stop" at an end-of-text token
    cached_tokens: int | None = None
    load_ms: float | None = None  # these four are a server's own account of the request
    prefill_ms: float | None = None
    decode_ms: float | None = None
    total_ms: float | None = None
    output_digest: str | None = None  # equal for equal output tokens
    input_text: str | None = None
    output_text: str | None = None


@dataclass(frozen=True)
class Repeat:
    """One generation as a whole."""

    start_ns: int
    end_ns: int
    torch_peak_allocated_bytes: int | None = None
    torch_peak_reserved_bytes: int | None = None
    gpu_used_bytes: int | None = None  # NVML's view when the cell ends, summed over the GPUs in use
    gpu_free_bytes: int | None = None
    gpu_total_bytes: int | None = None
    process_rss_bytes: int | None = None  # the engine's process and its children
    machine_used_bytes: int | None = None
    machine_total_bytes: int | None = None
    engine_ttft_ms: float | None = None  # the engine's own metrics, as means over this generation
    engine_tpot_ms: float | None = None
    kv_peak_blocks: int | None = None
    preemptions: int | None = None
    drafted_tokens: int | None = None  # these two only with speculation, by the engine's own counters
    accepted_tokens: int | None = None


@dataclass(frozen=True)
class Generation:
    """All that one generation of one batch measured."""

    repeat: Repeat
    requests: tuple[Request, ...]
    steps: tuple[Step, ...]

    def step_periods(self) -> Iterator[tuple[Step, int]]:
        """Each step in order, and when its time and joules begin: at the end of the step before, so with the wait."""
        since_ns = min((step.start_ns for step in self.steps), default=0)
        for step in sorted(self.steps, key=lambda step: step.end_ns):
            yield step, since_ns
            since_ns = step.end_ns

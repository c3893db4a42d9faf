"""Reduces a phase of a cell or of a trace to its mean step, which is what a verdict is about."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from harness.analysis.base.stats import ratio
from harness.analysis.cells.views import PhaseView
from harness.analysis.diagnosis.context import RunContext
from harness.analysis.roofline.work import MeanStep
from harness.analysis.runfolder.records import Phase
from harness.analysis.schema.counters import Counters
from harness.analysis.schema.summary import CellPhase, PhaseRow
from harness.analysis.schema.trace import IdleCause, IdleRow

HOST_IDLE = 0.4  # from this share of an untraced step on, the host is the limit
NEAR_PEAK = 0.15  # over busy time; below it, the kernels are too small or too slow to meet either limit
STREAMING_CLASSES = ("elementwise", "normalization", "rope", "kv_and_copies", "quantization")  # they only move data
_LENGTHS_IN_NAME = re.compile(r"prefill(\d{1,8})_decode(\d{1,8})")


@dataclass(frozen=True)
class MeanPositions:
    """The positions that a mean step computes."""

    prefill: float = 0.0
    decode: float = 0.0  # one for each request that decodes
    drafted: float = 0.0

    @property
    def total(self) -> float:
        return self.prefill + self.decode + self.drafted


@dataclass(frozen=True)
class ObservedStep:
    phase: Phase
    row: PhaseRow | None  # what the trace has of it
    gpus: int
    busy_ns: float | None  # per step and GPU
    step_ns: float | None  # with the wait before the step
    timed: bool  # step_ns is from the untraced pass
    size: MeanStep | None
    assumed: tuple[str, ...]
    batch_size: int | None  # of a timed cell
    idle_ns: Mapping[IdleCause, float]  # per step and GPU, the longest first

    @property
    def counters(self) -> Counters | None:
        return self.row["counters"] if self.row else None

    @property
    def idle_share(self) -> float | None:
        busy_share = ratio(self.busy_ns, self.step_ns)
        return None if busy_share is None else max(0.0, 1 - busy_share)

    def class_share(self, *classes: str) -> float:
        if not self.row or not self.row["kernel_ns"]:
            return 0.0
        class_ns = sum(entry["kernel_ns"] for entry in self.row["classes"] if entry["kernel_class"] in classes)
        return class_ns / self.row["kernel_ns"]

    @property
    def graph_share(self) -> float | None:
        return ratio(self.row["waits"]["graph_kernel_ns"], self.row["kernel_ns"]) if self.row else None

    @property
    def launches_per_step(self) -> float | None:
        return ratio(self.row["waits"]["launches"] or None, self.row["steps"] * self.gpus) if self.row else None


def with_work(row: PhaseRow | None) -> PhaseRow | None:
    return row if row and row["steps"] and row["kernels"] else None


def observe(view: PhaseView, context: RunContext) -> ObservedStep:
    if view.timed:
        return _timed(view, view.timed, context)
    assert view.traced
    return _traced(view.traced, view.uses_cache)


def _timed(view: PhaseView, phase: CellPhase, context: RunContext) -> ObservedStep:
    """Tracing stretches the gaps between kernels but hardly the kernels, so busy time is set against untraced time."""
    row, steps = with_work(view.traced), phase["steps"] or 0
    gpus = max(1, row["gpus"] if row else len(context.gpu_names))
    busy_ns = ratio(phase["busy_ns"] or None, steps * gpus)
    if busy_ns is None and row and phase["phase"] == "decode":
        busy_ns = ratio(row["busy_ns"], row["steps"] * gpus)
    assumed = []
    if not view.uses_cache:
        assumed.append("Without the KV cache, each step computes its whole context again.")
    if not row and not phase["busy_ns"]:
        assumed.append("Without a trace, rates are over the whole step, idle time included.")
    return ObservedStep(
        phase=phase["phase"],
        row=row,
        gpus=gpus,
        busy_ns=busy_ns,
        step_ns=ratio(view.time_ns, steps),
        timed=True,
        size=_timed_size(view, phase),
        assumed=tuple(assumed),
        batch_size=view.cell.batch_size,
        idle_ns=_per_step(phase["idle_causes"] or [], steps * gpus),
    )


def _timed_size(view: PhaseView, phase: CellPhase) -> MeanStep | None:
    tokens = step_tokens(phase) if view.uses_cache else MeanPositions(phase["context_tokens"] or 0)
    requests = phase["step_batch_size"] or view.cell.batch_size or 1
    return _size(tokens, requests, phase["context_tokens"]) if tokens else None


def step_tokens(row: CellPhase | PhaseRow) -> MeanPositions | None:
    """None unless every kind of token that the phase has is known: a part of a step is not its size."""
    prefill, positions = row["prefill_tokens"], row["decode_positions"]
    if positions is None:
        positions = row["decode_tokens"]
    lacks_prefill = prefill is None and row["phase"] != "decode"
    lacks_decode = positions is None and row["phase"] != "prefill"
    if not (steps := row["steps"]) or lacks_prefill or lacks_decode:
        return None
    prompts, verified = (prefill or 0) / steps, (positions or 0) / steps
    drafted = (row["drafted_tokens"] or 0) / steps
    if row["drafted_tokens"] is None and (requests := row["step_batch_size"]):
        most_decoding = requests - 1 if prompts else requests
        drafted = max(verified - most_decoding, 0) if most_decoding > 0 else 0
    return MeanPositions(prompts, verified - drafted, drafted)


def _size(tokens: MeanPositions, requests: float | None, context_tokens: float | None) -> MeanStep | None:
    """Of a timed step and a traced one alike. Where the requests are unknown, each decode and the prompt is one."""
    if not tokens.total:
        return None
    requests = requests or tokens.decode + bool(tokens.prefill)
    return MeanStep(tokens.total, requests, context_tokens or None, tokens.decode, tokens.drafted)


def _per_step(causes: Sequence[IdleRow], gpu_steps: float) -> dict[IdleCause, float]:
    return {row["cause"]: row["idle_ns"] / gpu_steps for row in causes} if gpu_steps else {}


def _traced(row: PhaseRow, uses_cache: bool) -> ObservedStep:
    gpus = max(1, row["gpus"])
    between_ns, causes = row["waits"]["between_steps_ns"] or 0, row["idle_causes"]
    if row["phase"] == "prefill":  # before it the GPU may be waiting for a request, which is no fault of the engine
        between_ns, causes = 0, [each for each in causes if each["cause"] != "between_steps"]
    size, assumed = _traced_size(row) if uses_cache else (None, [])
    return ObservedStep(
        phase=row["phase"],
        row=row,
        gpus=gpus,
        busy_ns=ratio(row["busy_ns"] or None, row["steps"] * gpus),
        step_ns=ratio(row["window_ns"] + between_ns, row["steps"] * gpus) if row["window_ns"] else None,
        timed=False,
        size=size,
        assumed=tuple(assumed),
        batch_size=None,
        idle_ns=_per_step(causes, row["steps"] * gpus),
    )


def _traced_size(row: PhaseRow) -> tuple[MeanStep | None, list[str]]:
    """What the steps' ranges do not give comes from the scenario's range, or is left out. Also what that assumes."""
    prompt, output = _lengths_in_name(row["scenario"])
    tokens = step_tokens(row)
    assumed = []
    if prompt:
        assumed.append("A scenario named prefillP_decodeN has prompts of P tokens and N output tokens.")
    if not row["steps"] or (not tokens and row["prefill_tokens"] is None and row["decode_tokens"] is None):
        tokens = _whole_batch(row, prompt)
        assumed.append("A step whose range has no token counts serves the scenario's whole batch.")
    if not (tokens and tokens.total):
        return None, []
    prefill, decode = tokens.prefill, tokens.decode
    if row["context_tokens"]:
        return _size(tokens, row["step_batch_size"], row["context_tokens"]), []
    if prompt:
        prompts = max(1, prefill / prompt) if prefill else 0
        return _size(tokens, decode + prompts, prefill + decode * (prompt + output / 2)), assumed
    if decode:
        assumed.append("The trace has no context lengths, so reads of the KV cache are left out and bytes/s is low.")
    if prefill:
        assumed.append("The trace has no prompt lengths, so attention over a prompt is left out and FLOP/s is low.")
    return _size(tokens, row["step_batch_size"], None), assumed


def _lengths_in_name(scenario: str | None) -> tuple[int, int]:
    """Of the prompt and the output; 0 if the name does not give them."""
    named = _LENGTHS_IN_NAME.fullmatch(scenario or "")
    return (int(named[1]), int(named[2])) if named else (0, 0)


def _whole_batch(row: PhaseRow, prompt_tokens: int) -> MeanPositions | None:
    """The tokens of a step that serves every request of the row's batch."""
    batch = row["batch_size"] or 0
    if row["phase"] == "prefill":
        return MeanPositions(prefill=batch * prompt_tokens)
    if row["phase"] == "decode":
        return MeanPositions(decode=batch)
    return None

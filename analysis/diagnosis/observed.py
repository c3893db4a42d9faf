"""Reduces a phase of a cell or of a trace to its mean step, which is what a verdict is about."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from harness.analysis.base.stats import ratio
from harness.analysis.cells.views import PhaseView
from harness.analysis.diagnosis.context import RunContext
from harness.analysis.roofline.work import MeanStep
from harness.analysis.runfolder.records import Phase
from harness.analysis.schema.counters import Counters
from harness.analysis.schema.summary import PhaseRow
from harness.analysis.schema.trace import IdleCause, IdleRow

HOST_IDLE = 0.4  # from this share of an untraced step on, the host is the limit
STREAMING_CLASSES = ("elementwise", "normalization", "rope", "kv_and_copies", "quantization")  # they only move data
_LENGTHS_IN_NAME = re.compile(r"prefill(\d{1,8})_decode(\d{1,8})")


@dataclass(frozen=True)
class Observed:
    phase: Phase
    row: PhaseRow | None  # what the trace has of it
    gpus: int
    busy_ns: float | None  # per step and GPU
    step_ns: float | None  # with the wait before the step
    timed: bool  # step_ns is from the untraced pass
    step: MeanStep | None
    assumed: tuple[str, ...]
    batch_size: int | None = None  # of a timed cell
    idle_ns: Mapping[IdleCause, float] = field(default_factory=dict)  # per step and GPU, the longest first

    @property
    def counters(self) -> Counters | None:
        return self.row.get("counters") if self.row else None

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


def observe(view: PhaseView, context: RunContext) -> Observed:
    """Tracing stretches the gaps between kernels but hardly the kernels, so busy time is set against untraced time."""
    if not (phase := view.timed):
        assert view.traced
        return _traced(view.traced, view.uses_cache)
    row = with_work(view.traced)
    gpus = max(1, row["gpus"] if row else len(context.gpu_names))
    steps, assumed = phase["steps"] or 0, []
    tokens = ratio((phase["prefill_tokens"] or 0) + (phase["decode_tokens"] or 0), steps)
    if not view.uses_cache:
        tokens = phase["context_tokens"]
        assumed.append("Without the KV cache, each step computes its whole context again.")
    if not row and not phase["busy_ns"]:
        assumed.append("Without a trace, rates are over the whole step, idle time included.")
    busy_ns = ratio(phase["busy_ns"] or None, steps * gpus)
    if busy_ns is None and row and phase["phase"] == "decode":
        busy_ns = ratio(row["busy_ns"], row["steps"] * gpus)
    requests = phase["step_batch_size"] or view.cell.batch_size or 1
    return Observed(
        phase=phase["phase"],
        row=row,
        gpus=gpus,
        busy_ns=busy_ns,
        step_ns=ratio(view.time_ns, steps),
        timed=True,
        step=MeanStep(tokens, requests, phase["context_tokens"]) if tokens else None,
        assumed=tuple(assumed),
        batch_size=view.cell.batch_size,
        idle_ns=_per_step(phase.get("idle_causes") or [], steps * gpus),
    )


def _per_step(causes: Sequence[IdleRow], gpu_steps: float) -> dict[IdleCause, float]:
    return {row["cause"]: row["idle_ns"] / gpu_steps for row in causes} if gpu_steps else {}


def _traced(row: PhaseRow, uses_cache: bool) -> Observed:
    gpus = max(1, row["gpus"])
    # Before a prefill the GPU may be waiting for a request, which is no fault of the engine.
    between_ns = 0 if row["phase"] == "prefill" else row["waits"]["between_steps_ns"] or 0
    causes = [one for one in row.get("idle_causes", []) if (row["phase"], one["cause"]) != ("prefill", "between_steps")]
    step, assumed = _traced_step(row) if uses_cache else (None, [])
    return Observed(
        phase=row["phase"],
        row=row,
        gpus=gpus,
        busy_ns=ratio(row["busy_ns"] or None, row["steps"] * gpus),
        step_ns=ratio(row["window_ns"] + between_ns, row["steps"] * gpus) if row["window_ns"] else None,
        timed=False,
        step=step,
        assumed=tuple(assumed),
        idle_ns=_per_step(causes, row["steps"] * gpus),
    )


def _traced_step(row: PhaseRow) -> tuple[MeanStep | None, list[str]]:
    """What the steps' ranges do not give comes from the scenario's range, or is left out."""
    prefill, decode = (ratio(count, row["steps"]) for count in (row["prefill_tokens"], row["decode_tokens"]))
    named = _LENGTHS_IN_NAME.fullmatch(row["scenario"] or "")
    prompt, output = map(int, named.groups()) if named else (0, 0)
    assumed = ["A scenario named prefillP_decodeN has prompts of P tokens and N output tokens."] if prompt else []
    if prefill is None and decode is None:
        batch = row["batch_size"] or 0
        prefill, decode = {"prefill": (batch * prompt, 0), "decode": (0, batch)}.get(row["phase"], (0, 0))
        assumed.append("A step whose range has no token counts serves the scenario's whole batch.")
    prefill, decode = prefill or 0, decode or 0
    if not prefill + decode:
        return None, []
    if context_tokens := row.get("context_tokens"):
        requests = row.get("step_batch_size") or decode + bool(prefill)
        return MeanStep(prefill + decode, requests, context_tokens, decode), []
    if prompt:
        context_tokens = prefill + decode * (prompt + output / 2)
        requests = decode + (max(1, prefill / prompt) if prefill else 0)
        return MeanStep(prefill + decode, requests, context_tokens, decode), assumed
    if decode:
        assumed.append("The trace has no context lengths, so reads of the KV cache are left out and bytes/s is low.")
    if prefill:
        assumed.append("The trace has no prompt lengths, so attention over a prompt is left out and FLOP/s is low.")
    return MeanStep(prefill + decode, row.get("step_batch_size") or decode + bool(prefill), None), assumed

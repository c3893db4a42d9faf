"""What the host is doing while the GPU waits, in words, and what to do where no setting addresses it."""

from typing import NamedTuple

from harness.analysis.base import numbers
from harness.analysis.diagnosis.observed import Observed
from harness.analysis.schema.trace import IdleCause

_NOTABLE = 0.1  # of the idle time


class CauseWords(NamedTuple):
    doing: str
    remedy: str  # for `advice.next_step` to fill in


CAUSES: dict[IdleCause, CauseWords] = {
    "between_steps": CauseWords(
        "scheduling or handling outputs",
        "Use a faster CPU core, or do less between steps: detokenizing, logprobs and stop strings cost time for each "
        "request. A larger batch helps only with the part that is not per request.",
    ),
    "prepare": CauseWords(
        "preparing the step's inputs",
        "Use a faster CPU core, or {batch} to share the preparation among more tokens. Faster kernels will not help.",
    ),
    "dispatch": CauseWords(
        "launching kernels one by one",
        "{Batch}, so that each kernel outlasts the next launch, or use a faster CPU core.",
    ),
    "graph_launch": CauseWords(
        "launching CUDA graphs", "{Batch}, so that a graph outlasts the next launch, or use a faster CPU core."
    ),
    "sync": CauseWords(
        "in calls that wait for the GPU",
        "Find the calls that read a result back, such as .item() and .cpu(), in {viewer}, and defer them.",
    ),
}


def main_cause(seen: Observed) -> IdleCause | None:
    """None if most of the wait is unexplained. Only a timed pass can show that a graph's launch is slow untraced."""
    times = {cause: ns for cause, ns in seen.idle_ns.items() if seen.timed or cause != "graph_launch"}
    cause = max(times, key=times.__getitem__, default=None)
    return cause if cause in CAUSES and times[cause] >= _NOTABLE * sum(seen.idle_ns.values()) else None


def wait_sentences(seen: Observed) -> str | None:
    """As in "A decode step takes 3.7 ms. The GPU waits 1.8 ms for the CPU, which is ..."."""
    if not (seen.idle_ns and seen.step_ns and seen.idle_share):
        return None
    step, idle = (numbers.nanoseconds(seen.step_ns * share).text for share in (1, seen.idle_share))
    text = f"A {seen.phase} step takes {step}{'' if seen.timed else ' as traced'}. "
    text += f"{'Each' if seen.gpus > 1 else 'The'} GPU waits {idle}"
    times = {cause: numbers.nanoseconds(ns).text for cause, ns in seen.idle_ns.items()}
    notable = [cause for cause, ns in seen.idle_ns.items() if ns >= _NOTABLE * sum(seen.idle_ns.values())]
    if main_cause(seen):
        named = [cause for cause in notable if cause in CAUSES and (seen.timed or cause != "graph_launch")][:2]
        text += " for the CPU, which is " + " and ".join(f"{CAUSES[cause].doing} ({times[cause]})" for cause in named)
    elif seen.timed or "graph_launch" not in notable:
        text += ", mostly for a cause that the trace does not show"
    if not seen.timed and "graph_launch" in notable:
        text += f"; {times['graph_launch']} is in graph launches, which tracing slows"
    return f"{text}."

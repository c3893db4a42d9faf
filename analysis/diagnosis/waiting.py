"""How long the GPU waits in a step, and what the host is doing meanwhile."""

from harness.analysis.base import numbers
from harness.analysis.diagnosis.observed import ObservedStep
from harness.analysis.schema.trace import IdleCause

SHARED_GPU = "Another process used the GPU, and its time counts as idle."
HOST_IS: dict[IdleCause, str] = {
    "between_steps": "scheduling or handling outputs",
    "prepare": "preparing the step's inputs",
    "dispatch": "launching kernels one by one",
    "graph_launch": "launching CUDA graphs",
    "sync": "in calls that wait for the GPU",
}
_NOTABLE = 0.1  # of the idle time


def main_cause(step: ObservedStep) -> IdleCause | None:
    """None if most of the wait is unexplained."""
    longest = max(_trusted_causes(step), key=step.idle_ns.__getitem__, default=None)
    if longest in HOST_IS and _is_notable(step, longest):
        return longest
    return None


def _trusted_causes(step: ObservedStep) -> list[IdleCause]:
    """Only a timed pass can show that a graph's launch is slow untraced."""
    return [cause for cause in step.idle_ns if step.timed or cause != "graph_launch"]


def _is_notable(step: ObservedStep, cause: IdleCause) -> bool:
    return cause in step.idle_ns and step.idle_ns[cause] >= _NOTABLE * sum(step.idle_ns.values())


def busy_sentence(step: ObservedStep) -> str:
    if step.idle_share is None:
        return ""
    busy_ns = min(step.busy_ns or 0, step.step_ns or 0)
    span = f"{_time(step.step_ns)} {'untraced' if step.timed else 'traced'} step"
    return f"{_the_gpu(step)} works {_time(busy_ns)} of a {span} ({step.idle_share:.0%} idle)."


def wait_sentences(step: ObservedStep) -> str | None:
    """As in "A decode step takes 3.7 ms. The GPU waits 1.8 ms for the CPU, which is ..."."""
    if not (step.idle_ns and step.step_ns and step.idle_share):
        return None
    text = f"A {step.phase} step takes {_time(step.step_ns)}{'' if step.timed else ' as traced'}. "
    text += f"{_the_gpu(step)} waits {_time(step.step_ns * step.idle_share)}"
    slowed_by_tracing = not step.timed and _is_notable(step, "graph_launch")
    if main_cause(step):
        named = [cause for cause in _trusted_causes(step) if cause in HOST_IS and _is_notable(step, cause)]
        doing = [f"{HOST_IS[cause]} ({_time(step.idle_ns[cause])})" for cause in named[:2]]
        text += f" for the CPU, which is {' and '.join(doing)}"
    elif not slowed_by_tracing:
        text += ", mostly for a cause that the trace does not show"
    if slowed_by_tracing:
        text += f"; {_time(step.idle_ns['graph_launch'])} is in graph launches, which tracing slows"
    return f"{text}."


def _the_gpu(step: ObservedStep) -> str:
    return "Each GPU" if step.gpus > 1 else "The GPU"


def _time(time_ns: float | None) -> str:
    return numbers.nanoseconds(time_ns).text

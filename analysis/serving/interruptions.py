"""Where an engine runs prompts in steps of their own, which the requests that are under way sit out."""

import numpy as np
from numpy.typing import NDArray

from harness.analysis.runfolder.steplog_reader import LoggedSteps, Spans
from harness.analysis.trace.arrays import running_total


def prompts_alone(steps: LoggedSteps) -> NDArray[np.bool_]:
    return np.asarray((steps.prefill_tokens > 0) & (steps.decode_tokens == 0))


def after_prompts(steps: LoggedSteps, spans: Spans) -> NDArray[np.bool_]:
    """The spans that go on with a request which kept its place, after steps that held nothing but others' prompts."""
    found = np.zeros(len(spans.request), bool)
    keeps_place = (spans.request[1:] == spans.request[:-1]) & ~spans.preempted[:-1]
    at = np.flatnonzero(keeps_place & (spans.first_step[1:] > spans.end_step[:-1]))
    if len(at):
        other_steps = running_total(~prompts_alone(steps))
        found[at + 1] = other_steps[spans.first_step[at + 1]] == other_steps[spans.end_step[at]]
    return found

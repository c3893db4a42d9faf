"""How each request of a step log went through its steps, and so when it came and how long its answer was."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from harness.analysis.runfolder.steplog_reader import Counts, LoggedRequests, StepLog, UnixNs

_NEVER = np.iinfo(np.int32).max


@dataclass(frozen=True)
class Courses:
    """An entry for each of the log's requests."""

    arrived_ns: UnixNs
    in_a_step: NDArray[np.bool_]
    first_token_step: Counts  # 0 if its prompt was not finished
    last_step: Counts
    output_tokens: Counts
    ends_preempted: NDArray[np.bool_]
    speculative: NDArray[np.bool_]  # some step tried several tokens of it, and the log does not say which held


def courses_of(log: StepLog) -> Courses:
    spans, requests = log.spans, len(log.requests.request_id)
    steps, tokens = spans.end_step - spans.first_step, spans.prefill_tokens + spans.decode_tokens
    unrecorded = ~log.steps.drafting.recorded[spans.first_step] if log.steps.drafting else False

    def least(values: NDArray[np.integer]) -> Counts:
        found = np.full(requests, _NEVER, np.int32)
        np.minimum.at(found, spans.request, values)
        return found

    def most(values: NDArray[np.integer] | NDArray[np.bool_]) -> Counts:
        found = np.zeros(requests, np.int32)
        np.maximum.at(found, spans.request, values)
        return found

    # The step that computes the last of a prompt's tokens also gives the first of the answer.
    prompt_left = log.requests.prompt_tokens[spans.request] - spans.context_tokens
    steps_to_finish = np.maximum(-(-prompt_left // tokens), 1)
    end_step = most(spans.end_step)
    first_step = least(spans.first_step)
    first_token_step = least(np.where(steps_to_finish <= steps, spans.first_step + steps_to_finish - 1, _NEVER))
    in_a_step, answered = first_step != _NEVER, first_token_step != _NEVER
    longest = most(np.rint(spans.context_tokens + steps * spans.growth()).astype(np.int32))
    return Courses(
        arrived_ns=arrivals_ns(log.requests, log.steps.host_start_ns[np.where(in_a_step, first_step, 0)]),
        in_a_step=in_a_step,
        first_token_step=np.where(answered, first_token_step, 0),
        last_step=np.maximum(end_step - 1, 0),
        output_tokens=np.where(answered, longest - log.requests.prompt_tokens + 1, 0),
        ends_preempted=most(spans.preempted & (spans.end_step == end_step[spans.request])) > 0,
        speculative=most(unrecorded & (spans.decode_positions > 1)) > 0,
    )


def arrivals_ns(requests: LoggedRequests, in_step_ns: UnixNs) -> UnixNs:
    """The earliest that is known: at the front end, at the engine, or in a step."""
    at_engine_ns = np.where(requests.queued_ns > 0, requests.queued_ns, in_step_ns)
    return np.asarray(np.where(requests.received_ns > 0, requests.received_ns, at_engine_ns))

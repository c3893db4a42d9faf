"""Infers a batch's steps from its requests' timing. The model runs in a child of the server, and marks none."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from harness.analysis.runfolder.records import Step, phase_of
from harness.engines.ollama.reply import Reply

# Sampling and the hop to the server come after prompt_eval_duration, so the first launch is a little earlier.
_LEAD_NS = 2_000_000
_SAME_STEP_NS = 300_000  # the server stamps the tokens of one step one after another


@dataclass(frozen=True)
class RequestCourse:
    """One request's time on the device: prefill up to its first token, then decode."""

    ready_ns: int  # nothing ran for it before this
    start_ns: int
    first_token_ns: int
    end_ns: int
    prompt_tokens: int
    prefill_tokens: int
    decode_tokens: int
    chunk_times_ns: tuple[int, ...]  # after the first token, in order: the pace of the decode


def course_of(reply: Reply) -> RequestCourse:
    # Text can be held back (half a character, a possible stop word), so the first chunk is only an upper bound.
    end_ns = max(reply.made_ns(reply.chunks[-1]), reply.sent_ns + 2)
    first_ns = min(reply.made_ns(reply.first), end_ns - (reply.figure("eval_duration") or 0))
    first_ns = min(max(first_ns, reply.sent_ns + 1), end_ns - 1)
    ready_ns = min(reply.sent_ns + (reply.figure("load_duration") or 0), first_ns - 1)
    prefill_ns = reply.figure("prompt_eval_duration")
    prompt_tokens = reply.figure("prompt_eval_count") or 0
    text_times_ns = [reply.made_ns(chunk) for chunk in reply.chunks if chunk.text]
    return RequestCourse(
        ready_ns=ready_ns,
        start_ns=max(ready_ns, first_ns - prefill_ns) if prefill_ns else ready_ns,
        first_token_ns=first_ns,
        end_ns=end_ns,
        prompt_tokens=prompt_tokens,
        prefill_tokens=max(prompt_tokens - (reply.figure("prompt_eval_cached_count") or 0), 0),
        decode_tokens=max((reply.figure("eval_count") or 0) - 1, 0),
        chunk_times_ns=tuple(sorted(at for at in text_times_ns if first_ns < at <= end_ns)) or (end_ns,),
    )


def infer_steps(courses: Sequence[RequestCourse]) -> tuple[Step, ...]:
    """One row for each stretch in which the same requests prefill and decode."""
    edges = sorted({at for c in courses for at in (c.start_ns, c.first_token_ns, c.end_ns)})
    if len(courses) > 1:
        apart = [at for at, after in itertools.pairwise(edges[1:]) if after - at > _SAME_STEP_NS]
        edges = [edges[0], *apart, edges[-1]]
    steps: list[Step] = []
    for start_ns, end_ns in itertools.pairwise(edges):
        step = _stretch(courses, start_ns, end_ns)
        follows = bool(steps) and steps[-1].end_ns == start_ns
        if step and follows and step.phase == steps[-1].phase == "prefill":
            steps[-1] = _joined(steps[-1], step)
        elif step:
            steps.append(step)
        elif follows and any(_is_running(c, start_ns, end_ns) for c in courses):  # too short to hold a token
            steps[-1] = replace(steps[-1], end_ns=end_ns)
    if steps:
        ready_ns = min(c.ready_ns for c in courses)
        steps[0] = replace(steps[0], start_ns=max(ready_ns, steps[0].start_ns - _LEAD_NS))
    return tuple(steps)


def _is_running(course: RequestCourse, start_ns: int, end_ns: int) -> bool:
    return course.start_ns <= (start_ns + end_ns) // 2 < course.end_ns


def _stretch(courses: Sequence[RequestCourse], start_ns: int, end_ns: int) -> Step | None:
    active = [c for c in courses if c.start_ns < end_ns and start_ns < c.end_ns]
    prefills = [_prefilled(c, end_ns) - _prefilled(c, start_ns) for c in active]
    decodes = [_decoded(c, end_ns) - _decoded(c, start_ns) for c in active]
    uncounted_prefill = any(start_ns < c.first_token_ns and not c.prefill_tokens for c in active)
    if not (any(prefills) or any(decodes) or uncounted_prefill):
        return None
    context = sum(_context(c, start_ns, end_ns) for c in active)
    return Step(
        phase=phase_of(sum(prefills) or uncounted_prefill, sum(decodes)),
        prefill_tokens=sum(prefills),
        decode_tokens=sum(decodes),
        requests=len(active),
        context_tokens=context,
        start_ns=start_ns,
        end_ns=end_ns,
        inferred=True,
        count=max(1, *decodes),
    )


def _joined(one: Step, other: Step) -> Step:
    tokens = one.prefill_tokens + other.prefill_tokens
    return replace(
        one,
        end_ns=other.end_ns,
        prefill_tokens=tokens,
        requests=max(one.requests, other.requests),
        context_tokens=max(tokens, other.context_tokens),
    )


def _context(course: RequestCourse, start_ns: int, end_ns: int) -> int:
    """The request's mean length after the steps of this stretch."""
    cached = course.prompt_tokens - course.prefill_tokens
    return cached + _prefilled(course, end_ns) + (_decoded(course, start_ns) + _decoded(course, end_ns) + 1) // 2


def _prefilled(course: RequestCourse, at_ns: int) -> int:
    share = (at_ns - course.start_ns) / (course.first_token_ns - course.start_ns)
    return round(course.prefill_tokens * min(max(share, 0), 1))


def _decoded(course: RequestCourse, at_ns: int) -> int:
    """Chunks are not tokens, so they only say what share of the tokens had come."""
    return round(course.decode_tokens * bisect.bisect(course.chunk_times_ns, at_ns) / len(course.chunk_times_ns))


def most_at_once(courses: Sequence[RequestCourse]) -> int:
    """How many requests the server served together. Midpoints are compared, since the edges are not exact."""
    middles = [(c.start_ns + c.end_ns) // 2 for c in courses]
    return max(sum(c.start_ns <= at < c.end_ns for c in courses) for at in middles)

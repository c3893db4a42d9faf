"""Steps inferred from requests' timing."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from harness.engines.ollama.reply import Reply, ReplyChunk
from harness.engines.ollama.steps import course_of, infer_steps, most_at_once
from tests.engines.ollama.conftest import done

MS = 1_000_000


def course(start_ms, prefill_ms, token_times_ms, held_back=0, **changes):
    """A request sent at 0, whose first `held_back` tokens come with a later chunk."""
    first_ms = start_ms + prefill_ms
    times_ms = [first_ms, *token_times_ms]
    figures = {
        "load_duration": 0,
        "prompt_eval_duration": prefill_ms * MS,
        "eval_count": len(times_ms),
        "eval_duration": (times_ms[-1] - first_ms) * MS or None,
    }
    chunks = [ReplyChunk(at * MS, {"response": "x"}) for at in times_ms[held_back:]]
    return course_of(Reply("", 0, [*chunks, ReplyChunk(times_ms[-1] * MS, done(**figures | changes))]))


def shown(steps):
    return [(s.phase, s.prefill_tokens, s.decode_tokens, s.count, s.start_ns // MS, s.end_ns // MS) for s in steps]


def test_one_request_is_a_prefill_and_one_row_for_its_decode_steps():
    steps = infer_steps([course(10, 40, [60, 70, 80])])
    assert shown(steps) == [("prefill", 20, 0, 1, 8, 50), ("decode", 0, 3, 3, 50, 80)]
    assert [step.context_tokens for step in steps] == [20, 22]
    assert all(step.inferred for step in steps)


def test_text_that_is_held_back_does_not_move_the_first_token():
    assert shown(infer_steps([course(0, 50, [60, 70, 80], held_back=2)]))[1] == ("decode", 0, 3, 3, 50, 80)


def test_a_prefill_during_another_requests_decode_is_mixed():
    courses = [course(0, 50, [100, 110, 120]), course(50, 50, [110, 120])]
    assert shown(infer_steps(courses)) == [
        ("prefill", 20, 0, 1, 0, 50),
        ("mixed", 20, 1, 1, 50, 100),
        ("decode", 0, 4, 2, 100, 120),
    ]
    assert most_at_once(courses) == 2


def test_queued_requests_follow_each_other():
    courses = [course(0, 50, [60]), course(61, 50, [121])]
    assert [step.phase for step in infer_steps(courses)] == ["prefill", "decode"] * 2
    assert most_at_once(courses) == 1


def test_cached_tokens_are_not_prefilled_and_an_uncounted_prefill_is_still_one():
    cached = infer_steps([course(0, 50, [], prompt_eval_cached_count=15)])
    assert [(step.prefill_tokens, step.context_tokens) for step in cached] == [(5, 20)]
    assert [step.phase for step in infer_steps([course(0, 50, [60], prompt_eval_count=None)])] == ["prefill", "decode"]


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(1, 50), st.lists(st.integers(0, 9))), min_size=1, max_size=8))
def test_rows_never_overlap_and_hold_every_token_once(requests):
    courses = [
        course(start, prefill, [start + prefill + at for at in itertools.accumulate(gaps)])
        for start, prefill, gaps in requests
    ]
    steps = infer_steps(courses)
    assert sum(step.prefill_tokens for step in steps) == 20 * len(requests)
    assert sum(step.decode_tokens for step in steps) == sum(len(gaps) for _, _, gaps in requests)
    assert all(step.start_ns < step.end_ns for step in steps)
    assert all(one.end_ns <= other.start_ns for one, other in itertools.pairwise(steps))

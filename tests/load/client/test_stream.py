"""Streams as servers write them."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.analysis.runfolder.load_requests import CHUNK
from harness.load.client.stream import Answer

DONE = b"data: [DONE]\n\n"


def event(choice=None, tokens=None, **more):
    usage = {"usage": {"prompt_tokens": 9, "completion_tokens": tokens}} if tokens is not None else {}
    whole = {"choices": [choice] if choice else [], **usage, **more}
    return f"data: {json.dumps(whole, ensure_ascii=False)}\n\n".encode()


def read(*pieces, asked=20):
    """The pieces come 1 ms apart."""
    answer = Answer(asked)
    for number, piece in enumerate(pieces):
        answer.feed(piece, number * 10**6)
    answer.end()
    return answer


def chunks(answer):
    packed, _, spread = answer.packed_chunks(answer.counted_output_tokens)
    return np.frombuffer(packed, CHUNK).tolist(), spread


A = event({"text": "a"})


@pytest.mark.parametrize(
    "delta", [{"content": "a"}, {"reasoning": "a"}, {"reasoning_content": "a"}, {"tool_calls": [{}]}]
)
def test_the_first_token_is_the_first_with_any_output(delta):
    role, end = event({"delta": {"role": "assistant", "content": ""}}), event({"delta": {}, "finish_reason": "stop"}, 1)
    answer = read(b": ping\n\n", role, event({"delta": delta}), end, DONE)
    assert (answer.times_ns, answer.failure) == ([2 * 10**6], None)


def test_a_role_is_no_token_even_with_a_count():
    role, word = event({"delta": {"role": "assistant"}}, 2), event({"delta": {"content": "a"}}, 2)
    answer = read(role, word, word, DONE)
    assert (answer.times_ns[0], chunks(answer)) == (10**6, ([(0, 1), (1000, 1)], False))


@pytest.mark.parametrize(("reason", "tokens"), [("length", 20), ("stop", 3)])
def test_with_no_count_an_answer_at_its_limit_has_the_tokens_asked_for(reason, tokens):
    assert read(A, A, event({"text": "a", "finish_reason": reason})).output_tokens == tokens


@pytest.mark.parametrize(("asked", "failure"), [(3, None), (4, "cut")])
def test_a_whole_answer_needs_no_end_mark(asked, failure):
    assert read(A, A, A, asked=asked).failure == failure


def test_a_count_on_each_chunk_gives_its_tokens_even_without_text():
    answer = read(event({"text": "a"}, 1), event({"text": ""}, 2), event({"text": "bcd"}, 5), event(None, 5), DONE)
    assert chunks(answer) == ([(0, 1), (1000, 1), (1000, 3)], False)


def test_a_count_at_the_end_is_spread_over_the_chunks():
    assert chunks(read(A, A, A, event({"text": "", "finish_reason": "length"}, 6))) == (
        [(0, 2), *[(1000, 2)] * 2],
        True,
    )


@given(st.lists(st.integers(0, 300)), st.sampled_from([b"\n", b"\r\n", b"\r"]))
def test_it_does_not_matter_where_packets_or_lines_end(cuts, line_end):
    whole = (b": hi\n\nevent: message\n" + event({"text": "é\u2028"}) * 3 + event(None, 3) + DONE).replace(
        b"\n", line_end
    )
    edges = sorted({0, *cuts, len(whole)})
    answer = read(*(whole[start:end] for start, end in zip(edges, edges[1:], strict=False)))  # noqa: RUF007
    assert (len(answer.times_ns), answer.counted_output_tokens, answer.failure) == (3, 3, None)


@pytest.mark.parametrize(
    "odd",
    [
        b'data:{"choices":[{"text":"\xff"}]}\n\n',
        b'data: {"choices":[{"text":"\\ud83d"}]}\n\n',
        b'data: {"choices":\ndata: [{"text":"a"}]}\n\n',
    ],
)
def test_odd_but_readable_events_are_tokens(odd):
    answer = read(odd, A, DONE)
    assert (len(answer.times_ns), answer.failure) == (2, None)


@pytest.mark.parametrize(
    ("pieces", "failure", "words"),
    [
        ([A, b'data: {"error": {"message": "no memory"}}\n\n', DONE], "stream_error", "no memory"),
        ([A, b'data: {"object": "error", "message": "no memory"}\n\n', DONE], "stream_error", "no memory"),
        ([A, b'error: {"message": "no memory"}\n\n'], "stream_error", "no memory"),
        ([A, event({"text": "", "finish_reason": "abort"}), DONE], "stream_error", "abort"),
        ([A, b"data: {oops\n\n", A, DONE], "stream_error", "oops"),
        ([b'{"choices": [{"text": "a"}]}'], "stream_error", "no event stream"),
        ([A, A[:20]], "cut", "ended before"),
        ([DONE], "empty", "no token"),
    ],
)
def test_failures_are_named(pieces, failure, words):
    answer = read(*pieces)
    assert answer.failure == failure
    assert words in answer.error

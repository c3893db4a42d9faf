"""How many processes send a load."""

import pytest

from harness.load.client import pool
from harness.load.client.pool import ProcessCount


@pytest.fixture(autouse=True)
def _eight_at_most(monkeypatch):
    monkeypatch.setattr(pool, "_most_processes", lambda: 8)


def count_for(fixed=None, rate=None, concurrency=None):
    count = ProcessCount(fixed)
    count.expect({"rate": rate, "concurrency": concurrency})
    return count


def test_a_large_load_starts_with_more_unless_their_number_is_fixed():
    assert [count_for(concurrency=streams).value for streams in (256, 5000, 100_000)] == [1, 3, 8]
    assert (count_for(rate=1000).value, count_for(fixed=2, rate=10_000).value, count_for(fixed=20).value) == (2, 2, 20)


@pytest.mark.parametrize(
    ("given", "busy", "cpu_share", "elapsed_s", "grows"),
    [
        ({}, 1, 0.9, 30, True),
        ({}, 1, 0.5, 30, False),
        ({}, 1, 0.9, 0.5, False),
        ({"fixed": 1}, 1, 0.9, 30, False),
        ({"rate": 1000}, 1, 0.9, 30, False),  # one of the two had no request
        ({"rate": 10_000}, 8, 0.9, 30, False),
    ],
)
def test_more_are_added_only_where_they_would_help(given, busy, cpu_share, elapsed_s, grows):
    assert count_for(**given).should_grow({"processes": busy, "cpu_share": cpu_share}, elapsed_s) == grows

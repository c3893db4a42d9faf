"""What the findings say of a capacity that no load reached."""

import pytest

import harness
from tests.loads import entry, request, write_load


@pytest.mark.parametrize(("every", "ending"), [(60, "is about that or below."), (5, "is below that.")])
def test_a_miss_that_chance_explains_does_not_put_the_capacity_below_it(tmp_path, every, ending):
    """One request in `every` is slow."""
    ttfts_ms = [80 if number % every == 0 else 10 for number in range(300)]
    requests = [request(at, 100 * at, 100 * at + ttft, 100 * at + ttft + 5) for at, ttft in enumerate(ttfts_ms)]
    summary = harness.analyze(write_load(tmp_path, requests, [entry(0, 10)]), slo="ttft=50").summary
    answer = summary["findings"]["headlines"][0]
    assert answer.endswith(f"Its capacity {ending}")
    assert ("narrowly" in answer) == (every == 60)

"""The search for a capacity ends where the analysis then reports it."""

from hypothesis import given
from hypothesis import strategies as st

from harness.analysis.serving.capacity import RateOutcome, capacity
from harness.load.capacity import MOST_PROBES, bracket, next_rate


def searched(server, first=()):
    outcomes = list(first)
    while rate := next_rate(outcomes):
        assert rate not in [each.rate for each in outcomes]
        outcomes.append(server(rate))
        assert len(outcomes) - len(first) <= MOST_PROBES
    return outcomes


@given(st.floats(0.2, 5000))
def test_the_search_brackets_any_capacity_within_a_tenth(truth):
    outcomes = searched(lambda rate: RateOutcome(rate, rate <= truth, False))
    found = capacity(outcomes)
    assert found["rate"] <= truth < found["next_rate"] <= 1.1 * found["rate"]
    assert bracket(outcomes) == (found["rate"], found["next_rate"])


def test_a_rate_that_met_the_slo_above_a_miss_counts_for_neither():
    first = [RateOutcome(5, True, False), RateOutcome(40, False, False), RateOutcome(80, True, False)]
    assert capacity(first) == {"rate": 5, "next_rate": 40}
    assert 27 < capacity(searched(lambda rate: RateOutcome(rate, rate <= 30, False), first))["rate"] <= 30


def test_a_slow_client_ends_the_search_and_is_not_held_against_the_server():
    found = capacity(searched(lambda rate: RateOutcome(rate, rate <= 100, rate > 100)))
    assert 90 < found["rate"] <= 100 and found["next_rate"] is None


def test_the_search_goes_on_above_a_rate_that_only_the_client_missed():
    assert next_rate([RateOutcome(40, False, True), RateOutcome(80, True, False)]) == 160

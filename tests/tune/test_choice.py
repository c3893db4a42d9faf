"""The front, from given figures."""

import pytest

from harness.analysis.tuning.choice import mark


@pytest.mark.parametrize(("tpot_ms", "on_front"), [(10.0, False), (9.95, False), (9.0, True)])
def test_only_a_real_lead_keeps_a_far_slower_trial_on_the_front(tpot_ms, on_front):
    trials = [
        {"status": "done", "hardware": "a", "figures": {"ttft": a, "tpot": b, "tokens_per_s": c, "j_per_token": None}}
        for a, b, c in ((100, 10.0, 400), (700, tpot_ms, 100))
    ]
    mark(trials)
    assert [trial["pareto"] for trial in trials] == [True, on_front]

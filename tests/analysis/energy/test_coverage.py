"""A quick, seeded cut of scripts/bench/energy_coverage.py."""

import pytest

from scripts.bench.energy_coverage import SENSORS, WORKLOADS, coverage, trials

SHORT = ["short prefill, then decode", "short prefill beside idle", "five short prefills alone", "host-bound decode"]


@pytest.mark.parametrize("sensor", SENSORS)
def test_the_interval_holds_the_truth(sensor):
    outcomes = [one for seed, name in enumerate(SHORT) for one in trials(WORKLOADS[name], SENSORS[sensor], 5, seed)]
    assert coverage(outcomes) >= 0.9


@pytest.mark.parametrize("sensor", ["buffered", "buffered, lagging", "buffered, noisy"])
def test_an_interleaved_prefill_is_within_15_percent(sensor):
    outcomes = trials(WORKLOADS["interleaved"], SENSORS[sensor], 5, 0)
    assert coverage(outcomes) >= 0.9
    assert max(one.half_width for one in outcomes) < 0.15
    assert max(abs(one.error) for one in outcomes) < 0.08

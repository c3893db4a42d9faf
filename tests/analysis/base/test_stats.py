import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from harness.analysis.base.stats import over_requests, student_95, student_p


@given(st.lists(st.lists(st.floats(0, 1e6), min_size=1, max_size=5), min_size=2, max_size=5))
def test_statistics_agree_with_numpy(repeats):
    found, values = over_requests([[*repeat, None] for repeat in repeats]), np.concatenate(repeats)
    assert found["n"] == len(values)
    assert [found["median"], found["p90"]] == pytest.approx(np.percentile(values, [50, 90]), abs=1e-6)
    assert found["spread"] == pytest.approx(np.std([np.mean(repeat) for repeat in repeats], ddof=1), abs=1e-6)


@pytest.mark.parametrize("degrees", [1, 1.5, 2, 4, 9.3, 30, 199, 1e3, 1e4, 1e6])
def test_students_t_agrees_with_scipy(degrees):
    assert student_95(degrees) == pytest.approx(special.stdtrit(degrees, 0.975), rel=1e-8)
    for t in (0, 1e-6, 0.5, -1.7, 1.74, 1.96, 3, 12, 30, 1e9, 1e200):
        assert student_p(t, degrees) == pytest.approx(2 * special.stdtr(degrees, -abs(t)), rel=1e-7, abs=1e-150)

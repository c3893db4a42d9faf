import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.analysis.base.stats import over_requests


@given(st.lists(st.lists(st.floats(0, 1e6), min_size=1, max_size=5), min_size=2, max_size=5))
def test_statistics_agree_with_numpy(repeats):
    found, values = over_requests([[*repeat, None] for repeat in repeats]), np.concatenate(repeats)
    assert found["n"] == len(values)
    assert [found["median"], found["p90"]] == pytest.approx(np.percentile(values, [50, 90]), abs=1e-6)
    assert found["spread"] == pytest.approx(np.std([np.mean(repeat) for repeat in repeats], ddof=1), abs=1e-6)

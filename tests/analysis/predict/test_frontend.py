from dataclasses import replace

import numpy as np
import pytest

from harness.analysis.predict.model import fit_model
from harness.analysis.predict.planned import simulate_as_served


def test_a_busy_front_end_is_fitted_without_a_clients_times_as_in_a_watch(small):
    """It hands requests over in bunches, which share their slow steps. Left out, that nearly doubles this TPOT."""
    [load] = (one for one in small.samples.loads if one.name == "rate 80")
    [measured] = (one for one in small.serving.loads if one.row["name"] == load.name)
    unseen_s = np.zeros(len(load.requests.queued_s))
    requests = replace(load.requests, planned_s=load.requests.received_s, first_back_s=unseen_s, last_back_s=unseen_s)
    model = fit_model([replace(small.samples, loads=[replace(load, requests=requests)])])
    predicted_ms = np.nanmedian(simulate_as_served(model, measured, None).latencies.tpot_ms)
    assert predicted_ms == pytest.approx(np.nanmedian(measured.requests.latencies.tpot_ms), rel=0.15)

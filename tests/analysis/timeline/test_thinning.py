"""What the page draws on a time axis."""

from collections import Counter

import numpy as np
import pytest

from harness.analysis.evidence.inputs import find_inputs
from harness.analysis.evidence.options import Options
from harness.analysis.evidence.reading import read_evidence
from harness.analysis.timeline import thinning


def evidence_of(path):
    return read_evidence(find_inputs([path], Options()))


def test_power_lines_up_with_the_phases_in_both_passes(pristine):
    drawn = thinning.timelines(evidence_of(pristine))
    assert [each["title"] for each in drawn] == ["Timed pass", "Traced pass"]
    for each in drawn:
        power = each["tracks"][0]
        assert [track["quantity"] for track in each["tracks"]] == ["power_w", "gpu_clock_mhz", "mem_clock_mhz"]
        peak_s = power["time_s"][np.argmax(power["values"])] - 0.01
        assert any(band["start_s"] <= peak_s <= band["end_s"] for band in each["bands"] if band["phase"] != "decode")


@pytest.mark.parametrize("most_bands", [40, 12])  # runs of like steps fit in the first, but not in the second
def test_a_thinned_timeline_keeps_every_step_and_the_peaks(pristine, monkeypatch, most_bands):
    def steps(drawn):
        return Counter(band["phase"] for band in drawn["bands"] for _ in range(band["steps"]))

    evidence = evidence_of(pristine)
    whole = thinning.timelines(evidence)
    monkeypatch.setattr(thinning, "MOST_BANDS", most_bands)
    monkeypatch.setattr(thinning, "MOST_POINTS", 30)
    for full, thin in zip(whole, thinning.timelines(evidence), strict=True):
        assert len(thin["bands"]) <= most_bands < len(full["bands"])
        assert steps(thin) == steps(full)
        assert sum(len(track["values"]) for track in thin["tracks"]) <= 30
        assert max(thin["tracks"][0]["values"]) == max(full["tracks"][0]["values"])

"""What a load run is asked to do."""

import math
from pathlib import Path

import pytest

from harness.analysis.base.errors import UsageError
from harness.analysis.schema.serving import Slo
from harness.analysis.traffic.lengths import Lengths
from harness.load.settings import LoadSettings


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"rates": (math.nan,)}, "--rate cannot be nan"),
        ({"rates": (1e6,), "duration_s": 1e3}, "over 20,000,000"),
        ({"rates": (1,), "concurrencies": (1,)}, "two kinds"),
        ({"prompt_tokens": (Lengths(9, 3),)}, "cannot be 9-3"),
        ({"rates": (1, 2, 3), "output_tokens": (Lengths(1, 1),) * 2}, "lists 2 lengths"),
        ({"find_capacity": True}, "needs an SLO"),
        ({"replay": Path("a"), "burstiness": 2}, "gives the arrival times"),
        ({"replay": Path("a"), "output_tokens": (Lengths(1, 1),)}, "gives the lengths"),
        ({"timeout_s": 0}, "--timeout cannot be 0"),
        ({"nsys": True}, "harness starts"),
    ],
)
def test_wrong_settings_are_refused(settings, words):
    with pytest.raises(UsageError, match=words):
        LoadSettings("localhost", **settings)


def test_recorded_settings_read_back():
    settings = LoadSettings(command=("serve", "{port}"), rates=(2.5,), slo=Slo(ttft_ms=9)).with_defaults()
    assert LoadSettings.from_recorded(settings.recorded()) == settings

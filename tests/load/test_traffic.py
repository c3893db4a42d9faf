"""Arrivals, the capacity search, addresses and settings: all that needs no server."""

import math

import numpy as np
import pytest

from harness.analysis.base.errors import UsageError
from harness.analysis.schema.serving import Slo
from harness.load.address import ServerAddress
from harness.load.settings import LoadSettings
from harness.load.traffic import Lengths, Mix, closed_loop, open_loop

MIX = Mix(Lengths(10, 20), Lengths(5, 5), seed=1)


@pytest.mark.parametrize(("burstiness", "variation"), [(1, 1), (0.25, 2), (math.inf, 0)])
def test_arrivals_have_their_rate_and_burstiness(burstiness, variation):
    gaps = np.diff(open_loop(MIX, 50, burstiness, 200, None).times_s)
    assert len(gaps) + 1 == 10_000
    assert gaps.mean() == pytest.approx(0.02, rel=0.01)
    assert gaps.std() / gaps.mean() == pytest.approx(variation, abs=0.1)


def test_the_parts_of_a_load_are_the_whole():
    whole = open_loop(MIX, 10, 1, None, 10)

    def requests(traffic):
        return [(number, traffic.times_s[at], traffic.shape(at)) for at, number in enumerate(traffic.numbers)]

    assert sorted(one for part in whole.split(3) for one in requests(part)) == requests(whole)
    assert [part.concurrency for part in closed_loop(MIX, 5, 1, None).split(3)] == [2, 2, 1]


@pytest.mark.parametrize(
    ("url", "api", "endpoint"),
    [
        ("localhost:8000", "http://localhost:8000/v1", None),
        (" http://localhost:8000/v1/ ", "http://localhost:8000/v1", None),
        ("https://me:word@localhost/a/v1/chat/completions", "https://localhost/a/v1", "chat"),
        ("http://[::1]:80/v1beta/openai", "http://[::1]:80/v1beta/openai", None),
    ],
)
def test_urls_as_people_write_them(url, api, endpoint):
    assert (ServerAddress.parse(url).api, ServerAddress.parse(url).endpoint) == (api, endpoint)


@pytest.mark.parametrize("url", ["ftp://localhost", "http://", "localhost:port", "http://localhost?key=1"])
def test_what_is_no_url_is_refused(url):
    with pytest.raises(UsageError):
        ServerAddress.parse(url)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"rates": (math.nan,)}, "--rate cannot be nan"),
        ({"rates": (1e6,), "duration_s": 1e3}, "over 20,000,000"),
        ({"rates": (1,), "concurrencies": (1,)}, "two kinds"),
        ({"prompt_tokens": (Lengths(9, 3),)}, "cannot be 9-3"),
        ({"rates": (1, 2, 3), "output_tokens": (Lengths(1, 1),) * 2}, "lists 2 lengths"),
        ({"find_capacity": True}, "needs an SLO"),
        ({"nsys": True}, "harness starts"),
    ],
)
def test_wrong_settings_are_refused(settings, words):
    with pytest.raises(UsageError, match=words):
        LoadSettings("localhost", **settings)


def test_recorded_settings_read_back():
    settings = LoadSettings(command=("serve", "{port}"), rates=(2.5,), slo=Slo(ttft_ms=9)).with_defaults()
    assert LoadSettings.from_recorded(settings.recorded()) == settings

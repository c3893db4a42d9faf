"""The traffic that settings give, with no server and nothing of the capture side."""

import math

import numpy as np
import pytest

from harness.analysis.traffic.arrivals import closed_loop, open_loop
from harness.analysis.traffic.conversations import context_tokens
from harness.analysis.traffic.lengths import Lengths, Mix, Shape
from harness.analysis.traffic.settings import TrafficSettings
from harness.analysis.traffic.source import traffic_source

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


def entry(number=0, rate=None, concurrency=None):
    return {"load": number, "rate": rate, "concurrency": concurrency, "speed": None, "seed": None, "duration_s": None}


def test_a_seed_gives_the_traffic_that_stored_runs_were_sent():
    settings = TrafficSettings(rates=(2,), requests=3, seed=7, burstiness=0.5, prompt_tokens=(Lengths(100, 900),))
    traffic = traffic_source(settings).timed(entry(rate=2))
    assert list(traffic.times_s) == pytest.approx([0.0, 0.19282983, 0.97195493])
    assert [traffic.shape(place) for place in range(3)] == [Shape(tokens, 128) for tokens in (830, 900, 146)]


def test_each_load_has_its_own_lengths_in_every_stage():
    source = traffic_source(TrafficSettings(concurrencies=(1, 8), output_tokens=(Lengths(5, 5), Lengths(9, 9))))
    second = entry(1, concurrency=8)
    stages = source.warmup(second), source.timed(second), source.lasting(second, 60)
    assert [(stage.shape(0), stage.concurrency) for stage in stages] == [(Shape(512, 9), n) for n in (4, 8, 8)]
    assert context_tokens(source.longest()) == 521


def test_a_short_replay_starts_again_without_its_shared_prefixes(tmp_path):
    rows = (f'{{"timestamp": {at}, "input_length": 9, "output_length": 2, "hash_ids": [1]}}' for at in (0, 2000))
    (tmp_path / "replay").write_text("\n".join(rows))
    traffic = traffic_source(TrafficSettings(replay=tmp_path / "replay")).lasting(entry(), 5)
    assert list(traffic.times_s) == [0, 2, 3, 5]
    assert [shape.blocks for shape in traffic.shapes] == [(1,), (1,), (), ()]

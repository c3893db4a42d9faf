"""Conversations in a prediction: their timing, their hits, and where a router sends them."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import harness
from harness.analysis.base.errors import UsageError
from harness.analysis.predict.changes import with_changes
from harness.analysis.predict.planned import planned_traffic
from harness.analysis.predict.simulation import simulate
from harness.analysis.traffic.arrivals import closed_loop, open_loop
from harness.analysis.traffic.lengths import Lengths, Mix, Seconds
from tests.analysis.predict.conftest import as_run, fitted
from tests.conftest import unpack_run

TALK = Mix(Lengths(100, 300), Lengths(40, 120), 0, Lengths(2, 5), Seconds(0.5, 0.5), prefix_tokens=320)
ASKED = {"turns": 4, "think_time": (1, 3), "prompt_tokens": 400, "output_tokens": 100, "shared_prefix": 1000}


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    """Llama 3 3B with a cache of 26,144 tokens, which hit 52% where 77% was possible."""
    folder = unpack_run("vllm-chats", tmp_path_factory.mktemp("runs"))
    shutil.copy(Path(__file__).parents[2] / "data/chats.jsonl", folder.parent)
    return folder


def load_of(folder, **asked):
    [load] = harness.predict(folder, **asked).summary["loads"]
    return load


def later_turns(requests):
    """Their places, and those of the turns before them."""
    order = np.lexsort((requests.turn, requests.conversation))
    is_later = requests.turn[order][1:] > 1
    return order[1:][is_later], order[:-1][is_later]


@pytest.mark.parametrize("router", ["round-robin", "least-loaded", "sticky"])
@pytest.mark.parametrize("traffic", [open_loop(TALK, 6, 1, None, 60), closed_loop(TALK, 7, None, 60)])
def test_a_turn_comes_its_think_time_after_the_answer_before_it(large, traffic, router):
    requests = simulate(large.model, traffic, replicas=3, router=router).requests
    later, before = later_turns(requests)
    assert len(later) == sum(len(traffic.shape(place).later) for place in traffic.numbers)
    assert requests.planned_s[later] == pytest.approx(requests.last_s[before] + 0.5)
    assert (np.diff(requests.planned_s) >= 0).all()
    assert (requests.queued_s > requests.planned_s).all()
    assert (requests.reuses[later] == before).all()
    history = (requests.prompt_tokens + requests.output_tokens)[before]
    assert (requests.reusable_tokens[later] == history).all()
    stayed = requests.replica[later] == requests.replica[before]
    assert stayed.all() == (router == "sticky")
    assert ((requests.cached_tokens[later] == (history - 1) // 16 * 16) >= stayed).all()


def test_a_closed_loop_has_as_many_conversations_open_as_it_has_streams(large):
    requests = simulate(large.model, closed_loop(TALK, 5, None, 40)).requests
    ends_s = np.sort(requests.last_s[requests.turn == requests.turns])
    assert requests.openings_s[5:] == pytest.approx(ends_s[:-5])


def test_a_runs_own_conversations_come_from_its_record(large):
    small_cache = replace(large.model.settings, cache_blocks=800)
    first = simulate(large.model, open_loop(TALK, 6, 1, None, 80), small_cache, keep_steps=True)
    [load] = fitted(as_run(first)).serving.loads
    again = simulate(large.model, planned_traffic(load), small_cache).requests
    assert first.requests.cached_tokens.sum() < 0.9 * first.requests.reusable_tokens.sum()
    assert again.cached_tokens.sum() == pytest.approx(first.requests.cached_tokens.sum(), rel=0.02)
    assert again.reusable_tokens.sum() == first.requests.reusable_tokens.sum()
    assert again.last_s.max() == pytest.approx(first.duration_s, rel=0.01)


def test_answers_that_come_back_as_other_tokens_are_not_predicted_to_hit(large):
    traffic = open_loop(TALK, 4, 1, None, 40)
    real = simulate(replace(large.model, reused_answer_share=0), traffic, keep_steps=True)
    model = fitted(as_run(real)).model
    assert model.reused_answer_share == 0
    requests = simulate(model, traffic).requests
    later, before = later_turns(requests)
    assert (requests.cached_tokens[later] == requests.prompt_tokens[before] // 16 * 16).all()
    assert fitted(as_run(simulate(large.model, traffic, keep_steps=True))).model.reused_answer_share == 1


def test_a_history_that_outgrows_the_context_is_named(large):
    with pytest.raises(UsageError, match=r"Turn \d of a conversation has .* the server takes 900"):
        simulate(
            large.model, open_loop(TALK, 6, 1, None, 60), with_changes(large.model.settings, {"max-model-len": 900})
        )


def test_the_measured_hits_are_predicted_and_a_larger_cache_gets_the_rest(chats):
    [measured] = harness.analyze(chats).summary["loads"]
    assert load_of(chats)["cached_share"] == pytest.approx(measured["cached_share"], abs=0.03)
    larger = load_of(chats, settings={"kv-cache-memory-bytes": 8 * 10**9})
    assert larger["cached_share"] == pytest.approx(measured["cache"]["reusable_share"])
    assert larger["energy_j"] < measured["energy_j"]


def test_the_few_short_steps_of_resumed_requests_leave_a_figure(chats):
    summary = harness.predict(chats, speed=2).summary
    assert summary["loads"][0]["steps"]["preemptions"]
    assert "a few steps in piecewise CUDA graphs" in summary["prediction"]["beyond_measured"]


def test_a_sticky_router_follows_a_files_prefixes(chats):
    in_turn, sticky = (load_of(chats, replicas=2, router=router)["cache"] for router in ("round-robin", "sticky"))
    assert in_turn["other_replica_tokens"] > 20 * sticky["other_replica_tokens"]
    assert sticky["hit_tokens"] > 1.2 * in_turn["hit_tokens"]
    assert in_turn["lost_ms"] > 0


def test_made_up_conversations_are_analyzed_and_saved_like_measured_ones(chats, tmp_path):
    summary = harness.predict(chats, rate=4, conversations=40, replicas=2, output=tmp_path / "out", **ASKED).summary
    [load] = summary["loads"]
    assert (load["sent"], load["conversations"]["started"], load["conversations"]["completed"]) == (160, 40, 40)
    assert load["cache"]["other_replica_tokens"] > 0
    assert harness.analyze(tmp_path / "out").summary == summary


def test_a_sticky_router_needs_fewer_replicas(chats):
    asked = {"rate": 12, "conversations": 150, "slo": "ttft=150,tpot=8", "find_replicas": True, **ASKED}
    asked |= {"prompt_tokens": 1000, "settings": {"kv-cache-memory-bytes": 20 * 10**9}}
    in_turn, sticky = (
        harness.predict(chats, router=router, **asked).summary["sizing"]["replicas"]
        for router in ("round-robin", "sticky")
    )
    assert 1 < sticky < in_turn

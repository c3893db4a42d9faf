"""The sizes that reuses need, against counting every token."""

import numpy as np
import pytest

from harness.analysis.serving.cache.distances import reuses_in
from harness.analysis.serving.cache.overtaking import Reusable, Service, as_served
from harness.analysis.serving.cache.tree import NOBODY, SharedText


def random_texts(rng, count):
    """Each begins with a part of any earlier one. A token is named by the request that first had it, and its place."""
    texts, reuses, reusable = [], [], []
    for number in range(count):
        parent = int(rng.integers(number)) if number and rng.random() < 0.9 else NOBODY
        shared = texts[parent][: rng.integers(1, len(texts[parent]) + 8)] if parent != NOBODY else []
        texts.append(shared + [(number, len(shared) + at) for at in range(rng.integers(1, 9))])
        reuses.append(parent)
        reusable.append(len(shared))
    return texts, np.array(reuses), np.array(reusable)


def hits_in_a_plain_cache(texts, size):
    cache, hits = {}, 0
    for text in texts:
        hits += next((at for at, token in enumerate(text) if token not in cache), len(text))
        for token in reversed(text):
            cache.pop(token, None)
            cache[token] = None
        cache = dict.fromkeys(list(cache)[-size:])
    return hits


@pytest.mark.parametrize("seed", range(20))
def test_every_size_hits_as_a_cache_of_that_size_does_in_any_order_and_on_any_share_of_the_requests(seed):
    rng = np.random.default_rng(seed)
    texts, reuses, reusable = random_texts(rng, 80)
    tokens = np.array(list(map(len, texts)))
    served = rng.permutation(80)[:50] if seed % 2 else np.arange(80)
    start_s = np.arange(len(served), dtype=float)

    found = reuses_in(SharedText.of(reuses, reusable, tokens).uses(served), start_s, start_s + 0.5, tokens[served])

    for size in (3, 10, 25, 60, 150, 1000):
        assert found.hit_tokens(size) == hits_in_a_plain_cache([texts[at] for at in served], size)


@pytest.mark.parametrize("evidence", ["hits", "clock"])
@pytest.mark.parametrize("seed", range(20))
def test_requests_that_waited_together_reuse_what_those_served_before_them_had(seed, evidence):
    rng = np.random.default_rng(seed)
    texts, reuses, reusable = random_texts(rng, 60)
    seen, hits, order = set(), np.zeros(60, int), rng.permutation(60)
    for at in order:
        hits[at] = len(seen.intersection(texts[at]))
        seen.update(texts[at])
    first_s = 100.0 + (np.argsort(order) if evidence == "clock" else rng.permutation(60))

    found = as_served(Reusable(reusable, reuses), Service(np.arange(60.0), first_s, hits * (evidence == "hits")))

    assert found.reusable_tokens.tolist() == hits.tolist()
    for text, tokens, holder in zip(texts, found.reusable_tokens, found.reuses, strict=True):
        assert text[:tokens] == texts[holder][:tokens]
    assert SharedText.of(
        found.reuses, found.reusable_tokens, np.array(list(map(len, texts)))
    ).shared_tokens.sum() == sum(hits)


@pytest.mark.parametrize("seed", range(20))
def test_nothing_is_reused_of_requests_that_were_never_answered(seed):
    rng = np.random.default_rng(seed)
    texts, reuses, reusable = random_texts(rng, 60)
    seen, hits, first_s, answered = set(), np.zeros(60, int), np.full(60, np.inf), rng.permutation(60)[:40]
    for turn, at in enumerate(answered):
        hits[at], first_s[at] = len(seen.intersection(texts[at])), 100 + turn
        seen.update(texts[at])

    found = as_served(Reusable(reusable, reuses), Service(np.arange(60.0), first_s, hits))

    assert found.reusable_tokens[answered].tolist() == hits[answered].tolist()


def test_a_request_that_runs_meanwhile_takes_room_and_its_shared_start_counts_once():
    tokens = np.array([100, 500, 150])  # the second shares 20 with the first, and the third all 100
    text = SharedText.of(np.array([NOBODY, 0, 0]), np.array([0, 20, 100]), tokens)

    found = reuses_in(text.uses(np.arange(3)), np.array([0.0, 1, 5]), np.array([2.0, 9, 6]), tokens)

    assert found.size_for(1.0) == 100 + 480


def test_pointers_that_go_round_in_a_circle_share_nothing():
    tokens = np.full(3, 50)
    text = SharedText.of(np.array([1, 2, 0]), np.full(3, 10), tokens)
    assert (text.parent == NOBODY).all()

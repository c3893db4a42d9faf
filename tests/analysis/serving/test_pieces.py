"""Streams whose every chunk's time is made up: which show their TPOT, and whether their work was done."""

import numpy as np
import pytest

import harness
from harness.analysis.runfolder.load_requests import CHUNK, append_requests
from tests.loads import entry, request, write_load, write_manifest

STEADY = [(20, 1)] * 39


def pieces(*sizes, token_ms=20):
    """The chunks after the first, as (gap in ms, tokens), where so many single tokens come at a time."""
    return [(0.02 if place else size * token_ms, 1) for size in sizes for place in range(size)][1:]


def analyzed(path, streams, *, ttft=100, first=1, slo="tpot=15", lag_ms=1, **fields):
    """The rows are as an older release wrote them, unless `fields` say more."""
    rows, chunks = [], []
    for number, later in enumerate(streams):
        began, tokens = 1000 * number, first + sum(tokens for _, tokens in later)
        last = began + ttft + sum(gap for gap, _ in later)
        rows.append(request(number, began, began + ttft, last, output=tokens, chunks=len(later) + 1, **fields))
        chunks += [(0, first), *((round(1000 * gap), tokens) for gap, tokens in later)]
    client = {"processes": 1, "cpu_share": 0.1, "loop_lag_p99_ms": lag_ms, "loop_lag_max_ms": lag_ms}
    write_manifest(path, [entry(0, 1, client=client)])
    append_requests(path, rows, np.array(chunks, CHUNK).tobytes())
    summary = harness.analyze(path, slo=slo).summary
    return summary["loads"][0], summary["findings"]["headlines"][0], {notice["code"] for notice in summary["warnings"]}


@pytest.mark.parametrize(
    ("later", "options", "tpot_ms"),
    [
        pytest.param([(400, 20)], {"first": 20}, 20, id="a first chunk of 20"),
        pytest.param([(400, 20)], {"first": 20, "chunks_spread": True, "first_tokens": 20}, 20, id="with no count"),
        pytest.param([(20, 1)] * 38, {"first": 2, "chunks_spread": True}, 20 * 38 / 39, id="an older even spread"),
        pytest.param([(80, 4)] * 10, {}, 20, id="speculation in bundles"),
        pytest.param(pieces(1, *[8] * 5), {}, 20, id="speculation in single events"),
        pytest.param(pieces(*[4] * 10), {}, 20, id="small pieces"),
        pytest.param(pieces(20, 20, 20), {"lag_ms": 400}, 20, id="a busy client"),
        pytest.param([(0.02, 1)] * 39, {"ttft": 5}, 0.02, id="a server that does no work"),
        pytest.param([(0.5, 1)] * 39, {"ttft": 30_000}, 0.5, id="a fast server with a long queue"),
    ],
)
def test_tpot_is_over_the_tokens_after_the_first_piece(tmp_path, later, options, tpot_ms):
    load, _, codes = analyzed(tmp_path, [later] * 3, **options)
    assert load["tpot_ms"]["median"] == pytest.approx(tpot_ms, rel=0.01)
    assert (load["meets_slo"], load["tpot_unknown"], codes) == (tpot_ms < 15, None, {"short_load"})


@pytest.mark.parametrize(
    ("later", "options", "cause"),
    [
        (pieces(40), {}, "held_back"),
        (pieces(3), {}, "held_back"),
        ([], {"first": 40}, "held_back"),
        (pieces(*[4] * 10, token_ms=0.5), {}, "held_back"),
        (pieces(10, 10, 10, 10), {}, "held_back"),
        (pieces(1, 13, 13, 13), {}, "held_back"),
        (pieces(26, *[1] * 14), {}, "held_back"),
        (pieces(1, *[25] * 20), {}, "held_back"),
        (pieces(40), {"lag_ms": 500}, "read_late"),
        (STEADY, {"hidden_tokens": True}, "hidden_tokens"),
    ],
)
def test_an_unknown_tpot_leaves_the_slo_unjudged(tmp_path, later, options, cause):
    load, headline, codes = analyzed(tmp_path, [later] * 3, ttft=880, slo="tpot=500", **options)
    assert [load[key] for key in ("tpot_ms", "itl_ms", "meets_slo", "slo_share", "misses")] == [None] * 5
    assert load["tpot_unknown"][cause] == 3 and "tpot_unknown" in codes
    assert "cannot be judged, since TPOT is unknown at 1 request/s: 3 of 3 answers" in headline
    assert ("a starved server or a proxy" in headline) == (cause == "held_back")


@pytest.mark.parametrize(("slo", "meets"), [("ttft=900", True), ("ttft=500,tpot=15", False), ("e2e=1s,tpot=15", None)])
def test_the_other_limits_still_judge_a_held_stream(tmp_path, slo, meets):
    assert analyzed(tmp_path, [pieces(40)] * 3, ttft=880, slo=slo)[0]["meets_slo"] is meets


@pytest.mark.parametrize(
    ("odd", "steady", "meets"), [(pieces(40), 200, True), (pieces(40), 9, None), (pieces(3), 9, True)]
)
def test_a_few_held_answers_count_against_the_share_unless_they_are_short(tmp_path, odd, steady, meets):
    load, _, codes = analyzed(tmp_path, [odd, *[STEADY] * steady], slo="tpot=25")
    assert (load["meets_slo"], load["tpot_ms"]["n"], "tpot_unknown" in codes) == (meets, steady, not meets)


@pytest.mark.parametrize(
    ("fields", "shares", "words"),
    [
        ({"asked_output_tokens": 128}, (1, 7 / 128), "3 of 3 answers ended early, for a mean of 7 tokens (5% of"),
        ({"asked_prompt_tokens": 400}, (0.25, 1), "3 of 3 prompts were cut short (25% of"),
        ({"asked_output_tokens": 128, "estimated": True}, (None, None), "for a mean of about 7 tokens."),
        ({"asked_prompt_tokens": 103, "asked_output_tokens": 8}, (100 / 103, 7 / 8), None),
        ({"asked_prompt_tokens": None}, (None, 1), None),
    ],
)
def test_less_work_than_was_asked_is_told_first(tmp_path, fields, shares, words):
    rows = [request(n, 200 * n, 200 * n + 50, 200 * n + 110, output=7, **fields) for n in range(3)]
    summary = harness.analyze(write_load(tmp_path, rows), slo="ttft=100").summary
    headline, codes = summary["findings"]["headlines"][0], [notice["code"] for notice in summary["warnings"]]
    assert tuple(summary["loads"][0]["work_done"].values()) == shares
    assert headline.startswith("The server did less work than was asked") == ("less_work" in codes) == bool(words)
    assert (words or "that met the SLO") in headline


@pytest.mark.parametrize(
    ("later", "ttft", "itl_ms"),
    [(pieces(*[4] * 10), 100, 20), (pieces(1, *[3] * 13), 100, 20), ([(0.02, 1)] * 39, 5, 0.02)],
)
def test_itl_spreads_a_pieces_gap_over_its_tokens(tmp_path, later, ttft, itl_ms):
    itl = analyzed(tmp_path, [later] * 3, ttft=ttft)[0]["itl_ms"]
    assert [itl["median"], itl["max"]] == pytest.approx([itl_ms] * 2, rel=0.01)

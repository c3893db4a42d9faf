"""Loads on a running mock, whose timings and faults are known."""

import errno
import json
import os
import socket

import numpy as np
import pytest

from harness.analysis.base.errors import HarnessError
from harness.analysis.runfolder.load_requests import append_requests, read_chunks
from harness.analysis.schema.serving import Slo
from harness.analysis.traffic.lengths import Lengths
from harness.capture.recording import Recorder, RunFailed
from harness.load import stage
from harness.load.address import ServerAddress
from harness.load.client import pool
from harness.load.handshake import Terms, shake_hands
from harness.load.prompts import Writer
from harness.load.run import Limits
from harness.load.settings import LoadSettings
from tests.load.conftest import recorded, seen
from tests.mock_server import running

NO_LENGTHS = {"prompt_tokens": (), "output_tokens": ()}


@pytest.fixture(scope="module")
def plain():
    with running("--max-context", 4096) as url:
        yield url


def test_an_open_loop_does_not_wait_and_counts_the_queue(load):
    slow = ("--slots", 1, "--ttft-ms", 50, "--token-ms", 10, "--tokens-per-chunk", 2)
    with running(*slow, "--gather", 10, "--fault-after", 2) as url:
        run = load(url, rates=(100,), requests=10, warmup=2)
        assert {body["id"] for body in seen(url)} == set(run.rows["id"])
    timed = run.timed
    assert (len(run.rows), len(timed)) == (12, 10)
    assert timed["sent_ns"].max() < timed["first_ns"].min()
    assert (timed["first_ns"] - timed["planned_ns"]).max() > 0.8e9  # behind nine answers of at least 0.1 s
    assert timed[["prompt_tokens", "output_tokens", "chunks"]].drop_duplicates().to_numpy().tolist() == [[40, 6, 3]]
    chunks = np.concatenate(list(read_chunks(run.folder, timed)))
    assert chunks["tokens"].tolist() == [2] * 20
    assert chunks["gap_us"].sum() == pytest.approx((timed["last_ns"] - timed["first_ns"]).sum() / 1e3, abs=20)
    assert run.loads[0]["metrics"]["prompt_tokens"] == 400
    assert run.loads[0]["metrics"]["waiting_max"] == 10


def test_a_closed_loop_holds_more_streams_than_a_usual_pool_across_processes(load):
    with running("--gather", 240) as url:
        run = load(url, concurrencies=(240,), requests=241, processes=2)
    assert run.timed["request"].tolist() == list(range(241))
    assert (run.timed["sent_ns"] < run.timed["last_ns"].min()).sum() == 240
    assert run.loads[0]["client"]["processes"] == 2


def test_no_request_is_lost_on_a_server_that_hangs_up_after_each(load):
    with running("--hang-up") as url:
        assert load(url, concurrencies=(1,), requests=4).timed["failure"].isna().tolist() == [True] * 4


def test_a_saturated_client_measures_again_with_more_processes(load, plain, monkeypatch):
    for name, value in {"_SATURATED": 0, "_TOO_SHORT_TO_TELL_S": 0, "_most_processes": lambda: 2}.items():
        monkeypatch.setattr(pool, name, value)
    run = load(plain, concurrencies=(4,), requests=8)
    assert (len(run.timed), run.loads[0]["client"]["processes"]) == (8, 2)


def test_the_seed_repeats_lengths_and_never_a_prompt(load, plain):
    before = len(seen(plain))
    first, second = (load(plain, rates=(500, 500), requests=5, prompt_tokens=(Lengths(20, 90),)) for _ in range(2))
    assert first.timed["prompt_tokens"].tolist() == second.timed["prompt_tokens"].tolist()
    assert len({body["prompt"][:50] for body in seen(plain)[before:]}) == 20
    assert [one["name"] for one in first.loads] == ["rate 500", "rate 500 #2"]


@pytest.mark.parametrize(
    ("flags", "prompts", "endpoint", "estimated"),
    [
        (["--chat-only", "--field", "reasoning_content"], "words", "chat", False),
        (["--tokens-per-word", 3, "--usage", "last"], "token_ids", "completions", False),
        (["--tokens-per-word", 2, "--strict"], "words", "completions", False),
        (["--usage", "none"], "words", "completions", True),
    ],
)
def test_prompts_have_their_length_on_any_server(load, flags, prompts, endpoint, estimated):
    with running(*flags) as url:
        run = load(url, concurrencies=(1,), requests=1)
    assert run.timed[["prompt_tokens", "output_tokens", "estimated"]].to_numpy().tolist() == [[40, 6, estimated]]
    assert (run.server["prompts"], run.settings["endpoint"]) == (prompts, endpoint)
    assert ("no_ignore_eos" in run.codes) == ("--strict" in flags)


@pytest.mark.parametrize(("options", "is_named"), [({"ignore_eos": True}, True), ({}, False)])
def test_the_body_names_a_request_unless_the_server_refuses_an_engines_own_keys(options, is_named):
    terms = Terms(Writer("completions", "model", options=options), None, None, []).past_a_router("vllm")
    assert ("vllm_xargs" in json.loads(terms.writer.named(b'{"prompt":""}', "id"))) == is_named


def test_a_replay_keeps_times_and_shared_prefixes_and_can_be_replayed(load, plain, tmp_path):
    lines = [(0, [1, 2]), (200, [1, 3]), (400, [4, 5])]
    rows = [{"timestamp": at, "input_length": 600, "output_length": 3, "hash_ids": ids} for at, ids in lines]
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run = load(plain, replay=tmp_path / "trace.jsonl", speed=2, **NO_LENGTHS)
    one, two, three = (body["prompt"].split() for body in seen(plain)[-3:])
    assert one[:512] == two[:512] != three[:512]
    assert one[512:530] != two[512:530]
    for each in (run, load(plain, replay=run.folder, **NO_LENGTHS)):
        assert np.diff(each.timed["planned_ns"]) == pytest.approx([1e8, 1e8], rel=1e-4)
        assert each.timed["prompt_tokens"].tolist() == [600] * 3


def test_a_search_varies_the_speed_of_a_stretched_replay(load, plain, tmp_path):
    rows = [{"timestamp_ms": at, "input_length": 20, "output_length": 2} for at in (0, 200, 400)]
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    asked = {"find_capacity": True, "slo": Slo(e2e_ms=1e6), "scale_prompts": 2, "scale_outputs": 1.5}
    run = load(plain, replay=tmp_path / "trace.jsonl", **asked, **NO_LENGTHS)
    for turn, entry in enumerate(run.loads[:4]):
        own = run.timed[run.timed["load"] == entry["load"]].sort_values("planned_ns")
        assert (entry["speed"], entry["rate"]) == (2**turn, 5 * 2**turn)
        assert np.diff(own["planned_ns"]) == pytest.approx([2e8 / entry["speed"]] * 2, rel=1e-3)
        assert own[["prompt_tokens", "output_tokens"]].to_numpy().tolist() == [[40, 3]] * 3


def test_a_files_conversations_are_sent_whole_and_fresh(load, plain, tmp_path):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": messages}))
    load(plain, prompt_file=tmp_path / "chat.jsonl", prompt_tokens=(), concurrencies=(1,), requests=2)
    one, two = (body["messages"] for body in seen(plain)[-2:])
    assert one[0]["content"].endswith("\nBe brief.")
    assert one[0] != two[0]
    assert one[1] == two[1] == messages[1]


def test_each_fault_is_counted_by_its_cause_and_its_text_stays_text(load, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sesame-1234567\n")
    faults = "ok,429,500,error,cut,stop,empty,garbage"
    with running("--faults", faults, "--api-key", "sesame-1234567", "--error-text", "=1\x1b[2J sesame-1234567") as url:
        run = load(url, concurrencies=(1,), requests=8)
    causes = ["rate_limited", "http_error", "stream_error", "cut", "cut", "empty", "stream_error"]
    assert run.timed["failure"].tolist()[1:] == causes
    assert run.timed["failure"].isna().sum() == 1
    assert ",'=1\\x1b[2J ***," in (run.folder / "load_requests.csv").read_text()
    assert not any(b"sesame" in path.read_bytes() for path in run.folder.iterdir())


def test_an_answer_that_stalls_is_a_timeout(load):
    with running("--faults", "stall,ok,ok") as url, pytest.raises(RunFailed, match=r"1 timeout.*no end after 0.3 s"):
        load(url, concurrencies=(1,), requests=1, timeout_s=0.3)


def test_a_run_in_which_nothing_completes_fails(load):
    with (
        running("--faults", "500") as url,
        pytest.raises(RunFailed, match=r"No request completed \(2 http_error.*broke"),
    ):
        load(url, rates=(100,), requests=2)


def test_a_wrong_url_model_or_length_stops_before_the_folder_is_made(load, plain, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for url, settings, words in [
            (f"127.0.0.1:{closed.getsockname()[1]}", {}, "Start the server"),
            (f"{plain}/wrong", {}, "lists no model"),
            (f"{plain}/wrong", {"model": "mock"}, "HTTP 404"),
            (plain, {"model": "other"}, "It has: mock"),
            (plain, {"prompt_tokens": (Lengths(5000, 5000),)}, "allows 4,096"),
        ]:
            with pytest.raises(HarnessError, match=words):
                load(url, **settings)
    assert not list(tmp_path.iterdir())


def test_a_wrong_key_is_named_and_not_shown(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "not-the-right-one")
    with running("--api-key", "right") as url, pytest.raises(HarnessError, match="Set OPENAI_API_KEY") as caught:
        shake_hands(ServerAddress.parse(url), LoadSettings(url), ())
    assert "not-the-right-one" not in str(caught.value)


def test_requests_go_to_the_given_url_only(load, plain, monkeypatch):
    with running("--redirect", plain) as elsewhere:
        with pytest.raises(HarnessError, match="redirects"):
            load(elsewhere)
        monkeypatch.setenv("http_proxy", elsewhere)
        monkeypatch.setenv("no_proxy", "")
        assert load(plain, rates=(100,), requests=1).timed["failure"].isna().all()


def test_a_server_that_goes_away_ends_the_run(load, tmp_path):
    with running("--faults", "die", "--fault-after", 3) as url, pytest.raises(RunFailed, match="stopped answering"):
        load(url, concurrencies=(1, 2), requests=6)
    run = recorded(tmp_path / "run0")
    assert [one["status"] for one in run.loads] == ["cut", "pending"]
    assert run.timed["failure"].isna().sum() == 3


def test_a_full_disk_keeps_what_was_written(load, plain, tmp_path, monkeypatch):
    def append(folder, requests, chunks):
        if requests[0].load:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        append_requests(folder, requests, chunks)

    monkeypatch.setattr(stage, "append_requests", append)
    with pytest.raises(RunFailed, match="disk is full"):
        load(plain, concurrencies=(1, 2), requests=3)
    run = recorded(tmp_path / "run0")
    assert ([one["status"] for one in run.loads], len(run.timed)) == (["done", "pending"], 3)


def test_a_caller_can_stop_a_hopeless_load(load):
    with running("--ttft-ms", 30) as url:
        run = load(url, Limits(stop_hopeless=True), rates=(50,), duration_s=300, slo=Slo(ttft_ms=1))
    assert len(run.timed) < 50 * 300
    assert "ended early" in run.loads[0]["error"]
    assert run.loads[0]["arrivals_end_ns"] == run.timed["planned_ns"].max()


def test_a_run_that_is_cut_keeps_its_cancelled_requests_and_one_line_of_the_cause(load, tmp_path, monkeypatch):
    with running("--faults", "ok,stall") as url:

        def fail_once_stalled(_):
            if len(seen(url)) == 2:
                raise HarnessError("The sampler died:\n  no driver")

        monkeypatch.setattr(Recorder, "watch", fail_once_stalled)
        with pytest.raises(RunFailed, match="sampler died"):
            load(url, concurrencies=(1,), requests=5)
    run = recorded(tmp_path / "run0")
    assert run.timed["failure"].dropna().tolist() == ["cancelled"]
    assert (run.loads[0]["status"], run.loads[0]["error"]) == ("cut", "The sampler died: no driver")

"""Conversations against the mock, whose words are tokens and whose every answer is " a a a"."""

import json

import pytest
from click.testing import CliRunner

from harness.analysis.base.errors import HarnessError
from harness.analysis.traffic.lengths import Lengths, Seconds
from harness.cli import main
from tests import mock_server
from tests.load.conftest import seen

THREE = {"turns": Lengths(3, 3), "concurrencies": (2,)}
ANSWER = " a" * 6


@pytest.fixture
def url():
    with mock_server.running("--max-context", 400, "--ttft-ms", 5) as url:
        yield url


def lines(path, entries):
    path.write_text("\n".join(map(json.dumps, entries)))
    return path


def cells(rows, *names):
    return rows[list(names)].astype(object).where(rows[list(names)].notna(), None).to_numpy().tolist()


def think_ms(rows):
    rows = rows.astype({"end_ns": "Int64"})
    later = rows["planned_ns"] - rows.groupby(["load", "conversation"])["end_ns"].shift()
    return (later.dropna() / 1e6).tolist()


def in_common(one, other):
    return next((at for at, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1]), len(one))


def words(body):
    return (body.get("prompt") or " ".join(message["content"] for message in body["messages"])).split()


@pytest.mark.parametrize("endpoint", ["completions", "chat"])
def test_a_turn_waits_for_the_answer_before_it_and_carries_it(load, url, endpoint):
    run = load(url, endpoint=endpoint, conversations=4, think_s=Seconds(0.05, 0.05), processes=2, **THREE)
    assert cells(run.timed, "conversation", "turn", "turns", "prompt_tokens", "reusable_tokens", "reuses") == [
        [number, turn + 1, 3, 40 + 46 * turn, 46 * turn, 3 * number + turn - 1 if turn else None]
        for number in range(4)
        for turn in range(3)
    ]
    assert think_ms(run.timed) == [50] * 8
    assert (run.timed["sent_ns"] >= run.timed["planned_ns"]).all()
    bodies = {body["id"]: body for body in seen(url)}
    first, second = (bodies[name] for name in run.timed["id"][:2])
    if endpoint == "chat":
        assert second["messages"][:2] == [*first["messages"], {"role": "assistant", "content": ANSWER}]
    else:
        assert second["prompt"].startswith(first["prompt"] + ANSWER)
    assert not [path for path in run.folder.iterdir() if " ".join(words(first)[:4]).encode() in path.read_bytes()]


def test_system_prompts_are_shared_within_a_load_alone(load, url):
    run = load(url, endpoint="chat", concurrencies=(1, 2), requests=6, shared_prefix=30, prefixes=2)
    system = {body["id"]: body["messages"][0] for body in seen(url)}
    assert {message["role"] for message in system.values()} == {"system"}
    for _, rows in run.timed.groupby("load"):
        texts = [system[name]["content"] for name in rows["id"]]
        assert rows["reusable_tokens"].tolist() == [0, 0, 30, 30, 30, 30]
        assert cells(rows[2:], "reuses", "prompt_tokens") == [[texts.index(text), 70] for text in texts[2:]]
    assert len({message["content"] for message in system.values()}) == 4


@pytest.mark.parametrize(
    ("flags", "prompt_tokens", "reusable_tokens"),
    [(("--most-output", 3), 83, 43), (("--reasoning-share", 0.7), 82, 40)],
)
def test_a_history_has_only_what_was_said(load, flags, prompt_tokens, reusable_tokens):
    with mock_server.running(*flags) as url:
        run = load(url, endpoint="chat", turns=Lengths(2, 2), concurrencies=(1,), conversations=1)
    later = cells(run.timed[1:], "asked_prompt_tokens", "prompt_tokens", "reusable_tokens")
    assert later == [[prompt_tokens, prompt_tokens, reusable_tokens]]


def test_a_failed_turn_ends_its_conversation(load):
    with mock_server.running("--faults", "ok,500,ok,ok,ok") as url:
        run = load(url, turns=Lengths(3, 3), concurrencies=(1,), conversations=2)
    assert cells(run.timed, "conversation", "turn", "failure") == [
        *([0, 1, None], [0, 2, "http_error"]),
        *([1, 1, None], [1, 2, None], [1, 3, None]),
    ]


def test_a_history_that_outgrows_the_context_is_named_before_any_load(load, url, tmp_path):
    with pytest.raises(HarnessError, match="outgrows the context at turn 9: it takes up to 460 tokens") as refusal:
        load(url, turns=Lengths(2, 10), conversations=1)
    assert "--turns to 8" in refusal.value.remedy
    assert not seen(url)
    file = lines(tmp_path / "long.jsonl", [{"turns": ["Hi", "Ho"]}, {"turns": ["Hi", "word " * 400, "Ho"]}])
    run = load(url, prompt_file=file, prompt_tokens=(), conversations=2, concurrencies=(1,))
    assert "conversation 2 at turn 2" in run.manifest["warnings"][0]["message"]


def test_a_run_replays_with_its_turns_think_times_and_sharing(load, url):
    asked = {"turns": Lengths(1, 3), "think_s": Seconds(0.01, 0.08), "shared_prefix": 25, "prefixes": 2}
    first = load(url, rates=(40,), conversations=8, prompt_tokens=(Lengths(20, 60),), **asked)
    sent_before = len(seen(url))
    again = load(url, replay=first.folder, prompt_tokens=(), output_tokens=())
    names = ("conversation", "turn", "turns", "prompt_tokens", "output_tokens", "reusable_tokens")
    assert cells(again.timed, *names) == cells(first.timed, *names)
    assert think_ms(again.timed) == pytest.approx(think_ms(first.timed), abs=0.01)
    texts = {body["id"]: words(body) for body in seen(url)[sent_before:]}
    by_number = dict(zip(again.timed["request"], map(texts.get, again.timed["id"]), strict=True))
    for row in again.timed.query("turn == 1 and reusable_tokens > 0").itertuples():
        assert 25 <= in_common(by_number[row.request], by_number[row.reuses]) < 29


def test_hash_ids_are_recorded_as_reusable_tokens(load, url, tmp_path):
    ids = [[1, 2, 3], [1, 2, 4], [5, 6, 7], [1, 2, 4]]
    rows = [{"timestamp_ms": at, "input_length": 48, "output_length": 4, "hash_ids": one} for at, one in enumerate(ids)]
    run = load(url, replay=lines(tmp_path / "a.jsonl", rows), prompt_tokens=(), output_tokens=(), processes=2)
    expected = [[None, 0, None], [None, 32, 0], [None, 0, None], [None, 48, 1]]
    assert cells(run.timed, "conversation", "reusable_tokens", "reuses") == expected
    again = load(url, replay=run.folder, prompt_tokens=(), output_tokens=())
    assert cells(again.timed, "conversation", "reusable_tokens", "reuses") == expected


def said(role, text):
    return {"role": role, "content": text}


LAYOUTS = {
    "sharegpt": [
        {
            "conversations": [
                {"from": who, "value": text} for who, text in [("human", "One"), ("gpt", "Theirs"), ("human", "Two")]
            ]
        }
    ],
    "messages": [
        {"messages": [said("user", "One"), said("assistant", "Theirs"), said("user", "Two"), said("assistant", "Too")]}
    ],
    "mt-bench": [{"question_id": 81, "turns": ["One", "Two"]}],
    "aiperf": [{"session_id": "a", "turns": [{"text": "One"}, {"role": "user", "text": "Two", "delay": 40}]}],
    "aiperf lines": [{"session_id": 7, "text": "One"}, {"session_id": 7, "text": "Two", "delay": 40}],
}


def test_a_files_conversations_are_sent_turn_by_turn(load, url, tmp_path):
    file = lines(tmp_path / "all.jsonl", [entry for layout in LAYOUTS.values() for entry in layout])
    run = load(url, prompt_file=file, prompt_tokens=(), concurrencies=(1,), requests=10)
    assert run.timed["turn"].tolist() == [1, 2] * 5
    assert think_ms(run.timed) == [0, 0, 0, 40, 40]
    for body in seen(url)[1::2]:
        assert body["messages"][0]["content"].endswith("\nOne")
        assert body["messages"][1:] == [said("assistant", ANSWER), said("user", "Two")]


def test_a_request_with_its_history_is_sent_whole_unless_turns_are_asked_for(load, url, tmp_path):
    messages = [
        said("system", "Be brief. " * 20),
        said("user", "One"),
        said("assistant", "Theirs"),
        said("user", "Two"),
    ]
    given = {"prompt_file": lines(tmp_path / "a.jsonl", [{"messages": messages}] * 2), "concurrencies": (1,)}
    whole = load(url, prompt_tokens=(), requests=3, **given)
    assert [len(body["messages"]) for body in seen(url)] == [4] * 3
    assert cells(whole.timed, "turn", "reuses") == [[None, None], [None, 0], [None, None]]
    assert load(url, prompt_tokens=(), conversations=1, **given).timed["turn"].tolist() == [1, 2]


def test_a_dry_run_counts_conversations():
    flags = "--turns 2-4 --think-time 0.5-2 --conversations 9 --shared-prefix 100 --prefixes 3 --rate 3 --dry-run"
    said = CliRunner().invoke(main, ["load", "http://localhost:1", *flags.split()]).output
    for part in ("2-4 turns", "0.5-2 s", "3 system prompts of 100 tokens", "9 conversations in 3.0 s"):
        assert part in said

import json
import random

import pytest

from harness.analysis.base.errors import UsageError
from harness.analysis.traffic.arrivals import Traffic
from harness.analysis.traffic.conversations import planned_turns
from harness.analysis.traffic.entries import first_loads
from harness.analysis.traffic.lengths import Lengths, Seconds, Shape, Turn
from harness.analysis.traffic.replay import read_replay
from harness.analysis.traffic.replay_run import SentRequest, sent_again
from harness.analysis.traffic.reuse import planned_reuse
from harness.analysis.traffic.settings import TrafficSettings
from harness.analysis.traffic.source import traffic_source


def timed(**given):
    settings = TrafficSettings(**given).with_defaults()
    return traffic_source(settings).timed(first_loads(settings)[0])


def saved(tmp_path, *rows):
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return tmp_path / "a.jsonl"


def row(prompt, **keys):
    return {"input_length": prompt, "output_length": 8, **keys}


@pytest.mark.parametrize("turns", [Lengths(3, 3), Lengths(1, 6)])
@pytest.mark.parametrize("requests", [1, 9, 20])
def test_requests_count_every_turn(turns, requests):
    assert timed(turns=turns, requests=requests, rates=(5,)).requests == requests


def test_the_rate_counts_conversations():
    traffic = timed(turns=Lengths(4, 4), rates=(5,), duration_s=2)
    assert (len(traffic.times_s), traffic.requests) == (10, 40)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"think_s": Seconds(1, 1)}, "between two turns"),
        ({"turns": Lengths(0, 0)}, "--turns cannot be 0"),
        ({"turns": Lengths(2, 2), "think_s": Seconds(3, 1)}, "--think-time cannot be 3-1"),
        ({"prefixes": 2}, "number of system prompts"),
        ({"turns": Lengths(2, 2), "calibrate": True}, "--calibrate chooses"),
        ({"turns": Lengths(100, 100), "conversations": 10**6}, "over 20,000,000 requests"),
    ],
)
def test_wrong_settings_are_refused(given, message):
    with pytest.raises(UsageError, match=message):
        TrafficSettings(**given)


def test_aiperfs_sessions_have_new_text_and_delays_in_ms(tmp_path):
    rows = [row(100, session_id="a", timestamp=0), row(70, session_id="b", timestamp=30)]
    replay = read_replay(saved(tmp_path, *rows, row(50, session_id="a", delay=1000)), speed=2)
    assert list(replay.traffic.times_s) == [0, 0.015]
    assert replay.traffic.shapes == [Shape(100, 8, later=(Turn(Shape(50, 8), 0.5),)), Shape(70, 8)]


def test_a_logs_sessions_have_whole_prompts(tmp_path):
    (tmp_path / "a.csv").write_text(
        "Timestamp,Session ID,Request tokens,Response tokens\n5,a,100,10\n6,,7,7\n9,a,130,10\n12,a,90,10\n"
    )
    later = (Turn(Shape(20, 10), due_s=4), Turn(Shape(90, 10), due_s=7, has_history=False))
    assert read_replay(tmp_path / "a.csv", 1).traffic.shapes == [Shape(100, 10, later=later), Shape(7, 7)]


def test_bailians_chains_carry_their_history_unless_another_needs_its_blocks(tmp_path):
    def chat(number, parent, ids):
        return row(16 * len(ids), chat_id=number, parent_chat_id=parent, timestamp=number / 2, hash_ids=ids)

    chain = [chat(0, -1, [1, 2]), chat(1, 0, [1, 2, 3, 4]), chat(2, 1, [1, 2, 3, 4, 5])]
    [shape] = read_replay(saved(tmp_path, *chain), 1).traffic.shapes
    assert shape.later == (Turn(Shape(24, 8), due_s=0.5), Turn(Shape(8, 8), due_s=1))
    forked = read_replay(saved(tmp_path, *chain, chat(3, 1, [1, 2, 3, 4, 6])), 1).traffic
    assert [each.reusable_tokens for each in planned_reuse(forked)] == [0, 32, 72, 64]


def test_a_replay_takes_the_options_for_conversations(tmp_path):
    rows = [row(9, session_id=name, delay=500) for name in "ab" for _ in range(3)]
    traffic = timed(replay=saved(tmp_path, *rows), turns=Lengths(2, 2), think_s=Seconds(3, 3), conversations=1)
    assert traffic.shapes == [Shape(9, 8, later=(Turn(Shape(9, 8), 3),))]


@pytest.mark.parametrize("delay", [-1, "soon", 1e30])
def test_a_wrong_delay_is_named_with_its_line(tmp_path, delay):
    with pytest.raises(UsageError, match="line 2: the delay"):
        read_replay(saved(tmp_path, row(9, session_id=1), row(9, session_id=1, delay=delay)), 1)


@pytest.mark.parametrize("seed", range(30))
def test_a_record_gives_traffic_with_the_same_lengths_and_sharing(seed):
    draw = random.Random(seed)

    def conversation():
        blocks = tuple(draw.randrange(2) for _ in range(draw.randrange(5)))
        later = tuple(Turn(Shape(draw.randint(1, 99), 5), draw.random()) for _ in range(draw.randrange(3)))
        return Shape(512 * len(blocks) + draw.randint(1, 600) - 511 * bool(blocks), 5, blocks, later=later)

    def record(traffic):
        reuse, rows = {each.request: each for each in planned_reuse(traffic)}, []
        for number, (shape, time_s) in enumerate(zip(traffic.shapes, traffic.times_s, strict=True)):
            for turn in planned_turns(shape, number):
                time_s += turn.think_s
                _, tokens, source = reuse[number, turn.turn]
                ids = number, tokens, source and 3 * source.conversation + source.turn
                rows.append(SentRequest(0, 3 * number + turn.turn, time_s, time_s, turn.prompt_tokens, 5, 5, *ids))
        return rows

    first = record(Traffic(range(20), [conversation() for _ in range(20)], range(20)))
    times_s, shapes = zip(*sent_again(draw.sample(first, len(first))), strict=True)
    assert [one[4:-1] for one in record(Traffic(range(20), shapes, times_s))] == [one[4:-1] for one in first]


def test_a_row_of_totals_is_no_conversation(tmp_path):
    (tmp_path / "a.csv").write_text("session_id,timestamp,input_length,output_length\na,0,9,8\na,,9,8\nTotal,,18,16\n")
    with pytest.raises(UsageError, match="line 4: it begins a conversation, and has no time"):
        read_replay(tmp_path / "a.csv", 1)


@pytest.mark.parametrize("last", ["Total,18,0", "a Total,9,8", "Gesamt,18,16"])
def test_nor_is_it_one_in_a_file_without_times(tmp_path, last):
    (tmp_path / "a.csv").write_text(f"session_id,input_length,output_length\na,9,8\na,9,8\n{last}\n")
    with pytest.raises(UsageError, match="line 4: it looks like a row of totals"):
        read_replay(tmp_path / "a.csv", 1)


def test_a_chain_goes_on_past_its_failed_rows(tmp_path):
    rows = [row(prompt, chat_id=n, parent_chat_id=n - 1, timestamp=n + 0.5) for n, prompt in enumerate([50, 0, 0, 90])]
    [shape] = read_replay(saved(tmp_path, *reversed(rows)), 1).traffic.shapes
    assert shape.later == (Turn(Shape(32, 8), 0, 3, True),)


@pytest.mark.parametrize("named", [True, False])
def test_nested_turns_are_read_as_rows_of_a_session(tmp_path, named):
    sessions = {"a": [row(100), row(20, delay=1500)], "b": [row(70), row(9, delay=10), row(5)]}
    flat = read_replay(saved(tmp_path, *(turn | {"session_id": name} for name in "ab" for turn in sessions[name])), 1)
    rows = [{"session_id": name if named else None, "turns": turns} for name, turns in sessions.items()]
    assert read_replay(saved(tmp_path, *rows), 1) == flat
    assert flat.traffic.shapes[0].later[0].think_s == 1.5

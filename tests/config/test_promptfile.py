"""Files of prompts as data sets, other tools and spreadsheets write them."""

import json

import pytest

from harness.analysis.base.errors import UsageError
from harness.analysis.runfolder.profile import Scenario
from harness.config import prompts
from harness.config.jobs import Job
from harness.config.promptfile import read_prompts

SYSTEM, USER, ANSWER = ({"role": role, "content": role[0]} for role in ("system", "user", "assistant"))


def read(tmp_path, name, content):
    (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content, indent=1), "utf-8")
    return read_prompts(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.json", ["a, b", "二"]),
        ("p.JSON", [{"Prompt": "a, b", "id": 1}, {"question": "二"}]),
        ("p.json", {"prompts": ["a, b", "二"]}),
        ("p.jsonl", ["a, b", "二"]),
        ("p.json", '{"prompt": "a, b"}\n\n{"body": {"prompt": "二"}}\n'),
        ("p.jsonl", '{"messages": [{"role": "user", "content": [{"type": "text", "text": "a, b"}]}]}\n"二"'),
        ("p.csv", 'prompt\n"a, b"\n\n二\n'),
        ("p.csv", '\ufeffid,Input Text,output\r\n1,"a, b",x\r\n,,\r\n2,二,y\r\n'),
        ("p.csv", 'My prompts;\n"id";"prompt"\n1;a, b\n2;二'),
        ("p.tsv", "prompt\na, b\n二\n"),
    ],
)
def test_every_form_gives_the_same_prompts(tmp_path, name, content):
    assert [prompt.text for prompt in read(tmp_path, name, content)] == ["a, b", "二"]


def test_a_cell_may_be_long_and_hold_lines(tmp_path):
    text = "line\n" * 50_000 + "end"
    assert [prompt.text for prompt in read(tmp_path, "p.csv", f'prompt\n"{text}"\n')] == [text]


def test_a_conversation_keeps_its_messages_but_for_the_answer(tmp_path):
    (prompt,) = read(tmp_path, "p.jsonl", json.dumps({"messages": [SYSTEM, USER, ANSWER, USER, ANSWER]}))
    assert (prompt.as_chat(), prompt.text) == ([SYSTEM, USER, ANSWER, USER], "s\n\nu\n\na\n\nu")


def test_sharegpt_gives_each_first_question(tmp_path):
    human, gpt = {"from": "human", "value": "u"}, {"from": "gpt", "value": "a"}
    entries = [{"conversations": turns} for turns in ([human, gpt, human], [], [gpt], [gpt, human])]
    assert [prompt.as_chat() for prompt in read(tmp_path, "p.json", entries)] == [[USER], [USER]]


def test_a_conversation_reaches_the_chat_template_with_its_roles(tmp_path):
    class Templated(prompts.ByteTokenizer):
        chat_template = "roles"

        def apply_chat_template(self, messages, **_):
            return " ".join(message["role"] for message in messages)

    read(tmp_path, "p.json", [{"messages": [SYSTEM, USER]}])
    scenario = Scenario(name="s", prompt_file=str(tmp_path / "p.json"), output_tokens=1, chat=True)
    assert prompts.token_ids(Job(scenario, 1, 0), 0, 256, Templated()) == [list(b"system user")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.jsonl", '"a"\n{"prompt": ', "line 2 is not JSON"),
        ("p.jsonl", '"a"\n\n{"id": 1}', "line 3 has no text"),
        ("p.jsonl", "\n", "empty"),
        ("p.json", [], "has no prompt"),
        ("p.json", ["a", 7], "entry 2 has no text"),
        ("p.json", [{"messages": [ANSWER]}], "no message to answer"),
        ("p.json", [{"messages": [{"role": "user", "content": [{"image_url": "x"}]}]}], "not a role and a text"),
        ("p.csv", "What is rain?\nWhat is snow?\n", "no column named prompt"),
        ("p.csv", "prompt\na\nb, c\n", "line 3 is not CSV: it has 2 cells"),
        ("p.csv", 'prompt\n"a\nb\n', "not CSV"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, name, content)

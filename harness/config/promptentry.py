"""One entry of a prompt file as a request. All that it holds for the model is kept, or the entry is refused."""

import json
import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from harness.analysis.base.decimals import is_ambiguous
from harness.analysis.base.text import printable, shortened
from harness.analysis.traffic.lengths import LONGEST_S, MOST_TOKENS
from harness.config.promptchoice import choose, doubtful_fields
from harness.config.promptfields import (
    ENTRY_REMEDY,
    PROMPT_ROLES,
    BadEntry,
    FieldRole,
    by_key,
    check_only_text,
    is_empty,
    named,
    role_of,
)
from harness.config.promptturns import (
    Message,
    by_turn,
    opening,
    read_history,
    read_message,
    read_users_turn,
    unanswered,
    whole_characters,
)
from harness.config.promptvalues import from_cell, text_of

_Fields = dict[str, Any]
_ByRole = defaultdict[FieldRole, _Fields]

AS_ONE_PROMPT = "To send the whole file as one prompt, name it .txt."
_PLACE_IT = "Move it into a message, or remove it. In load and tune, --prompt-fields can name the conversation alone."
_RUNS_OWN = ("model", "stream", "stream_options")  # of a batch line's body
_GENERATING_ROUTES = ("completions", "responses")
_SETTINGS_KEYS = ("sampling_params", "options", "parameters", "generation_config")  # SGLang, Ollama, TGI, Transformers
_OF_A_TURN = ("session_id", "delay")
# Of a message, by whether it is in OpenAI's form. Data sets keep notes on a turn beside these.
_SENT_KEYS = {False: ("role", "content"), True: ("role", "content", "name", "tool_calls", "tool_call_id")}
_NO_LIMIT = (0, -1, -2)  # as llama.cpp and Ollama write it
_CHANCE_CHARACTERS = 10  # a shorter text may be inside another by chance


@dataclass(frozen=True, slots=True)
class Prompt:
    text: str  # of a conversation: its tools and messages, with a blank line between them
    messages: tuple[Message, ...] = ()  # empty for plain text
    options: dict[str, Any] = field(default_factory=dict)  # the request's other keys, such as `tools`
    output_tokens: int | None = None  # that it asks for
    unsent_characters: dict[str, int] = field(default_factory=dict)  # by field: answers, labels and the like
    turns: "tuple[Prompt, ...]" = ()  # the same entry turn by turn, if it has several
    is_request: bool = False  # its messages end where an answer is to come, as a client sent them
    session: str | None = None  # which it is one turn of
    delay_s: float = 0.0  # after the answer before it
    later: "tuple[Prompt, ...]" = ()  # the turns that a load sends after it

    def as_chat(self) -> list[Message]:
        return list(self.messages) or [{"role": "user", "content": self.text}]

    @property
    def tools(self) -> list[Any] | None:
        return self.options.get("tools") or self.options.get("functions")


def read_entry(entry: Any, prompt_fields: Sequence[str] = ()) -> Prompt | None:
    """None for an entry that is to be left out."""
    fields, is_request = request_fields(entry)
    unsent: _Fields = {}
    if prompt_fields:
        fields, unsent = choose(fields, prompt_fields, is_request=is_request)
    check_only_text(fields)
    by_role = _by_role(fields, is_request=is_request)
    turns = _turns(by_role)
    if turns is None:
        own = [{"role": "user", "content": _question(by_role, fields)}]
    elif by_role["conversation"]:
        own = unanswered(turns)
    elif not (own := opening(turns)):
        return None
    _check_nothing_is_left(by_role, turns or own, is_conversation=turns is not None)
    before = [*_system(by_role["system"], own), *read_history(by_role["history"].get("history", []))]
    messages = [*before, *own]
    options = _options(by_role["option"])
    tools = options.get("tools") or options.get("functions")
    is_plain = turns is None and len(messages) == 1 and not tools
    unsent |= by_role["answer"] | by_role["unknown"] | by_role["remark"]
    whole = Prompt(
        _as_one_text(tools, messages),
        () if is_plain else tuple(messages),
        options,
        _output_tokens(by_role["length"]),
        unsent_characters={key: len(text_of(value)) for key, value in unsent.items() if key not in _OF_A_TURN},
    )
    if turns is None:
        return _in_session(whole, request_fields(entry)[0])
    return _with_turns(whole, before, turns, are_messages=bool(by_role["conversation"]))


def _in_session(prompt: Prompt, fields: _Fields) -> Prompt:
    """AIPerf may give each turn a line of its own."""
    if prompt.messages or is_empty(fields.get("session_id")):
        return prompt
    return replace(prompt, session=str(fields["session_id"]).strip(), delay_s=_delay_s(fields))


def _with_turns(whole: Prompt, before: list[Message], messages: list[Message], *, are_messages: bool) -> Prompt:
    turns: list[Prompt] = []
    for said in by_turn(messages, with_tools=are_messages):
        asking = next(message for message in said if message["role"] == "user")
        lengths = {key: value for key, value in asking.items() if role_of(key) == "length" and not is_empty(value)}
        sent = [{key: message[key] for key in _SENT_KEYS[are_messages] if key in message} for message in said]
        if not turns:
            sent = before + sent
        text = _as_one_text(None if turns else whole.tools, sent)
        output_tokens = _output_tokens(lengths) or whole.output_tokens
        turns.append(
            replace(whole, text=text, messages=tuple(sent), output_tokens=output_tokens, delay_s=_delay_s(asking))
        )
    if len(turns) < 2:
        return whole if are_messages or not turns else turns[0]
    return replace(whole, turns=tuple(turns), is_request=are_messages and messages[-1]["role"] != "assistant")


def _delay_s(fields: _Fields) -> float:
    """AIPerf's, in milliseconds."""
    given = fields.get("delay")
    if is_empty(given):
        return 0.0
    delay_ms = from_cell(given)
    is_clear = not (isinstance(given, str) and is_ambiguous(given.strip()))
    if type(delay_ms) not in (int, float) or not 0 <= delay_ms <= 1e3 * LONGEST_S or not is_clear:
        cause = f"has a delay of {given!r:.40}, which is not a plain number of milliseconds"
        raise BadEntry(cause, "Write it as 1500, or remove it.")
    return float(delay_ms) / 1e3


def request_fields(entry: Any) -> tuple[_Fields, bool]:
    """An entry's fields, and whether they are a batch line's body."""
    fields: _Fields = {"prompt": entry} if isinstance(entry, str | list) else by_key(entry)
    if request := _batch_request(fields):
        return request, True
    for key in _SETTINGS_KEYS:
        settings = by_key(from_cell(fields.get(key)))
        if any(role_of(name) == "length" for name in settings):
            del fields[key]
            fields = {
                name if role_of(name) == "length" else f"{key}.{name}": settings[name] for name in settings
            } | fields
    return fields, False


def _say_which(keys: Sequence[str]) -> str:
    example = printable(shortened(",".join(keys), 80))
    return (
        f"In load and tune, name them in order, as with --prompt-fields {shlex.quote(example)}. Or call the question "
        "`prompt`, what goes with it `context` or `system`, and remove the other text."
    )


def _batch_request(fields: _Fields) -> _Fields:
    """The body of a line of OpenAI's batch files; empty for any other entry."""
    body = by_key(fields.get("body"))
    if body and not str(fields.get("url") or "completions").rstrip("/").endswith(_GENERATING_ROUTES):
        raise BadEntry(f"is a request to {fields['url']!r:.80}, which generates no text", "Remove such lines.")
    if body.get("n") not in (None, 1):
        raise BadEntry("asks for several answers, whose tokens cannot be timed as one", "Remove its `n`.")
    return {key: value for key, value in body.items() if key not in _RUNS_OWN}


def _by_role(fields: _Fields, *, is_request: bool) -> _ByRole:
    """Without the empty ones. A request holds no remarks, so what we do not know in it is for the server."""
    by_role: _ByRole = defaultdict(dict)
    for key, value in fields.items():
        role = role_of(key)
        if is_empty(value) and role != "dialogue":
            continue
        if role in ("conversation", "dialogue", "history", "choices") and isinstance(parsed := from_cell(value), list):
            value = parsed
        if role == "question" and isinstance(value, list):
            role = "conversation"
        elif not _fits(role, key, value, fields):
            role = "unknown"
        if is_request and role in ("answer", "remark", "unknown"):
            role = "option"
        by_role[role][key] = value
    return by_role


def _fits(role: FieldRole, key: str, value: Any, fields: _Fields) -> bool:
    """Some names have other uses: `turns` may be a count, `a` an answer, and `options` Ollama's settings."""
    if role in ("conversation", "dialogue", "history"):
        return isinstance(value, list)
    if key == "user":  # beside a question, it is who asked
        return not any(role_of(other) in PROMPT_ROLES and other != key for other in fields)
    if role != "choices":
        return True
    if len(key) == 1:
        return "a" in fields and "b" in fields
    if isinstance(value, dict):
        return all(isinstance(choice, str | list) for choice in value.values())
    return not (isinstance(value, list) and any(isinstance(choice, dict) for choice in value))


def _question(by_role: _ByRole, fields: _Fields) -> str:
    """The user's message, from its parts in the order in which Alpaca, Dolly and LongBench put them."""
    question = _only_question(by_role)
    before = [text_of(value) for role in ("instruction", "context") for value in by_role[role].values()]
    if not question and not before:
        held = f" (it has {named(fields)})" if fields else ""
        remedy = f"{ENTRY_REMEDY} In load and tune, --prompt-fields names other fields. {AS_ONE_PROMPT}"
        raise BadEntry(f"has no text under a name such as prompt or messages{held}", remedy)
    choices = text_of(list(by_role["choices"].values()))
    parts = [*(part for part in before if not _is_within(part, question)), question, choices]
    return whole_characters("\n\n".join(filter(None, parts)))


def _only_question(by_role: _ByRole) -> str:
    """Data sets often keep the parts and, beside them, the whole: a prompt, or a training text with its answer."""
    if any(isinstance(value, dict) for value in by_role["question"].values()):
        raise BadEntry(f"has no text, but an object, under {named(by_role['question'])}", ENTRY_REMEDY)
    texts = {key: text_of(value) for key, value in by_role["question"].items()}
    if "text" in texts and _is_training_text(texts["text"], by_role):
        del texts["text"]
    longest = max(texts.values(), key=len, default="")
    holds_instruction = any(_is_within(text_of(value), longest) for value in by_role["instruction"].values())
    if not all(_is_within(text, longest) or (holds_instruction and text in longest) for text in texts.values()):
        cause = f"has text under {named(texts)}, and it is unclear which of them make the prompt"
        raise BadEntry(cause, _say_which(list(texts)))
    return longest


def _is_training_text(text: str, by_role: _ByRole) -> bool:
    asked = [value for key, value in (by_role["instruction"] | by_role["question"]).items() if key != "text"]
    has_answer = any(text_of(answer) in text for answer in by_role["answer"].values())
    return bool(asked) and all(text_of(value) in text for value in asked) and has_answer


def _is_within(part: str, whole: str) -> bool:
    return part == whole or (len(part) >= _CHANCE_CHARACTERS and part in whole)


def _turns(by_role: _ByRole) -> list[Message] | None:
    """None for an entry that is no conversation."""
    lists = by_role["conversation"] | by_role["dialogue"]
    if len(lists) > 1:
        raise BadEntry(
            f"has conversations under {named(lists)}, and it is unclear which to send",
            "Keep one, or name it with --prompt-fields.",
        )
    for key, turns in lists.items():
        return [read_users_turn(turn) if key == "turns" else read_message(turn) for turn in turns]
    return None


def _check_nothing_is_left(by_role: _ByRole, messages: list[Message], *, is_conversation: bool) -> None:
    """Text that has no place in the messages may have been meant for the model, unless they already hold it."""
    has_question = is_conversation or by_role["question"] or by_role["instruction"]
    said = "\n".join(message["content"] for message in messages)
    left = doubtful_fields(by_role, said, has_question=bool(has_question))
    if is_conversation:
        left |= by_role["instruction"] | by_role["context"] | by_role["question"] | by_role["choices"]
    if not left:
        return
    if is_conversation and messages[0]["content"] in text_of(left.get("text")):  # the same, as a training text
        left.pop("text", None)
    if unplaced := [key for key, value in left.items() if text_of(value).strip() not in said]:
        sent = [key for role in PROMPT_ROLES for key in by_role[role] if key not in unplaced]
        in_order = list(dict.fromkeys([*by_role["system"], *by_role["instruction"], *unplaced, *sent]))
        cause = f"has text under {named(unplaced)} beside {named(sent)}, and it is unclear which make the prompt"
        raise BadEntry(cause, _PLACE_IT if is_conversation else _say_which(in_order))


def _system(fields: _Fields, own: list[Message]) -> list[Message]:
    texts = [text_of(_without_types(value)) for value in fields.values()]
    text = "\n\n".join(text for text in dict.fromkeys(texts) if ("system", text) != (own[0]["role"], own[0]["content"]))
    return [read_message({"role": "system", "content": text})] if text else []


def _without_types(value: Any) -> Any:
    """A system prompt may be a list of text parts, as a message's content is."""
    return [by_key(part).get("text", part) for part in value] if isinstance(value, list) else value


def _options(fields: _Fields) -> _Fields:
    if not fields:
        return {}
    options = {key: from_cell(value) if _may_be_json(key, value) else value for key, value in fields.items()}
    options = {key: value for key, value in options.items() if not is_empty(value)}
    for key in options.keys() & {"tools", "functions"}:
        if not isinstance(options[key], list):
            raise BadEntry(f"has {key} that are not a list", "Write them as in OpenAI's API.")
    if "tools" in options:
        options["tools"] = list(map(_tool, options["tools"]))
    try:
        json.dumps(options, ensure_ascii=False, allow_nan=False).encode()
    except ValueError as error:
        raise BadEntry(f"has an infinity or half a character under {named(options)}", "Remove it.") from error
    return options


def _may_be_json(key: str, value: Any) -> bool:
    """A `stop` of 1 and a `user` of 7 are text."""
    if key in ("stop", "guided_regex"):
        return key == "stop" and str(value).startswith('["')
    return role_of(key) == "option"


def _tool(tool: Any) -> Any:
    """Data sets, and OpenAI's Responses API, leave out the wrapper that the chat endpoint wants."""
    if not isinstance(tool, dict) or "name" not in tool:
        return tool
    return {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}


def _output_tokens(fields: _Fields) -> int | None:
    """Of a length and a limit, the smaller."""
    counts = []
    for key, value in fields.items():
        count = from_cell(value)
        if type(count) in (int, float) and count in _NO_LIMIT:
            continue
        if type(count) not in (int, float) or not 1 <= count <= MOST_TOKENS or count % 1:
            cause = f"has a {key} of {value!r:.40}, which is not a whole number from 1 to {MOST_TOKENS:,}"
            raise BadEntry(cause, "Write it in plain digits, or remove it.")
        if isinstance(value, str) and is_ambiguous(value.strip()):
            raise BadEntry(f"has a {key} of {value}, whose point may mark thousands", "Write it without one.")
        counts.append(int(count))
    return min(counts, default=None)


def _as_one_text(tools: Any, messages: list[Message]) -> str:
    parts = [tools, *(part for message in messages for part in (message["content"], message.get("tool_calls")))]
    texts = (part if isinstance(part, str) else json.dumps(part, ensure_ascii=False) for part in parts if part)
    return "\n\n".join(texts)

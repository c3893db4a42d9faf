"""Reads a file of prompts: JSON, JSON lines, CSV, or one text. A conversation keeps its messages."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.analysis.base.errors import UsageError
from harness.analysis.base.recordfile import CsvRules, FileRecord, JsonRules, csv_records, find_header, json_records
from harness.analysis.base.textfile import read_text

Message = dict[str, Any]  # OpenAI's: `role`, `content` as text, and whatever else the file gave, such as `tool_calls`

_TEXT_KEYS = ("prompt", "text", "input_text", "question", "instruction", "input", "query", "prompts")
_PROMPT_KEYS = ("messages", *_TEXT_KEYS)
_SHAREGPT_KEYS = ("conversations", "conversation")
_LIST_KEYS = ("prompts", "data", "requests")  # of a JSON file that is one object
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bing": "assistant", "bard": "assistant"}
_ENTRY_REMEDY = 'Write each as {"prompt": "..."} or {"messages": [{"role": "user", "content": "..."}]}.'
_AS_ONE_PROMPT = "To send the whole file as one prompt, name it .txt."


@dataclass(frozen=True)
class Prompt:
    text: str  # of a conversation: its messages, with a blank line between them
    messages: tuple[Message, ...] = ()  # empty for plain text

    def as_chat(self) -> list[Message]:
        return list(self.messages) or [{"role": "user", "content": self.text}]


class _BadEntry(UsageError):
    """Its cause is a clause, to follow the place of the entry."""


@functools.cache
def read_prompts(path: Path) -> list[Prompt]:
    """The file's suffix says what it holds. A file of no known suffix is one prompt as a whole."""
    text, suffix = read_text(path, "prompt file"), path.suffix.lower()
    if not text or text.isspace():
        raise UsageError(f"The prompt file {path} is empty.", "Put a prompt in it.")
    if suffix in (".json", ".jsonl", ".ndjson"):
        entries = _json_entries(text, path)
    elif suffix in (".csv", ".tsv"):
        entries = _csv_entries(text, path)
    else:
        return [Prompt(text.strip())]
    prompts = []
    for entry in entries:
        try:
            if prompt := _prompt(entry.value):
                prompts.append(prompt)
        except _BadEntry as error:
            raise UsageError(f"{path}, {entry.place} {error.cause}.", error.remedy) from error
    if not prompts:
        raise UsageError(f"The prompt file {path} has no prompt.", "Put a prompt in it.")
    return prompts


def _json_entries(text: str, path: Path) -> Iterator[FileRecord]:
    """Arrays and lines are saved under either suffix, so the content decides."""
    for record in json_records(text, path, _ENTRY_REMEDY, JsonRules(is_part=_is_message)):
        listed = _listed(record.value) if record.entry is None else None
        if listed is None:
            yield record
        elif listed and _is_message(listed[0]):
            yield FileRecord(listed, record.line)
        else:
            yield from record.entries(listed)


def _listed(value: Any) -> list[Any] | None:
    """The array in an object that only wraps it."""
    fields = _fields(value)
    for key in _LIST_KEYS:
        if isinstance(listed := fields.get(key), list):
            return listed
    return None


def _is_message(value: Any) -> bool:
    fields = _fields(value)
    return "role" in fields and "content" in fields


def _csv_entries(text: str, path: Path) -> Iterator[FileRecord]:
    delimiters = "\t,;" if path.suffix.lower() == ".tsv" else ",;\t"
    rules = CsvRules(delimiters, _key, is_header=lambda keys: any(key in _TEXT_KEYS for key in keys), holds_prose=True)
    header = find_header(text, rules)
    if not header:
        first_line = text.strip().partition("\n")[0]
        raise UsageError(
            f"{path} has no column named {', '.join(_TEXT_KEYS)}. It begins {first_line!r:.120}.",
            f"Add a header that names the column of prompts `prompt`. {_AS_ONE_PROMPT}",
        )
    remedy = f"Put a prompt that holds {header.delimiter!r} in double quotes, and double the quotes inside it."
    return csv_records(text, path, remedy, header, rules)


def _prompt(entry: Any) -> Prompt | None:
    """None for an entry that is to be left out."""
    if not isinstance(entry, dict):
        return _text_or_chat(entry)
    fields = _fields(entry)
    if body := _fields(fields.get("body")):  # a line of OpenAI's batch files
        fields = body
    for key in _SHAREGPT_KEYS:
        if isinstance(fields.get(key), list):
            return _opening([_message(turn) for turn in fields[key]])
    return _text_or_chat(_content(fields))


def _content(fields: dict[str, Any]) -> Any:
    """What the first key of a prompt holds, or None."""
    for key in _PROMPT_KEYS:
        if content := fields.get(key):
            return _with_input(content, fields.get("input")) if key == "instruction" else content
    return None


def _with_input(instruction: Any, given: Any) -> Any:
    """Alpaca's prompts come in these two halves."""
    if _is_text(instruction) and isinstance(given, str) and given:
        return f"{instruction}\n\n{given}"
    return instruction


def _text_or_chat(content: Any) -> Prompt:
    if isinstance(content, list):
        return _unanswered([_message(turn) for turn in content])
    if not _is_text(content):
        raise _BadEntry(f"has no text under {', '.join(_PROMPT_KEYS)}", f"{_ENTRY_REMEDY} {_AS_ONE_PROMPT}")
    return Prompt(_whole_characters(content))


def _is_text(content: Any) -> bool:
    return isinstance(content, str) and bool(content.strip())


def _unanswered(messages: list[Message]) -> Prompt:
    while messages and messages[-1]["role"] == "assistant":  # the answer, which the model is to write
        messages.pop()
    prompt = _conversation(messages)
    if not prompt:
        raise _BadEntry("has no message to answer", _ENTRY_REMEDY)
    return prompt


def _opening(messages: list[Message]) -> Prompt | None:
    """Serving benchmarks send a ShareGPT conversation's first question. The published set has some with none."""
    for at, message in enumerate(messages):
        if message["role"] == "user" and message["content"].strip():
            return _conversation([*(earlier for earlier in messages[:at] if earlier["role"] == "system"), message])
    return None


def _conversation(messages: list[Message]) -> Prompt | None:
    text = "\n\n".join(message["content"] for message in messages if message["content"])
    return Prompt(text, tuple(messages)) if text.strip() else None


def _message(turn: Any) -> Message:
    """From OpenAI's form, or from ShareGPT's with its `from` and `value`."""
    fields = _fields(turn)
    role = fields.pop("from", fields.get("role"))
    content = fields.pop("value", fields.get("content")) or ""
    if isinstance(content, list):
        texts = [_fields(part).get("text") for part in content]
        if all(isinstance(text, str) for text in texts):
            content = "\n".join(map(str, texts))
    if not isinstance(role, str) or not isinstance(content, str):
        raise _BadEntry(f"has a message that is not a role and a text: {turn!r:.80}", _ENTRY_REMEDY)
    return fields | {"role": _ROLES.get(role.lower(), role.lower()), "content": _whole_characters(content)}


def _fields(value: Any) -> dict[str, Any]:
    return {_key(key): field for key, field in value.items()} if isinstance(value, dict) else {}


@functools.lru_cache(maxsize=256)
def _key(name: str) -> str:
    return "_".join(name.lower().split())


def _whole_characters(text: str) -> str:
    """JSON can spell half a surrogate pair, which no tokenizer takes."""
    return text.encode(errors="replace").decode()

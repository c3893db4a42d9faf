"""Reads a file of prompts: JSON, JSON lines, CSV, or one text. A conversation keeps its messages."""

import csv
import functools
import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.analysis.base.errors import UsageError
from harness.analysis.base.textfile import MAX_BYTES, read_text

Message = dict[str, Any]  # OpenAI's: `role`, `content` as text, and whatever else the file gave, such as `tool_calls`

_TEXT_KEYS = ("prompt", "text", "input_text", "question", "instruction", "input", "query", "prompts")
_SHAREGPT_KEYS = ("conversations", "conversation")
_LIST_KEYS = ("prompts", "data", "requests")  # of a JSON file that is one object
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bing": "assistant", "bard": "assistant"}
_HEADER_WITHIN_ROWS = 20
_ENTRY_REMEDY = 'Write each as {"prompt": "..."} or {"messages": [{"role": "user", "content": "..."}]}.'
_AS_ONE_PROMPT = "To send the whole file as one prompt, name it .txt."


@dataclass(frozen=True)
class Prompt:
    text: str  # of a conversation: its messages, with a blank line between them
    messages: tuple[Message, ...] = ()  # empty for plain text

    def as_chat(self) -> list[Message]:
        return list(self.messages) or [{"role": "user", "content": self.text}]


@functools.cache
def read_prompts(path: Path) -> list[Prompt]:
    """The file's suffix says what it holds. A file of no known suffix is one prompt as a whole."""
    text, suffix = read_text(path, "prompt file"), path.suffix.lower()
    if not text.strip():
        raise UsageError(f"The prompt file {path} is empty.", "Put a prompt in it.")
    if suffix in (".json", ".jsonl", ".ndjson"):
        entries = _json_entries(text, path)
    elif suffix in (".csv", ".tsv"):
        entries = _csv_entries(text, path)
    else:
        return [Prompt(text.strip())]
    prompts = [prompt for where, entry in entries if (prompt := _prompt(entry, f"{path}, {where}"))]
    if not prompts:
        raise UsageError(f"The prompt file {path} has no prompt.", "Put a prompt in it.")
    return prompts


def _json_entries(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    """Each entry with its place. Arrays and lines are saved under either suffix, so the content decides."""
    decoder, at, line = json.JSONDecoder(), 0, 1
    starts = re.compile(r"\S")
    while start := starts.search(text, at):
        line += text.count("\n", at, start.start())
        try:
            value, at = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            # A line that is cut short is noticed only on the next one.
            line = text[: getattr(error, "pos", start.end())].rstrip().count("\n") + 1 if at == 0 else line
            cause = f"{path}, line {line} is not JSON: {getattr(error, 'msg', error)}."
            raise UsageError(cause, _ENTRY_REMEDY) from error
        fields = _fields(value)
        value = next((fields[key] for key in _LIST_KEYS if isinstance(fields.get(key), list)), value)
        if isinstance(value, list) and not (value and "role" in _fields(value[0]) and "content" in _fields(value[0])):
            yield from ((f"entry {number}", entry) for number, entry in enumerate(value, 1))
        else:
            yield f"line {line}", value
        line += text.count("\n", start.start(), at)


def _csv_entries(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(MAX_BYTES)
    for delimiter in "\t,;" if path.suffix.lower() == ".tsv" else ",;\t":
        rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            header = next((row for _, row in zip(range(_HEADER_WITHIN_ROWS), rows, strict=False) if _names(row)), None)
        except csv.Error:  # quotes that make sense only with another delimiter
            continue
        if header is None:
            continue
        try:
            for row in rows:
                if any(map(str.strip, row[len(header) :])):
                    raise csv.Error(f"it has {len(row)} cells under a header of {len(header)}")
                if any(map(str.strip, row)) and row != header:
                    yield f"line {rows.line_num}", dict(zip(header, row, strict=False))
        except csv.Error as error:
            remedy = f"Put a prompt that holds {delimiter!r} in double quotes, and double the quotes inside it."
            raise UsageError(f"{path}, line {rows.line_num} is not CSV: {error}.", remedy) from error
        return
    raise UsageError(
        f"{path} has no column named {', '.join(_TEXT_KEYS)}. It begins {text.strip().partition(chr(10))[0]!r:.120}.",
        f"Add a header that names the column of prompts `prompt`. {_AS_ONE_PROMPT}",
    )


def _names(row: list[str]) -> bool:
    """Whether the row is a header that names a column of prompts."""
    return any(_key(cell) in _TEXT_KEYS for cell in row)


def _prompt(entry: Any, where: str) -> Prompt | None:
    fields = _fields(entry)
    fields = _fields(fields.get("body")) or fields  # a line of OpenAI's batch files
    for turns in map(fields.get, _SHAREGPT_KEYS):
        if isinstance(turns, list):
            return _opening([_message(turn, where) for turn in turns])
    key = next((key for key in ("messages", *_TEXT_KEYS) if fields.get(key)), None)
    value = fields[key] if key else entry
    if isinstance(value, list):
        messages = [_message(turn, where) for turn in value]
        while messages and messages[-1]["role"] == "assistant":  # the answer, which the model is to write
            messages.pop()
        if prompt := _conversation(messages):
            return prompt
        raise UsageError(f"{where} has no message to answer.", _ENTRY_REMEDY)
    if not isinstance(value, str) or not value.strip():
        keys = ", ".join(("messages", *_TEXT_KEYS))
        raise UsageError(f"{where} has no text under {keys}.", f"{_ENTRY_REMEDY} {_AS_ONE_PROMPT}")
    if key == "instruction" and isinstance(fields.get("input"), str) and fields["input"]:  # Alpaca's two halves
        value += f"\n\n{fields['input']}"
    return Prompt(_whole_characters(value))


def _opening(messages: list[Message]) -> Prompt | None:
    """Serving benchmarks send a ShareGPT conversation's first question. The published set has some with none."""
    for at, message in enumerate(messages):
        if message["role"] == "user" and message["content"].strip():
            return _conversation([*(earlier for earlier in messages[:at] if earlier["role"] == "system"), message])
    return None


def _conversation(messages: list[Message]) -> Prompt | None:
    text = "\n\n".join(message["content"] for message in messages if message["content"])
    return Prompt(text, tuple(messages)) if text.strip() else None


def _message(turn: Any, where: str) -> Message:
    fields = _fields(turn)
    role, content = fields.pop("from", fields.get("role")), fields.pop("value", fields.get("content")) or ""
    if isinstance(content, list) and all(isinstance(_fields(part).get("text"), str) for part in content):
        content = "\n".join(_fields(part)["text"] for part in content)
    if not isinstance(role, str) or not isinstance(content, str):
        raise UsageError(f"{where} has a message that is not a role and a text: {turn!r:.80}.", _ENTRY_REMEDY)
    return fields | {"role": _ROLES.get(role.lower(), role.lower()), "content": _whole_characters(content)}


def _fields(value: Any) -> dict[str, Any]:
    return {_key(key): field for key, field in value.items()} if isinstance(value, dict) else {}


def _key(name: str) -> str:
    return "_".join(name.lower().split())


def _whole_characters(text: str) -> str:
    """JSON can spell half a surrogate pair, which no tokenizer takes."""
    return text.encode(errors="replace").decode()

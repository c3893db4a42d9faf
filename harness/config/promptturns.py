"""The messages of a prompt file's conversation, and which of them are sent."""

import functools
import unicodedata
from collections.abc import Iterator
from typing import Any

from harness.config.promptfields import ENTRY_REMEDY, BadEntry, by_key, check_only_text
from harness.config.promptvalues import text_of

Message = dict[str, Any]  # OpenAI's: `role`, `content` as text, and whatever else the file gave, such as `tool_calls`

_SPEAKERS = {"human": "user", **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model"), "assistant")}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "function_call", "observation")


def read_message(turn: Any) -> Message:
    """From OpenAI's form, or from ShareGPT's with its `from` and `value`."""
    fields = by_key(turn)
    role = fields.pop("from", fields.get("role"))
    content = fields.pop("value", fields.get("content")) or ""
    if isinstance(content, list):
        texts = [by_key(part).get("text") for part in content]
        if all(isinstance(text, str) for text in texts):
            content = "\n".join(map(str, texts))
    if not isinstance(role, str) or not isinstance(content, str):
        raise BadEntry(f"has a message that is not a role and a text: {turn!r:.80}", ENTRY_REMEDY)
    return fields | {"role": _role(role), "content": whole_characters(content)}


def read_users_turn(turn: Any) -> Message:
    """MT-Bench, Arena-Hard and AIPerf list only what the user says."""
    fields = by_key(turn)
    if "from" in fields or ("role" in fields and not fields.keys() & {"text", "texts"}):
        return read_message(turn)
    check_only_text(fields)
    texts = fields.pop("texts", None)
    content = fields.pop("content", None) or fields.pop("text", None) or (texts and text_of(texts)) or turn
    return read_message(fields | {"role": fields.get("role") or "user", "content": content})


def read_history(history: list[Any]) -> Iterator[Message]:
    for earlier in history:
        if isinstance(earlier, list) and len(earlier) == 2:
            yield read_message({"role": "user", "content": earlier[0]})
            yield read_message({"role": "assistant", "content": earlier[1]})
        else:
            yield read_message(earlier)


@functools.lru_cache(maxsize=64)
def _role(speaker: str) -> str:
    name = unicodedata.normalize("NFKC", speaker).lower().strip(" .:")
    return _SPEAKERS.get(name, name)


def unanswered(turns: list[Message]) -> list[Message]:
    messages = list(turns)
    while messages and messages[-1]["role"] == "assistant":  # the answer, which the model is to write
        messages.pop()
    if not any(message["content"].strip() for message in messages):
        raise BadEntry("has no message to answer", ENTRY_REMEDY)
    return messages


def opening(turns: list[Message]) -> list[Message]:
    """Serving benchmarks send a ShareGPT conversation's first question. The published set has some with none."""
    kept = []
    for turn in turns:
        role, content = turn["role"], turn["content"]
        if role not in _KNOWN_ROLES:
            raise BadEntry(f"has a turn from {role!r:.40}, who may or may not be the user", "Name the user `human`.")
        if role in ("system", "developer", "user") and content.strip():
            kept.append({"role": role, "content": content})  # data sets keep notes on a turn beside these
            if role == "user":
                return kept
    return []


def by_turn(messages: list[Message], *, with_tools: bool) -> list[list[Message]]:
    """What is said before each answer, which is left out. A call of a tool and its result stay with their question."""
    turns: list[list[Message]] = []
    instructions: list[Message] = []
    for message, following in zip(messages, [*messages[1:], {}], strict=True):
        role, has_text = message["role"], bool(message["content"].strip())
        if role in ("system", "developer") and has_text:
            instructions.append(message)
        elif role == "user" and has_text:
            turns.append([*instructions, message])
            instructions = []
        elif with_tools and turns and "tool" in (role, following.get("role")):
            turns[-1].append(message)
    return turns


def whole_characters(text: str) -> str:
    """JSON can spell half a surrogate pair, which no tokenizer takes."""
    return text if text.isascii() else text.encode(errors="replace").decode()

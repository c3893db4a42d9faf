"""What a field of a prompt file's entry is, by the names that data sets and APIs give it."""

import functools
import math
import re
from collections.abc import Iterable
from typing import Any, Literal

from harness.analysis.base.errors import UsageError
from harness.analysis.base.text import listed, printable, shortened

FieldRole = Literal[
    "conversation",  # whose whole history is one request, unless it is sent turn by turn
    "dialogue",  # whose first question is
    "history",  # pairs of a question and its answer, before the question
    "system",
    "instruction",
    "context",
    "question",
    "choices",
    "length",  # of the answer
    "option",  # of the request
    "media",
    "answer",
    "remark",  # about the entry
    "unknown",
]

PROMPT_ROLES: tuple[FieldRole, ...] = ("conversation", "dialogue", "instruction", "context", "question")
_QUESTION_KEYS = ("prompt", "text", "input_text", "question", "input", "query", "prompts", "problem")
HEADING_KEYS = (
    *_QUESTION_KEYS,
    "user_prompt",
    "user_message",
    "user",
    "instruction",
    "messages",
)  # a CSV file has one of them
# The first pattern that matches the whole key decides.
_PATTERNS: dict[FieldRole, str] = {
    "conversation": "messages",
    "dialogue": "conversations?|turns",
    "history": "history",
    "system": "system|system_?(prompt|message|instruction)|instructions",
    "instruction": "instruction",
    "context": "(context|passage|document|paragraph)s?|article",
    "question": "|".join(_QUESTION_KEYS) + "|user(_prompt|_message)?",
    "choices": "choices|options|(choice|option)_?[a-j0-9]|[a-e]",
    "length": "max_?(completion_|output_|new_)?tokens|(expected_)?output_(tokens|len|length|tokens_count)"
    "|n(um)?_predict",
    "option": "tools|tool_choice|parallel_tool_calls|functions|function_call|response_format|structured_outputs"
    "|guided_(json|regex|choice|grammar)|stop|ignore_eos|temperature|top_p|top_k|min_p|logit_bias"
    "|(frequency|presence|repetition)_penalty|reasoning_effort|chat_template_kwargs",
    "media": "(image|audio|video)s?(_(url|path|file)s?)?",
    "answer": "(.*_)?(answer|output|response|completion|solution|reference|target|label|chosen|rejected|expected|ideal"
    "|assistant|truth|summary|highlight|explanation|rationale|reasoning|test)(s|e?s?_.*|_?[0-9]+)?",
    "remark": "(.*_)?(id|url|title|category|topic|tag|class|meta|metadata|license|header|moderation|kwargs|note|comment"
    "|remark|source|description|origin|author|citation|provenance|annotation|embedding|mask|score|logprob)(e?s)?",
}
_ROLES = [(re.compile(pattern), role) for role, pattern in _PATTERNS.items()]
_LONGEST_KEY = 100
ENTRY_REMEDY = 'Write each as {"prompt": "..."} or {"messages": [{"role": "user", "content": "..."}]}.'


class BadEntry(UsageError):
    """Its cause is a clause, to follow the place of the entry."""


@functools.lru_cache(maxsize=1024)
def role_of(key: str) -> FieldRole:
    return next((role for pattern, role in _ROLES if pattern.fullmatch(key[:_LONGEST_KEY])), "unknown")


def is_sent(key: str) -> bool:
    return role_of(key) not in ("answer", "remark", "unknown")


def by_key(value: Any) -> dict[str, Any]:
    """An object's fields; none for any other value."""
    return {field_key(name): field for name, field in value.items()} if isinstance(value, dict) else {}


@functools.lru_cache(maxsize=1024)
def field_key(name: str) -> str:
    """`System Prompt`, `system-prompt` and `systemPrompt` are all `system_prompt`."""
    words = re.sub("(?<=[a-z])(?=[A-Z][a-z])|-", " ", name)
    return "_".join(words.lower().split())


def check_only_text(fields: dict[str, Any]) -> None:
    if media := [key for key, value in fields.items() if role_of(key) == "media" and not is_empty(value)]:
        raise BadEntry(f"has {named(media)}, and only text is sent", "Remove that.")


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value in (None, [], {}) or (isinstance(value, float) and math.isnan(value))  # pandas writes NaN for none


def named(keys: Iterable[str]) -> str:
    return listed([printable(shortened(key, 30)) or "(no name)" for key in keys], 8)

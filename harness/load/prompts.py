"""The body of each request. Its prompt is one that the server has not seen, and needs no tokenizer here."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from harness.analysis.base.errors import HarnessError, UsageError
from harness.analysis.runfolder.load import Endpoint
from harness.analysis.traffic.lengths import MOST_TOKENS, Shape
from harness.config.promptentry import Prompt

# Common enough to be one token each, and of one length for a tokenizer that goes by letters.
WORDS = """
about after again begin black board bring build carry cause check child class clear close color cover early earth field
final first force found front glass great green group heart horse house human large learn level light local money month
music night north order paper party place plant point power river round short small sound south space state stone story
table today water white
""".split()  # noqa: SIM905
TOKEN_IDS = range(110, 238)  # in every vocabulary, and past the special tokens at its start
_TAG_WORDS = 5
_BETWEEN_TURNS = "\n\n"  # of a file's conversation, on the endpoint that has no messages
_CHARACTERS_PER_TOKEN = 4
_ENDING_OPTIONS = ("stop", "structured_outputs", "guided_", "json_schema", "grammar")  # by the start of their keys

# The least by which a server shows that an answer short of its limit is whole.
EarlyEnd = Literal["finish_reason", "usage", "end_mark"]
Content = str | list[Any]  # a prompt: text, token ids or messages


@dataclass(frozen=True)
class Writer:
    """Writes requests as one server takes them. A prompt of n pieces has `fixed_tokens + n * piece_tokens` tokens."""

    endpoint: Endpoint
    model: str
    options: dict[str, Any] = field(default_factory=dict)
    limit_key: str = "max_tokens"
    pieces: Sequence[str] | Sequence[int] = tuple(WORDS)  # words, or token ids
    fixed_tokens: float = 0.0  # the chat template's, or the one that begins a text
    piece_tokens: float = 1.0
    turn_tokens: float = 0.0  # what the template adds to an answer and the message after it
    system_tokens: float | None = None  # and to a system message. None: a shared prefix begins the user's text
    given: Sequence[Prompt] = ()  # from a file
    own_lengths: bool = True  # those that a file's entries ask for
    keep_alive: bool = True  # a connection can serve another request
    early_end: EarlyEnd = "finish_reason"
    id_keys: Sequence[str] = ()  # nested, under which the body names its request where X-Request-Id may not arrive

    @property
    def kind(self) -> str:
        return "file" if self.given else "words" if isinstance(self.pieces[0], str) else "token_ids"

    def body(self, shape: Shape, number: int, salt: str) -> dict[str, Any]:
        return self.request(self.prompt(shape, number, salt), shape, number)

    def prompt(self, shape: Shape, number: int, salt: str, turn: int = 1) -> Content:
        """One with no history. Two salts give prompts that differ from their first words on."""
        if not shape.prompt_tokens:
            return self._from_file(shape, number, salt)
        has_system = bool(shape.blocks) and self.system_tokens is not None
        count = self._count(shape.prompt_tokens - self.fixed_tokens - (self.system_tokens or 0) * has_system)
        shared = self._shared(shape, count - has_system, salt) if shape.blocks else b""
        own = _draw(_own_seed(salt, number, turn), count - len(shared))
        if has_system and shared:
            return [_message("system", self._joined(shared)), _message("user", self._joined(own))]
        content = self._joined(shared + own)
        return [_message("user", content)] if self.endpoint == "chat" else content

    def with_answer(self, prompt: Any, text: str, token_ids: list[int]) -> Content:
        if self.endpoint == "chat":
            return [*prompt, _message("assistant", text)]
        return prompt + text if isinstance(prompt, str) else [*prompt, *token_ids]

    def continued(self, history: Any, new: Shape, number: int, turn: int, salt: str) -> Content:
        """The prompt of a later turn, whose `history` ends with an answer."""
        if not new.prompt_tokens:
            given = self._given(number, turn)
            if self.endpoint == "chat":
                return [*history, *given.as_chat()]
            return f"{history}{_BETWEEN_TURNS}{given.text}"
        content = self._joined(_draw(_own_seed(salt, number, turn), self._count(new.prompt_tokens - self.turn_tokens)))
        if self.endpoint == "chat":
            return [*history, _message("user", content)]
        return f"{history} {content}" if isinstance(content, str) else [*history, *content]

    def request(self, content: Content, shape: Shape, number: int) -> dict[str, Any]:
        prompt_key = "messages" if self.endpoint == "chat" else "prompt"
        limit = {self.limit_key: shape.output_tokens}
        options = self.options if shape.prompt_tokens else self._options_for(self._given(number))
        return {"model": self.model, prompt_key: content, **limit, "stream": True, **options}

    def named(self, body: bytes, request_id: str) -> bytes:
        """A body that has that key from a prompt file stays as it is."""
        if not self.id_keys or f'"{self.id_keys[0]}":'.encode() in body:
            return body
        opening = "".join(f'{{"{key}":' for key in self.id_keys)
        return f'{opening}"{request_id}"{"}" * (len(self.id_keys) - 1)},'.encode() + body[1:]

    def with_prompts(self, given: Sequence[Prompt]) -> Self:
        if self.kind == "token_ids":
            raise HarnessError("The server takes no text, only token ids.", "Leave out --prompt-file.")
        if self.endpoint == "completions" and any(prompt.tools for prompt in given):
            raise UsageError("The file's prompts have tools, which only chat can carry.", "Use --endpoint chat.")
        return replace(self, given=given)

    @property
    def fixes_output(self) -> bool:
        """Whether every answer is to have the length that is asked for."""
        return "ignore_eos" in self.options and not any(map(ends_by_itself, self.given))

    def own_shape(self, shape: Shape, number: int, turn: int = 1) -> Shape:
        """With the length that this request's entry in the file asks for, if it does."""
        own_tokens = self.own_lengths and self.given and self._given(number, turn).output_tokens
        return shape._replace(output_tokens=own_tokens) if own_tokens else shape

    def estimate_tokens(self, shape: Shape, number: int) -> int:
        """For a server that does not count. Of a prompt with no history."""
        given_tokens = 0 if shape.prompt_tokens else self.tokens_in(self._given(number).text)
        return shape.prompt_tokens or sum(shape.block_ends) + _TAG_WORDS + given_tokens

    def tokens_in(self, content: Content) -> int:
        """An estimate, for a file's text or messages."""
        texts = [content] if isinstance(content, str) else [message.get("content") or "" for message in content]
        return sum(len(text.encode()) for text in texts) // _CHARACTERS_PER_TOKEN

    def _count(self, tokens: float) -> int:
        """The pieces that have this many."""
        return max(1, round(tokens / self.piece_tokens))

    def _shared(self, shape: Shape, most: int, salt: str) -> bytes:
        """Its blocks' pieces."""
        parts, start = [], 0
        for block, end_tokens in zip(shape.blocks, shape.ends, strict=True):
            end = min(self._count(end_tokens), most)
            parts.append(_draw(f"{salt} block {block}", end - start))
            start = end
        return b"".join(parts)

    def _joined(self, drawn: bytes) -> Content:
        pieces = self._pieces(drawn)
        return " ".join(pieces) if isinstance(self.pieces[0], str) else pieces

    def _from_file(self, shape: Shape, number: int, salt: str) -> Content:
        """Each pass through the file has its own tag, so prompts share what they share in the file, and no more.

        After a shared prefix each has its own, so they share only that.
        """
        prompt, tagged = self._given(number), number if shape.blocks else number // len(self.given)
        drawn = self._shared(shape, MOST_TOKENS, salt) + _draw(f"{salt} {tagged}", _TAG_WORDS)
        tag = f"{self._joined(drawn)}\n"
        if self.endpoint == "completions":
            return tag + prompt.text
        first, *rest = prompt.as_chat()
        return [first | {"content": tag + (first.get("content") or "")}, *rest]

    def _options_for(self, prompt: Prompt) -> dict[str, Any]:
        options = self.options | prompt.options
        if ends_by_itself(prompt):
            options.pop("ignore_eos", None)
        return options

    def _given(self, number: int, turn: int = 1) -> Prompt:
        first = self.given[number % len(self.given)]
        return first if turn == 1 else first.later[turn - 2]

    def _pieces(self, drawn: bytes) -> list[Any]:
        by_byte = (list(self.pieces) * (256 // len(self.pieces) + 1))[:256]
        return list(map(by_byte.__getitem__, drawn))


def ends_by_itself(prompt: Prompt) -> bool:
    """With ignore_eos a server writes on past the end of a tool call or a format, work that it never does in use."""
    options = prompt.options
    if "ignore_eos" in options:
        return not options["ignore_eos"]
    may_call = prompt.tools and options.get("tool_choice") != "none"
    has_format = options.get("response_format") not in (None, {"type": "text"})
    return bool(may_call or has_format or any(key.startswith(_ENDING_OPTIONS) for key in options))


def _message(role: str, content: Content) -> dict[str, Any]:
    return {"role": role, "content": content}


def _own_seed(salt: str, number: int, turn: int) -> str:
    return f"{salt} {number}" if turn == 1 else f"{salt} {number} {turn}"


def _draw(seed: str, count: int) -> bytes:
    """Fewer are the start of more, which holds only for whole words of the generator."""
    return random.Random(seed).randbytes(count + -count % 4)[:count]

"""A few small requests before any load: is the URL, key and model right, and how does this server count tokens?"""

import asyncio
import contextlib
import re
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NoReturn

import aiohttp
import httpx
import msgspec

from harness.analysis.base.echoes import keep_from_logs
from harness.analysis.base.errors import HarnessError, Notice
from harness.analysis.base.secrets import redact
from harness.analysis.base.text import listed, shortened
from harness.analysis.runfolder.engines import SERVERS
from harness.analysis.runfolder.load import Endpoint
from harness.analysis.traffic.lengths import Shape
from harness.config.promptentry import Prompt
from harness.environment import CLIENT_ID_ARGUMENT
from harness.load.address import KEY_VARIABLE, ROUTES, ServerAddress
from harness.load.client.events import error_text
from harness.load.client.request import fetch, new_session
from harness.load.client.stream import Answer
from harness.load.client.talk import KeptAnswer
from harness.load.metrics import plain_client
from harness.load.prompts import TOKEN_IDS, WORDS, Content, EarlyEnd, Writer
from harness.load.settings import LoadSettings

# What we would like a server to take, best first. A strict one refuses a key that it does not know.
_USAGE = {"stream_options": {"include_usage": True}}
_OPTIONS: tuple[dict[str, Any], ...] = (
    {"temperature": 0, "ignore_eos": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}},
    {"temperature": 0, "ignore_eos": True, **_USAGE},
    {"temperature": 0, **_USAGE},
    {"temperature": 0, "ignore_eos": True},
    {"temperature": 0},
    _USAGE,
    {},
)
_ID_KEYS: dict[str | None, tuple[str, ...]] = {"sglang": ("rid",)}  # by the software that its list of models names
_ID_KEYS_PAST_A_ROUTER = _ID_KEYS | {"vllm": ("vllm_xargs", CLIENT_ID_ARGUMENT)}
# With ignore_eos an answer has end tokens inside it. A history without them would leave the cache at the first one.
_EVERY_TOKEN = {"skip_special_tokens": False, "spaces_between_special_tokens": False}
_REFUSED, _NO_ROUTE, _NO_KEY = (400, 422), (404, 405, 501), (401, 403)
# Some servers say this with a 500, or inside a stream.
_NO_MODEL = re.compile(r"\b(unknown|invalid|no such) model|\bmodel\b.*\b(not found|does not exist)", re.IGNORECASE)
_SHORT, _LONG, _LONGEST = 8, 40, 200  # pieces in the prompts that are counted
_USUAL_CONTEXT = 2048  # where the server names none
_FEWEST_PIECE_TOKENS = 0.1  # below it, the counts do not follow the prompt
_OUTPUT_TOKENS = 2
_TRIES = 3
_ANSWER_S = 15
_CLOSE_S = 0.1
_CHECK_URL = "Check the URL: it is the server's, such as http://localhost:8000."


@dataclass(frozen=True)
class Terms:
    """What the handshake found."""

    writer: Writer
    software: str | None
    max_context_tokens: int | None
    notices: list[Notice]

    def past_a_router(self, engine: str) -> "Terms":
        """A router may give a request another header, and name itself as the software. It passes the body on."""
        if "ignore_eos" not in self.writer.options:  # what refuses one key of an engine's own would refuse the id
            return self
        return replace(self, writer=replace(self.writer, id_keys=_ID_KEYS_PAST_A_ROUTER.get(engine, ())))


@dataclass(frozen=True)
class _Model:
    """What the server's list says of the model that we load."""

    name: str
    is_listed: bool = False
    software: str | None = None
    max_context_tokens: int | None = None


def shake_hands(
    address: ServerAddress, settings: LoadSettings, given: Sequence[Prompt], *, has_turns: bool = False
) -> Terms:
    """Raises for what would fail every request. A server that is only busy or faulty is left for the load to show."""
    with plain_client(address, min(settings.timeout_s + 2, _ANSWER_S)) as client:
        model = _choose_model(_list_models(client, address, settings.model), settings.model)
        words = _known_words(client, address, model)
        model = replace(model, max_context_tokens=model.max_context_tokens or _slot_context(client, address, model))
    probe = _Probe(address, settings.timeout_s)
    endpoints = _endpoints_to_try(settings.endpoint or address.endpoint, given)
    writer, answer = probe.first_routed([Writer(endpoint, model.name, pieces=tuple(words)) for endpoint in endpoints])
    _check(answer, address, writer, is_listed=model.is_listed)
    if not answer.failure:
        writer = replace(
            writer, keep_alive=asyncio.run(probe.keeps_alive(writer)), early_end=_early_end(writer, answer)
        )
    turns = (turn for prompt in given for turn in (prompt, *prompt.later))
    keep_from_logs([[getattr(turn, field.name) for field in fields(turn)] for turn in turns])
    if has_turns and not answer.failure:
        writer = probe.for_turns(writer, model.software)
    notices = []
    if given:
        writer = writer.with_prompts(given)
    elif counted := probe.calibrated(writer, answer, model.max_context_tokens, has_turns=has_turns):
        writer = probe.with_template(counted, has_turns=has_turns, has_system=bool(settings.shared_prefix))
    else:
        message = "The server did not count the tokens of a first request, so each word of a prompt is taken for one."
        notices.append(Notice(code="prompt_length_unchecked", message=message))
    if "ignore_eos" not in writer.options:
        message = "The server refuses ignore_eos, so answers may be shorter than asked for."
        notices.append(Notice(code="no_ignore_eos", message=message))
    writer = replace(writer, id_keys=_ID_KEYS.get(model.software, ()))
    return Terms(writer, model.software, model.max_context_tokens, notices)


def _refuse_turns() -> NoReturn:
    raise HarnessError(
        "The server takes only token ids and returns none, so a turn cannot carry the answer before it.",
        "Start it with its tokenizer, or send single requests with --turns 1.",
    )


def _endpoints_to_try(asked: Endpoint | None, given: Sequence[Prompt]) -> list[Endpoint]:
    if asked:
        return [asked]
    if any(prompt.messages for prompt in given):
        return ["chat"]
    return ["completions", "chat"]


def _early_end(writer: Writer, answer: Answer) -> EarlyEnd:
    """Some servers give no finish reason even for a whole answer."""
    if answer.finish_reason:
        return "finish_reason"
    if "ignore_eos" not in writer.options:  # an answer may then end anywhere
        return "end_mark"
    return "usage" if answer.output_tokens >= _OUTPUT_TOKENS else "finish_reason"


def quoted(text: str | None) -> str:
    """A server's words, fit to keep and to show."""
    return shortened(" ".join(redact(text or "").split()), 300)


@dataclass(frozen=True)
class _Probe:
    address: ServerAddress
    timeout_s: float

    def first_routed(self, plain: list[Writer]) -> tuple[Writer, Answer]:
        """The first endpoint's form, unless the server has no such route and a later one works."""
        writer, answer = self._accepted(plain[0])
        if answer.http_status in _NO_ROUTE:
            for other, other_answer in map(self._accepted, plain[1:]):
                if not other_answer.failure:
                    return other, other_answer
        return writer, answer

    def _accepted(self, plain: Writer) -> tuple[Writer, Answer]:
        """The best form that is not refused; or the plainest text, with its refusal."""
        for writer in _forms(plain):
            answer = self._ask(writer, _SHORT)
            if answer.http_status not in _REFUSED:
                return writer, answer
            if writer.options == _OPTIONS[-1]:
                refusal = writer, answer
        return refusal

    def calibrated(self, writer: Writer, short: Answer, context: int | None, *, has_turns: bool) -> Writer | None:
        """Two prompts' counts give the tokens of a piece and of the template. Ids are exact where words are not."""
        few = short.tokens.prompt
        if not few:
            return None
        many = self._ask(writer, _LONG).tokens.prompt
        if not many:
            return None
        piece_tokens = (many - few) / (_LONG - _SHORT)
        if piece_tokens != 1:
            exact = self._with_token_ids(writer)
            if exact and has_turns:
                exact = self._with_answers_ids(exact)
            if exact:
                return exact
            piece_tokens = self._refined(writer, few, piece_tokens, context or _USUAL_CONTEXT)
        if piece_tokens < _FEWEST_PIECE_TOKENS:
            return None
        return replace(writer, piece_tokens=piece_tokens, fixed_tokens=few - piece_tokens * _SHORT)

    def for_turns(self, writer: Writer, software: str | None) -> Writer:
        """Its answers come in a form that the next prompt can hold."""
        if writer.kind == "token_ids":
            return self._with_answers_ids(writer) or _refuse_turns()
        if software not in SERVERS or "ignore_eos" not in writer.options:
            return writer
        spelled = replace(writer, options=writer.options | _EVERY_TOKEN)
        return writer if self._ask(spelled, _SHORT).failure else spelled

    def _with_answers_ids(self, writer: Writer) -> Writer | None:
        """A prompt of ids can be continued only by a server that returns its answer's."""
        asking = replace(writer, options=writer.options | {"return_token_ids": True})
        return asking if self._ask(asking, _SHORT).token_ids else None

    def with_template(self, writer: Writer, *, has_turns: bool, has_system: bool) -> Writer:
        """What a chat's template adds to a later turn, and to a system message. Some take no such message."""
        if writer.endpoint != "chat" or not (has_turns or has_system):
            return writer
        if has_turns and (tokens := self._template_tokens(writer, "user", "assistant", "user")) is not None:
            writer = replace(writer, turn_tokens=tokens)
        return replace(writer, system_tokens=self._template_tokens(writer, "system", "user")) if has_system else writer

    def _template_tokens(self, writer: Writer, *roles: str) -> float | None:
        """Beyond those of a user's message alone."""
        text = " ".join(map(str, writer.pieces[:_SHORT]))
        count = self._ask(writer, [{"role": role, "content": text} for role in roles]).tokens.prompt
        return count - writer.fixed_tokens - len(roles) * _SHORT * writer.piece_tokens if count else None

    def _with_token_ids(self, writer: Writer) -> Writer | None:
        """If the server takes them, and adds at most the token that begins a text."""
        if writer.kind != "words" or writer.endpoint != "completions":
            return None
        ids = replace(writer, pieces=TOKEN_IDS)
        count = self._ask(ids, _LONG, tries=1).tokens.prompt or 0
        return replace(ids, fixed_tokens=count - _LONG) if count in (_LONG, _LONG + 1) else None

    def _refined(self, writer: Writer, few: int, piece_tokens: float, context: int) -> float:
        """Words differ in their tokens, so a longer prompt gives a better mean, if it fits."""
        if piece_tokens <= 0 or few + piece_tokens * _LONGEST >= context:
            return piece_tokens
        most = self._ask(writer, _LONGEST, tries=1).tokens.prompt
        if not most:
            return piece_tokens
        return max((most - few) / (_LONGEST - _SHORT), piece_tokens / 2)

    async def keeps_alive(self, writer: Writer) -> bool:
        """llama.cpp closes a connection after a stream without saying so, and would lose the next request on it."""
        reused, trace = asyncio.Event(), aiohttp.TraceConfig()

        async def note(*_: object) -> None:
            reused.set()

        trace.on_connection_reuseconn.append(note)
        async with new_session(self.address.headers, traces=[trace]) as session:
            await self._send(session, writer, _SHORT)
            await asyncio.sleep(_CLOSE_S)
            with contextlib.suppress(aiohttp.ClientError, OSError):
                async with asyncio.timeout(_ANSWER_S), session.get(f"{self.address.api}/models", allow_redirects=False):
                    return reused.is_set()
        return False

    def _ask(self, writer: Writer, prompt: int | Content, tries: int = _TRIES) -> KeptAnswer:
        """A number is that of the pieces to make it of."""
        return asyncio.run(self._fetch(writer, prompt, tries))

    async def _fetch(self, writer: Writer, prompt: int | Content, tries: int) -> KeptAnswer:
        async with new_session(self.address.headers) as session:
            for _ in range(tries):
                answer = await self._send(session, writer, prompt)
                if answer.failure in (None, "timeout") or answer.http_status in (*_REFUSED, *_NO_ROUTE, *_NO_KEY):
                    break
                await asyncio.sleep(0.1)
        return answer

    async def _send(self, session: aiohttp.ClientSession, writer: Writer, prompt: int | Content) -> KeptAnswer:
        answer, salt = KeptAnswer(_OUTPUT_TOKENS, "end_mark"), secrets.token_hex(6)
        if isinstance(prompt, int):
            prompt = writer.prompt(Shape(prompt, _OUTPUT_TOKENS), 0, salt)
        body = msgspec.json.encode(writer.request(prompt, Shape(len(prompt), _OUTPUT_TOKENS), 0))
        await fetch(answer, session, self.address.api + ROUTES[writer.endpoint], body, salt, self.timeout_s)
        answer.remove_echoes(body)
        return answer


def _forms(plain: Writer) -> Iterator[Writer]:
    yield from (replace(plain, options=options) for options in _OPTIONS)
    if plain.endpoint == "chat":  # as OpenAI's reasoning models demand
        yield replace(plain, options=_USAGE, limit_key="max_completion_tokens")
    else:  # for a server with no tokenizer
        yield replace(plain, options=_OPTIONS[0], pieces=TOKEN_IDS)


def _check(answer: Answer, address: ServerAddress, writer: Writer, *, is_listed: bool) -> None:
    url, status, said = address.api + ROUTES[writer.endpoint], answer.http_status or 0, quoted(answer.error)
    _check_access(url, status, said, address)
    other = "chat" if writer.endpoint == "completions" else "completions"
    if status in (*_REFUSED, *_NO_ROUTE) or (not is_listed and _NO_MODEL.search(said)):
        raise HarnessError(
            f"{url} refuses a request for the model {quoted(writer.model)} with HTTP {status}: {said}",
            f"\nCheck the URL and --model, or try --endpoint {other}.",
            quoted=said,
        )
    if answer.failure == "refused":
        raise HarnessError(f"Cannot connect to {url}: {said}.", "Start the server, or check the URL.")
    if answer.not_a_stream:
        raise HarnessError(f"{url} does not stream: {said}", "\nCheck the URL, and that the server can stream.")


def _check_access(url: str, status: int, said: str, address: ServerAddress) -> None:
    if status in _NO_KEY:
        cause = "refuses the key" if address.headers else "needs a key"
        raise HarnessError(f"{url} {cause} (HTTP {status}): {said}", f"\nSet {KEY_VARIABLE} to the server's key.")
    if 300 <= status < 400:
        raise HarnessError(
            f"{url} redirects (HTTP {status}), and requests go only to the URL that you give.", "Give the final URL."
        )


def _list_models(client: httpx.Client, address: ServerAddress, asked: str | None) -> list[dict[str, Any]]:
    url = f"{address.api}/models"
    try:
        response = client.get(url)
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        cause = f"Cannot reach {address.root}: {quoted(str(error)).rstrip('.') or type(error).__name__}."
        raise HarnessError(cause, "Start the server, or check the URL's scheme, host and port.") from error
    said = quoted(error_text(response.content))
    _check_access(url, response.status_code, said, address)
    cards = []
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        cards = [card for card in response.json()["data"] if isinstance(card.get("id"), str)]
    if not cards and not asked:
        cause = f"{url} lists no model (HTTP {response.status_code}): {said}"
        raise HarnessError(cause, f"\n{_CHECK_URL} If it is right, name the model with --model.")
    return cards


def _choose_model(cards: list[dict[str, Any]], asked: str | None) -> _Model:
    """Some servers answer to any name, and the run would then be filed under a model that it never met."""
    if not asked:
        return _listed_model(cards[0]["id"], cards[0])
    for card in cards:
        aliases = card["aliases"] if isinstance(card.get("aliases"), list) else []
        if asked in (card["id"], card["id"].removesuffix(":latest"), *aliases):
            return _listed_model(asked, card)
    if cards:
        names = listed([quoted(card["id"]) for card in cards], 8)
        raise HarnessError(f"The server has no model {asked}. It has: {names}.", "Give --model one of those.")
    return _Model(asked)


def _listed_model(name: str, card: dict[str, Any]) -> _Model:
    software, context = card.get("owned_by"), card.get("max_model_len")
    return _Model(
        name,
        is_listed=True,
        software=quoted(software) if isinstance(software, str) else None,
        max_context_tokens=_context(context),
    )


def _slot_context(client: httpx.Client, address: ServerAddress, model: _Model) -> int | None:
    """llama.cpp's list names only the context that the model was trained for."""
    if model.software == "llamacpp":
        with contextlib.suppress(httpx.HTTPError, ValueError, LookupError, TypeError):
            return _context(client.get(f"{address.root}/props").json()["default_generation_settings"]["n_ctx"])
    return None


def _context(tokens: object) -> int | None:
    return tokens if isinstance(tokens, int) and 0 < tokens < 2**31 else None


def _known_words(client: httpx.Client, address: ServerAddress, model: _Model) -> list[str]:
    """A tokenizer that knows none of our words would make all prompts equal. Its own words then stand in."""
    if model.software not in SERVERS:  # each has /tokenize
        return WORDS
    named = {"model": model.name}
    with contextlib.suppress(httpx.HTTPError, ValueError, LookupError, TypeError, AttributeError):
        tokens = client.post(f"{address.root}/tokenize", json={**named, "prompt": " ".join(WORDS)}).json()
        if len(set(tokens["tokens"])) < len(WORDS) // 4:
            text = client.post(f"{address.root}/detokenize", json={**named, "tokens": list(TOKEN_IDS)}).json()
            if len(words := (text.get("prompt") or text["text"]).split()) >= len(WORDS) // 4:
                return list(words)
    return WORDS

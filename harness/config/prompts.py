"""The prompts of a job: the same for the same seed, and different between requests and generations."""

import functools
import hashlib
import itertools
import json
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness.analysis.base.errors import Notice, UsageError
from harness.analysis.base.textfile import read_text
from harness.analysis.runfolder.profile import Scenario
from harness.config.jobs import CellFailed, Job

_JSONL_KEYS = ("prompt", "text", "input_text")
_WORDS = """
river stone market window garden letter winter engine table forest bridge silver morning paper island doctor music
yellow corner number travel summer kitchen picture school animal water mountain village friend circle office camera
orange valley station shadow dinner harbor pencil cloud street candle bottle farmer ocean ticket flower castle
mirror rabbit signal pocket desert ladder planet button jacket lemon tower story field glass north
""".split()  # noqa: SIM905


class ByteTokenizer:
    """Stands in where a model has no tokenizer, as the built-in shapes do: a token is a byte of UTF-8."""

    chat_template = None

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return list(text.encode(errors="replace"))

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return "".join(chr(token) if 32 <= token < 127 else f"<{token}>" for token in ids)


@functools.cache
def read_prompts(path: Path) -> list[str]:
    """A `.jsonl` file has one prompt per line. Any other file is one prompt as a whole."""
    text = read_text(path, "prompt file")
    if path.suffix.lower() in (".jsonl", ".ndjson"):
        lines = enumerate(text.split("\n"), 1)
        prompts = [_jsonl_prompt(line, f"{path}, line {number}") for number, line in lines if line.strip()]
    else:
        prompts = [text.strip()] if text.strip() else []
    if not prompts:
        raise UsageError(f"The prompt file {path} is empty.", "Put a prompt in it.")
    return prompts


def _jsonl_prompt(line: str, where: str) -> str:
    remedy = 'Write each line as {"prompt": "..."}.'
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{where} is not JSON: {getattr(error, 'msg', error)}.", remedy) from error
    if isinstance(value, dict):
        fields = {key.strip().lower(): field for key, field in value.items()}
        value = next((fields[key] for key in _JSONL_KEYS if key in fields), None)
    if not isinstance(value, str) or not value.strip():
        raise UsageError(f"{where} has no text under {', '.join(_JSONL_KEYS)}.", remedy)
    return value.encode(errors="replace").decode()  # JSON can spell half a surrogate pair, which no tokenizer takes


def given_texts(scenario: Scenario) -> list[str]:
    """The prompts of a scenario that does not generate its own."""
    return read_prompts(Path(scenario.prompt_file)) if scenario.prompt_file else [scenario.prompt or ""]


def texts(job: Job, seed: int) -> list[str]:
    """One text per request, for a scenario that has text. A file's prompts are taken in turn."""
    scenario = job.scenario
    if scenario.prompt_words:
        return [" ".join(_random(job, seed, n).choices(_WORDS, k=scenario.prompt_words)) for n in range(job.batch_size)]
    pool = given_texts(scenario)
    return [pool[(job.turn * job.batch_size + n) % len(pool)] for n in range(job.batch_size)]


def token_ids(job: Job, seed: int, vocab_size: int, tokenizer: Any) -> list[list[int]]:
    """One list of tokens per request, longer by `job.skip_tokens`. `tokenizer` is transformers' or a ByteTokenizer."""
    if job.scenario.has_text:
        prompts = [_encode(text, job, tokenizer) for text in texts(job, seed)]
    else:
        prompts = [[] for _ in range(job.batch_size)]
    # Special tokens sit at the two ends of a vocabulary.
    usable = range(vocab_size // 100, vocab_size - vocab_size // 20)
    drawn = job.skip_tokens + (0 if job.scenario.has_text else job.scenario.prompt_tokens or 0)
    for number, prompt in enumerate(prompts):
        prompt += _random(job, seed, number).choices(usable, k=drawn)
        if not job.scenario.has_text:  # counted, not drawn, so that even one-token prompts differ
            prompt[0] = usable[(seed + job.draw * job.batch_size + number) % len(usable)]
    return prompts


def digest(output: Sequence[int]) -> str:
    """A short name for an answer's tokens, by which two generations can be found equal."""
    return hashlib.sha256(repr(list(output)).encode()).hexdigest()[:16]


def text_warnings(scenarios: Sequence[Scenario], tokenizer: Any) -> list[Notice]:
    """What this tokenizer cannot do for these scenarios' text."""
    if isinstance(tokenizer, ByteTokenizer) and any(scenario.has_text for scenario in scenarios):
        message = "The model has no tokenizer, so each byte of a text prompt is one token, and its output is not text."
        return [Notice(code="no_tokenizer", message=message)]
    if any(scenario.chat for scenario in scenarios) and not tokenizer.chat_template:
        message = "The model has no chat template, so prompts are sent as plain text. Use an instruction-tuned model."
        return [Notice(code="no_chat_template", message=message)]
    return []


def _random(job: Job, seed: int, request: int) -> random.Random:
    return random.Random(f"{seed} {job.draw} {request}")


def _encode(text: str, job: Job, tokenizer: Any) -> list[int]:
    """With `prompt_tokens`, the text is repeated or cut so that the whole prompt, template included, has that many."""
    length = job.scenario.prompt_tokens
    whole = _templated(text, job, tokenizer)
    if not whole:
        raise CellFailed(f"The prompt of {job.scenario.name} has no tokens.", "Give it some text.")
    if length is None or len(whole) == length:
        return whole
    # What two unlike texts share at either end is the template.
    one, other = _templated("a", job, tokenizer), _templated("7", job, tokenizer)
    head, tail = _shared_start(one, other), _shared_start(one[::-1], other[::-1])[::-1]
    room = length - len(head) - len(tail)
    if room < 1:
        raise CellFailed(
            f"prompt_tokens of {job.scenario.name} is {length}, but the template alone takes {length - room}.",
            "Raise prompt_tokens, or set chat = false.",
        )
    first, again = (tokenizer.encode(part, add_special_tokens=False) for part in (text, f" {text}"))
    return [*head, *itertools.islice(itertools.chain(first, itertools.cycle(again)), room), *tail]


def _templated(text: str, job: Job, tokenizer: Any) -> list[int]:
    if job.scenario.chat and tokenizer.chat_template:
        messages = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        return list(tokenizer.encode(text, add_special_tokens=False))
    return list(tokenizer.encode(text))


def _shared_start(one: list[int], other: list[int]) -> list[int]:
    return [a for a, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]

"""Prompts for a server that caches them, takes only text, and cannot be told to go on past the end of a text."""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace

from harness.analysis.runfolder.profile import Profile, Scenario
from harness.config.jobs import Job
from harness.config.prompts import given_prompts, texts

# Each is one token even at the start of a text, where a word has no space before it.
_OPENERS = """
the and for you not all can one out new now old see two way day get has his how man our put say use big end far few
key let low map net off own red run set sun top try war win yes add age air art bad bed box car cut dog eye fit fun
gas hot ice job law mix
""".split()  # noqa: SIM905
# After random words a model soon stops or repeats itself, but it will count for thousands of tokens.
_COUNTING = ("1001,", "1002,", "1003,", "1004,")
_FEWEST_WORDS_TO_COUNT = 16
_TOKENS_PER_WORD = 1.5  # a bound for the generated words, which are common ones
_SPARE_TOKENS = 256  # for the template, the opener and the counting
_PROBES = 6


class Wording:
    """`count_tokens(scenario, prompt)` asks the server, to fit each scenario with `prompt_tokens` to that length."""

    def __init__(self, profile: Profile, count_tokens: Callable[[Scenario, str], int | None]) -> None:
        self._seed = profile.seed
        self._numbers = itertools.count(1)
        self._sizes = {
            s.name: self._fit(s, s.prompt_tokens, count_tokens) for s in profile.scenarios if s.prompt_tokens
        }

    def prompts(self, job: Job) -> list[str]:
        """Each starts with another word than those before it, since the cache matches from the first token on."""
        bodies = self._bodies(job, self._sizes.get(job.scenario.name))
        return [_opened(body, next(self._numbers), job.scenario) for body in bodies]

    def _bodies(self, job: Job, size: int | None) -> list[str]:
        """`size` is in words for generated text, and in characters for the user's."""
        if not _is_generated(job.scenario):
            bodies = texts(job, self._seed)
            return [(f"{text} " * (size // len(text) + 1))[:size] for text in bodies] if size else bodies
        scenario = job.scenario.model_copy(update={"prompt_words": size or job.scenario.prompt_words})
        drawn = [text.split() for text in texts(replace(job, scenario=scenario), self._seed)]
        wanted = job.scenario.prompt_tokens or job.scenario.prompt_words or 0
        if wanted >= _FEWEST_WORDS_TO_COUNT * (4 if job.scenario.prompt_tokens else 1):
            drawn = [[*words[: -len(_COUNTING)], *_COUNTING] for words in drawn]
        return [" ".join(words) for words in drawn]

    def _fit(self, scenario: Scenario, tokens: int, count_tokens: Callable[[Scenario, str], int | None]) -> int:
        """The size whose prompt comes closest to `tokens`. Ollama has no call that only counts them."""
        misses: dict[int, int] = {}
        size = min(tokens, 64)
        while size not in misses and len(misses) < _PROBES:
            (body,) = self._bodies(Job(scenario, 1, draw=0), size)
            counted = count_tokens(scenario, _opened(body, 0, scenario))
            if not counted:
                return tokens
            misses[size] = abs(counted - tokens)
            step = tokens - counted if _is_generated(scenario) else round(size * (tokens / counted - 1))
            size = max(1, size + step)
        return min(misses, key=misses.__getitem__)


def context_needed(profile: Profile) -> int:
    """A context that cuts no scenario. It is one for the whole run, since a change reloads the model."""
    longest = max(_most_prompt_tokens(scenario) + scenario.output_tokens for scenario in profile.scenarios)
    return math.ceil(longest / _SPARE_TOKENS + 1) * _SPARE_TOKENS


def _most_prompt_tokens(scenario: Scenario) -> float:
    if _is_generated(scenario) or scenario.prompt_tokens:
        return (scenario.prompt_tokens or scenario.prompt_words or 0) * _TOKENS_PER_WORD
    # No token is shorter than a byte.
    return max(len(prompt.text.encode(errors="replace")) for prompt in given_prompts(scenario))


def _is_generated(scenario: Scenario) -> bool:
    return scenario.prompt is None and scenario.prompt_file is None


def _opened(body: str, number: int, scenario: Scenario) -> str:
    opener = _OPENERS[number % len(_OPENERS)]
    if _is_generated(scenario):
        return " ".join([opener, *body.split()[1:]])
    return f"{opener}{number} {body}"  # the same text comes again, so the word alone would not do for long

"""A server's command, read and changed by the rules of vLLM's parser.

The last of two flags wins, and a `--config` file's come before all others. Dotted keys are gathered by the spelling of
their flag into JSON arguments that come last. JSON arguments are never merged: one replaces all that came before it.
A long flag may be cut to any beginning that no other has.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise, takewhile
from typing import Any, NamedTuple, Self

Settings = Mapping[str, Any]  # by the names of `vllm.LLM`'s arguments, with a dot before each key within one

_SHORT_FLAGS = {
    "-cc": "compilation_config",
    "-sc": "speculative_config",
    "-q": "quantization",
    "-O": "optimization_level",
    "-asc": "api_server_count",
}
_SWITCHES = ("async_scheduling", "enable_prefix_caching", "enforce_eager")
# Each takes a value. A change to False takes it away, with all of its keys.
DRAFT_NAMES = ("speculative_config", "spec_method", "spec_model", "spec_tokens")
# Those that we read or change, and so must know however they are shortened. No flag of vLLM is the beginning of one.
KNOWN_NAMES = (
    *_SHORT_FLAGS.values(),
    *("max_num_seqs", "max_num_active_seqs", "max_num_batched_tokens", "max_num_scheduled_tokens", "max_model_len"),
    *_SWITCHES,
    *("long_prefill_token_threshold", "cudagraph_capture_sizes", "max_cudagraph_capture_size"),
    *("gpu_memory_utilization", "kv_cache_memory_bytes", "num_gpu_blocks_override", "kv_cache_dtype"),
    *("tensor_parallel_size", "pipeline_parallel_size"),
)
# Second names. Their first word alone is no shortening: vLLM and Docker have had a --device.
_ALIASES = {"device_memory_utilization": "gpu_memory_utilization", "disable_prefix_caching": "enable_prefix_caching"}
_LIST_FLAGS = ("cudagraph_capture_sizes",)
_FLAG = re.compile(r"-+[A-Za-z]")
_JOINED_LEVEL = re.compile(r"-O\d")
_COUNT = re.compile(r"(\d{1,18}(?:\.\d+)?(?:e\+?\d\d?)?)([kmgtKMGT]?)")
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


class FlagValue(NamedTuple):
    """True is the flag alone."""

    flag: str
    value: Any

    @property
    def words(self) -> list[str]:
        if self.value is True and "." not in self.flag:
            return [self.flag]
        if isinstance(self.value, list) and "." not in self.flag:
            return [self.flag, *map(value_text, self.value)]
        return [self.flag, value_text(self.value)]


@dataclass(frozen=True)
class CommandArgument:
    flag: str  # as it is spelled, up to any dot
    keys: str  # what follows that dot
    texts: tuple[str, ...]  # of its value
    places: range  # of its words in the command; empty for one from the config file

    @property
    def negated(self) -> bool:
        is_disabling = self.flag.startswith("--disable") and self.name.startswith("enable_")
        return is_disabling or self.flag.startswith(("--no-", "--no_"))

    @property
    def name(self) -> str:
        return name_of(self.flag)

    @property
    def setting(self) -> str:
        return _as_read(f"{self.name}.{self.keys.removesuffix('+')}") if self.keys else self.name

    @property
    def value(self) -> Any:
        if self.negated or not self.texts:
            return not self.negated
        if self.keys.endswith("+"):
            return [text_value(item) for item in self.texts[0].split(",")]
        if self.name in _LIST_FLAGS:
            return [text_value(text) for text in self.texts]
        return text_value(self.texts[0])


@dataclass(frozen=True)
class ServerCommand:
    words: Sequence[str]
    file_words: Sequence[str] | None = None  # what its config file stands for; None if there is none, or it is unknown

    @property
    def config_file(self) -> str | None:
        return next((path for flag, path in pairwise(self.words) if flag == "--config"), None)

    @cached_property
    def arguments(self) -> list[CommandArgument]:
        from_file = [replace(argument, places=range(0)) for argument in _arguments(self.file_words or ())]
        return [*from_file, *_arguments(self.words)]

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Those that take effect."""
        names = dict.fromkeys(argument.name for argument in self.arguments)
        return settings_of([argument for name in names for argument in self._in_effect(name)])

    def flags_for(self, changes: Settings) -> list[FlagValue]:
        """What makes these changes, and no other, when it is put at the command's end."""
        flags = {}
        for setting, value in changes.items():
            name, _, keys = setting.partition(".")
            own = self._in_effect(name)
            spelled = own[-1].flag if own and not own[-1].negated else f"--{name}"
            flag = spelled.replace("_", "-")
            if keys and own and not own[-1].keys:
                flags[name] = FlagValue(flag, self._merged_json(name, changes))
            elif keys:
                flags[setting] = FlagValue(f"{flag}.{keys}", value)
            elif value is False and name in DRAFT_NAMES:
                flags[name] = FlagValue(flag, "None")
            elif value is False:
                flags[name] = FlagValue(f"--no-{name.replace('_', '-')}", True)
            else:
                flags[name] = FlagValue(flag, value)
        return list(flags.values())

    def changed(self, changes: Settings) -> Self:
        """Without the arguments that the changes overrule. A flag that only this command turns on is just left out."""
        added = self.flags_for({name: value for name, value in changes.items() if not self._is_off_alone(name, value)})
        words = [word for flag in added for word in flag.words]
        overruled = {*changes, *(argument.setting for argument in _arguments(words))}
        switches = {name for name, value in changes.items() if isinstance(value, bool) and "." not in name}
        dropped, switches = switches.intersection(DRAFT_NAMES), switches.difference(DRAFT_NAMES)
        gone = [
            replace(argument, places=argument.places[:1]) if argument.name in switches else argument
            for argument in self.arguments
            if argument.setting in overruled or argument.name in dropped
        ]
        return replace(self, words=[*self.without(gone).words, *words])

    def without(self, arguments: Sequence[CommandArgument]) -> Self:
        places = {place for argument in arguments for place in argument.places}
        return replace(self, words=[word for place, word in enumerate(self.words) if place not in places])

    def file_may_set(self, name: str) -> bool:
        if self.file_words is None:
            return self.config_file is not None
        return any(argument.name == name and not argument.places for argument in self.arguments)

    def _is_off_alone(self, name: str, value: Any) -> bool:
        return value is False and "." not in name and not self.file_may_set(name)

    def _in_effect(self, name: str) -> list[CommandArgument]:
        own = [argument for argument in self.arguments if argument.name == name]
        by_spelling: dict[str, list[CommandArgument]] = {}
        for argument in own:
            if argument.keys:
                by_spelling.setdefault(argument.flag.replace("_", "-"), []).append(argument)
        return list(by_spelling.values())[-1] if by_spelling else own[-1:]

    def _merged_json(self, name: str, changes: Settings) -> str:
        merged: dict[str, Any] = {}
        for setting, value in {**self.settings, **changes}.items():
            if setting.startswith(f"{name}."):
                *parents, last = setting.split(".")[1:]
                place = merged
                for parent in parents:
                    place = place.setdefault(parent, {})
                place[last] = value
        return value_text(merged)


def name_of(flag: str) -> str:
    """The setting that a flag stands for, or turns off."""
    spelled = flag.lstrip("-").replace("-", "_")
    name = spelled.removeprefix("no_")
    if not flag.startswith("--"):
        return _SHORT_FLAGS.get(flag, name)
    completions = [known for known in (KNOWN_NAMES if name == spelled else _SWITCHES) if known.startswith(name)]
    if "_" in name.rstrip("_"):
        completions += [known for alias, known in _ALIASES.items() if alias.startswith(name)]
    return completions[0] if len(completions) == 1 else name


def settings_of(arguments: Sequence[CommandArgument]) -> dict[str, Any]:
    """vLLM joins the lists that one dotted key is given."""
    settings: dict[str, Any] = {}
    for argument in arguments:
        for name, value in dotted({argument.setting: argument.value}).items():
            joins = argument.keys and isinstance(value, list) and isinstance(settings.get(name), list)
            settings[name] = settings[name] + value if joins else value
    return settings


def dotted(nested: Mapping[str, Any]) -> dict[str, Any]:
    """A table is kept whole if it is empty, or if its own keys hold dots."""
    flat: dict[str, Any] = {}
    for name, value in nested.items():
        if isinstance(value, dict) and value and not any("." in str(key) for key in value):
            flat |= dotted({f"{name}.{key}": inner for key, inner in value.items()})
        else:
            flat[_as_read(name)] = value
    return flat


def _as_read(setting: str) -> str:
    """vLLM takes dashes for underscores in the keys of its speculative config, and in those of no other."""
    name, *keys = str(setting).split(".")
    if name != "speculative_config" or not keys:
        return setting
    return ".".join([name, keys[0].replace("-", "_"), *keys[1:]])


def config_words(config: Mapping[str, Any]) -> list[str]:
    """The arguments that vLLM makes of a config file's content."""
    return [
        word
        for key, value in config.items()
        if value not in (None, []) and value is not False
        for word in FlagValue(f"--{key}", value).words
    ]


def count_of(value: Any) -> int | None:
    """vLLM reads 8k as 8,000 and 8K as 8,192. None for what is no whole number."""
    if not (match := _COUNT.fullmatch(str(value))):
        return None
    number = float(match[1]) * _MULTIPLES[match[2]]
    return int(number) if match[2] or number.is_integer() else None


def value_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)


def text_value(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _arguments(words: Sequence[str]) -> Iterator[CommandArgument]:
    for at, word in enumerate(words):
        if not _FLAG.match(word):
            continue
        if _JOINED_LEVEL.fullmatch(word):
            word = f"-O={word[2:]}"
        spelled, equals, joined = word.partition("=")
        flag, _, keys = spelled.partition(".")
        argument = CommandArgument(flag, keys, (joined,) if equals else (), range(at, at + 1))
        if not equals and not argument.negated:
            following = tuple(takewhile(lambda later: not _FLAG.match(later), words[at + 1 :]))
            texts = following if argument.name in _LIST_FLAGS else following[:1]
            argument = replace(argument, texts=texts, places=range(at, at + 1 + len(texts)))
        yield argument

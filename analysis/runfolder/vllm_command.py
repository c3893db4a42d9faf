"""A server's command, read and changed by the rules of vLLM's parser.

Dotted keys are gathered by the spelling of their flag into JSON arguments that come last. JSON arguments are never
merged: one replaces all that came before it. A long flag may be cut to any beginning that no other has.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from harness.analysis.runfolder.command import (
    FLAG,
    AskedDrafts,
    CommandArgument,
    EngineCommand,
    FlagValue,
    Settings,
    dotted,
    text_value,
    values_after,
)

_SHORT_FLAGS = {
    "-cc": "compilation_config",
    "-sc": "speculative_config",
    "-q": "quantization",
    "-O": "optimization_level",
    "-asc": "api_server_count",
    "-tp": "tensor_parallel_size",
    "-pp": "pipeline_parallel_size",
    "-dp": "data_parallel_size",
}
_SWITCHES = ("async_scheduling", "enable_prefix_caching", "enforce_eager")
_DRAFT_NAMES = ("speculative_config", "spec_method", "spec_model", "spec_tokens")
# No flag of vLLM is the beginning of one of these.
KNOWN_NAMES = (
    *_SHORT_FLAGS.values(),
    *("max_num_seqs", "max_num_active_seqs", "max_num_batched_tokens", "max_num_scheduled_tokens", "max_model_len"),
    *_SWITCHES,
    *("long_prefill_token_threshold", "cudagraph_capture_sizes", "max_cudagraph_capture_size"),
    *("gpu_memory_utilization", "kv_cache_memory_bytes", "num_gpu_blocks_override", "kv_cache_dtype"),
)
# Second names. Their first word alone is no shortening: vLLM and Docker have had a --device.
_ALIASES = {"device_memory_utilization": "gpu_memory_utilization", "disable_prefix_caching": "enable_prefix_caching"}
_LIST_FLAGS = ("cudagraph_capture_sizes",)
_METHODS_AS_MODELS = ("ngram", "[ngram]")
_JOINED_LEVEL = re.compile(r"-O\d")
_COUNT = re.compile(r"(\d{1,18}(?:\.\d+)?(?:e\+?\d\d?)?)([kmgtKMGT]?)")
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


@dataclass(frozen=True)
class VllmArgument(CommandArgument):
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
class ServerCommand(EngineCommand):
    KNOWN_NAMES = KNOWN_NAMES
    DRAFT_NAMES = _DRAFT_NAMES

    @staticmethod
    def parse(words: Sequence[str]) -> Iterator[CommandArgument]:
        for at, word in enumerate(words):
            if not FLAG.match(word):
                continue
            if _JOINED_LEVEL.fullmatch(word):
                word = f"-O={word[2:]}"
            spelled, equals, joined = word.partition("=")
            flag, _, keys = spelled.partition(".")
            argument = VllmArgument(flag, keys, (joined,) if equals else (), range(at, at + 1))
            if not equals and not argument.negated:
                texts = values_after(words, at, is_list=argument.name in _LIST_FLAGS)
                argument = replace(argument, texts=texts, places=range(at, at + 1 + len(texts)))
            yield argument

    @staticmethod
    def asked_drafts(settings: Settings) -> AskedDrafts | None:
        def asked(key: str, own_flag: str) -> Any:
            return settings.get(f"speculative_config.{key}") or settings.get(own_flag)

        method, model = asked("method", "spec_method"), asked("model", "spec_model")
        tokens = count_of(asked("num_speculative_tokens", "spec_tokens"))
        if not (method or model or tokens):
            return None
        if model in _METHODS_AS_MODELS:
            method, model = method or "ngram", None
        return AskedDrafts(str(method) if method else None, tokens, str(model) if model else None)

    @staticmethod
    def settings_of(arguments: Sequence[CommandArgument]) -> dict[str, Any]:
        """vLLM joins the lists that one dotted key is given."""
        settings: dict[str, Any] = {}
        for argument in arguments:
            for name, value in ServerCommand.dotted({argument.setting: argument.value}).items():
                joins = argument.keys and isinstance(value, list) and isinstance(settings.get(name), list)
                settings[name] = settings[name] + value if joins else value
        return settings

    @staticmethod
    def dotted(nested: Mapping[str, Any]) -> dict[str, Any]:
        return {_as_read(name): value for name, value in dotted(nested).items()}

    def flags_for(self, changes: Settings) -> list[FlagValue]:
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
            elif value is False and name in _DRAFT_NAMES:
                flags[name] = FlagValue(flag, "None")
            elif value is False:
                flags[name] = FlagValue(f"--no-{name.replace('_', '-')}", True)
            else:
                flags[name] = FlagValue(flag, value)
        return list(flags.values())

    def changed(self, changes: Settings) -> Self:
        """A flag that only this command turns on is just left out."""
        added = self.flags_for({name: value for name, value in changes.items() if not self._is_off_alone(name, value)})
        words = [word for flag in added for word in flag.words]
        overruled = {*changes, *(argument.setting for argument in self.parse(words))}
        switches = {name for name, value in changes.items() if isinstance(value, bool) and "." not in name}
        dropped, switches = switches.intersection(_DRAFT_NAMES), switches.difference(_DRAFT_NAMES)
        gone = [
            replace(argument, places=argument.places[:1]) if argument.name in switches else argument
            for argument in self.arguments
            if argument.setting in overruled or argument.name in dropped
        ]
        return replace(self, words=[*self.without(gone).words, *words])

    def _is_off_alone(self, name: str, value: Any) -> bool:
        return value is False and "." not in name and not self.file_may_set(name)

    def _in_effect(self, name: str) -> list[CommandArgument]:
        own = [argument for argument in self.arguments if argument.name == name]
        by_spelling: dict[str, list[CommandArgument]] = {}
        for argument in own:
            if argument.keys:
                by_spelling.setdefault(argument.flag.replace("_", "-"), []).append(argument)
        return list(by_spelling.values())[-1] if by_spelling else own[-1:]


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


def _as_read(setting: str) -> str:
    """vLLM takes dashes for underscores in the keys of its speculative config, and in those of no other."""
    name, *keys = str(setting).split(".")
    if name != "speculative_config" or not keys:
        return setting
    return ".".join([name, keys[0].replace("-", "_"), *keys[1:]])


def count_of(value: Any) -> int | None:
    """vLLM reads 8k as 8,000 and 8K as 8,192. None for what is no whole number."""
    if not (match := _COUNT.fullmatch(str(value))):
        return None
    number = float(match[1]) * _MULTIPLES[match[2]]
    return int(number) if match[2] or number.is_integer() else None

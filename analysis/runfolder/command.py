"""A server's command, as far as all engines read theirs alike. Each engine's own rules are in a subclass.

The last of two flags wins, and a `--config` file's come before all others.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise, takewhile
from typing import Any, ClassVar, NamedTuple, Self

Settings = Mapping[str, Any]  # by the engine's names for them in Python, with a dot before each key within one
FLAG = re.compile(r"-+[A-Za-z]")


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
class CommandArgument(ABC):
    flag: str  # as it is spelled, up to any dot
    keys: str  # what follows that dot
    texts: tuple[str, ...]  # of its value
    places: range  # of its words in the command; empty for one from the config file

    @property
    @abstractmethod
    def name(self) -> str:
        """The setting that it gives, or turns off."""

    @property
    @abstractmethod
    def value(self) -> Any: ...

    @property
    def negated(self) -> bool:
        return False

    @property
    def setting(self) -> str:
        return self.name


class AskedDrafts(NamedTuple):
    method: str | None
    tokens: int | None
    model: str | None


@dataclass(frozen=True)
class EngineCommand(ABC):
    words: Sequence[str]
    file_words: Sequence[str] | None = None  # what its config file stands for; None if there is none, or it is unknown

    KNOWN_NAMES: ClassVar[tuple[str, ...]]  # those that we read or change, and so must know however they are shortened
    DRAFT_NAMES: ClassVar[tuple[str, ...]]  # of speculation. A change to False takes one away, with all of its keys

    @staticmethod
    @abstractmethod
    def parse(words: Sequence[str]) -> Iterator[CommandArgument]: ...

    @staticmethod
    @abstractmethod
    def asked_drafts(settings: Settings) -> AskedDrafts | None:
        """None if these settings do not speculate."""

    @abstractmethod
    def flags_for(self, changes: Settings) -> list[FlagValue]:
        """What makes these changes, and no other, when it is put at the command's end."""

    @abstractmethod
    def changed(self, changes: Settings) -> Self:
        """Without the arguments that the changes overrule."""

    @staticmethod
    def settings_of(arguments: Sequence[CommandArgument]) -> dict[str, Any]:
        return dotted({argument.setting: argument.value for argument in arguments})

    @staticmethod
    def dotted(nested: Mapping[str, Any]) -> dict[str, Any]:
        """The settings that a profile's arguments stand for."""
        return dotted(nested)

    @property
    def config_file(self) -> str | None:
        return next((path for flag, path in pairwise(self.words) if flag == "--config"), None)

    @cached_property
    def arguments(self) -> list[CommandArgument]:
        from_file = [replace(argument, places=range(0)) for argument in self.parse(self.file_words or ())]
        return [*from_file, *self.parse(self.words)]

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Those that take effect."""
        names = dict.fromkeys(argument.name for argument in self.arguments)
        return self.settings_of([argument for name in names for argument in self._in_effect(name)])

    def without(self, arguments: Sequence[CommandArgument]) -> Self:
        places = {place for argument in arguments for place in argument.places}
        return replace(self, words=[word for place, word in enumerate(self.words) if place not in places])

    def spelling(self, name: str) -> str | None:
        """The flag that last gives this setting."""
        return next((argument.flag for argument in reversed(self.arguments) if argument.name == name), None)

    def file_may_set(self, name: str) -> bool:
        if self.file_words is None:
            return self.config_file is not None
        return any(argument.name == name and not argument.places for argument in self.arguments)

    def _in_effect(self, name: str) -> list[CommandArgument]:
        return [argument for argument in self.arguments if argument.name == name][-1:]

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


def dotted(nested: Mapping[str, Any]) -> dict[str, Any]:
    """A table is kept whole if it is empty, or if its own keys hold dots."""
    flat: dict[str, Any] = {}
    for name, value in nested.items():
        if isinstance(value, dict) and value and not any("." in str(key) for key in value):
            flat |= dotted({f"{name}.{key}": inner for key, inner in value.items()})
        else:
            flat[name] = value
    return flat


def values_after(words: Sequence[str], at: int, *, is_list: bool) -> tuple[str, ...]:
    """Of the flag at that place: the next word, or for a list all up to the next flag."""
    following = tuple(takewhile(lambda later: not FLAG.match(later), words[at + 1 :]))
    return following if is_list else following[:1]


def flag_of(setting: str) -> str:
    name, dot, keys = setting.partition(".")
    return f"--{name.replace('_', '-')}{dot}{keys}"


def config_words(config: Mapping[str, Any]) -> list[str]:
    """The arguments that an engine makes of a config file's content."""
    return [
        word
        for key, value in config.items()
        if value not in (None, []) and value is not False
        for word in FlagValue(f"--{key}", value).words
    ]


def value_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)


def text_value(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text

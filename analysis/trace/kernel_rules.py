"""Reads a table of kernel names: `classes.toml`, whose head explains the form, or a user's own."""

import functools
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any, TypeVar

from harness.analysis.base.errors import UsageError
from harness.analysis.base.textfile import read_text
from harness.analysis.trace.kernel_traits import NO_ROLE, KernelKind, Role

_BUILT_IN = Path(__file__).with_name("classes.toml")
_FORM = 'Write each rule as [[rule]], with class = "..." and any of name = ["..."], anywhere = ["..."], regex = "...".'
_PATTERN_KEYS = {"name", "anywhere", "regex"}
_USERS_KEYS = {"class", *_PATTERN_KEYS}
_BUILT_IN_KEYS = {"kind", "among", "tells", "hint", *_USERS_KEYS}
_ANY_CLASS = "any"
_Member = TypeVar("_Member", bound=Enum)


@dataclass(frozen=True)
class NamePatterns:
    """Plain text rather than one large regex, which is a hundred times slower on names of several kB."""

    name: tuple[str, ...]
    anywhere: tuple[str, ...]
    regex: re.Pattern[str] | None

    def match(self, own_name: str, whole_name: str) -> bool:
        for text in self.name:
            if text in own_name:
                return True
        for text in self.anywhere:
            if text in whole_name:
                return True
        return self.regex is not None and self.regex.search(whole_name) is not None


@dataclass(frozen=True)
class KernelRule:
    kernel_class: str
    patterns: NamePatterns
    hints: NamePatterns  # these do not give the class
    kind: KernelKind | None
    among: tuple[str, ...]
    tells: Role

    def is_for(self, kernel_class: str) -> bool:
        return kernel_class == self.kernel_class or kernel_class in self.among or _ANY_CLASS in self.among

    def finds(self, own_name: str, whole_name: str) -> bool:
        return self.hints.match(own_name, whole_name) or self.patterns.match(own_name, whole_name)


@functools.cache
def built_in_rules() -> tuple[KernelRule, ...]:
    return _rules(_built_in_table()["rule"], _BUILT_IN, _BUILT_IN_KEYS)


@functools.cache
def _built_in_table() -> dict[str, Any]:
    return tomllib.loads(_BUILT_IN.read_text(encoding="utf-8"))


def without_chance_words(name: str) -> str:
    """The name as the built-in rules see it."""
    lower = name.lower()
    for word, other in _built_in_table()["read_as"].items():
        if word in lower:
            name = re.sub(f"({word}|{word.capitalize()}|{word.upper()})(?![a-z])", other, name)
    return name


def users_rules(path: Path) -> tuple[KernelRule, ...]:
    """They give only classes. The kind and the roles of their kernels follow from the built-in rules for the class."""
    text = read_text(path, "table of kernel classes")
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not TOML: {error}.", _FORM) from error
    if table.keys() != {"rule"} or not isinstance(table["rule"], list):
        raise UsageError(f"{path} must hold [[rule]] tables and nothing else.", _FORM)
    return _rules(table["rule"], path, _USERS_KEYS)


def _rules(entries: list[object], path: Path, keys: set[str]) -> tuple[KernelRule, ...]:
    return tuple(_rule(entry, keys, f"Rule {number} of {path}") for number, entry in enumerate(entries, 1))


def _rule(entry: object, keys: set[str], where: str) -> KernelRule:
    if not isinstance(entry, dict) or not isinstance(entry.get("class"), str) or not entry["class"]:
        raise UsageError(f"{where} has no class.", _FORM)
    if unknown := sorted(entry.keys() - keys):
        raise UsageError(f"{where} has the unknown key {unknown[0]}.", _FORM)
    hint = entry.get("hint", {})
    if not isinstance(hint, dict) or hint.keys() - _PATTERN_KEYS:
        raise UsageError(f"{where} has a hint of an unknown form.", "Write hint.name, hint.anywhere or hint.regex.")
    if not hint and not entry.keys() & _PATTERN_KEYS:
        raise UsageError(f"{where} matches nothing.", _FORM)
    kind = None
    if "kind" in entry:
        kind = _member(KernelKind, entry["kind"], "kind", where)
    tells = NO_ROLE
    for word in _texts(entry, "tells", where):
        tells |= _member(Role, word, "tells", where)
    among = _texts(entry, "among", where)
    return KernelRule(entry["class"], _patterns(entry, where), _patterns(hint, where), kind, among, tells)


def _patterns(entry: Mapping[str, Any], where: str) -> NamePatterns:
    try:
        regex = re.compile(entry["regex"], re.IGNORECASE) if "regex" in entry else None
    except (re.error, TypeError, OverflowError, RecursionError) as error:
        raise UsageError(f"{where} has a regex that does not compile: {error}.", _FORM) from error
    name = tuple(text.lower() for text in _texts(entry, "name", where))
    anywhere = tuple(text.lower() for text in _texts(entry, "anywhere", where))
    return NamePatterns(name, anywhere, regex)


def _texts(entry: Mapping[str, Any], key: str, where: str) -> tuple[str, ...]:
    """One text stands for a list of one."""
    value = entry.get(key, [])
    texts = value if isinstance(value, list) else [value]
    if not all(isinstance(text, str) and text for text in texts):
        raise UsageError(f"{where} must give {key} as text that is not empty.", _FORM)
    return tuple(texts)


def _member(choices: type[_Member], word: object, key: str, where: str) -> _Member:
    if isinstance(word, str) and word.upper() in choices.__members__:
        return choices[word.upper()]
    raise UsageError(f"{where} has {key} = {word!r}.", f"Use one of: {', '.join(choices.__members__).lower()}.")

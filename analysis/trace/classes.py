"""Gives a kernel its class by name, from `classes.toml` and from the user's own table."""

import functools
import re
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from harness.analysis.base.errors import UsageError
from harness.analysis.base.textfile import read_text

UNCLASSIFIED = "unclassified"
_BUILT_IN = Path(__file__).with_name("classes.toml")
_FORM = 'Write each rule as [[rule]], with class = "..." and any of name = ["..."], anywhere = ["..."], regex = "...".'
_BRACKETS = re.compile(r"([<>()])")


@dataclass(frozen=True)
class _Rule:
    """Plain text rather than one large regex, which is a hundred times slower on names of several kB."""

    kernel_class: str
    name: tuple[str, ...]
    anywhere: tuple[str, ...]
    regex: re.Pattern[str] | None

    def matches(self, own_name: str, whole_name: str) -> bool:
        return (
            any(text in own_name for text in self.name)
            or any(text in whole_name for text in self.anywhere)
            or bool(self.regex and self.regex.search(whole_name))
        )


def load_classifier(extra: Path | None = None) -> Callable[[str], str]:
    """A function from a demangled kernel name to its class. The rules in `extra` go before the built-in ones."""
    rules = _parse_rules(read_text(extra, "table of kernel classes"), extra) if extra else []
    rules += _parse_rules(_BUILT_IN.read_text(encoding="utf-8"), _BUILT_IN)

    @functools.cache
    def classify(name: str) -> str:
        whole_name = name.lower()
        own_name = _own_name(whole_name)
        return next((rule.kernel_class for rule in rules if rule.matches(own_name, whole_name)), UNCLASSIFIED)

    return classify


def _own_name(name: str) -> str:
    """Drop what is in brackets, where an attention kernel names a quantization type and a norm names a cache."""
    kept, depth = [], 0
    for part in _BRACKETS.split(name):
        if part in ("<", "("):
            depth += 1
        elif part in (">", ")"):
            depth = max(depth - 1, 0)  # a return type may hold a greater-than sign
        elif not depth:
            kept.append(part)
    return "".join(kept) or name


def _parse_rules(text: str, path: Path) -> list[_Rule]:
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not TOML: {error}.", _FORM) from error
    if table.keys() != {"rule"} or not isinstance(table["rule"], list):
        raise UsageError(f"{path} must hold [[rule]] tables and nothing else.", _FORM)
    return [_rule(entry, f"Rule {number} of {path}") for number, entry in enumerate(table["rule"], 1)]


def _rule(entry: object, where: str) -> _Rule:
    if not isinstance(entry, dict) or not isinstance(entry.get("class"), str) or not entry["class"]:
        raise UsageError(f"{where} has no class.", _FORM)
    if unknown := sorted(entry.keys() - {"class", "name", "anywhere", "regex"}):
        raise UsageError(f"{where} has the unknown key {unknown[0]}.", _FORM)
    if len(entry) == 1:
        raise UsageError(f"{where} matches nothing.", _FORM)
    try:
        regex = re.compile(entry["regex"], re.IGNORECASE) if "regex" in entry else None
    except (re.error, TypeError, OverflowError, RecursionError) as error:
        raise UsageError(f"{where} has a regex that does not compile: {error}.", _FORM) from error
    return _Rule(entry["class"], _texts(entry.get("name", []), where), _texts(entry.get("anywhere", []), where), regex)


def _texts(value: object, where: str) -> tuple[str, ...]:
    texts = value if isinstance(value, list) else [value]
    if not all(isinstance(text, str) and text for text in texts):
        raise UsageError(f"{where} must give name and anywhere as text that is not empty.", _FORM)
    return tuple(str(text).lower() for text in texts)

"""Gives a kernel its class, kind and roles by name, as the head of `classes.toml` explains."""

import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from harness.analysis.trace.kernel_rules import KernelRule, built_in_rules, users_rules, without_chance_words
from harness.analysis.trace.kernel_traits import KernelKind, Role, class_traits

UNCLASSIFIED = "unclassified"
_BRACKETS = re.compile(r"([<>()])")
_OF_ATTENTION = Role.ATTENTION | Role.DECODE_ATTENTION | Role.PLAN
# What a kernel may do besides the job of its class, as a rotation that also writes the cache does.
_SECOND_JOBS = Role.PER_TOKEN | Role.CACHE_WRITE | Role.EMBEDDING | Role.CHOICE
# Their template arguments name much that they do not do.
_WITHOUT_SECOND_JOBS = Role.PRODUCT | Role.ATTENTION


def load_classifier(extra: Path | None = None) -> Callable[[str], str]:
    """A function from a demangled kernel name to its class. The rules in `extra` go before the built-in ones."""
    own_rules, rules = users_rules(extra) if extra else (), built_in_rules()

    @functools.cache
    def classify(name: str) -> str:
        return _class_by(own_rules, name) or _class_by(rules, without_chance_words(name)) or UNCLASSIFIED

    return classify


def _class_by(rules: Sequence[KernelRule], name: str) -> str | None:
    whole_name = name.lower()
    own_name = _own_name(whole_name)
    return next((rule.kernel_class for rule in rules if rule.patterns.match(own_name, whole_name)), None)


def kind_of(name: str, kernel_class: str) -> KernelKind:
    """What the kernel does in a forward pass. Its class may come from a user's rule."""
    whole_name = without_chance_words(name).lower()
    own_name = _own_name(whole_name)
    for rule in _rules_for(kernel_class):
        if rule.kind and rule.finds(own_name, whole_name):
            return rule.kind
    return class_traits(kernel_class).usual_kind


def words_of(kind: KernelKind) -> list[str]:
    """Texts by which a kernel's name gives it that kind."""
    return [word for rule in built_in_rules() if rule.kind == kind for word in rule.patterns.name]


def roles_of(name: str, kernel_class: str) -> Role:
    """What the kernel tells phase inference."""
    whole_name = without_chance_words(name).lower()
    own_name = _own_name(whole_name)
    roles = class_traits(kernel_class).roles
    for rule in _rules_for(kernel_class):
        if rule.tells and rule.finds(own_name, whole_name):
            roles |= rule.tells
    if Role.PLAN in roles:
        roles &= ~_OF_ATTENTION
    if roles & _WITHOUT_SECOND_JOBS:
        return roles
    for rule in _rules_of_second_jobs():
        if rule.finds(own_name, whole_name):
            roles |= rule.tells
    return roles


@functools.cache
def _rules_for(kernel_class: str) -> list[KernelRule]:
    return [rule for rule in built_in_rules() if rule.is_for(kernel_class)]


@functools.cache
def _rules_of_second_jobs() -> list[KernelRule]:
    return [rule for rule in built_in_rules() if rule.tells and rule.tells in _SECOND_JOBS]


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

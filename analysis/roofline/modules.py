"""Matches a module's names against the lists by which a checkpoint says what it has quantized."""

import fnmatch
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Literal

from harness.analysis.roofline.patterns import NamePattern

# What a plain entry must be of a name: whole parts anywhere, its last parts, or any stretch of its text.
Reach = Literal["parts", "end", "text"]
_REGEX_ONLY = re.compile(r"[\\^$(|+]|^\.\*")  # what no glob has


class ModuleList:
    """An entry is a regular expression (always after `re:`), a glob, or plain. `mlp.gate` is never `gate_proj`."""

    def __init__(self, entries: Iterable[object], reach: Reach = "parts") -> None:
        self._reach = reach
        self._plain: set[str] = set()
        self._texts: list[str] = []
        self._patterns: list[NamePattern] = []
        for entry in (entry for entry in entries if entry and isinstance(entry, str)):
            if entry.startswith("re:"):
                self._patterns.append(NamePattern(entry[3:], entry[3:]))
            elif _REGEX_ONLY.search(entry):  # as transformers reads it
                self._patterns.append(NamePattern(rf"(?:{entry})(?:(?<=\.)|(?=\.|$))", entry))
            elif "*" in entry:
                itself, inside = fnmatch.translate(entry), fnmatch.translate(entry + ".*")
                self._patterns.append(NamePattern(f"{itself}|{inside}", entry))
            elif reach == "text" and not entry.endswith(("gate", ".weight")):
                self._texts.append(entry)
            else:
                self._plain.add(entry.strip(".").removesuffix(".weight"))

    def has(self, names: Sequence[str]) -> bool:
        """`names` are all of one module."""
        if self._plain and any(not self._plain.isdisjoint(self._spans(name)) for name in names):
            return True
        lines = "\n".join(names)
        return any(text in lines for text in self._texts) or any(pattern.has(names) for pattern in self._patterns)

    def _spans(self, name: str) -> Iterable[str]:
        parts = name.split(".")
        if self._reach == "end":
            return (".".join(parts[start:]) for start in range(len(parts)))
        return (".".join(parts[start:end]) for start, end in itertools.combinations(range(len(parts) + 1), 2))

"""Matches a module's names against the lists by which a checkpoint says what it has quantized."""

import fnmatch
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Literal

from harness.analysis.roofline.layout import UnknownArchitecture

# What a plain entry must be of a name: whole parts anywhere, its last parts, or any stretch of its text.
Reach = Literal["parts", "end", "text"]
_REGEX_ONLY = re.compile(r"[\\^$(|+]|^\.\*")  # what no glob has


class ModuleList:
    """An entry is a regular expression (always after `re:`), a glob, or plain. `mlp.gate` is never `gate_proj`."""

    def __init__(self, entries: Iterable[object], reach: Reach = "parts") -> None:
        self._reach = reach
        self._plain: set[str] = set()
        patterns = []
        for entry in filter(None, map(str, entries)):
            if entry.startswith("re:"):
                patterns.append(entry[3:])
            elif _REGEX_ONLY.search(entry):  # as transformers reads it
                patterns.append(rf"(?:{entry})(?:(?<=\.)|(?=\.|$))")
            elif "*" in entry:
                patterns += [fnmatch.translate(entry), fnmatch.translate(entry + ".*")]
            elif reach == "text" and not entry.endswith(("gate", ".weight")):
                patterns.append(f".*{re.escape(entry)}")
            else:
                self._plain.add(entry.strip(".").removesuffix(".weight"))
        try:
            self._patterns = [re.compile(pattern) for pattern in patterns]
        except (re.error, OverflowError, RecursionError) as error:
            raise UnknownArchitecture(f"a pattern in its quantization config does not compile ({error})") from error

    def has(self, names: Sequence[str]) -> bool:
        """`names` are all of one module."""
        if self._plain and any(not self._plain.isdisjoint(self._spans(name)) for name in names):
            return True
        return any(any(map(pattern.match, names)) for pattern in self._patterns)

    def _spans(self, name: str) -> Iterable[str]:
        parts = name.split(".")
        if self._reach == "end":
            return (".".join(parts[start:]) for start in range(len(parts)))
        return (".".join(parts[start:end]) for start, end in itertools.combinations(range(len(parts) + 1), 2))

"""Puts values into a server's command. Each stays within one argument, and none is read by a shell."""

import re
import shlex
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import PurePath

from harness.analysis.base.errors import UsageError
from harness.tune.space import Setting

_PLACEHOLDER = re.compile(r"(?<!\$)\{(\w[\w.-]*)\}")
_SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "ash", "fish", "ssh"}
_IS_FLAG = re.compile(r"-+[A-Za-z]")


def check_placeholders(command: Sequence[str], axes: Mapping[str, Sequence[str]]) -> None:
    if "port" in axes:
        raise UsageError("{port} is the server's free port, and cannot be varied.", "Choose another name.")
    found = {name for word in command for name in _PLACEHOLDER.findall(word)}
    if absent := [name for name in axes if name not in found]:
        raise UsageError(f"The command has no {{{absent[0]}}}.", "Write it where the value goes.")
    whole = (_PLACEHOLDER.fullmatch(word.rpartition("=")[2]) for word in command)
    if unset := [match[1] for match in whole if match and match[1] not in (*axes, "port")]:
        raise UsageError(f"The command's {{{unset[0]}}} has no values.", f"Add --vary {unset[0]}=A,B.")
    for name in {name for script in scripts(command) for name in _PLACEHOLDER.findall(script)} & axes.keys():
        if any(value and shlex.quote(value) != value for value in axes[name]):
            raise UsageError(
                f"{{{name}}} is inside a shell's script, and the shell would interpret one of its values.",
                f"""Pass it as an argument: sh -c 'server --flag "$1"' sh {{{name}}}.""",
            )


def scripts(command: Sequence[str]) -> list[str]:
    """The words that a shell will read: the one after its -c, or all after ssh."""
    for at, word in enumerate(command):
        if (program := PurePath(word).name) in _SHELLS:
            rest = command[at + 1 :]
            after_c = [script for flag, script in pairwise(rest) if re.fullmatch(r"-[a-z]*c[a-z]*", flag)]
            return list(rest) if program == "ssh" else after_c[:1]
    return []


def filled(command: Sequence[str], setting: Setting) -> list[str]:
    """An argument that is only a placeholder is left out when its value is empty."""
    words = [_PLACEHOLDER.sub(lambda match: setting.get(match[1], match[0]), word) for word in command]
    return [word for word, before in zip(words, command, strict=True) if word or not before]


def with_flags(command: Sequence[str], setting: Setting) -> list[str]:
    """Each key is a flag, which replaces the command's own. The value true adds it bare, and false removes it."""
    words = list(command)
    for name, value in setting.items():
        for at in reversed([at for at, word in enumerate(words) if _flag_name(word) == _flag_name(f"--{name}")]):
            has_value = "=" not in words[at] and at + 1 < len(words) and not _IS_FLAG.match(words[at + 1])
            del words[at : at + 1 + (has_value and value not in ("true", "false"))]
        words += {"true": [f"--{name}"], "false": []}.get(value, [f"--{name}", value])
    return words


def flag_value(command: Sequence[str], *flags: str) -> str | None:
    words = [part for word in command for part in word.replace("=", " ").split()]
    return next((value for flag, value in reversed(list(pairwise(words))) if _flag_name(flag) in flags), None)


def _flag_name(word: str) -> str:
    return word.partition("=")[0].replace("_", "-")

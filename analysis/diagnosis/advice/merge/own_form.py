"""Puts a piece of advice into the form that the run's own command or profile has."""

import re
import shlex
from collections.abc import Sequence
from itertools import pairwise
from pathlib import PurePath

from harness.analysis.diagnosis.advice.merge.conflicts import COMPILATION, GRAPH_MODE, LARGEST_GRAPH, reconciled
from harness.analysis.diagnosis.advice.setting import PROFILE_ARGUMENTS
from harness.analysis.diagnosis.context import RunContext
from harness.analysis.runfolder.vllm_command import FlagValue, ServerCommand, Settings, dotted
from harness.analysis.schema.diagnosis import Advice

_SPLIT_SIZES_FROM = (0, 35)
_RUNS_VLLM = re.compile(r"\bvllm\b")


def in_own_form(advice: Advice, context: RunContext) -> Advice:
    """Its `flag`, `key` and `value` become those of the first change that it takes."""
    if not advice["settings"]:
        return advice
    command = own_command(context)
    given = dotted(context.profile.vllm.args) if context.profile else command.settings
    split = _release(context.engine_version) >= _SPLIT_SIZES_FROM
    changes = reconciled(advice["settings"], given, context.engine_options, split=split)
    flags = command.flags_for(changes)
    name, value = next(iter(changes.items()))
    first = flags[0]
    if value is False and not command.file_may_set(name):
        first = FlagValue(_spelled(name, command) or advice["flag"] or "", False)
    return {
        **advice,
        "flag": first.flag,
        "key": PROFILE_ARGUMENTS + name if first.value == value else None,
        "value": first.value,
        "settings": dict(changes),
        "arguments": [word for flag in flags for word in flag.words],
        "merge_into": unseen_source(advice["settings"], command),
    }


def own_command(context: RunContext) -> ServerCommand:
    return ServerCommand(_outside_shell(context.command), context.config_words)


def _outside_shell(words: Sequence[str]) -> Sequence[str]:
    for flag, script in pairwise(words):
        if re.fullmatch(r"-[a-z]*c", flag) and _RUNS_VLLM.search(script) and not script.startswith("{"):
            try:
                return shlex.split(script, comments=True)
            except ValueError:
                break
    return words


def _release(version: str | None) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version or "")[:2]))


def _spelled(name: str, command: ServerCommand) -> str | None:
    return next((argument.flag for argument in reversed(command.arguments) if argument.name == name), None)


def unseen_source(wanted: Settings, command: ServerCommand) -> str | None:
    """The file that may hold settings which these would erase or clash with, if the run did not record them."""
    shows_compilation = any(argument.name == COMPILATION for argument in command.arguments)
    would_erase = GRAPH_MODE in wanted and not shows_compilation
    if command.config_file and command.file_words is None:
        return command.config_file if would_erase or LARGEST_GRAPH in wanted else None
    is_wrapped = bool(command.words) and not any(map(_RUNS_VLLM.search, command.words))
    if is_wrapped and would_erase and "optimization_level" not in command.settings:
        return next((word for word in command.words if PurePath(word).suffix in (".sh", ".py")), command.words[0])
    return None

"""Puts a piece of advice into the form that the run's own command or profile has."""

import re
import shlex
from collections.abc import Sequence
from itertools import pairwise

from harness.analysis.diagnosis.advice.merge import sglang, vllm
from harness.analysis.diagnosis.advice.merge.rules import Release
from harness.analysis.diagnosis.advice.setting import profile_key
from harness.analysis.diagnosis.context import RunContext
from harness.analysis.runfolder.command import EngineCommand, FlagValue, Settings
from harness.analysis.runfolder.engines import read_command, started_engine
from harness.analysis.schema.diagnosis import Advice

MERGE_RULES = {"vllm": vllm.RULES, "sglang": sglang.RULES}


def in_own_form(advice: Advice, context: RunContext) -> Advice:
    """Its `flag`, `key` and `value` become those of the first change that it takes."""
    if not advice["settings"] or context.engine not in MERGE_RULES:
        return advice
    rules, command = MERGE_RULES[context.engine], own_command(context)
    changes = rules.reconciled(advice["settings"], given_settings(context), context.engine_options, _release(context))
    flags = command.flags_for(changes)
    name, value = next(iter(changes.items()))
    has_flag = bool(command.flags_for({name: value}))
    if value is False and not (has_flag and command.file_may_set(name)):
        first = FlagValue(command.spelling(name) or advice["flag"] or "", False)
    else:
        first = flags[0]
    if context.profile and "." in name:  # a profile takes a key within an argument by itself
        first = FlagValue(first.flag if first.value == value else "", value)
    return {
        **advice,
        "flag": first.flag or None,
        "key": profile_key(context.engine, name) if first.value == value else None,
        "value": first.value,
        "settings": dict(changes),
        "arguments": [word for flag in flags for word in flag.words],
        "merge_into": rules.unseen_source(advice["settings"], command),
    }


def own_command(context: RunContext) -> EngineCommand:
    return read_command(_outside_shell(context.command), context.config_words, context.engine)


def given_settings(context: RunContext) -> Settings:
    """Those that the user gave the engine, in a profile's arguments or in its command."""
    command = own_command(context)
    return command.dotted(context.profile.engine_arguments) if context.profile else command.settings


def _outside_shell(words: Sequence[str]) -> Sequence[str]:
    for flag, script in pairwise(words):
        if re.fullmatch(r"-[a-z]*c", flag) and started_engine([script]) and not script.startswith("{"):
            try:
                return shlex.split(script, comments=True)
            except ValueError:
                break
    return words


def _release(context: RunContext) -> Release:
    return tuple(map(int, re.findall(r"\d+", context.engine_version or "")[:3]))

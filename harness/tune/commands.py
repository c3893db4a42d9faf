"""Puts values into a server's command. Each stays within one argument, and none is read by a shell."""

import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from pathlib import PurePath
from typing import NamedTuple

from harness.analysis.base.errors import UsageError
from harness.analysis.diagnosis.advice.merge.own_form import MERGE_RULES
from harness.analysis.diagnosis.advice.setting import profile_key, profile_keys
from harness.analysis.runfolder.command import flag_of, text_value, value_text
from harness.analysis.runfolder.engines import SERVERS, engine_of, read_limits
from harness.analysis.runfolder.profile import Profile
from harness.analysis.schema.diagnosis import Advice
from harness.config.server_config import with_config_file
from harness.tune.space import Setting

_PLACEHOLDER = re.compile(r"(?<!\$)\{(\w[\w.-]*)\}")
_SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "ash", "fish", "ssh"}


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
    return [word for word, _ in _filled_words(command, setting)]


def with_values(command: Sequence[str], setting: Setting) -> list[str]:
    """As `filled`, unless the engine would refuse a varied argument beside the others, or drop some of them for it."""
    words = _filled_words(command, setting)
    plain = with_config_file([word for word, _ in words])
    rules = MERGE_RULES[engine_of(plain)]
    varied = [
        argument
        for argument in plain.arguments
        if argument.name in rules.entangled and any(words[place].is_varied for place in argument.places)
    ]
    rest, wanted = plain.without(varied), plain.settings_of(varied)
    changes = rules.reconciled(wanted, rest.settings, {}, ())
    return list(plain.words if plain.settings == {**rest.settings, **changes} else rest.changed(changes).words)


class _FilledWord(NamedTuple):
    text: str
    is_varied: bool


def _filled_words(command: Sequence[str], setting: Setting) -> list[_FilledWord]:
    texts = [_PLACEHOLDER.sub(lambda match: setting.get(match[1], match[0]), word) for word in command]
    return [_FilledWord(text, text != word) for text, word in zip(texts, command, strict=True) if text or not word]


def with_flags(command: Sequence[str], setting: Setting) -> list[str]:
    """Each key is a flag without its dashes, merged into the command's own. True turns it on, and false off."""
    own = with_config_file(command)
    wanted = {_setting_name(flag): text_value(text) for flag, text in setting.items()}
    return list(own.changed(MERGE_RULES[engine_of(own)].reconciled(wanted, own.settings, {}, ())).words)


def most_gain_first(advice: Advice) -> float:
    """A key to sort by. A resumed tuning's stored advice may have only `max_gain`."""
    if effect := advice.get("predicted"):
        return effect["e2e_change"] if effect["is_gain"] else 1
    return -(advice.get("max_end_to_end_gain") or advice["max_gain"] or 0)


def advised_flags(advice: Advice) -> Setting | None:
    """What `with_flags` takes. None if it has no flag."""
    if not advice["flag"]:
        return None
    changes = advice.get("settings") or {advice["flag"].lstrip("-"): advice["value"]}
    return {flag_of(name).lstrip("-"): value_text(value) for name, value in changes.items()}


def unreadable_source(advice: Advice, command: Sequence[str]) -> str | None:
    """The script or file that keeps advice out of this command: it may hold settings that the advice would erase."""
    if scripts(command):
        return "the shell's script"
    if not advice.get("merge_into"):
        return None
    own = with_config_file(command)  # the run did not record the file, but it may be readable here and now
    return (
        advice["merge_into"]
        if own.file_words is None
        else MERGE_RULES[engine_of(own)].unseen_source(advice["settings"] or {}, own)
    )


def advised_keys(advice: Advice) -> Setting:
    """The keys of a profile, with values as `--set` takes them."""
    return {key: value_text(value) for key, value in profile_keys(advice).items()}


def merged_keys(setting: Setting, own_profile: Callable[[], Profile]) -> Setting:
    """A profile's keys, with those under an engine's `args` merged into the arguments that it has."""
    for engine, rules in MERGE_RULES.items():
        section = profile_key(engine)
        wanted = {
            key.removeprefix(section): text_value(text) for key, text in setting.items() if key.startswith(section)
        }
        if not wanted:
            continue
        changes = rules.reconciled(wanted, SERVERS[engine].dotted(getattr(own_profile(), engine).args), {}, ())
        if changes != wanted:
            others = {key: text for key, text in setting.items() if not key.startswith(section)}
            setting = others | {section + name: value_text(value) for name, value in changes.items()}
    return setting


def _setting_name(flag: str) -> str:
    name, dot, keys = flag.partition(".")
    return name.replace("-", "_") + dot + keys


def gpus(command: Sequence[str]) -> int:
    """Also of a command within a shell's script."""
    words = [part for word in command for part in word.split()]
    own = with_config_file(words)
    return read_limits(engine_of(own), own.settings, {}).gpus

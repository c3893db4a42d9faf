"""Splits a server's command into the flags that a simulation covers, and the rest, which only a run can show."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from harness.analysis.predict.changes import SETTING_NAMES, GivenValue, with_changes
from harness.analysis.predict.engines import SIMULATED
from harness.analysis.predict.flag_values import read_switch
from harness.analysis.predict.settings import MEASURE_IT, CannotSimulate, EngineSettings
from harness.config.server_config import with_config_file
from harness.tune import vllm_limits

PREFIX_CACHING = ("enable-prefix-caching", "disable-radix-cache")
_ON_BY_DEFAULT = ("enable-prefix-caching",)
_SWITCH_DEFAULTS = {
    name: name in _ON_BY_DEFAULT
    for engine in SIMULATED.values()
    for name, reader in engine.readers.items()
    if reader is read_switch
}


@dataclass(frozen=True)
class SplitCommand:
    family: tuple[str, ...]  # the other words. One model serves the commands that agree in them
    flags: Mapping[str, GivenValue]

    @classmethod
    def of(cls, words: Sequence[str], unsimulated: Collection[str] = ()) -> Self:
        command = with_config_file(words)
        flags: dict[str, GivenValue] = {}
        simulated = []
        for argument in command.arguments:
            name = argument.name.replace("_", "-")
            if name not in SETTING_NAMES or name in unsimulated:
                continue
            if name in _SWITCH_DEFAULTS:  # the word after a switch is not its value
                flags[name] = not argument.negated
                simulated.append(replace(argument, places=argument.places[:1]))
            else:
                flags[name] = ",".join(argument.texts)
                simulated.append(argument)
        return cls(tuple(command.without(simulated).words), flags)

    def engine_settings(self, ran: Self, resolved: EngineSettings) -> EngineSettings:
        """From those that another command of its family ran with. Raises as `with_changes` does."""
        left_out = ran.flags.keys() - self.flags.keys()
        if unknown := left_out - _SWITCH_DEFAULTS.keys():
            raise CannotSimulate(f"No run shows what {resolved.title} takes for {min(unknown)} by default.", MEASURE_IT)
        changes = {name: value for name, value in self.flags.items() if ran.flags.get(name) != value}
        changes |= {name: _SWITCH_DEFAULTS[name] for name in left_out}
        vllm_limits.check_defaults_hold(self.flags, changes, resolved)
        return with_changes(resolved, changes)

    def check_limits(self, resolved: EngineSettings) -> None:
        """Raises RefusedSettings if the engine would refuse its own limits, whatever else it is given."""
        vllm_limits.check_together(self.flags, resolved)

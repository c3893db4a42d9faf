"""Other settings for an engine, by the names of its own flags."""

from collections.abc import Mapping
from difflib import get_close_matches

from harness.analysis.base.errors import UsageError
from harness.analysis.predict.engines import SIMULATED
from harness.analysis.predict.flag_values import DRAFT_TOKENS, GivenValue, RefusedSettings, UnknownSetting
from harness.analysis.predict.settings import EngineSettings
from harness.analysis.runfolder.engines import SERVERS

__all__ = ["DRAFT_TOKENS", "GivenValue", "RefusedSettings", "UnknownSetting"]

_READERS = {name: read for engine in SIMULATED.values() for name, read in engine.readers.items()}  # no two share a name
SETTING_NAMES = tuple(name for name in _READERS if name != DRAFT_TOKENS)  # each is a flag of some engine's


def with_changes(settings: EngineSettings, changes: Mapping[str, GivenValue]) -> EngineSettings:
    """Raises UnknownSetting, RefusedSettings, CannotSimulate, or UsageError for a value that cannot be read."""
    read = dict(read_setting(own_name(settings, name), value) for name, value in changes.items())
    changed: EngineSettings = SIMULATED[settings.engine].with_changes(settings, read)
    return changed


def by_name(settings: EngineSettings) -> dict[str, GivenValue | None]:
    """Each flag that is simulated, as the engine would resolve it."""
    return SIMULATED[settings.engine].by_name(settings)


def setting_name(given_name: str) -> str:
    return given_name.strip().lstrip("-").replace("_", "-")


def own_name(settings: EngineSettings, given_name: str) -> str:
    """Raises UnknownSetting unless that engine's simulation has it."""
    name, names = setting_name(given_name), SIMULATED[settings.engine].readers
    if name not in names:
        is_its_flag = name.replace("-", "_") in SERVERS[settings.engine].KNOWN_NAMES  # and so no slip of the finger
        near = [] if is_its_flag else get_close_matches(name, names, 1, 0.8)
        remedy = f"Did you mean {near[0]}?" if near else f"For {settings.title}, these can: {', '.join(names)}."
        raise UnknownSetting(f"{given_name!r} is not a setting that can be predicted.", remedy)
    return name


def read_setting(given_name: str, value: GivenValue) -> tuple[str, GivenValue]:
    """Of a name that `own_name` has passed."""
    name = setting_name(given_name)
    try:
        return name, _READERS[name](str(value).strip())
    except ValueError as error:
        raise UsageError(f"{name} cannot be {value!r}.", f"Give {error}.") from error

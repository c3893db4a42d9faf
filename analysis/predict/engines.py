"""The engines that can be simulated. A new one is a row here, with its settings, their changes and its scheduler."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from harness.analysis.predict import sglang_changes, vllm_changes
from harness.analysis.predict.flag_values import GivenValue, Reader
from harness.analysis.predict.scheduler import Scheduler
from harness.analysis.predict.settings import MEASURE_IT, RECORD_STEPS, CannotSimulate, EngineSettings
from harness.analysis.predict.sglang_scheduler import SglangScheduler
from harness.analysis.predict.sglang_settings import SglangSettings
from harness.analysis.predict.vllm_scheduler import VllmScheduler
from harness.analysis.runfolder.limits import EngineOptions
from harness.analysis.runfolder.manifest import Manifest, limits_of

_Settings = TypeVar("_Settings", bound=EngineSettings)


@dataclass(frozen=True)
class SimulatedEngine(Generic[_Settings]):
    settings: type[_Settings]
    scheduler: Callable[[_Settings], Scheduler]
    readers: Mapping[str, Reader]  # by the names of its flags that are simulated
    with_changes: Callable[[_Settings, Mapping[str, GivenValue]], _Settings]  # of values that have been read
    by_name: Callable[[_Settings], dict[str, GivenValue | None]]
    # As a manifest has them, given the measured server's settings and its manifest's options.
    as_options: Callable[[_Settings, _Settings, EngineOptions], EngineOptions]


SIMULATED: dict[str, SimulatedEngine[Any]] = {
    "vllm": SimulatedEngine(
        EngineSettings,
        VllmScheduler,
        vllm_changes.READERS,
        vllm_changes.with_changes,
        vllm_changes.by_name,
        vllm_changes.as_options,
    ),
    "sglang": SimulatedEngine(
        SglangSettings,
        SglangScheduler,
        sglang_changes.READERS,
        sglang_changes.with_changes,
        sglang_changes.by_name,
        sglang_changes.as_options,
    ),
}


def settings_of(run: Manifest) -> EngineSettings:
    """Raises CannotSimulate."""
    engine = run["engine"]
    if not engine or "load" not in run:
        raise CannotSimulate("The run has no record of a server's engine and its steps.", RECORD_STEPS)
    if engine["name"] not in SIMULATED:
        titles = " and ".join(each.settings.title for each in SIMULATED.values())
        raise CannotSimulate(f"Only {titles} can be simulated, and the run is of {engine['name']}.", MEASURE_IT)
    limits = limits_of(engine)
    if limits.pipeline_stages > 1:
        raise CannotSimulate("A server with pipeline stages cannot be simulated.", MEASURE_IT)
    if not all((limits.slots, limits.token_budget, limits.cache_tokens, limits.block_tokens)):
        raise CannotSimulate("The run does not record the engine's slots, token budget and cache.", RECORD_STEPS)
    settings: EngineSettings = SIMULATED[engine["name"]].settings.of_run(run)
    return settings

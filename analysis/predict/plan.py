"""The traffic of a prediction: its loads, and the requests of each."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self, cast

from harness.analysis.predict.planned import planned_traffic
from harness.analysis.runfolder.load import LoadEntry, RecordedLoadSettings, RecordedSlo
from harness.analysis.runfolder.manifest import Manifest
from harness.analysis.schema.serving import Slo
from harness.analysis.serving.results import ServingAnalysis
from harness.analysis.traffic.arrivals import Traffic
from harness.analysis.traffic.entries import first_loads
from harness.analysis.traffic.recorded import as_recorded, from_recorded
from harness.analysis.traffic.refind import replay_again
from harness.analysis.traffic.settings import TrafficSettings
from harness.analysis.traffic.source import TrafficSource, traffic_source

_OF_A_FILE = ("replay", "prompt_file", "duration_s", "requests", "conversations", "turns")


@dataclass(frozen=True)
class TrafficPlan:
    settings: TrafficSettings
    loads: Sequence[LoadEntry]  # before any search
    traffic: Callable[[LoadEntry], Traffic]
    replay_rate: float | None = None  # at a speed of 1, where a search varies that
    is_given: bool = False  # the requests are those of a replay or a run, and stand for no others

    @classmethod
    def of(cls, settings: TrafficSettings, source: TrafficSource | None = None) -> Self:
        """What `harness load` would send. A prompt file cannot be simulated: use `of_run`."""
        settings = settings.with_defaults()
        source = source or traffic_source(settings)
        return cls(
            settings, first_loads(settings), source.timed, source.replay_rate, is_given=settings.replay is not None
        )

    @classmethod
    def of_run(
        cls, run: Manifest, serving: ServingAnalysis, names: Collection[str] | None = None, folder: Path | None = None
    ) -> Self:
        """The loads that were sent, or those of these names, with no new search. Raises UnknownSharing."""
        source = source_of(run, folder)
        loads = [
            load for load in serving.loads if load.row["completed"] and (names is None or load.row["name"] in names)
        ]
        sent = {load.requests.entry["load"]: planned_traffic(load, source) for load in loads}
        entries = [load.requests.entry for load in loads]
        return cls(own_settings(run), entries, lambda entry: sent[entry["load"]], is_given=True)

    def recorded(self, of_fitted_run: RecordedLoadSettings, slo: Slo | None) -> RecordedLoadSettings:
        """As a run of this traffic, on that run's server, would record its settings."""
        limits = cast(RecordedSlo, asdict(slo)) if slo else None
        recorded = {**of_fitted_run, **as_recorded(self.settings), "slo": limits, "nsys": False, "counters": False}
        if any(recorded[key] != of_fitted_run.get(key) for key in _OF_A_FILE):
            recorded |= {"replay_digest": None, "prompt_digest": None, "outputs_from_file": False}
        return cast(RecordedLoadSettings, recorded)


def own_settings(run: Manifest) -> TrafficSettings:
    return from_recorded(TrafficSettings, {**run["load"]["settings"], "find_capacity": False})


def source_of(run: Manifest, folder: Path | None = None) -> TrafficSource | None:
    """What tells which of an older run's prompts began alike: its calibration, or its replay's file."""
    settings = own_settings(run)
    return traffic_source(settings, run) if settings.calibrate else replay_again(run, folder)

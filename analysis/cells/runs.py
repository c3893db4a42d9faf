"""Gathers what a run planned and measured for each cell, and fits each cell's energy once."""

from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING

from harness.analysis.base.errors import Notice
from harness.analysis.energy.cells import CellEnergy, cell_energy
from harness.analysis.evidence.reading import Evidence
from harness.analysis.runfolder.cell import CellId
from harness.analysis.runfolder.manifest import CellEntry, Manifest
from harness.analysis.runfolder.records import Generation, Pass, Request

if TYPE_CHECKING:  # the analysis of a bare trace does not import pydantic
    from harness.analysis.runfolder.profile import Profile, Scenario


@dataclass(frozen=True)
class CellRun:
    """A pass that failed is empty: its figures would rest on fewer repeats, and its trace may hold half of one."""

    entry: CellEntry
    plan: "Scenario | None"
    timed: list[Generation]
    traced: list[Generation]
    finished: list[Generation]  # the timed repeats, also of a pass that then failed
    energy: CellEnergy | None  # of `timed`
    missing_rows: list[Notice]

    @property
    def requests(self) -> list[Request]:
        return [request for generation in self.timed for request in generation.requests]


def cell_runs(manifest: Manifest, profile: "Profile | None", evidence: Evidence) -> list[CellRun]:
    """In the profile's order, also after a shuffled run."""
    passes: dict[tuple[CellId, Pass], list[Generation]] = defaultdict(list)
    for key, generation in evidence.generations.items():
        passes[key.cell, key.run_pass].append(generation)
    plans = {scenario.name: scenario for scenario in profile.scenarios} if profile else {}
    names = dict.fromkeys([*plans, *(entry["scenario"] for entry in manifest["cells"])])
    order = {name: number for number, name in enumerate(names)}
    runs = []
    for entry in sorted(manifest["cells"], key=lambda entry: (order[entry["scenario"]], entry["batch_size"])):
        finished = passes[CellId.of(entry), "timed"]
        timed = finished if entry["timed"] == "done" else []
        traced = passes[CellId.of(entry), "traced"] if entry["traced"] == "done" else []
        energy = None
        if evidence.log and timed:
            energy = cell_energy(timed, evidence.log, idle_w=evidence.idle_w, utc_offset_s=evidence.utc_offset_s)
        missing = evidence.missing_rows.get(CellId.of(entry), [])
        runs.append(CellRun(entry, plans.get(entry["scenario"]), timed, traced, finished, energy, missing))
    return runs

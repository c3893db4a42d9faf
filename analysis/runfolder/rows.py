"""The rows of a run's three CSV files, and what they and the manifest show to be missing from each other."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from harness.analysis.base.errors import Notice
from harness.analysis.base.stats import known
from harness.analysis.base.text import listed
from harness.analysis.runfolder.cell import CellId
from harness.analysis.runfolder.engines import ENGINES
from harness.analysis.runfolder.files import REPEATS, REQUESTS, STEPS
from harness.analysis.runfolder.manifest import Manifest
from harness.analysis.runfolder.records import Generation, Key, Pass, Repeat, Request, Step

_PASSES: tuple[Pass, ...] = ("timed", "traced")
_COST: dict[tuple[str, Pass], str] = {
    (REPEATS, "timed"): "Figures rest on the other repeats, if there are any.",
    (REQUESTS, "timed"): "Those repeats give no throughput, and latency rests on the other requests.",
    (STEPS, "timed"): "Phases and joules rest on the other repeats; with none, the phases are unknown.",
    (REPEATS, "traced"): "The cell's kernel time is less exact, or unknown.",
    (REQUESTS, "traced"): "No figure rests on them.",
    (STEPS, "traced"): "The cell's kernel time is less exact, or unknown.",
}
_MOST_REPEATS = 100_000  # a damaged number must not be counted up to
_REMEDY = "Restore the file from a copy, or profile again into a new folder: --resume skips finished cells."


@dataclass(frozen=True)
class Rows:
    repeats: dict[Key, list[Repeat]]
    requests: dict[Key, list[Request]]
    steps: dict[Key, list[Step]]
    holed: set[Key]  # the numbers of their steps skip some

    def generations(self, *, whole_steps: bool = False) -> dict[Key, Generation]:
        """With `whole_steps`, a timed repeat has all its steps or none: a part would pass for a shorter phase."""
        return {
            key: Generation(
                rows[0],
                tuple(self.requests.get(key, ())),
                () if whole_steps and key.run_pass == "timed" and self._is_cut(key) else tuple(self.steps.get(key, ())),
            )
            for key, rows in self.repeats.items()
        }

    def missing(self, manifest: Manifest) -> dict[CellId, list[Notice]]:
        """For each finished cell, a warning for each file and pass that lacks rows. They do not name the cell."""
        highest: dict[tuple[CellId, Pass], int] = defaultdict(int)
        for key in (*self.repeats, *self.requests, *self.steps):
            highest[key.cell, key.run_pass] = max(highest[key.cell, key.run_pass], key.repeat)
        engine = ENGINES.get(manifest["engine"]["name"]) if manifest["engine"] else None
        planned = {"timed": (manifest["settings"] or {}).get("repeats", 1), "traced": 1}
        found: dict[CellId, list[Notice]] = defaultdict(list)
        for entry in manifest["cells"]:
            for run_pass in (one for one in _PASSES if entry[one] == "done"):
                count = max(planned[run_pass], highest[CellId.of(entry), run_pass])
                numbers = range(1, min(count, _MOST_REPEATS) + 1)
                keys = [Key(entry["scenario"], entry["batch_size"], run_pass, number) for number in numbers]
                found[CellId.of(entry)] += self._notices(keys, run_pass, bool(engine and engine.outside_server))
        return found

    def _notices(self, keys: list[Key], run_pass: Pass, outside_server: bool) -> Iterator[Notice]:
        present = [key for key in keys if key in self.repeats]
        lacking = {
            REPEATS: [key for key in keys if key not in self.repeats],
            REQUESTS: [key for key in present if len(self.requests.get(key, ())) < key.batch_size],
            STEPS: [key for key in present if self._lacks_steps(key, outside_server)],
        }
        for name, lost in lacking.items():
            if lost:
                which = f"{run_pass} repeat {listed([key.repeat for key in lost], 5)} of {len(keys)}"
                message = f"{name} lacks rows of {which}. {_COST[name, run_pass]} {_REMEDY}"
                yield Notice(code="measurements_missing", message=message)

    def _lacks_steps(self, key: Key, outside_server: bool) -> bool:
        """An outside server's steps are inferred from its own timings, which it may withhold."""
        if key in self.steps:
            return self._is_cut(key)
        return not outside_server or any(request.prefill_ms for request in self.requests.get(key, ()))

    def _is_cut(self, key: Key) -> bool:
        """Each output token comes from a decode, or from a prefill: a request's first, or one after a preemption."""
        steps, requests = self.steps.get(key, []), self.requests.get(key, [])
        if key in self.holed or key.run_pass == "traced" or any(step.inferred for step in steps):
            return key in self.holed
        prefills = key.batch_size + (self.repeats[key][0].preemptions or 0)
        return sum(step.decode_tokens for step in steps) + prefills < sum(known(r.output_tokens for r in requests))

"""Opens the traces of one run and reads their ranges, which is all that the rules need."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from harness.analysis.base.errors import HarnessError, UsageError
from harness.analysis.runfolder.range_names import ScenarioName
from harness.analysis.runfolder.records import Step
from harness.analysis.trace.arrays import FOREVER, stack, take
from harness.analysis.trace.attribution.ranges import Ranges, read_ranges, scenario_ranges
from harness.analysis.trace.attribution.rules import PlacementRules
from harness.analysis.trace.attribution.steps import HostSteps, find_steps, with_timed_steps
from harness.analysis.trace.attribution.windows import (
    Window,
    find_window,
    number_scenarios,
    window_ranges,
    without_edge_losses,
)
from harness.analysis.trace.dialects import PhasePatterns, StepName, parse_step
from harness.analysis.trace.read.export import MAX_SPAN_DAYS, Export
from harness.analysis.trace.read.metadata import Metadata, read_metadata
from harness.analysis.trace.read.source import Progress, as_export


@dataclass(frozen=True)
class OpenTrace:
    export: Export
    metadata: Metadata
    ranges: Ranges
    names: list[str]
    meanings: list[StepName | None]  # of the names
    steps: HostSteps
    rules: PlacementRules
    caveats: list[str]  # of the dialects that it uses
    windowed: bool  # it opened and closed while the program worked
    by_client: bool  # its phases are estimated from a load's requests, which cannot tell the steps
    refusals: list[str] | None = None  # if its steps were to be inferred: why some process has none

    def is_apart_from(self, other: "OpenTrace") -> bool:
        """Whether one is known to have ended before the other began."""
        if self.metadata.epoch_ns is None or other.metadata.epoch_ns is None:
            return False
        shift_ns = other.metadata.epoch_ns - self.metadata.epoch_ns
        ours, theirs = self.export, other.export
        return ours.last_ns <= theirs.first_ns + shift_ns or theirs.last_ns + shift_ns <= ours.first_ns


@contextlib.contextmanager
def open_traces(
    paths: Sequence[Path],
    patterns: PhasePatterns,
    timed: Sequence[Step],
    windows: Sequence[Window],
    nsys_path: str | None,
    progress: Progress | None,
    kept: Path | None = None,
) -> Iterator[tuple[list[OpenTrace], list[ScenarioName]]]:
    """The traces, and the scenarios that their rules number."""
    if not paths or len(set(map(os.path.realpath, paths))) < len(paths):
        cause = "A trace is named twice, which would count its kernels twice." if paths else "No trace is named."
        raise UsageError(cause, "Name each trace once.")
    progress = progress or (lambda stage, share: None)
    with contextlib.ExitStack() as cleanup:
        files = [cleanup.enter_context(as_export(path, nsys_path, progress, kept)) for path in paths]
        exports = [cleanup.enter_context(Export(*pair, progress).opened()) for pair in zip(files, paths, strict=True)]
        try:
            yield _read(exports, patterns, timed, windows)
        except MemoryError as error:
            raise HarnessError(
                "There is not enough memory for this trace: it takes about 100 bytes for each kernel.",
                "Use a larger machine, or export part of the report with `nsys export --times`.",
            ) from error


def _read(
    exports: list[Export], patterns: PhasePatterns, timed: Sequence[Step], windows: Sequence[Window]
) -> tuple[list[OpenTrace], list[ScenarioName]]:
    numbers: dict[ScenarioName, int] = {}
    read = [read_ranges(export) for export in exports]
    described = [read_metadata(export) for export in exports]
    own = [scenario_ranges(ranges, names, numbers) for ranges, names in read]
    scenario_windows = [find_window(export.path, windows) for export in exports]
    number_scenarios(filter(None, scenario_windows), numbers)
    warmup = np.array([scenario.warmup for scenario in numbers], bool)
    lenders = [(lent, source) for lent, source in zip(own, described, strict=True) if not warmup[lent.name].all()]
    traces = []
    for export, metadata, (ranges, names), scenarios, window in zip(
        exports, described, read, own, scenario_windows, strict=True
    ):
        meanings = [parse_step(name, patterns) for name in names]
        phases, steps = find_steps(ranges, meanings)
        caveats = {meaning.dialect.caveat for meaning in meanings if meaning} - {""}
        by_client = False
        if window and metadata.epoch_ns is not None:
            scenarios, metadata = (
                window_ranges(window, metadata.epoch_ns, steps, numbers),
                without_edge_losses(metadata),
            )
            if by_client := not len(steps.start):
                phases, steps = with_timed_steps(phases, steps, window.client_steps(), metadata.epoch_ns or 0)
                steps.count[:] = 0
        if timed and metadata.epoch_ns is not None:
            phases, steps = with_timed_steps(phases, steps, timed, metadata.epoch_ns)
        # A Ray worker's trace has its set-up steps' WARMUP ranges at most. The others are in the driver's.
        borrowed = [_moved(lent, source, metadata) for lent, source in lenders] if warmup[scenarios.name].all() else []
        rules = PlacementRules(phases, scenarios, stack([take(scenarios, slice(0)), *borrowed]), len(numbers))
        traces.append(
            OpenTrace(export, metadata, ranges, names, meanings, steps, rules, sorted(caveats), bool(window), by_client)
        )
    return traces, list(numbers)


def _moved(ranges: Ranges, source: Metadata, target: Metadata) -> Ranges:
    """Another trace's ranges on this one's clock: none, unless both are tied to Unix time."""
    if source.epoch_ns is None or target.epoch_ns is None:
        return take(ranges, slice(0))
    shift = source.epoch_ns - target.epoch_ns
    if source.epoch_ns and target.epoch_ns and abs(shift) > MAX_SPAN_DAYS * 86_400e9:
        return take(ranges, slice(0))
    return replace(ranges, start=ranges.start + shift, end=np.where(ranges.end == FOREVER, FOREVER, ranges.end + shift))

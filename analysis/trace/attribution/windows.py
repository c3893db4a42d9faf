"""Gives the work in a traced window of a server to its load, as scenario ranges would.

A window opens and closes while the server works, so the steps at its edges lack ranges or kernels. They count as the
load's warm-up: in the totals, and in no figure per step.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from harness.analysis.runfolder.files import without_trace_suffix
from harness.analysis.runfolder.range_names import ScenarioName
from harness.analysis.runfolder.records import Step
from harness.analysis.trace.arrays import FOREVER, slices
from harness.analysis.trace.attribution.ranges import Ranges
from harness.analysis.trace.attribution.steps import TIMED_PROCESS, HostSteps
from harness.analysis.trace.read.metadata import Metadata

CLIENT_STEPS = (
    "The server marks no steps and its kernels show none, so phases are estimated from the client's times, with no "
    "figures per step and no verdicts. A request that waits in the server's queue looks like prefill, and makes the "
    "others' time look mixed."
)
_QUEUED_STEPS = 2  # an engine launches this many steps ahead of the GPU
_OPENING_NS = 10**9  # nsys collects for at most this long before it says so
_NO_THREAD = TIMED_PROCESS << 24


@dataclass(frozen=True)
class Window:
    """A manifest's `TraceWindow`, and a way to estimate its steps if the trace marks none."""

    trace: str
    scenario: str
    start_ns: int
    end_ns: int
    client_steps: Callable[[], Sequence[Step]]


def find_window(trace: Path, windows: Sequence[Window]) -> Window | None:
    return next((window for window in windows if window.trace == without_trace_suffix(trace.name)), None)


def number_scenarios(windows: Iterable[Window], scenarios: dict[ScenarioName, int]) -> None:
    for window in sorted(windows, key=lambda window: window.start_ns):
        for warmup in False, True:
            scenarios.setdefault(ScenarioName(window.scenario, None, warmup), len(scenarios))


def without_edge_losses(metadata: Metadata) -> Metadata:
    """CUPTI calls the kernels that were still running at the close incomplete, and nsys says that it dropped them."""
    return replace(metadata, losses=[loss for loss in metadata.losses if "incomplete CUPTI events" not in loss])


def window_ranges(window: Window, epoch_ns: int, steps: HostSteps, scenarios: dict[ScenarioName, int]) -> Ranges:
    """For each thread with steps, a warm-up range around everything, and the load's own around its whole steps."""
    load, edge = (scenarios[ScenarioName(window.scenario, None, warmup)] for warmup in (False, True))
    opened, closed = window.start_ns - epoch_ns, window.end_ns - epoch_ns
    opening = min(opened, max(opened - _OPENING_NS, 0))
    rows = []
    for thread, part in slices(steps.thread).items():
        starts = np.sort(steps.start[part])
        inside = starts[(starts >= opened) & (starts <= closed)]
        rows.append((thread, min(opening, int(starts[0])), FOREVER, edge))
        if len(inside) > _QUEUED_STEPS:
            rows.append((thread, int(inside[0]), int(inside[-_QUEUED_STEPS]), load))
    if not rows:
        rows = [(_NO_THREAD, opening, FOREVER, edge), (_NO_THREAD, opened, closed, load)]
    return Ranges(*np.array(rows, np.int64).T)

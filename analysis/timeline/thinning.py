"""Thins each pass down to what a page can draw, whatever the number of steps and samples."""

import itertools
import math

import numpy as np

from harness.analysis.evidence.reading import Evidence
from harness.analysis.powerlog.model import Floats
from harness.analysis.runfolder.records import PHASES
from harness.analysis.schema.timeline import Band, Timeline, Track
from harness.analysis.timeline.passes import PassSteps, SensorSeries, passes, readings
from harness.analysis.trace.results import Int64s

MOST_BANDS = 3000
MOST_POINTS = 16000  # of all tracks of one timeline
_MOST_POINTS_PER_TRACK = 4000


def timelines(evidence: Evidence) -> list[Timeline]:
    drawn = []
    for steps in passes(evidence):
        sensors = list(readings(evidence, steps))
        points = min(MOST_POINTS // max(len(sensors), 1), _MOST_POINTS_PER_TRACK)
        if sensors or len(steps.kind):
            drawn.append(Timeline(title=steps.title, bands=_bands(steps), tracks=[_track(s, points) for s in sensors]))
    return drawn


def _bands(steps: PassSteps) -> list[Band]:
    """A band per step; or per run of like steps, parted at the longest gaps; or per phase in each slice of time."""
    count = len(steps.kind)
    if count <= MOST_BANDS:
        return _joined(steps, np.arange(count))
    changes = np.flatnonzero(np.diff(steps.kind)) + 1
    if len(changes) >= MOST_BANDS:
        return _sliced(steps)
    gaps_ns = steps.start_ns[1:] - np.maximum.accumulate(steps.end_ns)[:-1]
    longest = np.argsort(-gaps_ns, kind="stable")[: MOST_BANDS - len(changes) - 1]
    pauses = longest[gaps_ns[longest] > np.median(steps.end_ns - steps.start_ns)] + 1
    return _joined(steps, np.union1d(np.append(0, changes), pauses))


def _joined(steps: PassSteps, firsts: Int64s) -> list[Band]:
    if not len(firsts):
        return []
    ends_ns, counts = np.maximum.reduceat(steps.end_ns, firsts), np.add.reduceat(steps.count, firsts)
    return [
        _band(steps, first, steps.start_ns[first], end_ns, count)
        for first, end_ns, count in zip(firsts, ends_ns, counts, strict=True)
    ]


def _sliced(steps: PassSteps) -> list[Band]:
    """The phases alternate too fast to draw. Within a slice each gets its share of the width, so none is hidden."""
    phases = np.array([PHASES.index(phase) for _, phase in steps.kinds])[steps.kind]
    edges_ns = np.linspace(steps.start_ns[0], steps.start_ns[-1], MOST_BANDS // len(PHASES), endpoint=False)
    firsts = np.unique([0, *np.searchsorted(steps.start_ns, edges_ns), len(phases)])
    lengths_ns = np.maximum(steps.end_ns - steps.start_ns, 1)
    bands = []
    for first, last in itertools.pairwise(firsts):
        at_ns = float(steps.start_ns[first])
        stretch = (steps.end_ns[first:last].max() - at_ns) / lengths_ns[first:last].sum()
        for phase in np.unique(phases[first:last]):
            members = first + np.flatnonzero(phases[first:last] == phase)
            end_ns = at_ns + lengths_ns[members].sum() * stretch
            bands.append(_band(steps, members[0], at_ns, end_ns, steps.count[members].sum()))
            at_ns = end_ns
    return bands


def _band(steps: PassSteps, first: int, start_ns: float, end_ns: float, count: int) -> Band:
    cell, phase = steps.kinds[steps.kind[first]]
    return Band(phase=phase, cell=cell, start_s=float(start_ns) / 1e9, end_s=float(end_ns) / 1e9, steps=int(count))


def extremes(values: Floats, most: int) -> Int64s:
    """The positions of at most `most` values, or two: the lowest and the highest of each stretch. NaN is a gap."""
    kept = np.arange(len(values))
    if len(values) <= most:
        return kept
    lows, highs = np.nan_to_num(values, nan=np.inf), np.nan_to_num(values, nan=-np.inf)
    stretches = np.array_split(kept, max(most // 2, 1))
    return np.unique([(at[lows[at].argmin()], at[highs[at].argmax()]) for at in stretches])


def _track(sensor: SensorSeries, points: int) -> Track:
    kept = extremes(sensor.values, points)
    return Track(
        quantity=sensor.quantity,
        gpu=sensor.gpu,
        time_s=np.round(sensor.time_s[kept], 6).tolist(),
        values=[value if math.isfinite(value) else None for value in sensor.values[kept].tolist()],
    )

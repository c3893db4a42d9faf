"""Finds room for the short texts beside a chart's points, since neither plotly nor matplotlib keeps them apart."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from harness.analysis.report.charts.model import Chart, ChartAxis

# Of the plotting area, in a chart of ordinary size.
_CHARACTER_WIDTH, _LINE_HEIGHT, _MARKER_WIDTH = 0.012, 0.05, 0.014
_SIDES = ((0, 1), (0, -1), (1, 0), (-1, 0), (1, 1), (-1, 1), (1, -1), (-1, -1))


class Tag(NamedTuple):
    series: int  # its position in the chart
    point: int
    text: str
    right: int  # 1, 0 or -1: on which side of its point it stands
    up: int


class _Point(NamedTuple):
    series: int
    number: int  # within its series
    x: float
    y: float


class _Box(NamedTuple):
    x: float  # of its middle
    y: float
    width: float
    height: float

    def overlaps(self, other: "_Box") -> bool:
        return abs(self.x - other.x) < (self.width + other.width) / 2 and (
            abs(self.y - other.y) < (self.height + other.height) / 2
        )


def placed(chart: Chart, size: float = 1) -> list[Tag]:
    """Each on the first free side of its point. One with no room is left out, and so is a twin on the same spot.

    `size` is that of the text against the chart, as a multiple of the ordinary.
    """
    if not any(series.tags for series in chart.series):
        return []
    markers = _markers(chart, size)
    taken = list(markers.values())
    tagged: dict[str, list[_Box]] = defaultdict(list)  # the markers that have each text
    tags = []
    for point, marker in markers.items():
        text = chart.series[point.series].tags[point.number]
        if not text or any(map(marker.overlaps, tagged[text])):
            continue
        for right, up in _SIDES:
            box = _beside(marker, text, right, up, size)
            if not any(map(box.overlaps, taken)):
                taken.append(box)
                tagged[text].append(marker)
                tags.append(Tag(point.series, point.number, text, right, up))
                break
    return tags


def _markers(chart: Chart, size: float) -> dict[_Point, _Box]:
    """Where the points of the series with tags lie in the plotting area."""
    points = list(_drawn_points(chart))
    across = _scale([point.x for point in points], log=chart.x.log, from_zero=chart.x.from_zero)
    upward = _scale([point.y for point in points], log=chart.y.log, from_zero=not chart.y.log)
    width, height = size * _MARKER_WIDTH, size * _LINE_HEIGHT / 2
    return {
        point: _Box(across(point.x), upward(point.y), width, height)
        for point in points
        if chart.series[point.series].tags
    }


def _drawn_points(chart: Chart) -> Iterator[_Point]:
    for position, series in enumerate(chart.series):
        for number, (x, y) in enumerate(zip(series.x, series.y, strict=True)):
            if not isinstance(x, int | float) or y is None:
                continue
            if _is_on(chart.x, x) and _is_on(chart.y, y):
                yield _Point(position, number, x, y)


def _is_on(axis: ChartAxis, value: float) -> bool:
    return value > 0 or not axis.log


def _beside(marker: _Box, text: str, right: int, up: int, size: float) -> _Box:
    width, height = size * len(text) * _CHARACTER_WIDTH, size * _LINE_HEIGHT
    return _Box(marker.x + right * 0.51 * (width + marker.width), marker.y + up * 0.8 * height, width, height)


def _scale(values: Sequence[float], *, log: bool, from_zero: bool) -> Callable[[float], float]:
    """From a value to its place on the axis, between 0 and 1."""
    if from_zero:
        values = [*values, 0]
    linear: Callable[[float], float] = math.log if log else float
    low, high = linear(min(values, default=1)), linear(max(values, default=1))
    return lambda value: (linear(value) - low) / (high - low or 1)

"""Finds room for the short texts beside a chart's points, since neither plotly nor matplotlib keeps them apart."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from harness.analysis.report.charts.model import Chart

# Of the plotting area, in a chart of ordinary size.
_CHARACTER_WIDTH, _LINE_HEIGHT, _MARKER_WIDTH = 0.012, 0.05, 0.014
_SIDES = ((0, 1), (0, -1), (1, 0), (-1, 0), (1, 1), (-1, 1), (1, -1), (-1, -1))


class Tag(NamedTuple):
    series: int  # its position in the chart
    point: int
    text: str
    right: int  # 1, 0 or -1: on which side of its point it stands
    up: int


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
    points: dict[tuple[int, int], tuple[float, float]] = {
        (position, at): (x, y)
        for position, series in enumerate(chart.series)
        for at, (x, y) in enumerate(zip(series.x, series.y, strict=True))
        if isinstance(x, int | float) and y is not None and (y > 0 or not chart.y.log) and (x > 0 or not chart.x.log)
    }
    across = _scale([x for x, _ in points.values()] + [0] * chart.x.from_zero, log=chart.x.log)
    upward = _scale([y for _, y in points.values()] + ([] if chart.y.log else [0]), log=chart.y.log)
    line, dot = size * _LINE_HEIGHT, size * _MARKER_WIDTH
    markers = {
        key: _Box(across(x), upward(y), dot, line / 2) for key, (x, y) in points.items() if chart.series[key[0]].tags
    }
    taken = list(markers.values())
    tags: list[Tag] = []
    for (position, at), marker in markers.items():
        text = chart.series[position].tags[at]
        if not text or any(tag.text == text and markers[tag.series, tag.point].overlaps(marker) for tag in tags):
            continue
        width = size * len(text) * _CHARACTER_WIDTH
        for right, up in _SIDES:
            x, y = marker.x + right * 0.51 * (width + marker.width), marker.y + up * 0.8 * line
            if not any(map((box := _Box(x, y, width, line)).overlaps, taken)):
                taken.append(box)
                tags.append(Tag(position, at, text, right, up))
                break
    return tags


def _scale(values: Sequence[float], *, log: bool) -> Callable[[float], float]:
    """From a value to its place on the axis, between 0 and 1."""
    linear: Callable[[float], float] = math.log if log else float
    low, high = linear(min(values, default=1)), linear(max(values, default=1))
    return lambda value: (linear(value) - low) / (high - low or 1)

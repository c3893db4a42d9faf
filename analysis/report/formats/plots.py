"""Saves the page's charts as SVG or PNG, for papers."""

import re
import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import matplotlib
import numpy as np
from matplotlib import font_manager, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from harness.analysis.base.text import abridged, printable
from harness.analysis.cells import caveats
from harness.analysis.report import sections
from harness.analysis.report.charts.model import PHASE_COLOURS, Chart, ChartAxis, Series, TimeChart, colour_of, slot_of
from harness.analysis.schema.summary import Summary
from harness.analysis.schema.timeline import Timeline

_MARKERS = "osD^v"
_WIDTH_IN = 6.5  # a page's text width
_CJK_FONTS = ("Noto Sans CJK SC", "Noto Sans CJK JP", "PingFang SC", "Microsoft YaHei")
_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "text.parse_math": False,  # a name with dollar signs is no formula
    "text.usetex": False,
    "svg.fonttype": "none",  # text stays editable
    "svg.hashsalt": "harness",  # the same run gives the same file
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e1e4e9",
    "legend.frameon": False,
}


def save(summary: Summary, timeline: Sequence[Timeline], folder: Path, file_type: Literal["svg", "png"]) -> list[Path]:
    """A file per chart. Each names the run and its caveats, since a plot travels alone."""
    marked = [mark.name for mark in caveats.marks(summary)]
    source = " · ".join([*marked, summary["label"], *caveats.in_short(summary)])
    folder.mkdir(parents=True, exist_ok=True)
    installed = set(font_manager.get_font_names())
    fonts = ["DejaVu Sans", *(name for name in _CJK_FONTS if name in installed)]
    paths = []
    with matplotlib.rc_context({**_STYLE, "font.family": fonts}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for chart in sections.all_charts(summary, timeline):
            figure = _timeline(chart) if isinstance(chart, TimeChart) else _chart(chart)
            lines = [line for text in (chart.note, source) for line in textwrap.wrap(printable(text), 110)]
            figure.text(0.125, -0.01, "\n".join(lines), va="top", fontsize=7, color="#5b6472")
            path = folder / f"{re.sub(r'[^A-Za-z0-9_-]', '_', chart.name)}.{file_type}"
            figure.savefig(path, dpi=200, bbox_inches="tight", metadata={"Date": None} if file_type == "svg" else {})
            paths.append(path)
    return paths


def _text(text: str, length: int = 90) -> str:
    return abridged(printable(text), length)


def _floats(values: Sequence[float | None]) -> Any:
    return np.array(values, dtype=float)


def _errors(series: Series) -> Any:
    if not series.low or not series.high:
        return None
    return np.abs([_floats(series.low) - _floats(series.y), _floats(series.high) - _floats(series.y)])


def _chart(chart: Chart) -> Figure:
    rows = len(chart.bars()) * chart.row_height()
    figure = Figure((_WIDTH_IN, 3.6 if chart.kind == "lines" else 1.1 + 0.24 * rows))
    axes = figure.subplots()
    axes.set_title(_text(chart.title), loc="left", fontweight="bold")
    handles = _lines(axes, chart) if chart.kind == "lines" else _bars(axes, chart)
    if chart.needs_legend():  # names are passed in, since matplotlib would hide one that starts with an underscore
        axes.legend(handles, [_text(one.name, 48) for one in chart.series], loc="upper left", bbox_to_anchor=(1.04, 1))
    figure.subplots_adjust(bottom=0.5 / figure.get_figheight(), top=1 - 0.3 / figure.get_figheight())
    return figure


def _scale(axes: Axes, which: Literal["x", "y"], axis: ChartAxis) -> None:
    axes.set(**{f"{which}label": _text(axis.title)}, **({f"{which}scale": "log"} if axis.log else {}))
    own = axes.xaxis if which == "x" else axes.yaxis
    if axis.ticks:
        own.set_ticks(axis.ticks)
    if axis.log:  # the default labels are formulas
        own.set_major_formatter(ticker.StrMethodFormatter("{x:,.10g}"))
        own.set_minor_formatter(ticker.NullFormatter())
        low, high = own.get_data_interval()
        if not axis.ticks and high < 100 * low:
            own.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))


def _lines(axes: Axes, chart: Chart) -> list[Any]:
    handles = [
        axes.errorbar(
            [_text(x) if isinstance(x, str) else x for x in series.x],
            _floats(series.y),
            _errors(series),
            color=colour_of(series, position),
            linestyle={"line": "-", "points": "", "guide": "--"}[series.style],
            marker=_MARKERS[slot_of(series, position) % len(_MARKERS)] if series.has_markers() else "",
            markersize=4,
            linewidth=1.2,
            capsize=2,
        )
        for position, series in enumerate(chart.series)
    ]
    _scale(axes, "x", chart.x)
    _scale(axes, "y", chart.y)
    if not chart.y.log:
        axes.set_ylim(min(0, axes.get_ylim()[0]), max(0, axes.get_ylim()[1]) * 1.03 or None)
    axes.grid()
    return handles


def _bars(axes: Axes, chart: Chart) -> list[Any]:
    names = chart.bars()
    ends, handles = np.zeros(len(names)), []
    for position, series in enumerate(chart.series):
        at = np.array([names.index(str(name)) for name in series.x], dtype=int)
        values, colour = _floats(chart.lengths(series)), colour_of(series, position)
        if chart.kind == "bars":
            height = 0.8 / len(chart.series)
            middles = at - 0.4 + height * (position + 0.5)
            handles.append(axes.barh(middles, values, height, xerr=_errors(series), color=colour))
        else:
            handles.append(axes.barh(at, values, 0.8, ends[at], color=colour))
            ends[at] += np.nan_to_num(values)
    axes.set_yticks(range(len(names)), [_text(name, 48) for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)
    _scale(axes, "x", chart.y)
    if chart.kind == "shares":
        axes.set_xlim(0, 100)
        axes.xaxis.set_major_formatter(ticker.PercentFormatter())
    return handles


def _timeline(chart: TimeChart) -> Figure:
    lanes = chart.lanes()
    heights = [0.25 * len(lanes)] * bool(lanes) + [1.3] * len(chart.panels)
    figure = Figure((_WIDTH_IN, 0.8 + sum(heights)), layout="constrained")
    rows = list(figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0])
    rows[0].set_title(_text(chart.title), loc="left", fontweight="bold")
    rows[-1].set_xlabel("Seconds")
    if lanes:
        strip = rows.pop(0)
        for lane, phase in enumerate(lanes):
            spans = [(band["start_s"], band["end_s"] - band["start_s"]) for band in lanes[phase]]
            strip.broken_barh(spans, (lane - 0.4, 0.8), color=PHASE_COLOURS[phase], linewidth=0.3)
        strip.set_yticks(range(len(lanes)), list(lanes))
        strip.invert_yaxis()
    for axes, panel in zip(rows, chart.panels, strict=True):
        for position, series in enumerate(panel.series):
            colour = colour_of(series, position)
            axes.plot(series.x, _floats(series.y), color=colour, linewidth=0.8, label=_text(series.name))
        axes.set(ylabel=_text(panel.title), ylim=(0, axes.get_ylim()[1] * 1.05))
        axes.grid()
        if len(panel.series) > 1:
            axes.legend(ncols=4, fontsize=7)
    return figure

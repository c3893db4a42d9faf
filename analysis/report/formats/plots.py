"""Saves the page's charts as PDF, SVG or PNG, for papers."""

import textwrap
import warnings
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal

import matplotlib
import numpy as np
from matplotlib import font_manager, ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from harness.analysis.base.errors import UsageError
from harness.analysis.base.text import abridged, listed, printable
from harness.analysis.report.charts import model, tags
from harness.analysis.report.charts.model import PHASE_COLOURS, Chart, ChartAxis, Series, TimeChart, colour_of, slot_of
from harness.analysis.report.plot_options import PlotOptions
from harness.analysis.schema.timeline import Stretch

_Keys = list[tuple[str, Any]]  # a legend's names, each with what it stands for

_MARKERS = "osD^v"
_LINES = {"line": "-", "steps": "-", "points": "", "guide": "--", "mark": ":"}
_GAP_IN = 0.05
_LEAST_PLOT_IN = 1.0  # with its axes' labels
_LEAST_BAR_IN = 0.12
_NARROW_IN = 4.5  # a column of a paper, whose figures have smaller text
_MOST_DOTS = 400  # more readings than this are drawn as steps
_UNDATED: dict[str, dict[str, Any]] = {"svg": {"Date": None}, "pdf": {"CreationDate": None}, "png": {}}
_CJK_FONTS = ("Noto Sans CJK SC", "Noto Sans CJK JP", "PingFang SC", "Microsoft YaHei")
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a name with dollar signs is no formula
    "text.usetex": False,
    "svg.fonttype": "none",  # text stays editable
    "svg.hashsalt": "harness",  # the same run gives the same file
    "pdf.fonttype": 42,  # IEEE and ACM refuse Type 3 fonts, which are the default
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e1e4e9",
    "legend.frameon": False,
    "legend.borderaxespad": 0,
    "legend.columnspacing": 1.2,
    "legend.handletextpad": 0.5,
}


def save(charts: Sequence[Chart | TimeChart], source: Sequence[str], folder: Path, options: PlotOptions) -> list[Path]:
    """A file per chart. A plot travels alone, so each holds `source`, the run's name and caveats: if bare, unseen."""
    chosen = _chosen(charts, options.charts)
    folder.mkdir(parents=True, exist_ok=True)
    installed = set(font_manager.get_font_names())
    fonts = ["DejaVu Sans", *(name for name in _CJK_FONTS if name in installed)]
    style: dict[Any, Any] = _STYLE | {"font.family": fonts, "font.size": 7 if options.width_in < _NARROW_IN else 9}
    paths = []
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for stem, chart in chosen.items():
            footer = [printable(text) for text in (chart.note, " · ".join(source)) if text]
            metadata = {"Title": printable(chart.title), "Keywords": footer[-1] if footer else ""}
            paths.append(folder / f"{stem}.{options.file_type}")
            _figure(chart, footer, options).savefig(paths[-1], dpi=300, metadata=metadata | _UNDATED[options.file_type])
    return paths


def _chosen(charts: Sequence[Chart | TimeChart], patterns: Sequence[str]) -> dict[str, Chart | TimeChart]:
    drawable = [chart for chart in charts if chart.has_data()]
    every = dict(zip(model.file_stems(drawable), drawable, strict=True))
    usual = {stem: chart for stem, chart in every.items() if isinstance(chart, TimeChart) or not chart.spare}
    chosen: dict[str, Chart | TimeChart] = {}
    for pattern in patterns:
        if not (found := {stem: chart for stem, chart in every.items() if fnmatchcase(stem.lower(), pattern.lower())}):
            raise UsageError(
                f"No chart is named {pattern!r}.", f"These have data: {listed(list(usual), 60) or 'none'}."
            )
        chosen |= found
    return chosen or usual


def _figure(chart: Chart | TimeChart, footer: Sequence[str], options: PlotOptions) -> Figure:
    """The title and the legend stand above the plot and the footer below it, all within the size that was asked for."""
    width_in = options.width_in
    figure = Figure((width_in, 4), layout="constrained")
    FigureCanvasAgg(figure)
    keys = _timeline(figure, chart) if isinstance(chart, TimeChart) else _chart(figure, chart)
    above: list[Any] = []
    below_in = 0.0
    if not options.bare:
        size_pt = matplotlib.rcParams["font.size"]
        title = _wrapped([_text(chart.title)], width_in, 1.35 * size_pt)
        above.append(figure.text(0.01, 1, title, va="top", fontsize=1.15 * size_pt, fontweight="bold"))
        note = _wrapped(footer, width_in, 0.8 * size_pt)
        shown = figure.text(0.01, 0.01, note, va="bottom", fontsize=0.8 * size_pt, color="#5b6472")
        below_in = _inches(shown)[1] + 2 * _GAP_IN
    if keys:
        above.append(_legend(figure, keys))
    heights_in = [_inches(part)[1] + _GAP_IN for part in above]
    around_in = _GAP_IN + sum(heights_in) + below_in
    usual_in, least_in = _plot_heights_in(chart, width_in)
    height_in = max(options.height_in or usual_in + around_in, least_in + around_in)
    figure.set_figheight(height_in)
    top = 1 - _GAP_IN / height_in
    for part, part_in in zip(above, heights_in, strict=True):
        (part.set_bbox_to_anchor if keys and part is above[-1] else part.set_position)((0.01, top))
        top -= part_in / height_in
    figure.set_layout_engine("constrained", rect=(0, below_in / height_in, 1, top - below_in / height_in))
    return figure


def _plot_heights_in(chart: Chart | TimeChart, width_in: float) -> tuple[float, float]:
    """Its usual height, and the least in which it can be read."""
    if isinstance(chart, TimeChart):
        usual_in = 0.5 + sum(_rows_in(chart)) + (_names_in(chart.stretches, width_in) if chart.stretches else 0)
        return usual_in, 0.7 * usual_in
    if chart.kind == "lines":
        return max(1.7, 0.5 * width_in), _LEAST_PLOT_IN
    return 0.6 + 0.22 * len(chart.bars()) * chart.row_height(), 0.5 + _LEAST_BAR_IN * len(chart.bars())


def _inches(part: Artist) -> tuple[float, float]:
    assert part.figure
    box = part.get_window_extent()
    return box.width / part.figure.dpi, box.height / part.figure.dpi


def _characters(width_in: float, size_pt: float) -> int:
    """How many fit. DejaVu Sans's are on average a little over half as wide as its size."""
    return int(width_in * 72 / (0.57 * size_pt))


def _wrapped(paragraphs: Sequence[str], width_in: float, size_pt: float) -> str:
    return "\n".join(line for text in paragraphs for line in textwrap.wrap(text, _characters(width_in, size_pt)))


def _legend(figure: Figure, keys: _Keys) -> Artist:
    """In as many columns as fit. Names are passed in, since matplotlib would hide one that starts with _."""
    longest = min(48, _characters(figure.get_figwidth() - 0.5, matplotlib.rcParams["font.size"]))
    names, handles = [_text(name, longest) for name, _ in keys], [handle for _, handle in keys]
    for columns in range(min(len(keys), 6), 0, -1):
        legend = figure.legend(handles, names, loc="upper left", ncols=columns)
        if columns == 1 or _inches(legend)[0] < 0.98 * figure.get_figwidth():
            break
        legend.remove()
    return legend


def _text(text: str, length: int = 90) -> str:
    return abridged(printable(text), length)


def _floats(values: Sequence[float | None]) -> Any:
    return np.array(values, dtype=float)


def _errors(series: Series) -> Any:
    """An end that is unknown gets no whisker."""
    if not series.low or not series.high:
        return None
    distances = np.abs([_floats(series.low) - _floats(series.y), _floats(series.high) - _floats(series.y)])
    return np.where(np.isnan(distances).all(axis=0), np.nan, np.nan_to_num(distances))


def _chart(figure: Figure, chart: Chart) -> _Keys:
    axes = figure.subplots()
    handles = (_lines if chart.kind == "lines" else _bars)(axes, chart, figure.get_figwidth())
    return list(zip((one.name for one in chart.series), handles, strict=True)) if chart.needs_legend() else []


def _scale(axes: Axes, which: Literal["x", "y"], axis: ChartAxis) -> None:
    axes.set(**{f"{which}label": _text(axis.title)}, **({f"{which}scale": "log"} if axis.log else {}))
    own = axes.xaxis if which == "x" else axes.yaxis
    if axis.ticks:
        own.set_ticks(axis.ticks)
        own.set_minor_locator(ticker.NullLocator())
    if axis.log:  # the default labels are formulas
        own.set_major_formatter(ticker.StrMethodFormatter("{x:,.10g}"))
        own.set_minor_formatter(ticker.NullFormatter())
        low, high = own.get_data_interval()
        if not axis.ticks and high < 100 * low:
            own.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))


def _lines(axes: Axes, chart: Chart, width_in: float) -> list[Any]:
    handles = [
        axes.errorbar(
            [_text(x) if isinstance(x, str) else x for x in series.x],
            _floats(series.y),
            _errors(series),
            color=colour_of(series, position),
            linestyle=_LINES[series.style],
            marker=_MARKERS[slot_of(series, position) % len(_MARKERS)] if series.has_markers() else "",
            markersize=4,
            linewidth=1.2,
            capsize=2,
        )
        for position, series in enumerate(chart.series)
    ]
    for tag in tags.placed(chart, size=0.8 * matplotlib.rcParams["font.size"] / width_in):
        series = chart.series[tag.series]
        axes.annotate(
            _text(tag.text),
            (float(series.x[tag.point]), series.y[tag.point] or 0),
            (3 * tag.right, 3 * tag.up),
            textcoords="offset points",
            ha=("center", "left", "right")[tag.right],
            va=("center", "bottom", "top")[tag.up],
            color=colour_of(series, tag.series),
            fontsize="x-small",
        )
    _scale(axes, "x", chart.x)
    _scale(axes, "y", chart.y)
    if chart.x.from_zero:
        axes.set_xlim(0, axes.get_xlim()[1] * 1.03)
    if not chart.y.log:
        axes.set_ylim(min(0, axes.dataLim.y0 and axes.get_ylim()[0]), max(0, axes.get_ylim()[1]) * 1.03 or None)
    axes.grid()
    return handles


def _bars(axes: Axes, chart: Chart, width_in: float) -> list[Any]:
    names = chart.bars()
    ends, handles = np.zeros(len(names)), []
    for position, series in enumerate(chart.series):
        at = np.array([names.index(str(name)) for name in series.x], dtype=int)
        values, colour = _floats(chart.lengths(series)), colour_of(series, position)
        if chart.kind == "bars":
            height = 0.8 / len(chart.series)
            middles, whiskers = at - 0.4 + height * (position + 0.5), {"elinewidth": 0.8, "capsize": 1.5}
            handles.append(axes.barh(middles, values, height, xerr=_errors(series), color=colour, error_kw=whiskers))
        else:
            starts = _floats(series.starts) if chart.kind == "spans" else ends[at]
            handles.append(axes.barh(at, values, 0.8, starts, color=colour))
            ends[at] += np.nan_to_num(values)
    longest = min(48, _characters(0.55 * width_in, matplotlib.rcParams["font.size"]))
    axes.set_yticks(range(len(names)), [_text(name, longest) for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)
    _scale(axes, "x", chart.y)
    if chart.kind == "shares":
        axes.set_xlim(0, 100)
        axes.xaxis.set_major_formatter(ticker.PercentFormatter())
    return handles


def _rows_in(chart: TimeChart) -> list[float]:
    lanes = len(chart.lanes()) + bool(chart.stretches)
    return [0.2 * lanes] * bool(lanes) + [1.1] * len(chart.panels)


def _timeline(figure: Figure, chart: TimeChart) -> _Keys:
    lanes, heights = chart.lanes(), _rows_in(chart)
    rows = list(figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0])
    rows[-1].set_xlabel("Seconds")
    keys: dict[str, Any] = {}
    if lanes or chart.stretches:
        strip = rows.pop(0)
        for lane, phase in enumerate(lanes):
            spans = [(band["start_s"], band["end_s"] - band["start_s"]) for band in lanes[phase]]
            strip.broken_barh(spans, (lane - 0.4, 0.8), color=PHASE_COLOURS[phase], linewidth=0.3)
        if chart.stretches:
            _label_cells(strip, chart.stretches, figure.get_figwidth())
        if any(stretch["warmup"] for stretch in chart.stretches):
            keys["warm-up"] = Patch(color=model.STRETCH_COLOURS[True])
        strip.set_yticks(range(len(lanes)), list(lanes))
        strip.invert_yaxis()
    for axes, panel in zip(rows, chart.panels, strict=True):
        for position, series in enumerate(panel.series):
            keys[series.name] = _readings(axes, series, colour_of(series, position), panel.period_s)
        axes.set(ylabel=textwrap.fill(_text(panel.title), 12), ylim=(0, axes.get_ylim()[1] * 1.05))
        axes.grid()
    return list(keys.items()) if len(keys) > 1 else []


def _readings(axes: Axes, series: Series, colour: str, period_s: float | None) -> Any:
    x, y = np.array(series.x), _floats(series.y)
    if period_s and len(x) <= _MOST_DOTS:
        axes.hlines(y, x - period_s, x, color=colour, linewidth=0.8)
    if series.style == "points" or (period_s and len(x) <= _MOST_DOTS):
        return axes.plot(x, y, ".", color=colour, markersize=2.5)[0]
    steps = "steps-pre" if period_s else "steps-post"
    return axes.plot(x, y, _LINES[series.style], color=colour, linewidth=0.7, drawstyle=steps)[0]


def _name_pt() -> float:
    return float(0.7 * matplotlib.rcParams["font.size"])


def _names_in(stretches: Sequence[Stretch], width_in: float) -> float:
    """The height that the cells' names take: none where each fits its stretch, else that of the longest, upright."""
    whole_s = max(one["end_s"] for one in stretches) - stretches[0]["start_s"] or 1
    named = [(len(_text(one["cell"], 32)), one["end_s"] - one["start_s"]) for one in stretches if not one["warmup"]]
    if all(length <= _characters(0.8 * width_in * time_s / whole_s, _name_pt()) for length, time_s in named):
        return 0
    return max(length for length, _ in named) / _characters(1, _name_pt())


def _label_cells(strip: Axes, stretches: Sequence[Stretch], width_in: float) -> None:
    """Warm-ups go by their colour. Of upright names that would collide, the first is kept."""
    spans = [(one["start_s"], one["end_s"] - one["start_s"]) for one in stretches]
    colours = [model.STRETCH_COLOURS[one["warmup"]] for one in stretches]
    strip.broken_barh(spans, (-1.4, 0.8), facecolors=colours, edgecolor="#808080", linewidth=0.3)
    upright = _names_in(stretches, width_in) > 0
    line_s = (max(one["end_s"] for one in stretches) - spans[0][0]) * _name_pt() / 72 / (0.7 * width_in)
    last_s = -np.inf
    for one in stretches:
        middle_s, name = (one["start_s"] + one["end_s"]) / 2, _text(one["cell"], 32)
        if one["warmup"] or (upright and middle_s - last_s < line_s):
            continue
        last_s = middle_s
        place: dict[str, Any] = {"y": -1.6, "rotation": 90, "va": "bottom"} if upright else {"y": -1, "va": "center"}
        strip.text(middle_s, s=name, ha="center", fontsize=_name_pt(), **place)

"""Builds one HTML file that works offline from sentences, tables and charts."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import resources
from itertools import groupby

import jinja2
from markupsafe import Markup

from harness.analysis.base.errors import Notice
from harness.analysis.base.numbers import Number
from harness.analysis.base.text import printable, shortened
from harness.analysis.cells.caveats import Mark
from harness.analysis.report.charts.model import PHASE_COLOURS, Chart, TimeChart
from harness.analysis.report.formats import figure
from harness.analysis.report.glance import Glance
from harness.analysis.report.table import Table

_LARGEST_BYTES = 9_500_000
_ROW_LIMITS = (1200, 300, 60, 10)  # per table; the first that keeps the file small enough is used
_MOST_SENTENCES = 100
_LONGEST_TEXT = 2000


@dataclass(frozen=True)
class Section:
    """Left out if it has no data. Charts that follow each other share a row."""

    title: str
    blocks: Sequence[Table | Chart | TimeChart | None] = ()
    sentences: Sequence[str] = ()  # a list above the blocks
    folded: Sequence[Table | None] = ()  # below the blocks, closed until clicked

    def has_data(self) -> bool:
        return bool(self.sentences or any(map(_has_data, [*self.blocks, *self.folded])))


def build(
    title: str,
    headlines: Sequence[str],
    sections: Sequence[Section],
    *,
    facts: Sequence[str] = (),
    marks: Sequence[Mark] = (),
    warnings: Sequence[Notice] = (),
    glances: Sequence[Glance] = (),
) -> str:
    """`facts` stand under the title. Every argument is plain text, and is escaped here."""
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_shown,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False, "ensure_ascii": False}
    environment.tests["figure"] = lambda entry: isinstance(entry, Number)
    render = functools.partial(
        environment.get_template("document.html.j2").render,
        title=title,
        headlines=headlines,
        sections=[section for section in sections if section.has_data()],
        facts=facts,
        marks=marks,
        warnings=warnings,
        glances=glances,
        colours=PHASE_COLOURS,
        most_sentences=_MOST_SENTENCES,
        rows_of=_rows_of,
        figure=figure,
        style=Markup(_asset("document.css")),
        script=Markup(_asset("document.js")),
        plotly=Markup((resources.files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8")),
    )
    for limit in _ROW_LIMITS:
        page = render(most_rows=limit)
        if len(page.encode()) <= _LARGEST_BYTES:
            break
    return page


def _asset(name: str) -> str:
    return (resources.files("harness.analysis.report.formats") / name).read_text(encoding="utf-8")


def _shown(value: object) -> object:
    is_text = isinstance(value, str) and not isinstance(value, Markup)
    return shortened(printable(str(value)), _LONGEST_TEXT) if is_text else value


def _has_data(block: Table | Chart | TimeChart | None) -> bool:
    return bool(block and (block.rows if isinstance(block, Table) else block.has_data()))


def _rows_of(blocks: Sequence[Table | Chart | TimeChart | None]) -> Iterator[tuple[str, list[object]]]:
    for kind, neighbours in groupby(filter(_has_data, blocks), lambda block: type(block).__name__):
        yield kind, list(neighbours)

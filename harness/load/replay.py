"""Reads a record of real traffic: when each request came, how long it was, and which prefix it shared."""

import contextlib
import csv
import functools
import io
import itertools
import json
import math
import re
from array import array
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import dateutil.parser

from harness.analysis.base.errors import UsageError
from harness.analysis.base.text import shortened
from harness.analysis.base.textfile import read_text
from harness.analysis.runfolder.files import LOAD_REQUESTS
from harness.load.traffic import MOST_TOKENS, Shape, Traffic

_LARGEST_BYTES = 2**28
_HEADER_WITHIN_LINES, _MARK_WITHIN_ROWS = 20, 10_000
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.]\d{3})+")
_REMARK = re.compile(r"```|#(?!N/A|[A-Z/0]+[!?])")  # a spreadsheet's #DIV/0! is a broken value, not a comment
_LONGEST_S = 366 * 86_400
_REMEDY = "Correct or remove that line."
_FORMATS = (
    "Give Mooncake's JSON lines (timestamp, input_length, output_length), Azure's CSV (TIMESTAMP, ContextTokens, "
    "GeneratedTokens), BurstGPT's (Timestamp, Request tokens, Response tokens) or a load run's folder."
)


@dataclass(frozen=True)
class _Format:
    """Column names, in lower case and with only their letters."""

    time: str
    prompt: str
    output: str
    unit_s: float  # of a time that is a number


_OURS = _Format("plannedns", "askedprompttokens", "askedoutputtokens", 1e-9)
_KNOWN = (
    _Format("timestamp", "inputlength", "outputlength", 1e-3),  # Mooncake
    _Format("timestamp", "contexttokens", "generatedtokens", 1.0),  # Azure
    _Format("timestamp", "requesttokens", "responsetokens", 1.0),  # BurstGPT
    _OURS,
)


def read_replay(path: Path, speed: float, duration_s: float | None = None, requests: int | None = None) -> Traffic:
    """In order of time, from the first. A request with no prompt or no answer had failed, and is left out."""
    path = path / LOAD_REQUESTS if path.is_dir() else path
    text = read_text(path, "replay file", _LARGEST_BYTES)
    is_json = re.match(r"(\s*+(#|//|```).*\n)*+\s*[\[{]", text)
    rows = _json_rows if is_json else _csv_rows
    cells = (row.get("timestamp") for _, row in itertools.islice(rows(text, path), _MARK_WITHIN_ROWS))
    times = _Times(cells, semicolons=not is_json and _header(io.StringIO(text), path)[2] == ";")
    arrivals = []
    for where, row in rows(text, path):
        try:
            if arrival := _arrival(row, times):
                arrivals.append(arrival)
        except ValueError as error:
            raise UsageError(f"{path}, {where}: {error}.", _REMEDY if _format(row) else _FORMATS) from error
    if not arrivals:
        raise UsageError(f"The replay file {path} has no request.", _FORMATS)
    arrivals.sort(key=lambda arrival: arrival[0])
    offsets = ((time_s - arrivals[0][0]) / speed for time_s, _ in arrivals[:requests])
    times_s = array("d", itertools.takewhile(lambda time_s: time_s < (duration_s or math.inf), offsets))
    if times_s[-1] > _LONGEST_S:
        raise UsageError(f"The replay of {path} would take over a year.", "Check its times, or give --duration.")
    shapes = [shape for _, shape in arrivals[: len(times_s)]]
    return Traffic(range(len(shapes)), shapes, times_s, duration_s=times_s[-1])


def _arrival(row: Mapping[str, Any], times: "_Times") -> tuple[float, Shape] | None:
    if not (columns := _format(row)):
        nearest = max(_KNOWN, key=lambda one: (one.prompt in row) + (one.output in row))
        lacking = ("time", nearest.time), ("prompt length", nearest.prompt), ("output length", nearest.output)
        raise ValueError(f"it has no {' and no '.join(what for what, name in lacking if name not in row)}")
    prompt = row[columns.prompt]
    if columns is _OURS:
        if row.get("stage", "timed") != "timed":
            return None
        prompt = prompt or row.get("prompttokens") or 0  # a file's prompt had no length asked of it
    time_s = times.seconds(row[columns.time], columns.unit_s)
    lengths = _tokens(prompt, "prompt"), _tokens(row[columns.output], "output")
    return (time_s, Shape(*lengths, _blocks(row.get("hashids")))) if all(lengths) else None


def _format(row: Mapping[str, Any]) -> _Format | None:
    return next((one for one in _KNOWN if one.prompt in row and one.output in row and one.time in row), None)


class _Times:
    """Reads one file's times. Its plain cases show what 1,234 and 1.234 mean in it."""

    def __init__(self, cells: Iterable[object], *, semicolons: bool) -> None:
        texts = (cell.strip() for cell in cells if isinstance(cell, str) and not _GROUPED.fullmatch(cell.strip()))
        self._marks = {match[1] for text in texts if (match := re.fullmatch(r"[\d\s.,']*([.,])\d+", text))}
        # Spreadsheets write semicolons in the countries where a point marks thousands.
        self._point_is_unclear = semicolons and not self._marks

    def seconds(self, value: object, unit_s: float) -> float:
        text = str(value).strip()
        if self._point_is_unclear and "." in text and _GROUPED.fullmatch(text):
            raise ValueError(f"the point in the time {text} may mark thousands or decimals")
        with contextlib.suppress(ValueError):
            number = float(self._plain_number(text))
            if math.isfinite(number):
                return number * unit_s
        if _GROUPED.fullmatch(text):
            raise ValueError(f"the comma in the time {text} may mark thousands or decimals")
        moment = _date(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()

    def _plain_number(self, text: str) -> str:
        text = re.sub(r"(?<=\d)[\s'](?=\d{3})", "", text)
        if self._marks == {","}:
            return text.replace(".", "").replace(",", ".")
        return text.replace(",", "") if self._marks == {"."} or text.count(",") > 1 else text


def _date(text: str) -> datetime:
    with contextlib.suppress(ValueError):
        return datetime.fromisoformat(text.replace("/", "-"))
    shown, readings = repr(shortened(text, 40)), set()
    if re.search(r"\b\d{4}\b.*\d:\d\d:\d\d", text):  # the parser would make up a missing year or second
        with contextlib.suppress(ValueError, OverflowError):
            orders = (False,) if re.match(r"\d{4}", text) else (False, True)
            readings = {dateutil.parser.parse(text, dayfirst=dayfirst) for dayfirst in orders}
    if len(readings) == 1:
        return readings.pop()
    fault = "may have its day or its month first" if readings else "is neither a number nor a date"
    raise ValueError(f"the time {shown} {fault}; write a date as 2024-05-10 18:15:46.68")


def _tokens(value: object, what: str) -> int:
    text = str(value).strip()
    if re.fullmatch(r"[1-9]\d{0,2}([,.'\s]\d{3})+", text) and not text.endswith(".000") and isinstance(value, str):
        text = re.sub(r"\D", "", text)  # a count has no decimals, so these mark thousands
    with contextlib.suppress(ValueError):
        if (number := float(text.replace(",", "."))).is_integer() and 0 <= number <= MOST_TOKENS:
            return int(number)
    raise ValueError(f"the {what} length {shortened(text, 40)!r} is not a whole number from 0 to {MOST_TOKENS:,}")


def _blocks(value: Any) -> tuple[int, ...]:
    with contextlib.suppress(ValueError, TypeError, OverflowError, RecursionError):
        return tuple(map(int, (json.loads(value) if isinstance(value, str) else value) if value else ()))
    raise ValueError("hash_ids is not a list of whole numbers")


def _json_rows(text: str, path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Objects one after another, however they are laid out, or an array of them."""
    decoder, at, line = json.JSONDecoder(), 0, 1
    between = re.compile(r"(?:[\s,\[\]\ufeff]|(?:#|//|```).*)*+")
    while (gap := between.match(text, at)) and (start := gap.end()) < len(text):
        line += text.count("\n", at, start)
        try:
            value, at = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{path}, line {line} is not JSON: {getattr(error, 'msg', error)}.", _REMEDY) from error
        yield f"line {line}", {_plain(key): item for key, item in value.items()} if isinstance(value, dict) else {}
        line += text.count("\n", start, at)


def _csv_rows(text: str, path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    lines = io.StringIO(text)
    skipped, header, delimiter = _header(lines, path)
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in rows:
            if not "".join(cells).strip() or _REMARK.match(cells[0]) or _plain(cells[0]) == header[0] != "":
                continue  # files that were joined repeat their header
            where = f"line {skipped + rows.line_num}"
            if "".join(cells[len(header) :]).strip():
                raise UsageError(f"{path}, {where} has {len(cells)} cells, and the header {len(header)}.", _REMEDY)
            yield where, dict(itertools.zip_longest(header, cells[: len(header)], fillvalue=""))
    except csv.Error as error:
        raise UsageError(f"{path}, line {skipped + rows.line_num} is not CSV: {error}.", _REMEDY) from error


def _header(lines: io.StringIO, path: Path) -> tuple[int, list[str], str]:
    """Its line number, its names and its delimiter. A title or a comment may stand above it."""
    for number, line in enumerate(itertools.islice(lines, _HEADER_WITHIN_LINES), 1):
        for delimiter in ",;\t|":
            names = [_plain(name) for name in line.split(delimiter)]
            if _format(dict.fromkeys(names)):
                return number, names, delimiter
    raise UsageError(f"The replay file {path} has no header that names a time and two lengths.", _FORMATS)


@functools.lru_cache(maxsize=256)
def _plain(name: str) -> str:
    return re.sub("[^a-z]", "", name.lower())

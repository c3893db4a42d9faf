"""Reads a record of real traffic: when each request came, how long it was, and which prefix it shared."""

import functools
import itertools
import math
import re
from array import array
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from harness.analysis.base.errors import UsageError
from harness.analysis.base.recordfile import (
    CsvRules,
    FileRecord,
    JsonRules,
    csv_records,
    find_header,
    json_records,
    looks_like_json,
)
from harness.analysis.base.textfile import read_text
from harness.analysis.runfolder.files import LOAD_REQUESTS
from harness.analysis.traffic.arrivals import Traffic
from harness.analysis.traffic.lengths import Shape
from harness.analysis.traffic.replay_cells import BadCell, CellReader, read_blocks

_LARGEST_BYTES = 2**28
_SAMPLE_ROWS = 10_000  # that show how the file writes its numbers
_LONGEST_S = 366 * 86_400
_REMEDY = "Correct or remove that line."
_GIVE_A_FORMAT = (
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
_FORMATS = (
    _Format("timestamp", "inputlength", "outputlength", 1e-3),  # Mooncake
    _Format("timestamp", "contexttokens", "generatedtokens", 1.0),  # Azure
    _Format("timestamp", "requesttokens", "responsetokens", 1.0),  # BurstGPT
    _OURS,
)


class _Arrival(NamedTuple):
    time_s: float  # on the file's own clock
    shape: Shape


class _Rows(NamedTuple):
    records: Iterator[FileRecord]  # each one's value is a dict, with keys as in _Format
    delimiter: str | None  # None for JSON


def read_replay(path: Path, speed: float, duration_s: float | None = None, requests: int | None = None) -> Traffic:
    """In order of time, from the first. A request with no prompt or no answer had failed, and is left out."""
    if path.is_dir():
        path /= LOAD_REQUESTS
    arrivals = sorted(_arrivals(path), key=attrgetter("time_s"))
    if not arrivals:
        raise UsageError(f"The replay file {path} has no request.", _GIVE_A_FORMAT)
    first_s, end_s = arrivals[0].time_s, duration_s or math.inf
    times_s, shapes = array("d"), []
    for arrival in itertools.islice(arrivals, requests):
        time_s = (arrival.time_s - first_s) / speed
        if time_s >= end_s:
            break
        times_s.append(time_s)
        shapes.append(arrival.shape)
    if times_s[-1] > _LONGEST_S:
        raise UsageError(f"The replay of {path} would take over a year.", "Check its times, or give --duration.")
    return Traffic(range(len(shapes)), shapes, times_s, duration_s=times_s[-1])


def _arrivals(path: Path) -> Iterator[_Arrival]:
    """In the file's order."""
    text = read_text(path, "replay file", _LARGEST_BYTES)
    cells = _cell_reader(_rows(text, path))
    for record in _rows(text, path).records:
        columns = _format(record.value)
        if not columns:
            raise UsageError(f"{path}, {record.place}: it has no {_lacking(record.value)}.", _GIVE_A_FORMAT)
        try:
            if arrival := _arrival(record.value, columns, cells):
                yield arrival
        except BadCell as error:
            raise UsageError(f"{path}, {record.place}: {error.cause}.", error.remedy or _REMEDY) from error


def _arrival(row: Mapping[str, Any], columns: _Format, cells: CellReader) -> _Arrival | None:
    prompt = row[columns.prompt]
    if columns is _OURS:
        if row.get("stage", "timed") != "timed":
            return None
        if not prompt:  # a file's prompt had no length asked of it
            prompt = row.get("prompttokens") or 0
    time_s = cells.seconds(row[columns.time], columns.unit_s)
    prompt_tokens, output_tokens = cells.tokens(prompt, "prompt"), cells.tokens(row[columns.output], "output")
    if not prompt_tokens or not output_tokens:
        return None
    return _Arrival(time_s, Shape(prompt_tokens, output_tokens, read_blocks(row.get("hashids"))))


def _cell_reader(rows: _Rows) -> CellReader:
    times, lengths = [], []
    for record in itertools.islice(rows.records, _SAMPLE_ROWS):
        row = record.value
        if columns := _format(row):
            times.append(row[columns.time])
            lengths += [row[columns.prompt], row[columns.output]]
    return CellReader(times, lengths, rows.delimiter)


def _format(keys: Container[str]) -> _Format | None:
    for columns in _FORMATS:
        if columns.prompt in keys and columns.output in keys and columns.time in keys:
            return columns
    return None


def _lacking(keys: Container[str]) -> str:
    """What a row lacks of the format that it comes nearest to."""
    nearest = max(_FORMATS, key=lambda columns: (columns.prompt in keys) + (columns.output in keys))
    needed = {"time": nearest.time, "prompt length": nearest.prompt, "output length": nearest.output}
    return " and no ".join(what for what, key in needed.items() if key not in keys)


def _rows(text: str, path: Path) -> _Rows:
    if looks_like_json(text):
        return _Rows(_json_rows(json_records(text, path, _REMEDY, JsonRules(may_end_open=True))), None)
    rules = CsvRules(",;\t|", _key, is_header=lambda keys: _format(keys) is not None, holds_prose=False)
    header = find_header(text, rules)
    if not header:
        raise UsageError(f"The replay file {path} has no header that names a time and two lengths.", _GIVE_A_FORMAT)
    return _Rows(csv_records(text, path, _REMEDY, header, rules), header.delimiter)


def _json_rows(records: Iterable[FileRecord]) -> Iterator[FileRecord]:
    for record in records:
        if isinstance(record.value, list):  # `jq --slurp` makes an array of several files' arrays
            yield from _json_rows(record.entries(record.value))
            continue
        fields = record.value if isinstance(record.value, dict) else {}
        yield FileRecord({_key(name): value for name, value in fields.items()}, record.line, record.entry)


@functools.lru_cache(maxsize=256)
def _key(name: str) -> str:
    return re.sub("[^a-z]", "", name.lower())

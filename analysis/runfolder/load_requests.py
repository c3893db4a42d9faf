"""The requests of a load run: a row each in `load_requests.csv`, and their chunks in `load_chunks.bin`.

A run may have millions, so they are written in batches and read as columns.
"""

import csv
import io
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import pandas as pd

from harness.analysis.base.errors import HarnessError
from harness.analysis.base.files import append_whole, replacing
from harness.analysis.base.text import guard_cell, printable, unguard_cell
from harness.analysis.runfolder.columns import RecordColumn, columns_of, find_columns
from harness.analysis.runfolder.files import LOAD_CHUNKS, LOAD_REQUESTS
from harness.analysis.runfolder.load import LoadRequest, LoadStage

# A piece of a stream that held tokens: the time since the one before (0 for the first), and how many (1 or more).
CHUNK = np.dtype([("gap_us", "<u4"), ("tokens", "<u2")])

_BATCH_ROWS = 50_000
_BATCH_CHUNKS = 2_000_000
_REMEDY = "Restore the file from a copy of the run folder."
_FIRST_CHUNK = RecordColumn("first_chunk", int)  # the place of a request's first chunk among all those in the file
_COLUMNS = (*columns_of(LoadRequest), _FIRST_CHUNK)
_NAMES = [column.name for column in _COLUMNS]
# A server's words: they may hold anything, and few of them differ. An id is ours, and no two are alike.
_FREE_TEXT = [column.name for column in _COLUMNS if column.kind is str and column.name != "id"]
_FREE_TEXT_PLACES = [_NAMES.index(name) for name in _FREE_TEXT]


def append_requests(folder: Path, requests: Sequence[LoadRequest], chunks: bytes) -> None:
    """`chunks` holds those of each request in turn. They go first, so that no row is ever without its own."""
    path = folder / LOAD_REQUESTS
    header = _adopt(path)
    with (folder / LOAD_CHUNKS).open("ab") as file:
        file.write(bytes(-file.tell() % CHUNK.itemsize))  # a full disk may have left part of one
        first_chunk = file.tell() // CHUNK.itemsize
        file.write(chunks)
    append_whole(path, _as_csv(requests, first_chunk, header))


def drop_requests(folder: Path, unwanted: Collection[tuple[int, LoadStage]]) -> None:
    """Remove the rows of these loads and stages, and a last row that was cut off."""
    path, starts = folder / LOAD_REQUESTS, tuple(f"{load},{stage},".encode() for load, stage in unwanted)
    if path.exists():
        _adopt(path)
        with replacing(path) as partial, path.open("rb") as rows, partial.open("wb") as kept:
            kept.writelines(row for row in rows if row.endswith(b"\n") and not row.startswith(starts))


def read_requests(folder: Path) -> pd.DataFrame:
    """Every row, in the order in which they ended. A column that may be unknown has a nullable type."""
    path = folder / LOAD_REQUESTS
    if not path.exists():
        return as_columns([])
    try:
        with path.open("rb") as file:  # a run that was killed may have left a last row with no end
            lines = sum(block.count(b"\n") for block in iter(lambda: file.read(2**20), b""))
        return _parse(path, _read_header(path), lines - 1) if lines > 1 else as_columns([])
    except (OSError, ValueError, TypeError, OverflowError, csv.Error) as error:
        raise _unreadable(path, error) from error


def as_columns(requests: Sequence[LoadRequest]) -> pd.DataFrame:
    """Rows in the form that `read_requests` gives."""
    return _parse(io.StringIO(_as_csv(requests, 0, [])), _NAMES, None)


def read_chunks(folder: Path, requests: pd.DataFrame, *, firsts: bool = False) -> Iterator[npt.NDArray[np.void]]:
    """These requests' chunks, in batches of type CHUNK and in the file's order. A first chunk has no gap to tell."""
    held = requests[["first_chunk", "chunks"]][requests["chunks"] > 0].sort_values("first_chunk")
    starts, counts = held["first_chunk"].to_numpy(), held["chunks"].to_numpy(np.int64)
    path, at = folder / LOAD_CHUNKS, 0
    while at < len(starts):
        until = int(np.searchsorted(starts, starts[at] + _BATCH_CHUNKS))
        begin, length = starts[at:until] - starts[at], counts[at:until]
        size, offset = int((begin + length).max()), int(starts[at]) * CHUNK.itemsize
        if offset < 0 or not path.exists() or path.stat().st_size < offset + size * CHUNK.itemsize:
            raise HarnessError(f"{path} is missing or cut short.", _REMEDY)
        edges = np.zeros(size + 1, np.int8)
        edges[begin + (not firsts)] += 1
        edges[begin + length] -= 1
        yield np.fromfile(path, CHUNK, size, offset=offset)[np.cumsum(edges[:-1], dtype=np.int8) > 0]
        at = until


def _unreadable(path: Path, error: Exception) -> HarnessError:
    return HarnessError(f"Cannot read the requests in {path}: {error}.", _REMEDY)


def _read_header(path: Path) -> list[str]:
    """Empty until the file has a whole line."""
    if not path.exists():
        return []
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        line = file.readline()
    return next(csv.reader([line])) if line.endswith("\n") else []


def _parse(source: Path | io.StringIO, header: Sequence[str], rows: int | None) -> pd.DataFrame:
    present = find_columns(_COLUMNS, header)
    texts = {column.name: "object" for column in present if column.is_text}
    fractions = {column.name: "Float64" for column in present if column.kind is float}
    with pd.read_csv(
        source,
        usecols=[column.name for column in present],
        dtype=texts | fractions,
        dtype_backend="numpy_nullable",  # floats would round a Unix time
        keep_default_na=False,
        na_values=[""],
        encoding_errors="replace",
        nrows=rows,
        chunksize=_BATCH_ROWS,
    ) as batches:
        requests = pd.concat(map(_typed, batches), ignore_index=True)
    for name in _FREE_TEXT:
        requests[name] = requests[name].map(unguard_cell, na_action="ignore").astype("category")
    return requests


def _typed(batch: pd.DataFrame) -> pd.DataFrame:
    for column in _COLUMNS:
        name = column.name
        if name not in batch:
            batch[name] = _as_cell(column.default)
        elif not column.is_required and not column.nullable:  # a release that lacks the column leaves its cells empty
            batch[name] = batch[name].fillna(_as_cell(column.default))
        if column.choices:
            if unknown := set(batch[name].dropna()) - set(column.choices):
                raise ValueError(f"{name} is {min(unknown)!r}")
            batch[name] = pd.Categorical(batch[name], column.choices)
    return batch.astype({column.name: _dtype(column) for column in _COLUMNS if not column.is_text})


def _dtype(column: RecordColumn) -> str:
    """pandas's name for a column of flags or numbers."""
    if column.kind is bool:
        return "boolean" if column.nullable else "bool"
    bits = 64 if column.kind is float or column is _FIRST_CHUNK else column.bits
    name = f"{column.kind.__name__}{bits}"
    return name.capitalize() if column.nullable else name


def _adopt(path: Path) -> list[str]:
    """Make a file of another release begin with this one's columns, so that rows can be added. Returns its header."""
    try:
        header = _read_header(path)
        if not header or header[: len(_NAMES)] == _NAMES:
            return header
        return _rewrite(path, header)
    except (ValueError, csv.Error) as error:
        raise _unreadable(path, error) from error


def _rewrite(path: Path, old_header: list[str]) -> list[str]:
    """The columns that it lacks get their defaults, and those that we do not know go last."""
    present = find_columns(_COLUMNS, old_header)
    defaults = {column.name: _as_cell(column.default) for column in _COLUMNS if column not in present}
    header = [*_NAMES, *(name for name in old_header if name not in _NAMES)]
    with (
        replacing(path) as partial,
        path.open(encoding="utf-8-sig", errors="replace") as old,
        partial.open("w", encoding="utf-8", newline="") as new,
    ):
        writer = csv.DictWriter(new, header, extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        whole_lines = (line for line in old if line.endswith("\n"))
        writer.writerows(defaults | row for row in csv.DictReader(whole_lines))
    return header


def _as_csv(requests: Iterable[LoadRequest], first_chunk: int, header: Sequence[str]) -> str:
    """The lines that go below this header, or with none, the lines of a new file."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    if not header:
        writer.writerow(_NAMES)
    unknown_cells = [""] * len(header[len(_NAMES) :])
    for request in requests:
        cells = [int(value) if isinstance(value, bool) else value for value in request]
        for at in _FREE_TEXT_PLACES:
            cells[at] = _as_cell(cells[at])
        writer.writerow([*cells, first_chunk, *unknown_cells])
        first_chunk += request.chunks
    return text.getvalue()


def _as_cell(value: Any) -> Any:
    """Text stays on one line, so that a row is a line."""
    if isinstance(value, str):
        return guard_cell(printable(value))
    return int(value) if isinstance(value, bool) else value

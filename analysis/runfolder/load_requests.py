"""The requests of a load run: a row each in `load_requests.csv`, and their chunks in `load_chunks.bin`.

A run may have millions, so they are written in batches and read as columns.
"""

import csv
import io
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import get_args

import numpy as np
import numpy.typing as npt
import pandas as pd

from harness.analysis.base.errors import HarnessError
from harness.analysis.base.files import append_whole
from harness.analysis.base.text import guard_cell, printable, unguard_cell
from harness.analysis.runfolder.files import LOAD_CHUNKS, LOAD_REQUESTS
from harness.analysis.runfolder.load import Failure, LoadRequest, LoadStage

# A piece of a stream that held tokens: the time since the one before (0 for the first), and how many (1 or more).
CHUNK = np.dtype([("gap_us", "<u4"), ("tokens", "<u2")])

_BATCH_ROWS = 50_000
_BATCH_CHUNKS = 2_000_000
_REMEDY = "Restore the file from a copy of the run folder."
_COLUMNS = (*LoadRequest._fields, "first_chunk")  # the place of its first chunk among all those in the file
_TYPES = (
    dict.fromkeys(("load", "request", "asked_output_tokens", "output_tokens", "chunks"), "int32")
    | dict.fromkeys(("planned_ns", "sent_ns", "end_ns", "first_chunk"), "int64")
    | dict.fromkeys(("first_ns", "last_ns"), "Int64")
    | dict.fromkeys(("asked_prompt_tokens", "prompt_tokens", "cached_tokens", "http_status"), "Int32")
    | dict.fromkeys(("estimated", "chunks_spread"), "bool")
)
_CHOICES = {"stage": get_args(LoadStage), "failure": get_args(Failure)}
_FREE_TEXT = ("finish_reason", "error")


def append_requests(folder: Path, requests: Sequence[LoadRequest], chunks: bytes) -> None:
    """`chunks` holds those of each request in turn. They go first, so that no row is ever without its own."""
    with (folder / LOAD_CHUNKS).open("ab") as file:
        file.write(bytes(-file.tell() % CHUNK.itemsize))  # a full disk may have left part of one
        first_chunk = file.tell() // CHUNK.itemsize
        file.write(chunks)
    path = folder / LOAD_REQUESTS
    append_whole(path, _as_csv(requests, first_chunk, header=not path.exists() or not path.stat().st_size))


def drop_requests(folder: Path, unwanted: Collection[tuple[int, LoadStage]]) -> None:
    """Remove the rows of these loads and stages, and a last row that was cut off."""
    path, starts = folder / LOAD_REQUESTS, tuple(f"{load},{stage},".encode() for load, stage in unwanted)
    if path.exists():
        partial = path.with_name(f".{path.name}.partial")
        with path.open("rb") as rows, partial.open("wb") as kept:
            kept.writelines(row for row in rows if row.endswith(b"\n") and not row.startswith(starts))
        partial.replace(path)


def read_requests(folder: Path) -> pd.DataFrame:
    """Every row, in the order in which they ended. A column that may be unknown has a nullable type."""
    path = folder / LOAD_REQUESTS
    if not path.exists():
        return as_columns([])
    try:
        with path.open("rb") as file:  # a run that was killed may have left a last row with no end
            lines = sum(block.count(b"\n") for block in iter(lambda: file.read(2**20), b""))
        return _parse(path, lines - 1) if lines > 1 else as_columns([])
    except (OSError, ValueError, TypeError, OverflowError) as error:
        raise HarnessError(f"Cannot read the requests in {path}: {error}.", _REMEDY) from error


def as_columns(requests: Sequence[LoadRequest]) -> pd.DataFrame:
    """Rows in the form that `read_requests` gives."""
    return _parse(io.StringIO(_as_csv(requests, 0, header=True)), None)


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


def _parse(source: Path | io.StringIO, rows: int | None) -> pd.DataFrame:
    with pd.read_csv(
        source,
        usecols=list(_COLUMNS),
        dtype=dict.fromkeys(("id", *_CHOICES, *_FREE_TEXT), "object"),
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
    for name, choices in _CHOICES.items():
        if unknown := set(batch[name].dropna()) - set(choices):
            raise ValueError(f"{name} is {min(unknown)!r}")
        batch[name] = pd.Categorical(batch[name], choices)
    return batch.astype(_TYPES)


def _as_csv(requests: Iterable[LoadRequest], first_chunk: int, *, header: bool) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    if header:
        writer.writerow(_COLUMNS)
    for request in requests:
        safe = request._replace(finish_reason=_one_line(request.finish_reason), error=_one_line(request.error))
        writer.writerow([*(int(value) if isinstance(value, bool) else value for value in safe), first_chunk])
        first_chunk += request.chunks
    return text.getvalue()


def _one_line(text: str | None) -> str | None:
    return text and guard_cell(printable(text))

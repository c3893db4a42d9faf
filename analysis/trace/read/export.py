"""Reads a SQLite export without changing it: small tables as tuples, large ones as chunks of arrays."""

import contextlib
import itertools
import os
import queue
import sqlite3
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

import adbc_driver_manager as adbc
import adbc_driver_sqlite
import nanoarrow
import numpy as np

from harness.analysis.base.errors import HarnessError
from harness.analysis.trace.arrays import FOREVER, Ints

Progress = Callable[[str, float], None]  # what is being done, and the fraction done

AGAIN = "Copy it again, or export it again with `nsys export -t sqlite REPORT`."
RANGES = "NVTX_EVENTS"
CALLS = "CUPTI_ACTIVITY_KIND_RUNTIME"
KERNELS = "CUPTI_ACTIVITY_KIND_KERNEL"
GRAPHS = "CUPTI_ACTIVITY_KIND_GRAPH_TRACE"
COPIES = ("CUPTI_ACTIVITY_KIND_MEMCPY", "CUPTI_ACTIVITY_KIND_MEMSET")
METRICS = "GPU_METRICS"
OPERATORS = "OPERATORS"  # only in a converted torch trace: see `torch_export`
MAX_ROWS = {RANGES: 50_000_000, CALLS: 500_000_000, METRICS: 2_000_000_000} | dict.fromkeys(
    (KERNELS, GRAPHS, *COPIES), 100_000_000
)
MAX_SPAN_DAYS = 30
CHUNK_ROWS = 65_536
_READERS = min(os.cpu_count() or 1, 4)
_SIGNS_OF_NSYS = (*MAX_ROWS, "StringIds", "TARGET_INFO_SESSION_START_TIME", "DIAGNOSTIC_EVENT", "META_DATA_EXPORT")


@dataclass(frozen=True)
class SqlColumn:
    name: str
    null: int = -1  # stands for NULL, and for every value of an optional column that this version lacks
    optional: bool = False
    text: bool = False

    @property
    def sql(self) -> str:
        """A text gets a terminator, since splitting the joined texts is far quicker than slicing them."""
        return f"ifnull([{self.name}], '') || char(0)" if self.text else f"[{self.name}]"


@dataclass
class RowChunk:
    numbers: dict[str, Ints] = field(default_factory=dict)
    texts: dict[str, list[bytes]] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Ints:
        return self.numbers[name]


class Export:
    def __init__(self, file: Path, path: Path, progress: Progress) -> None:
        self.path = path
        self.first_ns, self.last_ns = FOREVER, -FOREVER  # of the events read so far
        self._progress = progress
        self._rows_read = 0
        self._strings: dict[int, str] = {}
        # `immutable` takes no locks and makes no side files, so a read-only folder will do.
        location = os.fsencode(file.resolve().as_posix())
        self._uri = f"file://{quote(location if location.startswith(b'/') else b'/' + location)}?mode=ro&immutable=1"
        self._cleanup = contextlib.ExitStack()

    @contextlib.contextmanager
    def opened(self) -> Iterator["Export"]:
        with self._cleanup:
            with self._reading():
                self._db = self._cleanup.enter_context(contextlib.closing(sqlite3.connect(self._uri, uri=True)))
            self._db.text_factory = lambda raw: raw.decode(errors="replace")
            self._tables = self._read_schema()
            self._extents = {table: self._read_extent(table) for table in MAX_ROWS}
            yield self

    def damaged(self, sign: object) -> HarnessError:
        return HarnessError(f"{self.path} is corrupt: {' '.join(str(sign).split())[:200]}.", AGAIN)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, adbc.Error, UnicodeError, RuntimeError) as error:
            raise self.damaged(error) from error

    def _read_schema(self) -> set[str]:
        tables = {name for (name,) in self.query("SELECT name FROM sqlite_master WHERE type = 'table'")}
        if tables.isdisjoint(_SIGNS_OF_NSYS):
            found = ", ".join(sorted(map(str, tables))[:4])[:200] or "none"
            raise HarnessError(
                f"{self.path} is a SQLite database, but not an nsys export (its tables: {found}).",
                "Give the file that `nsys export -t sqlite REPORT` writes.",
            )
        return tables

    def _read_extent(self, table: str) -> tuple[range, int]:
        """A table's row ids, and a bound on its number of rows. Counting them would read the whole table."""
        if table not in self._tables:
            return range(0), 0
        ((first, last),) = self.query(f"SELECT (SELECT min(rowid) FROM {table}), (SELECT max(rowid) FROM {table})")
        if first is None:
            return range(0), 0
        if not isinstance(first, int) or not isinstance(last, int) or last < first:
            raise self.damaged(f"the rows of {table} are out of order")
        rows = last - first + 1
        if rows > MAX_ROWS[table] and (rows := self._count(table)) > MAX_ROWS[table]:
            raise HarnessError(
                f"{self.path} has {rows:,} rows in {table}; the limit is {MAX_ROWS[table]:,}.",
                "Trace a shorter stretch of the run, or export part of it with `nsys export --times`.",
            )
        return range(first, last + 1), rows

    def _count(self, table: str) -> int:
        return int(self.query(f"SELECT count(*) FROM {table}")[0][0])

    def query(self, sql: str) -> list[Any]:
        with self._reading():
            return self._db.execute(sql).fetchall()

    def columns(self, table: str) -> set[str]:
        """Empty for a table that is absent, as most are unless they have rows."""
        return {row[1] for row in self.query(f"PRAGMA table_info({table})")} if table in self._tables else set()

    def select(self, table: str, *names: str, where: str = "1") -> list[Any]:
        """The rows of a small table. A column that this version lacks gives None."""
        if not (present := self.columns(table)):
            return []
        listed = ", ".join(f"[{name}]" if name in present else "NULL" for name in names)
        return self.query(f"SELECT {listed} FROM {table} WHERE {where}")

    def sample(self, table: str, column: str) -> list[Any]:
        """Some hundreds of values from all over a large table."""
        rowids, rows = self._extents[table]
        spread = rowids[:: (rowids.stop - rowids.start) // 499 + 1] if rows else ()
        return [value for (value,) in self.select(table, column, where=f"rowid IN ({', '.join(map(str, spread))})")]

    def strings(self, ids: Iterable[int]) -> Mapping[int, str]:
        """StringIds, with at least these entries. It can have millions, so they are read as needed."""
        if new := set(ids).difference(self._strings):
            self._strings |= dict.fromkeys(new, "")
            rows = self.select("StringIds", "id", "value", where=f"id IN ({', '.join(map(str, new))})")
            self._strings |= {key: as_text(value) for key, value in rows if value is not None}
        return self._strings

    def capacity(self, *tables: str) -> int:
        """No fewer than their rows."""
        return sum(self._extents[table][1] for table in tables)

    def any_time_ns(self) -> int:
        """The start of some event, or 0."""
        starts = (row[0] for table in MAX_ROWS for row in self.select(table, "start", where="1 LIMIT 1"))
        return next((start for start in starts if isinstance(start, int)), 0)

    def note_times(self, first_ns: int, last_ns: int) -> None:
        self.first_ns, self.last_ns = min(self.first_ns, first_ns), max(self.last_ns, last_ns)
        if self.last_ns - self.first_ns > MAX_SPAN_DAYS * 86_400e9 or max(-first_ns, last_ns) >= FOREVER:
            raise self.damaged(f"its times span more than the limit of {MAX_SPAN_DAYS} days")

    def chunks(self, table: str, columns: Sequence[SqlColumn], where: str = "") -> Iterator[RowChunk]:
        """A large table in order. Other threads read the next chunks while the caller works on this one."""
        rowids, capacity = self._extents[table]
        if not capacity:
            return
        stored = self._stored_columns(table, columns)
        stride = CHUNK_ROWS * -(-(rowids.stop - rowids.start) // capacity)
        sql = f"SELECT {', '.join(column.sql for column in stored)} FROM {table} WHERE {where or 1} AND rowid"
        queries = [f"{sql} BETWEEN {low} AND {low + stride - 1}" for low in rowids[::stride]]
        rows = 0
        for batch in self._batches(queries, capacity / len(queries)):
            rows += len(batch)
            if rows > capacity:
                raise self.damaged(f"the rows of {table} are out of order")
            yield self._chunk(table, batch, columns, stored)
        if not where and rows != capacity and rows != self._count(table):
            raise self.damaged(f"some rows of {table} cannot be reached")

    def _stored_columns(self, table: str, columns: Sequence[SqlColumn]) -> list[SqlColumn]:
        present = self.columns(table)
        for column in columns:
            if column.name not in present and not column.optional:
                raise HarnessError(f"{self.path} lacks the column {column.name} of {table}.", AGAIN)
        return [column for column in columns if column.name in present]

    def _chunk(self, table: str, batch: Any, columns: Sequence[SqlColumn], stored: Sequence[SqlColumn]) -> RowChunk:
        absent = [column for column in columns if column not in stored and not column.text]
        chunk = RowChunk({column.name: np.full(len(batch), column.null) for column in absent})
        for column, array in zip(stored, batch.children, strict=True):
            if column.text:
                chunk.texts[column.name] = _texts(array.view())
            else:
                chunk.numbers[column.name] = self._numbers(f"{table}.{column.name}", array.view(), column.null)
        return chunk

    def _batches(self, queries: list[str], rows_each: float) -> Iterator[Any]:
        # The readers close with the table, since a run may have more traces than a process may have open files.
        with self._reading(), self._cleanup.enter_context(contextlib.ExitStack()) as readers:
            database = readers.enter_context(adbc_driver_sqlite.connect(self._uri))
            idle: queue.SimpleQueue[adbc.AdbcConnection] = queue.SimpleQueue()
            for _ in range(min(_READERS, len(queries))):
                idle.put(readers.enter_context(adbc.AdbcConnection(database)))
            pool = ThreadPoolExecutor(_READERS)
            readers.callback(pool.shutdown, cancel_futures=True)
            ahead: deque[Future[list[Any]]] = deque()
            waiting = deque(queries)
            while waiting or ahead:
                while waiting and len(ahead) < 3 * _READERS:
                    ahead.append(pool.submit(_fetch, idle, waiting.popleft()))
                yield from ahead.popleft().result()
                self._rows_read += int(rows_each)
                self._progress(f"Reading {self.path.name}", min(self._rows_read / self.capacity(*MAX_ROWS), 1.0))

    def _numbers(self, name: str, view: Any, null: int) -> Ints:
        if view.null_count == len(view):
            return np.full(len(view), null)
        if view.storage_type not in ("int64", "double"):
            raise self.damaged(f"{name} holds text where numbers belong")
        values = np.frombuffer(view.buffer(1), view.storage_type)
        if values.dtype != np.int64:  # a table that went through pandas has floats where it has NULLs
            values = _or_else(view, values, 0)
            if not (np.abs(values) < FOREVER).all():
                raise self.damaged(f"{name} holds numbers out of range")
        return _or_else(view, values.astype(np.int64, copy=False), null)


def _fetch(idle: queue.SimpleQueue[adbc.AdbcConnection], sql: str) -> list[Any]:
    connection = idle.get()
    try:
        with adbc.AdbcStatement(connection) as statement:
            # The driver reads its first batch without the GIL, and takes the columns' types from it.
            statement.set_options(**{"adbc.sqlite.query.batch_rows": str(CHUNK_ROWS + 1)})
            statement.set_sql_query(sql)
            with nanoarrow.c_array_stream(statement.execute_query()[0]) as stream:
                return [batch for batch in stream if len(batch)]
    finally:
        idle.put(connection)


def _texts(view: Any) -> list[bytes]:
    joined = bytes(view.buffer(2))
    texts = joined.split(b"\0")[:-1]
    if len(texts) == len(view):
        return texts
    offsets = np.frombuffer(view.buffer(1), np.int32).tolist()
    return [joined[start : end - 1] for start, end in itertools.pairwise(offsets)]


def _or_else(view: Any, values: Ints, null: int) -> Ints:
    if not view.null_count:
        return values
    valid = np.unpackbits(np.frombuffer(view.buffer(0), np.uint8), count=len(view), bitorder="little")
    return np.where(valid, values, null)


def as_text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)

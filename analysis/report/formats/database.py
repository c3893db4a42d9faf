"""`results.db`: every tidy table, in SQLite."""

import sqlite3
from contextlib import closing
from pathlib import Path

from sqlite_utils import Database

from harness.analysis.base.errors import HarnessError
from harness.analysis.pipeline import AnalysisResult
from harness.analysis.report.tidy import TABLES, Value


def write(path: Path, result: AnalysisResult) -> None:
    """A table with no rows is still made, so that one query works on any analysis."""
    try:
        with closing(Database(path)) as database:
            database.execute("PRAGMA journal_mode = OFF")  # the file is put in place only once it is whole
            database.execute("PRAGMA synchronous = OFF")
            for name, table in TABLES.items():
                columns = table.columns
                database.create_table(name, dict(columns))
                rows = (list(map(_storable, row)) for row in table.rows(result))
                with database.conn:  # insert_all is several times slower on a sweep's steps and samples
                    database.conn.executemany(f"INSERT INTO [{name}] VALUES ({', '.join('?' * len(columns))})", rows)
    except sqlite3.OperationalError as error:
        raise HarnessError(f"Cannot write {path.name}: {error}.", "Free some space, or use -o.") from error


def _storable(value: Value) -> Value:
    """A file name that is not UTF-8 arrives with lone surrogates, which SQLite refuses."""
    return value.encode(errors="replace").decode() if type(value) is str and not value.isascii() else value

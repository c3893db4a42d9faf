"""What is left of another process's environment in an export's bytes, wherever SQLite had put it."""

import contextlib
import sqlite3

import pytest

from harness.launch.scrub import scrub


@pytest.mark.parametrize("place", [0, 5, 500])
@pytest.mark.parametrize("padding", [0, 5000])
def test_no_byte_of_an_environment_stays_and_other_strings_do(tmp_path, place, padding):
    export = tmp_path / "trace.sqlite"
    strings = [f"kernel_{number}" for number in range(1000)]
    strings[place] = f"NEIGHBOURS_TOKEN=a-neighbours-made-up-token\0PADDING={'x' * padding}\0"
    with contextlib.closing(sqlite3.connect(export)) as db, db:
        db.execute("PRAGMA secure_delete = OFF")  # as in nsys, a row that moves leaves its bytes behind
        db.execute("CREATE TABLE StringIds (id INTEGER NOT NULL PRIMARY KEY, value TEXT NOT NULL)")
        db.executemany("INSERT INTO StringIds VALUES (?, ?)", enumerate(strings))

    assert scrub(export) == ["NEIGHBOURS_TOKEN"]

    assert b"neighbours-made-up" not in export.read_bytes()
    strings[place] = ""
    with contextlib.closing(sqlite3.connect(export)) as db:
        assert db.execute("SELECT id, value FROM StringIds ORDER BY id").fetchall() == list(enumerate(strings))

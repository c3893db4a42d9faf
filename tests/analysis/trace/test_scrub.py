"""What is left in an export's bytes, wherever SQLite had put it."""

import contextlib
import lzma
import sqlite3

import pytest

from harness import HarnessError, analyze
from harness.analysis.trace.scrub import scrub
from tests.conftest import RECORDED


@pytest.mark.parametrize("place", [0, 500])
@pytest.mark.parametrize("padding", [0, 5000])
def test_only_events_and_their_names_stay(tmp_path, monkeypatch, place, padding):
    monkeypatch.setenv("OUR_TOKEN", "a-private-value")
    export = tmp_path / "trace.sqlite"
    strings = dict(enumerate(f"range_{number}" for number in range(1000)))
    strings[place] = f"NEIGHBOURS_TOKEN=a-private-one-of-theirs\0PADDING={'x' * padding}\0"
    strings[1000] = "private output"
    with contextlib.closing(sqlite3.connect(export)) as db, db:
        db.executescript("""
            PRAGMA secure_delete = OFF;  -- as in nsys, a row that moves leaves its bytes behind
            CREATE TABLE StringIds (id INTEGER NOT NULL PRIMARY KEY, value TEXT NOT NULL);
            CREATE TABLE NVTX_EVENTS (text TEXT, textId INTEGER);
            CREATE TABLE A_LATER_VERSIONS (words TEXT, nameId INTEGER);
            INSERT INTO A_LATER_VERSIONS VALUES ('a private command', 1000);
            INSERT INTO NVTX_EVENTS VALUES ('sent a-private-value', NULL), (NULL, 7), (NULL, 999);
        """)
        db.executemany("INSERT INTO StringIds VALUES (?, ?)", strings.items())

    assert scrub(export) == ["NEIGHBOURS_TOKEN", "OUR_TOKEN"]

    assert b"private" not in export.read_bytes()
    assert list(tmp_path.iterdir()) == [export]
    with contextlib.closing(sqlite3.connect(export)) as db:
        assert db.execute("SELECT * FROM StringIds").fetchall() == [(7, "range_7"), (999, "range_999")]
        assert db.execute("SELECT * FROM NVTX_EVENTS").fetchall() == [("sent ***", None), (None, 7), (None, 999)]


def test_a_gpu_trace_gives_the_same_results(tmp_path):
    export = tmp_path / "trace.sqlite"
    export.write_bytes(lzma.decompress((RECORDED / "graph_node.sqlite.xz").read_bytes()))
    before = analyze(export).summary
    scrub(export)
    assert analyze(export).summary == before


def test_an_export_that_cannot_be_cleared_is_not_kept(tmp_path):
    (tmp_path / "trace.sqlite").write_text("not a database")
    with pytest.raises(HarnessError, match="not kept"):
        scrub(tmp_path / "trace.sqlite")
    assert list(tmp_path.iterdir()) == []

"""Keeps the environment's tokens out of a trace.

An nsys report stores the environment that each process on the machine started with, as far as nsys may read it. So nsys
and its target start without the tokens, the target receives them over a socket, and the launcher blanks its own.
"""

import contextlib
import ctypes
import os
import sqlite3
from pathlib import Path

from harness.analysis.base.secrets import SHORTEST_ANYWHERE, known_secrets, split_environment, variable_secrets

_BLOCK_BYTES = 2**24


def hide_from_nsys() -> None:
    """Blank the tokens in the environment that Linux shows for this process. `os.environ` keeps them."""
    secret = split_environment()[1]
    with contextlib.suppress(OSError, ValueError):  # the export is scrubbed all the same
        start, end = map(int, Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[47:49])
        for entry in ctypes.string_at(start, end - start).split(b"\0") if 0 < start < end else ():
            name, _, value = entry.partition(b"=")
            if (key := os.fsdecode(name)) in secret:
                os.putenv(key, secret[key])  # C code now finds a copy
                ctypes.memset(start + len(name) + 1, 0, len(value))
            start += len(entry) + 1


def scrub(export: Path) -> list[str]:
    """Take other processes' environments, and any token of ours, out of an export. Returns the tokens' names."""
    return sorted({*_drop_environments(export), *_overwrite_tokens(export)})


def _drop_environments(export: Path) -> list[str]:
    """They are the strings that hold NAME=VALUE entries with a zero byte between them."""
    where = "instr(CAST(value AS BLOB), x'00') AND instr(CAST(value AS BLOB), x'3d')"
    with contextlib.closing(sqlite3.connect(export)) as db, db:
        if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'StringIds'").fetchone():
            return []
        blocks = db.execute(f"SELECT CAST(value AS BLOB) FROM StringIds WHERE {where}").fetchall()
        db.executescript("PRAGMA secure_delete = ON; PRAGMA journal_mode = MEMORY; PRAGMA temp_store = MEMORY")
        # A row that nsys's SQLite moved left its bytes in the old page. Only emptying the table clears every page.
        db.execute(f"CREATE TEMP TABLE kept AS SELECT id, CASE WHEN {where} THEN '' ELSE value END FROM StringIds")
        db.execute("DELETE FROM StringIds")
        db.execute("INSERT INTO StringIds SELECT * FROM kept")
    entries = (os.fsdecode(entry).partition("=") for (block,) in blocks for entry in block.split(b"\0"))
    return [name for name, _, value in entries if variable_secrets(name, value)]


def _overwrite_tokens(path: Path) -> list[str]:
    """Stars of the same length keep a database valid."""
    secret = known_secrets()
    values = [os.fsencode(value) for value in secret if len(value) >= SHORTEST_ANYWHERE]
    found: set[bytes] = set()
    with path.open("r+b") as file:
        for start in range(0, path.stat().st_size if values else 0, _BLOCK_BYTES):
            file.seek(start)
            block = file.read(_BLOCK_BYTES + len(values[0]))
            if here := [value for value in values if value in block]:
                for value in here:
                    block = block.replace(value, b"*" * len(value))
                file.seek(start)
                file.write(block)
                found.update(here)
    return sorted(name for value, name in secret.items() if os.fsencode(value) in found)

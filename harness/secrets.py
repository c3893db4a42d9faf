"""Keeps the environment's tokens out of all that we write.

An nsys report stores the environment that each process on the machine started with, as far as nsys may read it. So nsys
and its target start without the tokens, the target receives them over a socket, and the launcher blanks its own.
"""

import contextlib
import ctypes
import os
import re
import sqlite3
from collections.abc import Mapping
from pathlib import Path

_SECRET_NAME = re.compile(
    r"(TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|APIKEY)(_|$)|(^|_)(KEY|AUTH|PASS|PAT)(_ID)?$", re.IGNORECASE
)
_URL_LOGIN = re.compile(r"(?<=://)[^/\s]+(?=@)|(?<![^\s=])[\w.%-]+:[^/\s@]+(?=@[\w\[])")
_KNOWN_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")
_SHORTEST = 8  # a shorter value, such as "1" or "false", would match innocent text
_MASK = "***"
_BLOCK_BYTES = 2**24


def split_environment() -> tuple[dict[str, str], dict[str, str]]:
    """The environment as (harmless, secret)."""
    secret = {name: value for name, value in os.environ.items() if _is_secret(name, value)}
    return {name: value for name, value in os.environ.items() if name not in secret}, secret


def redact(text: str) -> str:
    for value in _values(split_environment()[1]):
        text = text.replace(value, _MASK)
    return _KNOWN_TOKEN.sub(_MASK, _URL_LOGIN.sub(_MASK, text))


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
    return [name for name, _, value in entries if _is_secret(name, value) and _values({name: value})]


def _overwrite_tokens(path: Path) -> list[str]:
    """Stars of the same length keep a database valid."""
    secret = split_environment()[1]
    values = [os.fsencode(value) for value in _values(secret)]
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
    return sorted(name for name, value in secret.items() if os.fsencode(value) in found)


def _is_secret(name: str, value: str) -> bool:
    return bool(_SECRET_NAME.search(name) or _URL_LOGIN.search(value) or _KNOWN_TOKEN.search(value))


def _values(secret: Mapping[str, str]) -> list[str]:
    """Longest first. A variable such as HF_TOKEN_PATH names a file, and paths are worth keeping in a log."""
    values = {value for value in secret.values() if len(value) >= _SHORTEST and not os.path.exists(value)}  # noqa: PTH110
    return sorted(values, key=len, reverse=True)

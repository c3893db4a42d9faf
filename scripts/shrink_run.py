#!/usr/bin/env python3
"""Packs a `harness load` run small enough to keep as test data.

Usage: shrink_run.py RUN NAME.tar.xz [STEPS]

Each traced window keeps STEPS steps (24), from its first with a prompt. The timed loads stay whole. GPU UUIDs are
replaced, and what analysis derives, Nsight's reports and the server's output are left out. It holds one folder, NAME.
"""

import contextlib
import lzma
import shutil
import sqlite3
import sys
import tarfile
import tempfile
from pathlib import Path

from harness.analysis.runfolder.files import LOAD_FILES, step_log_names
from harness.analysis.runfolder.folder import RunFolder
from harness.analysis.runfolder.manifest import TraceWindow

_STEPS = """
    SELECT start, coalesce(text, value) AS name FROM NVTX_EVENTS LEFT JOIN StringIds ON id = textId
    WHERE name GLOB '* p=* d=*' AND start BETWEEN ? AND ? ORDER BY start"""


def shrink(run: Path, archive: Path, steps: int = 24) -> None:
    manifest = RunFolder(run).read_manifest()
    with tempfile.TemporaryDirectory() as scratch:
        small = Path(scratch)
        for name in (*LOAD_FILES, *step_log_names(run), *manifest["traces"], RunFolder(run).power_log(manifest).name):
            if (run / name).exists():
                shutil.copy(run / name, small)
        for window in manifest.get("windows", []):
            _shorten(small / f"{window['trace']}.sqlite", window, steps)
        RunFolder(small).write_manifest(manifest)
        for number, gpu in enumerate(manifest["gpus"], 1):
            real = gpu["uuid"].removeprefix("GPU-")
            made_up = "".join(sign if sign == "-" else "0" for sign in real[:-1]) + f"{number:x}"
            for path in small.iterdir():
                path.write_bytes(path.read_bytes().replace(real.encode(), made_up.encode()))
        with lzma.open(archive, "wb") as packed, tarfile.open(fileobj=packed, mode="w") as tar:
            tar.add(small, archive.name.removesuffix(".tar.xz"))
    print(f"{archive}: {archive.stat().st_size / 1e6:.2f} MB")


def _shorten(export: Path, window: TraceWindow, steps: int) -> None:
    """As if the window had opened and closed at other times: each edge cuts whatever lies across it."""
    with contextlib.closing(sqlite3.connect(export, isolation_level=None)) as db:
        (epoch_ns,) = db.execute("SELECT utcEpochNs FROM TARGET_INFO_SESSION_START_TIME").fetchone()
        found = db.execute(_STEPS, (window["start_ns"] - epoch_ns, window["end_ns"] - epoch_ns)).fetchall()
        first = next((at for at, (_, name) in enumerate(found[:-steps]) if " p=0 " not in name), 0)
        if not (starts := [start for start, _ in found[first : first + steps + 1]]):
            return
        window["start_ns"], window["end_ns"] = epoch_ns + starts[0], epoch_ns + starts[-1] - 1
        timed = "SELECT m.name FROM sqlite_master m, pragma_table_info(m.name) c WHERE c.name = 'start'"
        for (table,) in db.execute(timed).fetchall():
            db.execute(f'DELETE FROM "{table}" WHERE start < ? OR start >= ?', (starts[0], starts[-1]))
        db.execute("VACUUM")


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    shrink(Path(sys.argv[1]), Path(sys.argv[2]), *map(int, sys.argv[3:]))

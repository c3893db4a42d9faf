#!/usr/bin/env python3
"""Packs a `harness load` run small enough to keep as test data.

Usage: shrink_run.py RUN NAME.tar.xz [STEPS]

Each traced window keeps STEPS steps (24), from its first with a prompt, and the GPU metrics that analysis reads. The
timed loads stay whole. The server's log keeps what the engine chose and compiled. GPU UUIDs are replaced, and paths
cut to plain names. What analysis derives and Nsight's reports are left out. It holds one folder, NAME.
"""

import contextlib
import json
import lzma
import re
import shutil
import sqlite3
import sys
import tarfile
import tempfile
from pathlib import Path

from harness.analysis.runfolder.files import LOAD_FILES, ROUTING, SERVER_COMPILES, WORKLOAD_LOG, step_log_names
from harness.analysis.runfolder.folder import RunFolder
from harness.analysis.runfolder.manifest import TraceWindow

_STEPS = """
    SELECT start, coalesce(text, value) AS name FROM NVTX_EVENTS LEFT JOIN StringIds ON id = textId
    WHERE name GLOB '* p=* d=*' AND start BETWEEN ? AND ? ORDER BY start"""
_OTHER_METRICS = """
    SELECT metricId FROM TARGET_INFO_GPU_METRICS
    WHERE NOT (metricName GLOB 'DRAM *' OR metricName GLOB 'Tensor Active*' OR metricName GLOB 'SMs Active*')"""
_KEPT_LINE = re.compile(
    r"JIT compilation|Selected \w+ for |Using .*(backend|Model Runner|FlashAttention|MoE)|Initializing a V1 LLM engine"
    r"|SpecDecoding metrics|Enabled custom fusions"
)
_FOLDERS = re.compile(r"(?<![\w:/])/(?:[\w.@+-]+/)+")


def shrink(run: Path, archive: Path, steps: int = 24) -> None:
    manifest = RunFolder(run).read_manifest()
    with tempfile.TemporaryDirectory() as scratch:
        small = Path(scratch)
        logs = (*LOAD_FILES, *step_log_names(run), SERVER_COMPILES, ROUTING, RunFolder(run).power_log(manifest).name)
        for name in (*logs, *manifest["traces"]):
            if (run / name).exists():
                shutil.copy(run / name, small)
        if (run / WORKLOAD_LOG).exists():
            lines = (run / WORKLOAD_LOG).read_text(errors="replace").splitlines(keepends=True)
            (small / WORKLOAD_LOG).write_text(_FOLDERS.sub("", "".join(filter(_KEPT_LINE.search, lines))))
        for window in manifest.get("windows", []):
            _shorten(small / f"{window['trace']}.sqlite", window, steps)
        RunFolder(small).write_manifest(json.loads(_FOLDERS.sub("", json.dumps(manifest))))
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
        tables = {name for (name,) in db.execute("SELECT name FROM sqlite_master")}
        _drop_folders(db, tables)
        if "NVTX_EVENTS" not in tables:  # the engine ran no step in it
            return
        (epoch_ns,) = db.execute("SELECT utcEpochNs FROM TARGET_INFO_SESSION_START_TIME").fetchone()
        found = db.execute(_STEPS, (window["start_ns"] - epoch_ns, window["end_ns"] - epoch_ns)).fetchall()
        first = next((at for at, (_, name) in enumerate(found[:-steps]) if " p=0 " not in name), 0)
        if not (starts := [start for start, _ in found[first : first + steps + 1]]):
            return
        window["start_ns"], window["end_ns"] = epoch_ns + starts[0], epoch_ns + starts[-1] - 1
        timed = "SELECT m.name FROM sqlite_master m, pragma_table_info(m.name) c WHERE c.name = 'start'"
        for (table,) in db.execute(timed).fetchall():
            db.execute(f'DELETE FROM "{table}" WHERE start < ? OR start >= ?', (starts[0], starts[-1]))
        if "GPU_METRICS" in tables:
            _thin_metrics(db, starts[0])
        db.execute("VACUUM")


def _drop_folders(db: sqlite3.Connection, tables: set[str]) -> None:
    db.create_function("without_folders", 1, lambda text: _FOLDERS.sub("", text))
    for table, column in ("StringIds", "value"), ("DIAGNOSTIC_EVENT", "text"):
        if table in tables:
            db.execute(f"UPDATE {table} SET {column} = without_folders({column}) WHERE {column} LIKE '%/%'")


def _thin_metrics(db: sqlite3.Connection, start_ns: int) -> None:
    """The samples must cover the last kernel, which ends after the window."""
    (end_ns,) = db.execute("SELECT max([end]) + 1000000 FROM CUPTI_ACTIVITY_KIND_KERNEL").fetchone()
    unread = f"timestamp NOT BETWEEN ? AND ? OR metricId IN ({_OTHER_METRICS})"
    db.execute(f"DELETE FROM GPU_METRICS WHERE {unread}", (start_ns - 1_000_000, end_ns))
    db.execute(f"DELETE FROM TARGET_INFO_GPU_METRICS WHERE metricId IN ({_OTHER_METRICS})")
    db.execute("UPDATE GPU_METRICS SET rawTimestamp = 0")


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    shrink(Path(sys.argv[1]), Path(sys.argv[2]), *map(int, sys.argv[3:]))

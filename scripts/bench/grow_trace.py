#!/usr/bin/env python3
"""Repeat a recorded trace end to end, to get a large one for benchmarks.

Usage: grow_trace.py SMALL.sqlite BIG.sqlite TIMES
Every count and every sum of durations in BIG is exactly TIMES that of SMALL.
"""

import shutil
import sqlite3
import sys

TABLES = ["NVTX_EVENTS"] + [
    f"CUPTI_ACTIVITY_KIND_{kind}" for kind in ("RUNTIME", "KERNEL", "MEMCPY", "MEMSET", "GRAPH_TRACE")
]


def grow(source: str, target: str, times: int) -> None:
    shutil.copyfile(source, target)
    db = sqlite3.connect(target)
    db.executescript("PRAGMA journal_mode=OFF; PRAGMA synchronous=OFF")
    columns = {t: [row[1] for row in db.execute(f"PRAGMA table_info({t})")] for t in TABLES}
    columns = {table: names for table, names in columns.items() if names}
    span = 1 + max(db.execute(f'SELECT max(coalesce("end", start)) FROM {t}').fetchone()[0] for t in columns)
    ids = 1 + db.execute("SELECT max(correlationId) FROM CUPTI_ACTIVITY_KIND_RUNTIME").fetchone()[0]
    strides = {"start": span, "end": span, "correlationId": ids}
    for table, names in columns.items():
        (last,) = db.execute(f"SELECT max(rowid) FROM {table}").fetchone()
        for copy in range(1, times):
            values = ", ".join(f'"{n}" + {strides[n] * copy}' if n in strides else f'"{n}"' for n in names)
            db.execute(f"INSERT INTO {table} SELECT {values} FROM {table} WHERE rowid <= {last}")
    db.commit()
    db.close()


if __name__ == "__main__":
    grow(sys.argv[1], sys.argv[2], int(sys.argv[3]))

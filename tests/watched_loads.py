"""Makes a recorded load into the watch that would have seen it: its steps go through the rolling log, in their time."""

import json
import shutil
from itertools import pairwise
from unittest import mock

import numpy as np

from harness.analysis.runfolder.files import MANIFEST, SERVER_FILES, WATCHED_STEPS
from harness.analysis.runfolder.load_requests import read_requests
from harness.analysis.runfolder.steplog import ChangeRow, RequestRow, StepRow
from harness.analysis.runfolder.steplog_parts import SERVER_INFO, server_name
from harness.analysis.runfolder.steplog_reader import read_columns
from harness.analysis.runfolder.watched import MetricsSpan, append_span
from harness.steplog import rolling
from harness.steplog.rows import NewRows

NO_CACHE = {"cache_tokens": None, "cache_block_tokens": None, "prefix_caching": None}


def as_watch(run, folder, load, *, inset_s=0.0, part_bytes=40_000):
    """The watch begins that long after the load's first arrival, and ends that long before its last."""
    manifest = json.loads((run / MANIFEST).read_text())
    entry = manifest["load"]["loads"][load]
    start_ns = entry["start_ns"] + int(inset_s * 1e9)
    end_ns = entry["arrivals_end_ns"] - int(inset_s * 1e9) if inset_s else entry["end_ns"]
    folder.mkdir()
    for log in run.glob("*_power_log.csv"):
        shutil.copy(log, folder)
    write_manifest(folder, manifest, start_ns, end_ns)
    _write_metrics(folder, read_requests(run), start_ns, end_ns)
    _write_parts(run, folder / WATCHED_STEPS / server_name(1, 1), end_ns, part_bytes)
    return folder


def write_manifest(folder, of_load, start_ns, end_ns):
    entry = of_load["load"]["loads"][0] | dict.fromkeys(("rate", "concurrency", "speed", "metrics", "client", "traced"))
    entry |= {"load": 0, "name": "watched", "start_ns": start_ns, "arrivals_end_ns": end_ns, "end_ns": end_ns}
    settings = {"rates": [], "concurrencies": [], "replay": None, "nsys": False, "calibrate": False}
    settings |= {"prompt_tokens": [[1, 1]], "output_tokens": [[1, 1]], "duration_s": None, "requests": None}
    load = of_load["load"] | {"loads": [entry], "settings": of_load["load"]["settings"] | settings}
    watch = {"engine": "vllm", "options": {}, "slots": None, "cache": NO_CACHE}
    gpus = [gpu | {"idle_w": None} for gpu in of_load["gpus"]]
    untraced = {"traces": [], "windows": [], "nsys_command": None, "trace_scope": None}
    (folder / MANIFEST).write_text(json.dumps(of_load | untraced | {"load": load, "watch": watch, "gpus": gpus}))


def _write_metrics(folder, requests, start_ns, end_ns):
    edges_ns = [start_ns + (end_ns - start_ns) * at // 10 for at in range(11)]
    for before_ns, after_ns in pairwise(edges_ns):
        ended = requests[requests["end_ns"].between(before_ns + 1, after_ns)]
        counts = {
            "requests": len(ended),
            **{name: int(ended[name].sum()) for name in ("prompt_tokens", "output_tokens")},
        }
        append_span(folder, MetricsSpan(before_ns, after_ns, (after_ns - before_ns) / 1e9, counts))


def recorded_rows(path, kind):
    columns = read_columns(path, kind)
    return [kind(*row) for row in zip(*(_plain(columns[name]) for name in kind._fields), strict=True)]


def _plain(column):
    return (column.astype(str) if column.dtype.kind == "S" else column).tolist()


def _write_parts(run, server, end_ns, part_bytes):
    steps, requests, changes = map(
        recorded_rows, (run / name for name in SERVER_FILES), (StepRow, RequestRow, ChangeRow)
    )
    server.mkdir(parents=True)
    (server / SERVER_INFO).write_text(json.dumps({"started_ns": 1, "command": ["vllm", "serve"]}))
    files = rolling.RollingFiles(server, 0)
    files._full_bytes = part_bytes
    last_change = {change.request: change.step for change in changes}
    change_steps, taken, known = [change.step for change in changes], 0, 0
    for first in range(0, len(steps), 20):
        own = steps[first : first + 20]
        if own[0].end_ns > end_ns + 10**9 // 2:
            break
        upto = int(np.searchsorted(change_steps, first + len(own) + 1, side="right"))  # the host is a step ahead
        seen = max([known, *(change.request + 1 for change in changes[taken:upto])])
        unfinished = [number for number in range(seen) if last_change[number] >= first]
        with mock.patch.object(rolling.time, "time_ns", return_value=own[0].end_ns + 10**8):
            files.append(NewRows(requests[known:seen], changes[taken:upto], own, unfinished))
        taken, known = upto, seen

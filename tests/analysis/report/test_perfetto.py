"""The Perfetto export."""

import gzip
import itertools
import json
from collections import Counter, defaultdict


def exported(analyze, source, folder):
    analyze(source, "-o", folder, "--perfetto")
    events = json.loads(gzip.decompress((folder / "perfetto.json.gz").read_bytes()))["traceEvents"]
    assert min(event.get("ts", 0) for event in events) >= 0
    tracks = defaultdict(list)
    for event in (event for event in events if event["ph"] == "X"):
        tracks[event["pid"], event["tid"]].append(event)
    assert tracks.keys() == {(event["pid"], event["tid"]) for event in events if event.get("name") == "thread_name"}
    for slices in tracks.values():
        assert all(one["ts"] + one["dur"] <= other["ts"] + 1e-4 for one, other in itertools.pairwise(slices))
    return events


def test_perfetto_gets_every_kernel_with_its_phase(trace, analyze, tmp_path):
    times_ns = Counter()
    for event in exported(analyze, trace("threads"), tmp_path):
        if event.get("cat", "phase") != "phase":
            times_ns[event["cat"]] += round(event["dur"] * 1000)
    assert times_ns == {"prefill": 23081996, "decode": 8687520, "other": 339232}


def test_perfetto_has_phases_kernels_and_power_on_one_axis(pristine, analyze, tmp_path):
    events = exported(analyze, pristine, tmp_path)
    steps = [event for event in events if event.get("cat") == "phase" and event["name"] == "mixed"]
    kernels = [event for event in events if event.get("cat") == "mixed"]
    assert kernels
    assert all(any(step["ts"] <= kernel["ts"] < step["ts"] + step["dur"] for step in steps) for kernel in kernels)
    peak = max((event for event in events if "power_w" in event.get("args", {})), key=lambda e: e["args"]["power_w"])
    during = [
        e["name"] for e in events if e.get("cat") == "phase" and e["ts"] <= peak["ts"] + 1e4 <= e["ts"] + e["dur"]
    ]
    assert during in (["prefill"], ["mixed"])
